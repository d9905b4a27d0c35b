//! Sampling on the GPU, so that the host downloads only each row's token and log-probability, not its logits.

use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable};
use mila_core::backend::Workspace;
use mila_core::ops::{Adjustments, Bias, Draw, Pick, SamplerOp, SamplerSpec};
use mila_core::{DType, Shape, Slot, Tensor};

use crate::compile::Variant;
use crate::gpu::{Gpu, fresh};
use crate::kernel::{Grid, In, Out, kernels};
use crate::self_check::Fast;

kernels! {
    struct Kernels in "sampler.cu" {
        sample_scan(Rows);
        sample_filter(Rows, i32, i32, i32);
        sample_draw(Rows);
    }
}

/// These are as in sampler.cu: a block's threads, the bits that one launch of the radix select finds, and the sizes
/// of `Progress` and of `Slice` in words of 8 bytes.
const THREADS: usize = 256;
const DIGIT: u32 = 11;
const PROGRESS_WORDS: usize = 24_616 / 8;
const SLICE_WORDS: usize = 184 / 8;

/// `Rows` of sampler.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Rows {
    logits: In,
    draws: In,
    seen: In,
    biases: In,
    allowed: In,
    picks: Out,
    progress: Out,
    slices: Out,
    arrivals: Out,
    each: i32,
    vocab: i32,
    real: i32,
    id_bits: u32,
}

/// `Draw` of sampler.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Settings {
    uniform: f64,
    top_p: f64,
    temperature: f32,
    min_p: f32,
    penalty: f32,
    top_k: i32,
    first_bias: i32,
    end_bias: i32,
}

const WORDS: usize = size_of::<Settings>() / size_of::<f64>();
const BIAS_WORDS: usize = size_of::<Bias>() / size_of::<i32>();
const FIRST_BIASES: usize = 256;

pub struct Sampler {
    gpu: Gpu,
    spec: SamplerSpec,
    kernels: Kernels,
    host_settings: Vec<Settings>,
    /// `[rows]` of `Settings`.
    settings: Slot,
    /// `[rows, words]`: a bit for each token id that the repetition penalty applies to.
    seen: Slot,
    /// `[rows, words]`: a bit for each token id that may be drawn.
    allowed: Slot,
    /// Room for a list of `Bias`. It doubles when a step needs more, as room for every logit would hardly ever be used.
    biases: Tensor,
    /// `[rows, 1 + alternatives]` of `Pick`.
    picks: Slot,
    /// The blocks that keep the GPU busy, which the rows share.
    blocks: usize,
    /// A `Progress` for each row, and a `Slice` for each block.
    progress: Slot,
    slices: Slot,
    /// A zero for each row, with which its blocks count their arrivals.
    arrivals: Tensor,
}

impl Sampler {
    pub fn new(gpu: Gpu, spec: &SamplerSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        ensure!(spec.vocab < 1 << 30, "a vocabulary of {} is too large for CUDA", spec.vocab);
        let blocks =
            if gpu.trusts(Fast::SplitSampling)? { 2 * gpu.context.properties.multiprocessors } else { 0 };
        Ok(Self {
            blocks,
            progress: workspace.scratch(DType::F64, [input.rows(), PROGRESS_WORDS]),
            slices: workspace.scratch(DType::F64, [input.rows().max(blocks), SLICE_WORDS]),
            arrivals: workspace.table(DType::I32, [input.rows()], |_| 0.0)?,
            kernels: Kernels::load(&gpu, Variant::Plain)?,
            host_settings: Vec::with_capacity(input.rows()),
            settings: workspace.scratch(DType::F64, [input.rows(), WORDS]),
            seen: workspace.scratch(DType::I32, [input.rows(), spec.set_words()]),
            allowed: workspace.scratch(DType::I32, [input.rows(), spec.set_words()]),
            biases: workspace.table(DType::I32, [FIRST_BIASES * BIAS_WORDS], |_| 0.0)?,
            picks: workspace.scratch(DType::I32, [input.rows(), 1 + SamplerSpec::ALTERNATIVES, 2]),
            spec: *spec,
            gpu,
        })
    }

    /// Launches only the kernels that some draw needs.
    fn launch(&self, rows: Rows, grid: Grid, draws: &[Draw]) -> Result<()> {
        let kernels = &self.kernels;
        let turn = self.gpu.turn()?;
        let random = || draws.iter().filter(|draw| draw.temperature != 0.0);
        let filters = [
            random().any(|draw| (1..self.spec.real).contains(&draw.top_k)),
            random().any(|draw| draw.top_p < 1.0),
        ];
        kernels.sample_scan.launch(&turn, grid, (rows,))?;
        for filter in (0..2).filter(|&filter| filters[filter]) {
            // A key is a logit's 32 bits, and then an id's.
            for (step, shift) in (0..32 + rows.id_bits).step_by(DIGIT as usize).rev().enumerate() {
                kernels.sample_filter.launch(
                    &turn,
                    grid,
                    (rows, filter as i32, shift as i32, (step == 0).into()),
                )?;
            }
        }
        if random().next().is_some() {
            kernels.sample_draw.launch(&turn, grid, (rows,))?;
        }
        Ok(())
    }
}

impl SamplerOp for Sampler {
    fn choose(
        &mut self,
        logits: &Tensor,
        draws: &[Draw],
        adjustments: Adjustments<'_>,
        picks: &mut [Pick],
    ) -> Result<()> {
        let Adjustments { seen, biases, allowed } = adjustments;
        let SamplerSpec { vocab, real } = self.spec;
        let rows = draws.len();
        let each = self.spec.picks_per_row(draws, adjustments, picks)?;
        self.host_settings.clear();
        self.host_settings.extend(draws.iter().enumerate().map(|(row, draw)| Settings {
            uniform: draw.uniform,
            top_p: draw.top_p,
            temperature: (draw.temperature as f32).min(f32::MAX),
            min_p: draw.min_p as f32,
            penalty: draw.penalty,
            top_k: draw.top_k.min(real) as i32,
            first_bias: adjustments.biases_of(row).start as i32,
            end_bias: adjustments.biases_of(row).end as i32,
        }));
        if biases.len() * BIAS_WORDS > self.biases.shape().elements() {
            let words = biases.len().next_power_of_two() * BIAS_WORDS;
            self.biases = Tensor::zeros([words], DType::I32, &self.gpu.device)?;
        }
        let masks = fresh(&self.allowed, allowed.len())?;
        let settings = fresh(&self.settings, rows * WORDS)?;
        let sets = fresh(&self.seen, seen.len())?;
        let logits = self.gpu.read(logits, rows * vocab)?;
        let chosen = fresh(&self.picks, picks.len() * 2)?;
        let slices = (self.blocks / rows.max(1)).min(vocab / THREADS).clamp(1, THREADS);
        let arguments = Rows {
            logits,
            draws: settings.into(),
            seen: sets.into(),
            biases: In(self.biases.address()),
            allowed: if allowed.is_empty() { In(0) } else { masks.into() },
            picks: chosen,
            progress: fresh(&self.progress, rows * PROGRESS_WORDS)?,
            slices: fresh(&self.slices, rows * slices * SLICE_WORDS)?,
            arrivals: Out(self.arrivals.address()),
            each: each as i32,
            vocab: vocab as i32,
            real: real as i32,
            id_bits: real.next_power_of_two().ilog2(),
        };
        let turn = self.gpu.turn()?;
        turn.upload(bytemuck::cast_slice(&self.host_settings), settings.0)?;
        turn.upload(bytemuck::cast_slice(seen), sets.0)?;
        turn.upload(bytemuck::cast_slice(biases), self.biases.address())?;
        turn.upload(bytemuck::cast_slice(allowed), masks.0)?;
        let grid = Grid::new([slices, rows, 1], THREADS);
        self.gpu.device.backend().as_one_pass(&mut || self.launch(arguments, grid, draws))?;
        turn.download(chosen.0, bytemuck::cast_slice_mut(picks))
    }
}

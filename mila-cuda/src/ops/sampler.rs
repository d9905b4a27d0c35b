//! Sampling on the GPU, so that the host downloads only each row's token and log-probability, not its logits.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use mila_core::backend::Workspace;
use mila_core::ops::{Draw, Pick, SamplerOp, SamplerSpec};
use mila_core::{DType, Shape, Slot, Tensor};

use crate::compile::Variant;
use crate::gpu::{Gpu, fresh};
use crate::kernel::{Grid, In, Out, kernels};

kernels! {
    struct Kernels in "sampler.cu" {
        sample(In, In, In, Out, i32, usize, usize);
    }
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
}

const WORDS: usize = size_of::<Settings>() / size_of::<f64>();

pub struct Sampler {
    gpu: Gpu,
    spec: SamplerSpec,
    kernels: Kernels,
    host_settings: Vec<Settings>,
    /// `[rows]` of `Settings`.
    settings: Slot,
    /// `[rows, words]`: a bit for each token id that the repetition penalty applies to.
    seen: Slot,
    /// `[rows, 1 + alternatives]` of `Pick`.
    picks: Slot,
}

impl Sampler {
    pub fn new(gpu: Gpu, spec: &SamplerSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        Ok(Self {
            kernels: Kernels::load(&gpu, Variant::Plain)?,
            host_settings: Vec::with_capacity(input.rows()),
            settings: workspace.scratch(DType::F64, [input.rows(), WORDS]),
            seen: workspace.scratch(DType::I32, [input.rows(), spec.set_words()]),
            picks: workspace.scratch(DType::I32, [input.rows(), 1 + SamplerSpec::ALTERNATIVES, 2]),
            spec: *spec,
            gpu,
        })
    }
}

impl SamplerOp for Sampler {
    fn choose(&mut self, logits: &Tensor, draws: &[Draw], seen: &[u32], picks: &mut [Pick]) -> Result<()> {
        let SamplerSpec { vocab, real } = self.spec;
        let rows = draws.len();
        let turn = self.gpu.turn()?;
        let each = self.spec.picks_per_row(draws, seen, picks)?;
        self.host_settings.clear();
        self.host_settings.extend(draws.iter().map(|draw| Settings {
            uniform: draw.uniform,
            top_p: draw.top_p,
            temperature: (draw.temperature as f32).min(f32::MAX),
            min_p: draw.min_p as f32,
            penalty: draw.penalty,
            top_k: draw.top_k.min(real) as i32,
        }));
        let settings = fresh(&self.settings, rows * WORDS)?;
        let sets = fresh(&self.seen, seen.len())?;
        let logits = self.gpu.read(logits, rows * vocab)?;
        let chosen = fresh(&self.picks, picks.len() * 2)?;
        turn.upload(bytemuck::cast_slice(&self.host_settings), settings.0)?;
        turn.upload(bytemuck::cast_slice(seen), sets.0)?;
        let arguments = (logits, settings.into(), sets.into(), chosen, each as i32, vocab, real);
        self.kernels.sample.launch(&turn, Grid::teams(rows, vocab, 8), arguments)?;
        turn.download(chosen.0, bytemuck::cast_slice_mut(picks))
    }
}

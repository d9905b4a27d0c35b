//! The gated delta rule, in chunks, with a block for each head of each sequence.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use mila_core::backend::Workspace;
use mila_core::ops::{DeltaGrads, DeltaInputs, DeltaRuleOp, DeltaRuleSpec};
use mila_core::{DType, Shape, Slot, StateView, Tensor};

use super::epilogue::{EpilogueKernels, PartialSums};
use super::{Runs, document_starts, step_rows};
use crate::compile::Variant;
use crate::gpu::{Gpu, Stored, fresh};
use crate::kernel::{Grid, In, Out, kernels};

const CHUNK: usize = DeltaRuleSpec::CHUNK;
const _: () =
    assert!(CHUNK == 32 && DeltaRuleSpec::EPSILON == 1e-6, "delta_chunk.cuh has the same constants");
const THREADS: usize = 256;

kernels! {
    struct Kernels in "delta_rule.cu" {
        delta_forward(Rule, Sequences, Scratch, Out);
        delta_decode(Rule, Runs, In, In, Out, Scratch, Out);
        delta_backward(Rule, Sequences, RuleGrads, Scratch);
    }
}

/// `Rule` of delta_chunk.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Rule {
    qkv: In,
    projected: In,
    a_log: Stored,
    dt_bias: Stored,
    stride: usize,
    /// The key heads, the value heads, the key size and the value size.
    sizes: [i32; 4],
}

/// `Sequences` of delta_chunk.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Sequences {
    starts: In,
    count: usize,
    length: usize,
}

/// `Scratch` of delta_chunk.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Scratch {
    values: Out,
    each: usize,
}

/// `RuleGrads` of delta_rule.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RuleGrads {
    output: In,
    qkv: Out,
    projected: Out,
    /// Of `a_log` and of `dt_bias`.
    partials: [Out; 2],
}

/// The scratch of the blocks of one kernel.
struct Blocks {
    buffer: Slot,
    most: usize,
    /// The floats of one block.
    each: usize,
}

impl Blocks {
    /// A launch for this many heads, which fewer blocks take in turns.
    fn for_units(&self, units: usize) -> Result<(Grid, Scratch)> {
        let blocks = units.min(self.most);
        Ok((
            Grid::blocks(blocks, THREADS),
            Scratch { values: fresh(&self.buffer, blocks * self.each)?, each: self.each },
        ))
    }
}

pub struct DeltaRule {
    gpu: Gpu,
    spec: DeltaRuleSpec,
    kernels: Kernels,
    epilogue_kernels: EpilogueKernels,
    forward: Blocks,
    backward: Blocks,
    /// `[batch, value heads]`: each sequence's share of the gradient of `a_log`, and of `dt_bias`.
    partials: [Slot; 2],
}

impl DeltaRule {
    pub fn new(gpu: Gpu, spec: &DeltaRuleSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        let busy = 2 * gpu.context.properties.multiprocessors;
        // A `Chunk` and a `Backward` each have two rows of this width for a token, beside some that are narrower.
        let rows = 2 * CHUNK * (spec.key_size + spec.value_size + CHUNK);
        let chunk = rows + CHUNK * (CHUNK + 5);
        let backward = rows + spec.key_size * spec.value_size + 3 * CHUNK;

        let most = busy.min(input.rows().saturating_mul(spec.value_heads));
        let each = chunk + spec.head_state();
        let forward = Blocks { buffer: workspace.scratch(DType::F32, [most, each]), most, each };
        let most = busy.min(input[0].saturating_mul(spec.key_heads));
        let each =
            (chunk + backward).saturating_add(input[1].div_ceil(CHUNK).saturating_mul(spec.head_state()));
        let backward = Blocks { buffer: workspace.backward_scratch(DType::F32, [most, each]), most, each };
        Ok(Self {
            kernels: Kernels::load(&gpu, Variant::Plain)?,
            epilogue_kernels: EpilogueKernels::new(&gpu, &[1])?,
            forward,
            backward,
            partials: [(); 2].map(|()| workspace.backward_scratch(DType::F32, [input[0], spec.value_heads])),
            spec: *spec,
            gpu,
        })
    }

    fn rule(&self, inputs: DeltaInputs<'_>) -> Result<Rule> {
        let gpu = &self.gpu;
        let spec = &self.spec;
        let rows = inputs.qkv.shape().rows();
        Ok(Rule {
            qkv: gpu.read(inputs.qkv, rows * spec.qkv_width())?,
            projected: gpu.read(inputs.projected, rows * spec.stride)?,
            a_log: gpu.stored(inputs.a_log, spec.value_heads)?,
            dt_bias: gpu.stored(inputs.dt_bias, spec.value_heads)?,
            stride: spec.stride,
            sizes: [spec.key_heads, spec.value_heads, spec.key_size, spec.value_size].map(|size| size as i32),
        })
    }

    fn sequences(&self, qkv: &Tensor, starts: Option<&Tensor>) -> Result<Sequences> {
        let shape = qkv.shape();
        Ok(Sequences {
            starts: document_starts(&self.gpu, starts, shape.rows())?,
            count: shape[0],
            length: shape[1],
        })
    }
}

impl DeltaRuleOp for DeltaRule {
    fn forward(
        &mut self,
        inputs: DeltaInputs<'_>,
        starts: Option<&Tensor>,
        output: &mut Tensor,
    ) -> Result<()> {
        let sequences = self.sequences(inputs.qkv, starts)?;
        let output = self.gpu.write(output, inputs.qkv.shape().rows() * self.spec.value_width())?;
        let (grid, scratch) = self.forward.for_units(sequences.count * self.spec.value_heads)?;
        self.kernels.delta_forward.launch(
            &self.gpu.turn()?,
            grid,
            (self.rule(inputs)?, sequences, scratch, output),
        )
    }

    fn backward(
        &mut self,
        inputs: DeltaInputs<'_>,
        starts: Option<&Tensor>,
        output_grad: &Tensor,
        grads: DeltaGrads<'_>,
    ) -> Result<()> {
        let gpu = &self.gpu;
        let spec = &self.spec;
        let turn = gpu.turn()?;
        let rows = inputs.qkv.shape().rows();
        let sequences = self.sequences(inputs.qkv, starts)?;
        let shares = sequences.count * spec.value_heads;
        let targets = RuleGrads {
            output: gpu.read(output_grad, rows * spec.value_width())?,
            qkv: gpu.write(grads.qkv, rows * spec.qkv_width())?,
            projected: gpu.write(grads.projected, rows * spec.stride)?,
            partials: [fresh(&self.partials[0], shares)?, fresh(&self.partials[1], shares)?],
        };
        let (grid, scratch) = self.backward.for_units(sequences.count * spec.key_heads)?;
        self.kernels.delta_backward.launch(&turn, grid, (self.rule(inputs)?, sequences, targets, scratch))?;

        let mut sums = [PartialSums::default(); 2];
        let mut trained = 0;
        for (partials, grad) in targets.partials.into_iter().zip([grads.a_log, grads.dt_bias]) {
            let Some(grad) = grad else { continue };
            sums[trained] = PartialSums {
                partials: partials.into(),
                grad: gpu.write_as(DType::F32, grad, spec.value_heads)?,
            };
            trained += 1;
        }
        self.epilogue_kernels.add_partials(&turn, &sums[..trained], sequences.count, spec.value_heads)
    }

    fn decode(&mut self, inputs: DeltaInputs<'_>, step: StateView<'_>, output: &mut Tensor) -> Result<()> {
        let gpu = &self.gpu;
        let rows = inputs.qkv.shape().rows();
        let count = step.starts.shape().elements() - 1;
        let runs = Runs { starts: gpu.read_as(DType::I32, step.starts, count + 1)?, count };
        let elements = step.state.shape().rows() * self.spec.state_width();
        let (grid, scratch) = self.forward.for_units(count * self.spec.value_heads)?;
        let arguments = (
            self.rule(inputs)?,
            runs,
            step_rows(gpu, step.positions, rows)?,
            step_rows(gpu, step.sequences, rows)?,
            gpu.write_as(DType::F32, step.state, elements)?,
            scratch,
            gpu.write(output, rows * self.spec.value_width())?,
        );
        self.kernels.delta_decode.launch(&gpu.turn()?, grid, arguments)
    }
}

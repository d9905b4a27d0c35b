//! The gradient norm and the update of all parameters, in three launches. Muon's matrices take more.

use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable};
use mila_core::backend::Workspace;
use mila_core::ops::{OptimizerOp, OptimizerSpec, Rule, Step, Trainable, Trainables};
use mila_core::{DType, Shape, Slot, Tensor};

use super::muon::Muon;
use crate::gpu::{Gpu, fresh};
use crate::kernel::{Grid, In, Out, kernels};
use crate::self_check::Fast;

/// The elements of one block, as in optimizer.cuh.
pub const CHUNK: usize = 16_384;

kernels! {
    struct Kernels in "optimizer.cu" {
        sum_squares(In, usize, Out);
        finish_norm(In, usize, Out);
        adamw(In, usize, In, f32, [f32; 7]);
        sgd(In, usize, In, f32, f32);
    }
}

/// One parameter's row in the table that the multi-tensor kernels read.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ParameterEntry {
    value: Out,
    grad: Out,
    moments: [Out; 2],
    count: usize,
    first_chunk: usize,
    lr: f32,
    weight_decay: f32,
}

pub struct Optimizer {
    gpu: Gpu,
    spec: OptimizerSpec,
    kernels: Kernels,
    /// Written afresh at each step, as tensors may move and rates do change.
    entries: Vec<ParameterEntry>,
    /// The GPU's copy of `entries`.
    table: Slot,
    /// `[chunks]`: sums of squares.
    partials: Slot,
    muon: Option<Muon>,
}

impl Optimizer {
    pub fn new(gpu: Gpu, spec: &OptimizerSpec, _: Shape, workspace: &mut Workspace) -> Result<Self> {
        ensure!(gpu.dtype == DType::F32, "CUDA trains f32 weights, not {}; call `to(DType::F32)`", gpu.dtype);
        Ok(Self {
            kernels: Kernels::load(&gpu, gpu.variant(Fast::Optimizer, &[])?)?,
            entries: Vec::with_capacity(spec.sizes.len()),
            table: workspace
                .scratch(DType::I32, [spec.sizes.len(), size_of::<ParameterEntry>() / size_of::<i32>()]),
            partials: workspace
                .scratch(DType::F32, [spec.sizes.iter().map(|size| size.div_ceil(CHUNK)).sum()]),
            muon: spec.muon.as_ref().map(|rule| Muon::new(&gpu, rule, workspace)).transpose()?,
            spec: spec.clone(),
            gpu,
        })
    }
}

impl OptimizerOp for Optimizer {
    fn step(&mut self, tensors: &mut dyn Trainables, step: Step, norm: &mut Tensor) -> Result<()> {
        let Self { gpu, spec, kernels, entries, table, partials, muon } = &mut *self;
        let mut chunks = 0;
        entries.clear();
        for (index, &count) in spec.sizes.iter().enumerate() {
            let Trainable { value, grad, moments: own, lr, weight_decay } = tensors.get(index)?;
            let needed = if spec.matrices(index).is_some() { 1 } else { 2 };
            ensure!(
                own.len() == needed || matches!(spec.rule, Rule::Sgd { .. }),
                "the rule needs {needed} moments"
            );
            let value = gpu.write(value, count)?;
            let grad = gpu.write(grad, count)?;
            let mut moments = [Out::default(); 2];
            for (address, moment) in moments.iter_mut().zip(own) {
                *address = gpu.write(moment, count)?;
            }
            let lr = lr as f32;
            let weight_decay = weight_decay as f32;
            entries.push(ParameterEntry {
                value,
                grad,
                moments,
                count,
                first_chunk: chunks,
                lr,
                weight_decay,
            });
            chunks += count.div_ceil(CHUNK);
        }
        let turn = gpu.turn()?;
        let bytes = bytemuck::cast_slice(entries);
        let count = entries.len();
        let table = In::from(fresh(table, bytes.len() / size_of::<i32>())?);
        let partials = fresh(partials, chunks)?;
        let norm = gpu.write_as(DType::F64, norm, 1)?;
        let grid = Grid::blocks(chunks, 256);
        let clip = step.clip as f32;
        turn.upload(bytes, table.0)?;
        kernels.sum_squares.launch(&turn, grid, (table, count, partials))?;
        kernels.finish_norm.launch(&turn, Grid::blocks(1, 256), (partials.into(), chunks, norm))?;
        if let Some(muon) = muon {
            muon.update(&turn, table, norm.into(), clip)?;
        }
        match spec.rule {
            Rule::AdamW { betas: [first, second], epsilon } => {
                let first_bias = 1.0 - first.powf(step.number as f64);
                let second_bias = 1.0 - second.powf(step.number as f64);
                let rule = [
                    first,
                    second,
                    1.0 - first,
                    1.0 - second,
                    first_bias.recip(),
                    second_bias.sqrt().recip(),
                    epsilon,
                ];
                kernels.adamw.launch(
                    &turn,
                    grid,
                    (table, count, norm.into(), clip, rule.map(|value| value as f32)),
                )
            }
            Rule::Sgd { momentum } => {
                kernels.sgd.launch(&turn, grid, (table, count, norm.into(), clip, momentum as f32))
            }
        }
    }
}

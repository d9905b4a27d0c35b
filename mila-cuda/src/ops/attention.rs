//! Causal attention with GQA over whole sequences: flash attention where it applies, and plain kernels otherwise.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};
use mila_core::backend::{CacheView, Workspace};
use mila_core::ops::{AttentionOp, AttentionSpec};
use mila_core::{DType, Mode, Shape, Slot, Tensor};

use super::bias_sums::BiasSums;
use super::cached_attention::CachedAttention;
use super::document_starts;
use super::flash::{FlashBackward, FlashForward};
use crate::gpu::{Gpu, fresh, kept};
use crate::kernel::{Grid, In, Out, WARP, kernels};
use crate::self_check::Fast;

/// CUDA's default limit on a block's shared memory.
const SHARED_BYTES: usize = 48 << 10;
/// A window that no sequence is longer than.
const NO_WINDOW: usize = 1 << 30;

kernels! {
    struct Kernels in "attention.cu" {
        attention_forward(In, Out, Out, AttentionShape);
        attention_queries_backward(In, In, In, In, Out, Out, AttentionShape);
        attention_keys_backward(In, In, In, In, Out, AttentionShape);
    }
}

/// `AttentionShape` of attention.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct AttentionShape {
    starts: In,
    pub batch: u32,
    pub sequence: u32,
    pub heads: u32,
    pub kv_heads: u32,
    head_size: u32,
    window: u32,
    scale: f32,
    padding: u32,
}

impl AttentionShape {
    pub fn new(gpu: &Gpu, spec: &AttentionSpec, qkv: Shape, starts: Option<&Tensor>) -> Result<Self> {
        let AttentionSpec { heads, kv_heads, head_size, window, scale, .. } = *spec;
        let starts = document_starts(gpu, starts, qkv.rows())?;
        Ok(Self {
            starts,
            batch: qkv[0] as u32,
            sequence: qkv[1] as u32,
            heads: heads as u32,
            kv_heads: kv_heads as u32,
            head_size: head_size as u32,
            window: window.unwrap_or(NO_WINDOW).min(NO_WINDOW) as u32,
            scale: scale as f32,
            padding: 0,
        })
    }

    pub fn rows(self) -> usize {
        self.batch as usize * self.sequence as usize
    }

    /// The grid of this many warps of attention_warp.cuh.
    pub fn warps(self, warps: usize) -> Grid {
        let each = warp_bytes(self.head_size as usize);
        let together = (SHARED_BYTES / each).min(4);
        Grid::blocks(warps.div_ceil(together), together * WARP).with_shared_bytes(together * each)
    }
}

/// The tensors of a backward pass.
#[derive(Clone, Copy)]
pub struct Backward {
    pub qkv: In,
    pub output: In,
    pub output_grad: In,
    pub log_sums: In,
    pub deltas: Out,
    pub qkv_grad: Out,
}

pub struct Attention {
    gpu: Gpu,
    spec: AttentionSpec,
    flash_forward: Option<FlashForward>,
    flash_backward: Option<FlashBackward>,
    /// Loaded if a pass of this build has no flash kernel.
    plain: Option<Kernels>,
    cached: CachedAttention,
    bias_sums: Option<Arc<BiasSums>>,
    /// `[batch, heads, sequence]`: the log-sum-exp of each query's scores.
    log_sums: Slot,
    /// `[batch, heads, sequence]`: the dot product of each query's output with its gradient.
    deltas: Slot,
}

/// The shared memory that one warp of the plain kernels needs.
fn warp_bytes(head_size: usize) -> usize {
    (2 * head_size + WARP) * size_of::<f32>()
}

impl Attention {
    pub fn new(gpu: Gpu, spec: &AttentionSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        let size = spec.head_size;
        let queries = input.rows().saturating_mul(spec.heads);
        ensure!(
            warp_bytes(size) <= SHARED_BYTES,
            "a head size of {size} is too large for CUDA; use more heads"
        );
        ensure!(
            input.rows() < 1 << 30,
            "{} tokens are too many for one batch; use accumulation",
            input.rows()
        );
        let trains = workspace.mode() == Mode::Training;
        let flash_forward = FlashForward::if_possible(&gpu, spec)?;
        let flash_backward = if trains { FlashBackward::if_possible(&gpu, spec)? } else { None };
        let mut plain = None;
        if flash_forward.is_none() || (trains && flash_backward.is_none()) {
            plain = Some(Kernels::load(&gpu, gpu.variant(Fast::Attention, &[size])?)?);
        }
        let splits = flash_backward
            .as_ref()
            .filter(|_| spec.follows_bias)
            .map(|flash| flash.splits(input[0], input[1]));
        Ok(Self {
            flash_forward,
            flash_backward,
            plain,
            cached: CachedAttention::new(&gpu, spec, queries, workspace)?,
            bias_sums: splits.map(|splits| BiasSums::of(workspace, splits.saturating_mul(spec.qkv_width()))),
            log_sums: workspace.saved(DType::F32, [queries]),
            deltas: workspace.backward_scratch(DType::F32, [queries]),
            spec: *spec,
            gpu,
        })
    }

    fn plain(&self) -> Result<&Kernels> {
        self.plain.as_ref().context("not built for this call; build for training if it is `backward`")
    }
}

impl AttentionOp for Attention {
    fn forward(&mut self, qkv: &Tensor, starts: Option<&Tensor>, output: &mut Tensor) -> Result<()> {
        let Self { gpu, spec, .. } = &*self;
        let shape = AttentionShape::new(gpu, spec, qkv.shape(), starts)?;
        let rows = shape.rows();
        let turn = gpu.turn()?;
        let qkv = gpu.read(qkv, rows * spec.qkv_width())?;
        let output = gpu.write(output, rows * spec.query_width())?;
        let log_sums = fresh(&self.log_sums, rows * spec.heads)?;
        if let Some(flash) = &self.flash_forward {
            return flash.run(&turn, qkv, output, log_sums, shape);
        }
        self.plain()?.attention_forward.launch(
            &turn,
            shape.warps(rows * spec.heads),
            (qkv, output, log_sums, shape),
        )
    }

    fn backward(
        &mut self,
        qkv: &Tensor,
        starts: Option<&Tensor>,
        output: &Tensor,
        output_grad: &Tensor,
        qkv_grad: &mut Tensor,
    ) -> Result<()> {
        let Self { gpu, spec, .. } = &*self;
        let shape = AttentionShape::new(gpu, spec, qkv.shape(), starts)?;
        let rows = shape.rows();
        let turn = self.gpu.turn()?;
        let tensors = Backward {
            qkv: gpu.read(qkv, rows * spec.qkv_width())?,
            output: gpu.read(output, rows * spec.query_width())?,
            output_grad: gpu.read(output_grad, rows * spec.query_width())?,
            log_sums: kept(&self.log_sums, rows * spec.heads)?,
            deltas: fresh(&self.deltas, rows * spec.heads)?,
            qkv_grad: gpu.write(qkv_grad, rows * spec.qkv_width())?,
        };
        if let Some(flash) = &self.flash_backward {
            let splits = flash.splits(shape.batch as usize, shape.sequence as usize);
            let partials =
                self.bias_sums.as_ref().map(|sums| sums.for_kernel(qkv_grad, splits)).transpose()?;
            return flash.run(&turn, tensors, partials.unwrap_or_default(), shape);
        }
        let kernels = self.plain()?;
        let Backward { qkv, output, output_grad, log_sums, deltas, qkv_grad } = tensors;
        let arguments = (qkv, output, output_grad, log_sums, deltas, qkv_grad, shape);
        kernels.attention_queries_backward.launch(&turn, shape.warps(rows * spec.heads), arguments)?;
        let arguments = (qkv, output_grad, log_sums, deltas.into(), qkv_grad, shape);
        kernels.attention_keys_backward.launch(&turn, shape.warps(rows * spec.kv_heads), arguments)
    }

    fn decode(&mut self, qkv: &Tensor, cache: CacheView<'_>, output: &mut Tensor) -> Result<()> {
        self.cached.run(&self.gpu, &self.spec, qkv, cache, output)
    }
}

//! Causal attention with GQA: flash attention where it applies, and plain kernels otherwise.
//!
//! Decoding reads the paged KV cache, and splits each query's keys among several warps, as flash-decoding does.

use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable};
use mila_core::backend::{CacheView, PAGE, Workspace};
use mila_core::ops::{AttentionOp, AttentionSpec};
use mila_core::{DType, Shape, Slot, Tensor};

use super::flash::Flash;
use super::step_rows;
use crate::gpu::{Gpu, Stored, fresh, kept};
use crate::kernel::{Grid, In, Out, WARP, kernels};
use crate::self_check::Fast;

const _: () = assert!(PAGE == 64, "attention.cu has the same constant");
/// CUDA's default limit on a block's shared memory.
const SHARED_BYTES: usize = 48 << 10;
const MAX_SPLITS: usize = 32;

kernels! {
    struct Kernels in "attention.cu" {
        attention_forward(In, Out, Out, AttentionShape);
        attention_queries_backward(In, In, In, In, Out, Out, AttentionShape);
        attention_keys_backward(In, In, In, In, Out, AttentionShape);
        cache_append(In, Cache, AttentionShape);
        attention_decode(In, Cache, Out, Out, i32, AttentionShape);
        attention_combine(In, Out, i32, usize, usize);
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

/// The paged KV cache of one layer: `Cache` of attention.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Cache {
    pool: Stored,
    positions: In,
    sequences: In,
    table: In,
    table_width: usize,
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
    kernels: Kernels,
    flash: Option<Flash>,
    /// The warps that keep the GPU busy. A decoding step with fewer queries splits their keys.
    busy: usize,
    /// `[batch, heads, sequence]`: the log-sum-exp of each query's scores.
    log_sums: Slot,
    /// `[batch, heads, sequence]`: the dot product of each query's output with its gradient.
    deltas: Slot,
    /// `[queries * splits, head size + 2]`: each split's largest score, sum of weights and weighted values.
    partials: Slot,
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
        let busy =
            if gpu.trusted.has(Fast::SplitDecode) { 32 * gpu.context.properties.multiprocessors } else { 0 };
        Ok(Self {
            kernels: Kernels::load(&gpu, gpu.variant(Fast::Attention, &[size]))?,
            flash: Flash::if_possible(&gpu, size)?,
            log_sums: workspace.saved(DType::F32, [queries]),
            deltas: workspace.backward_scratch(DType::F32, [queries]),
            partials: workspace.scratch(DType::F32, [busy.min(queries.saturating_mul(MAX_SPLITS)), size + 2]),
            spec: *spec,
            busy,
            gpu,
        })
    }

    /// The sizes as the kernels take them, and the number of tokens.
    fn shape(&self, qkv: &Tensor, starts: Option<&Tensor>) -> Result<(AttentionShape, usize)> {
        let AttentionSpec { heads, kv_heads, head_size, window, scale } = self.spec;
        let shape = qkv.shape();
        let rows = shape.rows();
        let starts = match starts {
            Some(starts) => self.gpu.read_as(DType::I32, starts, rows)?,
            None => In::default(),
        };
        let shape = AttentionShape {
            starts,
            batch: shape[0] as u32,
            sequence: shape[1] as u32,
            heads: heads as u32,
            kv_heads: kv_heads as u32,
            head_size: head_size as u32,
            window: window.unwrap_or(1 << 30) as u32,
            scale: scale as f32,
            padding: 0,
        };
        Ok((shape, rows))
    }

    fn grid(&self, warps: usize) -> Grid {
        let each = warp_bytes(self.spec.head_size);
        let together = (SHARED_BYTES / each).min(4);
        Grid::blocks(warps.div_ceil(together), together * WARP).with_shared_bytes(together * each)
    }
}

impl AttentionOp for Attention {
    fn forward(&mut self, qkv: &Tensor, starts: Option<&Tensor>, output: &mut Tensor) -> Result<()> {
        let gpu = &self.gpu;
        let spec = &self.spec;
        let (shape, rows) = self.shape(qkv, starts)?;
        let qkv = gpu.read(qkv, rows * spec.qkv_width())?;
        let output = gpu.write(output, rows * spec.query_width())?;
        let log_sums = fresh(&self.log_sums, rows * spec.heads)?;
        match &self.flash {
            Some(flash) => flash.forward(&gpu.turn()?, qkv, output, log_sums, shape),
            None => {
                let arguments = (qkv, output, log_sums, shape);
                self.kernels.attention_forward.launch(&gpu.turn()?, self.grid(rows * spec.heads), arguments)
            }
        }
    }

    fn backward(
        &mut self,
        qkv: &Tensor,
        starts: Option<&Tensor>,
        output: &Tensor,
        output_grad: &Tensor,
        qkv_grad: &mut Tensor,
    ) -> Result<()> {
        let gpu = &self.gpu;
        let spec = &self.spec;
        let (shape, rows) = self.shape(qkv, starts)?;
        let turn = self.gpu.turn()?;
        let tensors = Backward {
            qkv: gpu.read(qkv, rows * spec.qkv_width())?,
            output: gpu.read(output, rows * spec.query_width())?,
            output_grad: gpu.read(output_grad, rows * spec.query_width())?,
            log_sums: kept(&self.log_sums, rows * spec.heads)?,
            deltas: fresh(&self.deltas, rows * spec.heads)?,
            qkv_grad: gpu.write(qkv_grad, rows * spec.qkv_width())?,
        };
        if let Some(flash) = &self.flash {
            return flash.backward(&turn, tensors, shape);
        }
        let Backward { qkv, output, output_grad, log_sums, deltas, qkv_grad } = tensors;
        let arguments = (qkv, output, output_grad, log_sums, deltas, qkv_grad, shape);
        self.kernels.attention_queries_backward.launch(&turn, self.grid(rows * spec.heads), arguments)?;
        let arguments = (qkv, output_grad, log_sums, deltas.into(), qkv_grad, shape);
        self.kernels.attention_keys_backward.launch(&turn, self.grid(rows * spec.kv_heads), arguments)
    }

    fn decode(&mut self, qkv: &Tensor, cache: CacheView<'_>, output: &mut Tensor) -> Result<()> {
        let Self { gpu, spec, kernels, .. } = &*self;
        let (shape, rows) = self.shape(qkv, None)?;
        let turn = self.gpu.turn()?;
        let qkv = gpu.read(qkv, rows * spec.qkv_width())?;
        let output = gpu.write(output, rows * spec.query_width())?;
        let token = 2 * spec.key_width();
        let pages = cache.pool.shape().rows();
        // The kernels write to the pool, so it must not be a shared snapshot.
        cache.pool.output_address()?;
        let cache = Cache {
            pool: gpu.stored(&*cache.pool, pages * PAGE * token)?,
            positions: step_rows(gpu, cache.positions, rows)?,
            sequences: step_rows(gpu, cache.sequences, rows)?,
            table: gpu.read_as(DType::I32, cache.table, cache.table.shape().elements())?,
            table_width: cache.table.shape().width(),
        };
        kernels.cache_append.launch(
            &turn,
            Grid::threads(rows * token / kernels.lanes),
            (qkv, cache, shape),
        )?;

        let queries = rows * spec.heads;
        let splits = (self.busy / queries).min(cache.table_width * PAGE / WARP).clamp(1, MAX_SPLITS);
        let partials = if splits > 1 {
            fresh(&self.partials, queries * splits * (spec.head_size + 2))?
        } else {
            Out::default()
        };
        let arguments = (qkv, cache, output, partials, splits as i32, shape);
        kernels.attention_decode.launch(&turn, self.grid(queries * splits), arguments)?;
        if splits > 1 {
            let arguments = (partials.into(), output, splits as i32, queries, spec.head_size);
            kernels.attention_combine.launch(&turn, Grid::threads(queries * spec.head_size), arguments)?;
        }
        Ok(())
    }
}

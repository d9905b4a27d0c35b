//! Flash attention on tensor cores, after Dao, 2023, "FlashAttention-2" (arXiv:2307.08691).

use anyhow::Result;
use mila_core::ops::AttentionSpec;

use super::Runs;
use super::attention::{AttentionShape, Backward};
use super::cached_attention::Cache;
use crate::compile::{FLASH_HEADS, Variant};
use crate::context::Turn;
use crate::gpu::Gpu;
use crate::kernel::{Grid, In, Out, WARP, kernels};
use crate::self_check::Fast;

const WARPS: usize = 4;

kernels! {
    struct ForwardKernels in "flash_forward.cu" {
        flash_forward(In, Out, Out, AttentionShape);
    }
}

kernels! {
    struct PrefillKernels in "flash_prefill.cu" {
        flash_prefill(In, Cache, Runs, Out, AttentionShape);
    }
}

kernels! {
    struct BackwardKernels in "flash_backward.cu" {
        flash_queries_backward(In, In, In, In, Out, Out, Out, AttentionShape);
        flash_keys_backward(In, In, In, In, Out, Out, AttentionShape);
    }
}

/// What one thread block works on. The kernels' files have the same sizes.
#[derive(Clone, Copy)]
struct Tile {
    tokens: usize,
    shared_bytes: usize,
}

impl Tile {
    /// Each warp owns `rows` tokens of `owned` matrices, and two of `step` tokens pass through two buffers each.
    fn new(head: usize, rows: usize, owned: usize, step: usize) -> Self {
        Self { tokens: WARPS * rows, shared_bytes: (owned * WARPS * rows + 4 * step) * (2 * head + 16) }
    }

    fn forward(head: usize) -> Self {
        Self::new(head, if head <= 128 { 32 } else { 16 }, 1, if head <= 64 { 64 } else { 32 })
    }

    fn backward(head: usize) -> Self {
        match head {
            ..=64 => Self::new(head, 32, 2, 64),
            65..=128 => Self::new(head, 16, 2, 32),
            _ => Self::new(head, 16, 2, 16),
        }
    }

    /// The tiles of one head in all sequences.
    fn count(self, batch: usize, sequence: usize) -> usize {
        batch.saturating_mul(sequence.div_ceil(self.tokens))
    }

    fn grid(self, shape: AttentionShape, heads: u32, parts: usize) -> Grid {
        let blocks = self.count(shape.batch as usize, shape.sequence as usize) * heads as usize;
        Grid::new([blocks, parts, 1], WARPS * WARP).with_shared_bytes(self.shared_bytes)
    }
}

/// The size that heads are padded to, if flash attention serves them and `kernel` has passed its check at their size.
fn padded_head(gpu: &Gpu, spec: &AttentionSpec, kernel: fn(usize) -> Fast) -> Result<Option<usize>> {
    // Offsets within a tile have 32 bits.
    let fits = gpu.has_tensor_cores() && spec.head_size.is_multiple_of(8) && spec.qkv_width() < 1 << 22;
    match FLASH_HEADS.into_iter().find(|&padded| fits && spec.head_size <= padded) {
        Some(padded) if gpu.trusts(kernel(spec.head_size))? => Ok(Some(padded)),
        _ => Ok(None),
    }
}

pub struct FlashForward(ForwardKernels, Tile);

impl FlashForward {
    pub fn if_possible(gpu: &Gpu, spec: &AttentionSpec) -> Result<Option<Self>> {
        let Some(head) = padded_head(gpu, spec, Fast::FlashAttention)? else { return Ok(None) };
        let kernels = ForwardKernels::load(gpu, Variant::Head(head))?;
        let tile = Tile::forward(head);
        kernels.flash_forward.allow_shared(gpu.loading()?.as_ref(), tile.shared_bytes)?;
        Ok(Some(Self(kernels, tile)))
    }

    pub fn run(
        &self,
        turn: &Turn<'_>,
        qkv: In,
        output: Out,
        log_sums: Out,
        shape: AttentionShape,
    ) -> Result<()> {
        let Self(kernels, tile) = self;
        kernels.flash_forward.launch(turn, tile.grid(shape, shape.heads, 1), (qkv, output, log_sums, shape))
    }
}

pub struct FlashPrefill(PrefillKernels, Tile);

impl FlashPrefill {
    pub fn if_possible(gpu: &Gpu, spec: &AttentionSpec) -> Result<Option<Self>> {
        let Some(head) = padded_head(gpu, spec, Fast::FlashPrefill)? else { return Ok(None) };
        let kernels = PrefillKernels::load(gpu, Variant::Head(head))?;
        let tile = Tile::forward(head);
        kernels.flash_prefill.allow_shared(gpu.loading()?.as_ref(), tile.shared_bytes)?;
        Ok(Some(Self(kernels, tile)))
    }

    /// `runs` are the rows of each sequence, whose keys and values are in the cache already.
    pub(super) fn run(
        &self,
        turn: &Turn<'_>,
        qkv: In,
        cache: Cache,
        runs: Runs,
        output: Out,
        shape: AttentionShape,
    ) -> Result<()> {
        let Self(kernels, tile) = self;
        let blocks = runs.tiles(shape.rows(), tile.tokens) * shape.heads as usize;
        let grid = Grid::blocks(blocks, WARPS * WARP).with_shared_bytes(tile.shared_bytes);
        kernels.flash_prefill.launch(turn, grid, (qkv, cache, runs, output, shape))
    }
}

pub struct FlashBackward {
    kernels: BackwardKernels,
    tile: Tile,
    /// The blocks that share the columns of a key.
    parts: usize,
}

impl FlashBackward {
    pub fn if_possible(gpu: &Gpu, spec: &AttentionSpec) -> Result<Option<Self>> {
        let Some(head) = padded_head(gpu, spec, Fast::FlashBackward)? else { return Ok(None) };
        let kernels = BackwardKernels::load(gpu, Variant::Head(head))?;
        let tile = Tile::backward(head);
        let turn = gpu.loading()?;
        kernels.flash_queries_backward.allow_shared(turn.as_ref(), tile.shared_bytes)?;
        kernels.flash_keys_backward.allow_shared(turn.as_ref(), tile.shared_bytes)?;
        Ok(Some(Self { kernels, tile, parts: head.div_ceil(128) }))
    }

    /// The rows of partial column sums that it leaves: one for each warp's tokens.
    pub fn splits(&self, batch: usize, sequence: usize) -> usize {
        self.tile.count(batch, sequence).saturating_mul(WARPS)
    }

    /// Unless it is null, `partials` gets the partial column sums of `qkv_grad`.
    pub fn run(
        &self,
        turn: &Turn<'_>,
        tensors: Backward,
        partials: Out,
        shape: AttentionShape,
    ) -> Result<()> {
        let Self { kernels, tile, parts } = self;
        let Backward { qkv, output, output_grad, log_sums, deltas, qkv_grad } = tensors;
        let arguments = (qkv, output, output_grad, log_sums, deltas, qkv_grad, partials, shape);
        kernels.flash_queries_backward.launch(turn, tile.grid(shape, shape.heads, 1), arguments)?;
        let arguments = (qkv, output_grad, log_sums, deltas.into(), qkv_grad, partials, shape);
        kernels.flash_keys_backward.launch(turn, tile.grid(shape, shape.kv_heads, *parts), arguments)
    }
}

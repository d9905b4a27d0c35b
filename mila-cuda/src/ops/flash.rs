//! Flash attention on tensor cores, after Dao, 2023, "FlashAttention-2" (arXiv:2307.08691).
//!
//! The grids and the sizes of shared memory here must match the comments above the kernels.

use anyhow::Result;
use mila_core::DType;

use super::attention::{AttentionShape, Backward};
use crate::compile::{FLASH_HEADS, Variant};
use crate::context::Turn;
use crate::gpu::Gpu;
use crate::kernel::{Grid, In, Out, kernels};
use crate::self_check::Fast;

kernels! {
    struct Forward in "flash_forward.cu" {
        flash_forward(In, Out, Out, AttentionShape);
    }
}

kernels! {
    struct Gradients in "flash_backward.cu" {
        flash_queries_backward(In, In, In, In, Out, Out, AttentionShape);
        flash_keys_backward(In, In, In, In, Out, AttentionShape);
    }
}

/// What one thread block works on.
#[derive(Clone, Copy)]
struct Tile {
    tokens: usize,
    shared_bytes: usize,
}

/// The tile of each of the three kernels.
#[derive(Clone, Copy)]
struct Tiles {
    forward: Tile,
    queries_backward: Tile,
    keys_backward: Tile,
}

/// One entry for each of `FLASH_HEADS`.
const TILES: [Tiles; 2] = [
    Tiles {
        forward: Tile { tokens: 128, shared_bytes: 55_296 },
        queries_backward: Tile { tokens: 128, shared_bytes: 73_728 },
        keys_backward: Tile { tokens: 128, shared_bytes: 74_752 },
    },
    Tiles {
        forward: Tile { tokens: 128, shared_bytes: 69_632 },
        queries_backward: Tile { tokens: 64, shared_bytes: 69_632 },
        keys_backward: Tile { tokens: 64, shared_bytes: 70_144 },
    },
];

impl Tile {
    fn grid(self, shape: AttentionShape, heads: u32) -> Grid {
        let blocks = shape.batch as usize * heads as usize * (shape.sequence as usize).div_ceil(self.tokens);
        Grid::blocks(blocks, 128).with_shared_bytes(self.shared_bytes)
    }
}

pub struct Flash {
    forward: Forward,
    gradients: Gradients,
    tiles: Tiles,
}

impl Flash {
    pub fn if_possible(gpu: &Gpu, head_size: usize) -> Result<Option<Self>> {
        let usable = gpu.dtype == DType::BF16 && gpu.trusted.has(Fast::FlashAttention);
        let Some(index) = FLASH_HEADS.iter().position(|&size| usable && size == head_size) else {
            return Ok(None);
        };
        let variant = Variant::Head(head_size);
        let tiles = TILES[index];
        let turn = gpu.loading()?;
        let forward = Forward::load(gpu, variant)?;
        let gradients = Gradients::load(gpu, variant)?;
        forward.flash_forward.allow_shared(turn.as_ref(), tiles.forward.shared_bytes)?;
        gradients.flash_queries_backward.allow_shared(turn.as_ref(), tiles.queries_backward.shared_bytes)?;
        gradients.flash_keys_backward.allow_shared(turn.as_ref(), tiles.keys_backward.shared_bytes)?;
        Ok(Some(Self { forward, gradients, tiles }))
    }

    pub fn forward(
        &self,
        turn: &Turn<'_>,
        qkv: In,
        output: Out,
        log_sums: Out,
        shape: AttentionShape,
    ) -> Result<()> {
        let arguments = (qkv, output, log_sums, shape);
        self.forward.flash_forward.launch(turn, self.tiles.forward.grid(shape, shape.heads), arguments)
    }

    pub fn backward(&self, turn: &Turn<'_>, tensors: Backward, shape: AttentionShape) -> Result<()> {
        let Backward { qkv, output, output_grad, log_sums, deltas, qkv_grad } = tensors;
        let arguments = (qkv, output, output_grad, log_sums, deltas, qkv_grad, shape);
        self.gradients.flash_queries_backward.launch(
            turn,
            self.tiles.queries_backward.grid(shape, shape.heads),
            arguments,
        )?;
        let arguments = (qkv, output_grad, log_sums, deltas.into(), qkv_grad, shape);
        self.gradients.flash_keys_backward.launch(
            turn,
            self.tiles.keys_backward.grid(shape, shape.kv_heads),
            arguments,
        )
    }
}

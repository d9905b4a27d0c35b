//! Flash attention on tensor cores. Each launch's shape is stated above its kernel.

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

/// The tokens that a block owns, and its bytes of shared memory.
#[derive(Clone, Copy)]
struct Tile(usize, usize);

/// For each of `FLASH_HEADS`: of the forward pass, the queries' gradient, and the keys' and values'.
const TILES: [[Tile; 3]; 2] = [
    [Tile(128, 55_296), Tile(128, 73_728), Tile(128, 74_752)],
    [Tile(128, 69_632), Tile(64, 69_632), Tile(64, 70_144)],
];

impl Tile {
    fn grid(self, shape: AttentionShape, heads: u32) -> Grid {
        let blocks = shape.batch as usize * heads as usize * (shape.sequence as usize).div_ceil(self.0);
        Grid::blocks(blocks, 128).with_shared_bytes(self.1)
    }
}

pub struct Flash {
    forward: Forward,
    gradients: Gradients,
    tiles: [Tile; 3],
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
        forward.flash_forward.allow_shared(turn.as_ref(), tiles[0].1)?;
        gradients.flash_queries_backward.allow_shared(turn.as_ref(), tiles[1].1)?;
        gradients.flash_keys_backward.allow_shared(turn.as_ref(), tiles[2].1)?;
        Ok(Some(Self { forward, gradients, tiles }))
    }

    pub fn forward(
        &self,
        turn: &Turn<'_>,
        arguments @ (.., shape): (In, Out, Out, AttentionShape),
    ) -> Result<()> {
        self.forward.flash_forward.launch(turn, self.tiles[0].grid(shape, shape.heads), arguments)
    }

    pub fn backward(&self, turn: &Turn<'_>, tensors: Backward, shape: AttentionShape) -> Result<()> {
        let Backward { qkv, output, output_grad, log_sums, deltas, qkv_grad } = tensors;
        let arguments = (qkv, output, output_grad, log_sums, deltas, qkv_grad, shape);
        self.gradients.flash_queries_backward.launch(
            turn,
            self.tiles[1].grid(shape, shape.heads),
            arguments,
        )?;
        let arguments = (qkv, output_grad, log_sums, deltas.into(), qkv_grad, shape);
        self.gradients.flash_keys_backward.launch(turn, self.tiles[2].grid(shape, shape.kv_heads), arguments)
    }
}

//! Token embeddings and learned position embeddings.

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{EmbeddingOp, EmbeddingSpec, Positions, check_ids, check_position};
use mila_core::{DType, Shape, Tensor, Weights};

use super::{AnyWeights, RowPositions};
use crate::gpu::Gpu;
use crate::kernel::{Grid, In, Out, WARP, kernels};
use crate::self_check::Fast;

kernels! {
    struct Kernels in "embedding.cu" {
        embedding_forward(In, AnyWeights, AnyWeights, RowPositions, Out, usize, [usize; 3]);
        tokens_backward(In, In, Out, usize, usize, i32, [usize; 3]);
        positions_backward(In, Out, usize, usize, usize);
    }
}

pub struct Embedding {
    gpu: Gpu,
    spec: EmbeddingSpec,
    kernels: Kernels,
}

impl Embedding {
    pub fn new(gpu: Gpu, spec: &EmbeddingSpec, _: Shape, _: &mut Workspace) -> Result<Self> {
        Ok(Self {
            kernels: Kernels::load(&gpu, gpu.variant(Fast::Embedding, &[spec.width]))?,
            spec: spec.clone(),
            gpu,
        })
    }

    fn ids(&self, ids: &Tensor, vocab: usize) -> Result<In> {
        check_ids(ids.bounds().into_iter().flatten(), vocab)?;
        self.gpu.read_as(DType::I32, ids, ids.shape().elements())
    }

    /// The checked positions, and the number of rows in the position table.
    fn positions(&self, positions: Positions<'_>, ids: &Tensor) -> Result<(RowPositions, usize)> {
        let (positions, last) = RowPositions::new(&self.gpu, positions, ids)?;
        let context = self.spec.context.unwrap_or(0);
        check_position(last, context)?;
        Ok((positions, context))
    }

    /// Adds each of the `rows` of `grad` to the row of `table` that `indices` names, unless that is `skipped`.
    fn scatter(
        &self,
        grad: In,
        indices: In,
        rows: usize,
        skipped: Option<usize>,
        table: &mut Tensor,
    ) -> Result<()> {
        let height = table.shape().rows();
        let width = self.spec.width;
        // Each table row is owned by one warp. Every owner reads all the indices, so there are only as many owners
        // as it takes to fill the GPU.
        let owners = rows.div_ceil(16).min(height).min(1024).next_power_of_two();
        let table = self.gpu.write_as(DType::F32, table, height * width)?;
        let skipped = skipped.map_or(-1, |index| index as i32);
        self.kernels.tokens_backward.launch(
            &self.gpu.turn()?,
            Grid::warps(owners * (width / self.kernels.lanes).div_ceil(WARP)),
            (indices, grad, table, rows, owners, skipped, [height, 0, width]),
        )
    }
}

impl EmbeddingOp for Embedding {
    fn forward(
        &mut self,
        ids: &Tensor,
        tokens: &Weights,
        position_table: Option<(&Weights, Positions<'_>)>,
        output: &mut Tensor,
    ) -> Result<()> {
        let gpu = &self.gpu;
        let width = self.spec.width;
        let rows = ids.shape().elements();
        let vocab = AnyWeights::height(tokens)?;
        let (position_table, positions, context) = match position_table {
            Some((table, positions)) => {
                let (positions, context) = self.positions(positions, ids)?;
                (AnyWeights::new(gpu, table, context, width)?, positions, context)
            }
            None => (AnyWeights::default(), RowPositions::default(), 0),
        };
        let ids = self.ids(ids, vocab)?;
        let tokens = AnyWeights::new(gpu, tokens, vocab, width)?;
        let output = gpu.write(output, rows * width)?;
        let arguments = (ids, tokens, position_table, positions, output, rows, [vocab, context, width]);
        self.kernels.embedding_forward.launch(
            &gpu.turn()?,
            Grid::threads(rows * width / self.kernels.lanes),
            arguments,
        )
    }

    fn backward(
        &mut self,
        ids: &Tensor,
        positions: Option<&Tensor>,
        output_grad: &Tensor,
        tokens_grad: Option<&mut Tensor>,
        position_table_grad: Option<&mut Tensor>,
    ) -> Result<()> {
        let rows = ids.shape().elements();
        let width = self.spec.width;
        let checked = tokens_grad.as_ref().map(|table| self.ids(ids, table.shape().rows())).transpose()?;
        let grad = self.gpu.read(output_grad, rows * width)?;
        match (position_table_grad, positions) {
            (Some(table), Some(positions)) => {
                let (positions, _) = self.positions(Positions::Rows(positions), ids)?;
                self.scatter(grad, positions.rows, rows, None, table)?;
            }
            (Some(table), None) => {
                let (RowPositions { sequence, .. }, context) = self.positions(Positions::From(0), ids)?;
                let table = self.gpu.write_as(DType::F32, table, context * width)?;
                self.kernels.positions_backward.launch(
                    &self.gpu.turn()?,
                    Grid::threads(sequence * width / self.kernels.lanes),
                    (grad, table, rows / sequence, sequence, width),
                )?;
            }
            (None, _) => {}
        }
        if let Some((table, ids)) = tokens_grad.zip(checked) {
            self.scatter(grad, ids, rows, self.spec.padding, table)?;
        }
        Ok(())
    }
}

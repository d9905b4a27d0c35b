//! Token embeddings and learned position embeddings.

use anyhow::{Result, ensure};
use mila_core::backend::Workspace;
use mila_core::ops::{EmbeddingOp, EmbeddingSpec, Positions, check_ids, check_position};
use mila_core::{DType, Shape, Slot, Tensor, Weights};

use super::{AnyWeights, RowPositions};
use crate::gpu::{Gpu, fresh};
use crate::kernel::{Grid, In, Out, WARP, kernels};
use crate::self_check::Fast;

/// The rows that one block sorts, and the sorted runs that one launch merges, as in embedding.cu.
const SORTED_CHUNK: usize = 1024;
const MERGED: usize = 32;

kernels! {
    struct Kernels in "embedding.cu" {
        embedding_forward(In, AnyWeights, AnyWeights, RowPositions, Out, usize, [usize; 3]);
        sort_ids(In, Out, i32, i32, i32);
        merge_ids(In, Out, i32, usize);
        sum_pieces(In, In, Out, Out, i32, usize);
        add_carries(In, In, Out, i32, usize);
        positions_backward(In, Out, usize, usize, usize);
    }
}

pub struct Embedding {
    gpu: Gpu,
    spec: EmbeddingSpec,
    kernels: Kernels,
    /// `[rows]` of 8 bytes: the rows' sort keys, before and after a merge.
    keys: [Slot; 2],
    /// `[pieces, width]`: what each piece of the sorted rows adds to an id that began in an earlier one.
    carries: Slot,
}

impl Embedding {
    pub fn new(gpu: Gpu, spec: &EmbeddingSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        let rows = input.elements();
        ensure!(rows < 1 << 30, "{rows} tokens are too many for one batch; use accumulation");
        Ok(Self {
            keys: [(); 2].map(|()| workspace.backward_scratch(DType::F64, [rows])),
            carries: workspace.backward_scratch(DType::F32, [rows.div_ceil(WARP), spec.width]),
            kernels: Kernels::load(&gpu, gpu.variant(Fast::Embedding, &[spec.width])?)?,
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
        let kernels = &self.kernels;
        let turn = self.gpu.turn()?;
        let table = self.gpu.write_as(DType::F32, table, height * width)?;
        let skipped = skipped.map_or(-1, |index| index as i32);
        let count = rows as i32;
        let mut sorted = fresh(&self.keys[0], rows)?;
        let mut spare = fresh(&self.keys[1], rows)?;
        let grid = Grid::blocks(rows.div_ceil(SORTED_CHUNK), rows.next_multiple_of(WARP).min(SORTED_CHUNK));
        kernels.sort_ids.launch(
            &turn,
            grid,
            (indices, sorted, count, height.min(i32::MAX as usize) as i32, skipped),
        )?;
        let mut run = SORTED_CHUNK;
        while run < rows {
            kernels.merge_ids.launch(&turn, Grid::threads(rows), (sorted.into(), spare, count, run))?;
            std::mem::swap(&mut sorted, &mut spare);
            run *= MERGED;
        }
        let pieces = rows.div_ceil(WARP);
        let carries = fresh(&self.carries, pieces * width)?;
        let grid = Grid::warps(pieces * (width / kernels.lanes).div_ceil(WARP));
        kernels.sum_pieces.launch(&turn, grid, (sorted.into(), grad, table, carries, count, width))?;
        kernels.add_carries.launch(&turn, grid, (sorted.into(), carries.into(), table, count, width))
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

//! Token and position tables.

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
        places_backward(In, Out, usize, usize, usize);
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

    /// The positions, and the height of their table.
    fn positions(&self, positions: Positions<'_>, ids: &Tensor) -> Result<(RowPositions, usize)> {
        let ((positions, last), context) =
            (RowPositions::new(&self.gpu, positions, ids)?, self.spec.context.unwrap_or(0));
        check_position(last, context)?;
        Ok((positions, context))
    }
}

impl EmbeddingOp for Embedding {
    fn forward(
        &mut self,
        ids: &Tensor,
        tokens: &Weights,
        places: Option<(&Weights, Positions<'_>)>,
        output: &mut Tensor,
    ) -> Result<()> {
        let (gpu, width) = (&self.gpu, self.spec.width);
        let (rows, vocab) = (ids.shape().elements(), AnyWeights::height(tokens)?);
        let (positions, context) =
            places.map(|places| self.positions(places.1, ids)).transpose()?.unwrap_or_default();
        let places = places
            .map_or(Ok(AnyWeights::default()), |places| AnyWeights::new(gpu, places.0, context, width))?;
        let (ids, tokens, output) = (
            self.ids(ids, vocab)?,
            AnyWeights::new(gpu, tokens, vocab, width)?,
            gpu.write(output, rows * width)?,
        );
        let arguments = (ids, tokens, places, positions, output, rows, [vocab, context, width]);
        self.kernels.embedding_forward.launch(
            &gpu.turn()?,
            Grid::threads(rows * width / self.kernels.lanes),
            arguments,
        )
    }

    fn backward(
        &mut self,
        ids: &Tensor,
        output_grad: &Tensor,
        tokens_grad: Option<&mut Tensor>,
        places_grad: Option<&mut Tensor>,
    ) -> Result<()> {
        let (Self { gpu, spec, kernels }, turn) = (&*self, self.gpu.turn()?);
        let (rows, width) = (ids.shape().elements(), spec.width);
        let checked = tokens_grad.as_ref().map(|table| self.ids(ids, table.shape().rows())).transpose()?;
        let grad = gpu.read(output_grad, rows * width)?;
        if let Some(table) = places_grad {
            let (RowPositions { sequence, .. }, context) = self.positions(Positions::From(0), ids)?;
            let arguments =
                (grad, gpu.write_as(DType::F32, table, context * width)?, rows / sequence, sequence, width);
            kernels.places_backward.launch(
                &turn,
                Grid::threads(sequence * width / kernels.lanes),
                arguments,
            )?;
        }
        let Some((tokens_grad, checked)) = tokens_grad.zip(checked) else { return Ok(()) };
        let vocab = tokens_grad.shape().rows();
        // Every owner reads all the ids, so there are only as many as it takes to fill the card.
        let owners = rows.div_ceil(16).min(vocab).min(1024).next_power_of_two();
        let (table, padding) =
            (gpu.write_as(DType::F32, tokens_grad, vocab * width)?, spec.padding.map_or(-1, |id| id as i32));
        let grid = Grid::warps(owners * (width / kernels.lanes).div_ceil(WARP));
        kernels.tokens_backward.launch(
            &turn,
            grid,
            (checked, grad, table, rows, owners, padding, [vocab, 0, width]),
        )
    }
}

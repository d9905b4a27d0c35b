//! Float weights that do not change, prepacked as panels of B.

use std::ops::Range;

use anyhow::{Result, ensure};
use half::{bf16, f16};
use mila_core::{DType, Device, Element, Packed, Shape, Tensor, with_element};

use super::prefetch::Region;
use crate::matrix::{MatrixMut, piece};
use crate::pool::Pool;
use crate::simd::{Simd, math};
use crate::slab::Piece;

/// `[.., outputs, inputs]` stored as `[matrices, panels, inputs, NR]`, in its own dtype. A GEMV then reads the
/// weights once, in order. The last panel is padded with zeros.
pub struct PackedMatrices {
    values: Piece,
    dtype: DType,
    device: Device,
    shape: Shape,
    outputs: usize,
    /// The NR that the weights were packed for.
    panel: usize,
}

impl PackedMatrices {
    pub fn new(dense: &Tensor, panel: usize, pool: &Pool) -> Result<Self> {
        let shape = dense.shape();
        ensure!(shape.len() >= 2 && shape.elements() > 0, "only matrices can be packed, got {shape}");
        let outputs = shape[shape.len() - 2];
        let inputs = shape.width();
        let matrices = shape.rows() / outputs;
        let panels = outputs.div_ceil(panel);
        let mut values = Piece::new(matrices * panels * inputs * panel * dense.dtype().bytes())?;
        with_element!(dense.dtype(), W => {
            let from = dense.as_slice::<W>()?;
            let to = MatrixMut::<W>::new(values.as_mut_slice(), matrices * panels, inputs * panel);
            pool.run(to.rows(), &|index, _| {
                let first = index / panels * outputs;
                let rows = piece(index % panels, panel, outputs);
                // SAFETY: each task has its own row.
                let to = unsafe { to.claim(index..index + 1, 0..to.cols()) }.into_row(0);
                interleave(&from[(first + rows.start) * inputs..(first + rows.end) * inputs], inputs, to);
            });
        });
        Ok(Self { values, dtype: dense.dtype(), device: dense.device().clone(), shape, outputs, panel })
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn panel(&self) -> usize {
        self.panel
    }

    /// The weights from row `input` of the panel that holds `output` of `matrix`, to the end of the stack.
    pub(super) fn tail<W: Element>(&self, matrix: usize, output: usize, input: usize) -> &[W] {
        let panel = matrix * self.outputs.div_ceil(self.panel) + output / self.panel;
        assert!(W::DTYPE == self.dtype);
        &self.values.as_slice()[(panel * self.shape.width() + input) * self.panel..]
    }

    /// The memory of a block of one matrix.
    pub(super) fn region(&self, matrix: usize, outputs: &Range<usize>, inputs: &Range<usize>) -> Region {
        let row = self.panel * self.dtype.bytes();
        let first = matrix * self.outputs.div_ceil(self.panel) + outputs.start / self.panel;
        let start = &self.values.as_slice::<u8>()[(first * self.shape.width() + inputs.start) * row];
        Region::new(start, outputs.len().div_ceil(self.panel), inputs.len() * row, self.shape.width() * row)
    }

    /// Writes `[inputs, NR]` of the panel that holds `output`, in the arithmetic's type.
    pub(super) fn widen<S: Simd>(
        &self,
        s: S,
        matrix: usize,
        output: usize,
        inputs: &Range<usize>,
        to: &mut [S::T],
    ) {
        let to = &mut to[..inputs.len() * S::NR];
        match self.dtype {
            DType::BF16 => math::widen::<S, bf16>(s, self.tail(matrix, output, inputs.start), to),
            DType::F16 => math::widen::<S, f16>(s, self.tail(matrix, output, inputs.start), to),
            _ => to.copy_from_slice(&self.tail(matrix, output, inputs.start)[..to.len()]),
        }
    }

    /// One row of the dense form, counted through all matrices.
    pub fn row<W: Element>(&self, row: usize) -> impl Iterator<Item = W> {
        let matrix = row / self.outputs;
        let output = row % self.outputs;
        self.tail(matrix, output, 0)[output % self.panel..]
            .iter()
            .copied()
            .step_by(self.panel)
            .take(self.shape.width())
    }
}

/// Writes `[rows, inputs]` as `[inputs, NR]`, in blocks that stay in L1.
fn interleave<W: Element>(rows: &[W], inputs: usize, to: &mut [W]) {
    const BLOCK: usize = 32;
    let panel = to.len() / inputs;
    for (block, to) in to.chunks_mut(BLOCK * panel).enumerate() {
        for (lane, row) in rows.chunks_exact(inputs).enumerate() {
            for (to, &value) in to.chunks_exact_mut(panel).zip(&row[block * BLOCK..]) {
                to[lane] = value;
            }
        }
    }
}

impl Packed for PackedMatrices {
    fn unpack(&self) -> Result<Tensor> {
        let mut dense = Tensor::zeros(self.shape, self.dtype(), &self.device)?;
        with_element!(self.dtype(), W => {
            for (row, to) in dense.as_mut_slice::<W>()?.chunks_exact_mut(self.shape.width()).enumerate() {
                for (to, value) in to.iter_mut().zip(self.row(row)) { *to = value; }
            }
        });
        Ok(dense)
    }

    fn bytes(&self) -> usize {
        self.values.bytes()
    }
}

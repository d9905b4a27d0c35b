//! The factorization `H = L * D * L^T`, blocked so that most of its work is GEMM.

use crate::engine::{Engine, RowBlocks};
use crate::gemm::Gemm;
use crate::matrix::{Matrix, MatrixMut, pieces};
use crate::simd::{Simd, math};

const PANEL: usize = 64;
/// A pivot is at least this share of its diagonal entry. Below that, f32 has cancelled all its digits.
const LEAST_PIVOT: f32 = 1e-5;

/// Overwrites the lower triangle of the symmetric `[size, size]` matrix with that of the unit triangular L, and returns D.
pub fn factorize<S: Simd<T = f32>>(engine: &Engine<S>, matrix: &mut [f32], size: usize) -> Vec<f32> {
    let s = engine.simd;
    let mut pivots = Vec::from_iter((0..size).map(|at| LEAST_PIVOT * matrix[at * size + at]));
    // `-L * D` of a panel's rows, left of the panel and within it.
    let mut before = vec![0.0; PANEL * size];
    let mut within = [[0.0; PANEL]; PANEL];
    for panel in pieces(0..size, PANEL) {
        let done = panel.start;
        for (row, scaled) in panel.clone().zip(before.chunks_exact_mut(size)) {
            for (col, scaled) in scaled[..done].iter_mut().enumerate() {
                *scaled = -matrix[row * size + col] * pivots[col];
            }
        }
        let below = MatrixMut::new(&mut matrix[done * size..], size - done, size);
        let (left, right) = below.split_columns(done);
        let (mut own, _) = right.split_columns(panel.len());
        let scaled = Matrix::strided(&before, panel.len(), done, size);
        engine.gemm(Gemm::dense(left.view(), scaled.transposed(), true), own.reborrow(), None);

        let pivots = &mut pivots[panel.clone()];
        for index in 0..panel.len() {
            let row = own.row(index);
            for col in 0..index {
                within[index][col] = -(row[col] + math::dot(s, &row[..col], &within[col][..col]));
                row[col] = -within[index][col] / pivots[col];
            }
            pivots[index] =
                pivots[index].max(row[index] + math::dot(s, &row[..index], &within[index][..index]));
        }
        let pivots = &*pivots;
        engine.split(
            &mut RowBlocks(own.row_block(panel.len()..size - done), 16),
            #[inline(always)]
            |(rows, mut block)| {
                for col in 0..pivots.len() {
                    for index in 0..rows.len() {
                        let row = block.row(index);
                        row[col] = (row[col] + math::dot(s, &row[..col], &within[col][..col])) / pivots[col];
                    }
                }
            },
        );
    }
    pivots
}

//! Calibrated, second-order rounding: the codes for a row of weights that make `error * H * error^T` small.
//!
//! With `H = L * D * L^T`, that loss is the sum over columns `k` of `D[k] * (error[k] + sum(L[j, k] * error[j], j > k))^2`.
//! So columns are rounded from the last to the first, each to the code that cancels the errors so far. This is GPTQ
//! (Frantar et al., 2022, arXiv:2210.17323) in the form of LDLQ (Chee et al., 2023, arXiv:2307.13304), with no inverse.
//!
//! Columns with large inputs go first, while many others are left to make up for them. But those of a group stay
//! together, so that its step is searched when all the errors before it are known.

mod factor;
mod group;
#[cfg(test)]
mod tests;

use std::ops::Range;

use anyhow::{Result, ensure};
use group::{Group, LANES, LARGEST_GROUP, Rounded};
use mila_core::Tensor;
use mila_core::quantize::{Calibrated, Codes, Layout};

use crate::engine::{ColumnBlocks, Engine, RowBlocks};
use crate::gemm::Gemm;
use crate::matrix::{Matrix, MatrixMut, pieces};
use crate::simd::Simd;

/// The groups whose columns get the errors of all earlier ones in one GEMM.
const PANEL_GROUPS: usize = 6;

/// The columns, sorted so that the last is rounded first.
struct Order {
    columns: Vec<usize>,
    /// Each group's range in `columns`.
    groups: Vec<Range<usize>>,
}

impl Order {
    fn of(hessian: Matrix<'_, f32>, group: usize) -> Self {
        let size = |col: &usize| hessian.row(*col)[*col];
        let mut members = Vec::from_iter(pieces(0..hessian.cols(), group).map(Vec::from_iter));
        for columns in &mut members {
            columns.sort_by(|a, b| size(a).total_cmp(&size(b)));
        }
        let total = |columns: &[usize]| columns.iter().map(size).sum::<f32>();
        members.sort_by(|a, b| total(a).total_cmp(&total(b)));
        let mut order = Self { columns: Vec::new(), groups: Vec::new() };
        for columns in members {
            order.groups.push(order.columns.len()..order.columns.len() + columns.len());
            order.columns.extend(columns);
        }
        order
    }
}

/// The state of one matrix's rounding. Rows lie side by side, padded to whole `LANES`, and columns are in `order`.
struct Sweep {
    layout: Layout,
    order: Order,
    /// `[cols, cols]` and `[cols]`: L and D.
    lower: Vec<f32>,
    costs: Vec<f32>,
    /// `[rows]`
    row_scales: Vec<f32>,
    /// `[cols, rows]`: the weights, and in the columns that are done, their errors.
    errors: Vec<f32>,
    /// `[cols + groups + 1, rows]`: the codes, each group's step, and each row's loss.
    results: Vec<f32>,
}

impl Sweep {
    /// Rounds the groups numbered `panel`, after all later ones.
    fn round_panel<S: Simd<T = f32>>(&mut self, engine: &Engine<S>, panel: Range<usize>) {
        let Self { layout, ref order, ref lower, ref costs, ref row_scales, .. } = *self;
        let cols = layout.cols;
        let rows = row_scales.len();
        let span = order.groups[panel.start].start..order.groups[panel.end - 1].end;
        let (open, done) = self.errors.split_at_mut(span.end * rows);
        let own = &mut open[span.start * rows..];
        let mut wanted = own.to_vec();
        let shares = Matrix::new(lower, cols, cols).block(span.end..cols, span.clone()).transposed();
        let feedback = Gemm::dense(shares, Matrix::new(done, cols - span.end, rows), true);
        engine.gemm(feedback, MatrixMut::new(&mut wanted, span.len(), rows), None);

        let result_rows = cols + order.groups.len() + 1;
        let errors = ColumnBlocks(MatrixMut::new(own, span.len(), rows), LANES);
        let results = ColumnBlocks(MatrixMut::new(&mut self.results, result_rows, rows), LANES);
        engine.split(
            &mut (errors, results),
            #[inline(always)]
            |((lanes, mut errors), (_, mut results))| {
                let zeros = [[0.0; LANES]; LARGEST_GROUP];
                let mut group = Group {
                    len: 0,
                    weights: zeros,
                    wanted: zeros,
                    feedback: zeros,
                    costs: [0.0; LARGEST_GROUP],
                };
                let mut rounded = Rounded { codes: zeros, errors: zeros, losses: [0.0; LANES] };
                let row_scales = std::array::from_fn(|lane| row_scales[lanes.start + lane]);
                for number in panel.clone().rev() {
                    let members = order.groups[number].clone();
                    group.len = members.len();
                    for (turn, col) in members.clone().rev().enumerate() {
                        group.weights[turn].copy_from_slice(errors.row(col - span.start));
                        let mut sums = [0.0; LANES];
                        sums.copy_from_slice(&wanted[(col - span.start) * rows..][lanes.clone()]);
                        for earlier in members.end..span.end {
                            let share = lower[earlier * cols + col];
                            let errors = &errors.row(earlier - span.start)[..LANES];
                            for lane in 0..LANES {
                                sums[lane] += share * errors[lane];
                            }
                        }
                        group.wanted[turn] = sums;
                        for (before, earlier) in (col + 1..members.end).rev().enumerate() {
                            group.feedback[turn][before] = lower[earlier * cols + col];
                        }
                        group.costs[turn] = costs[col];
                    }
                    let steps = group.search(layout, &row_scales, &mut rounded);
                    for (turn, col) in members.rev().enumerate() {
                        errors.row(col - span.start).copy_from_slice(&rounded.errors[turn]);
                        results.row(order.columns[col]).copy_from_slice(&rounded.codes[turn]);
                    }
                    let place = order.columns[order.groups[number].start] / layout.group();
                    results.row(cols + place).copy_from_slice(&steps);
                    for (total, loss) in results.row(result_rows - 1).iter_mut().zip(rounded.losses) {
                        *total += loss;
                    }
                }
            },
        );
    }

    fn write(&self, to: &mut Codes) {
        let layout = self.layout;
        let result = |index: usize, row: usize| self.results[index * self.row_scales.len() + row];
        let mut codes = vec![0; layout.groups() * layout.group()];
        for row in 0..to.shape.rows() {
            for (col, code) in codes[..layout.cols].iter_mut().enumerate() {
                *code = result(col, row) as i8;
            }
            let (bytes, floats) = to.row_mut(row);
            layout.write_codes(&codes, bytes);
            floats[0] = self.row_scales[row];
            for group in 0..layout.groups() {
                to.set_step(row, group, result(layout.cols + group, row));
            }
        }
    }
}

pub fn quantize<S: Simd<T = f32>>(
    engine: &Engine<S>,
    weights: &Tensor,
    hessian: &Tensor,
    layout: Layout,
) -> Result<Calibrated> {
    let mut codes = Codes::with_layout(weights.shape(), weights.dtype(), layout)?;
    ensure!(layout.blocks.is_none_or(|blocks| !blocks.has_offsets), "calibrated rounding has no offsets");
    ensure!(weights.as_slice::<f32>()?.iter().all(|weight| weight.is_finite()), "a weight is not finite");
    let cols = layout.cols;
    let weights = Matrix::<f32>::of(weights)?;
    let hessian = Matrix::<f32>::sized(hessian, cols, cols)?;
    let order = Order::of(hessian, layout.group());
    let mut lower = vec![0.0; cols * cols];
    engine.rows(MatrixMut::new(&mut lower, cols, cols), |row, to| {
        let from = hessian.row(order.columns[row]);
        for (to, &col) in to.iter_mut().zip(&order.columns) {
            *to = from[col];
        }
    });
    let costs = factor::factorize(engine, &mut lower, cols);
    ensure!(costs.iter().all(|cost| cost.is_normal()), "the Hessian is not positive definite");

    let rows = weights.rows().next_multiple_of(LANES);
    let mut errors = vec![0.0; cols * rows];
    engine.split(&mut RowBlocks(MatrixMut::new(&mut errors, cols, rows), 16), |(own, mut block)| {
        for row in 0..weights.rows() {
            for (within, &col) in order.columns[own.clone()].iter().enumerate() {
                block.row(within)[row] = weights.row(row)[col];
            }
        }
    });
    // The largest weight of a row gets the last positive code at the largest multiplier, as in plain rounding.
    let reach = ((1 << (layout.bits - 1)) - 1) as f32 * layout.top() as f32;
    let mut row_scales = vec![1.0; rows];
    for (row, scale) in row_scales[..weights.rows()].iter_mut().enumerate() {
        *scale = (weights.row(row).iter().fold(0f32, |peak, x| peak.max(x.abs())) / reach).max(1e-30);
    }

    let groups = order.groups.len();
    let results = vec![0.0; (cols + groups + 1) * rows];
    let mut sweep = Sweep { layout, order, lower, costs, row_scales, errors, results };
    for first in (0..groups).step_by(PANEL_GROUPS).rev() {
        sweep.round_panel(engine, first..groups.min(first + PANEL_GROUPS));
    }
    sweep.write(&mut codes);
    Ok(Calibrated { codes, losses: sweep.results[(cols + groups) * rows..][..weights.rows()].to_vec() })
}

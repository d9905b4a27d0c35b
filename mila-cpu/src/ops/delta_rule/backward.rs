//! The backward pass of the gated delta rule.
//!
//! A head runs forward through a document again, and keeps each chunk's state. Then it goes back through the chunks,
//! carrying `dS`. With `u = beta * r`, `X = [Q; K]`, `Y = [dO; -dR]` and `d = D[last]`, a chunk gives:
//!
//! ```text
//! dU = (D * Q K^T)^T dO + d * (K dS)        and dR = dV, by back substitution
//! W  = D * (Y U^T)                          the gradient of X K^T
//! dX = (gamma * Y) S^T + W K                and dK also gets W^T X + (d * U) dS^T
//! dS = gamma[last] * dS + X^T (gamma * Y)
//! ```
//!
//! A token's `log(alpha)` gets the sum of value times gradient over the decays that it is a factor of.

use std::ops::Range;

use mila_core::ops::DeltaRuleSpec;
use num_traits::{One, Zero};

use super::Operands;
use super::chunk::{CHUNK, Chunk, Head, State, product, take};
use crate::gemm::{self, Addend};
use crate::matrix::{Matrix, MatrixMut, piece};
use crate::pool::Scratch;
use crate::simd::{Floats, Simd, Vector, across, math};

/// The output's gradient, and the inputs' gradients that all tasks write to.
pub struct Targets<'a, T> {
    pub output_grad: Matrix<'a, T>,
    pub qkv: MatrixMut<'a, T>,
    /// `[rows, 2 * value heads]`
    pub gates: MatrixMut<'a, T>,
}

/// What a [`Pass`] needs beside a state and a chunk.
pub fn scratch_bytes<S: Simd>(spec: &DeltaRuleSpec) -> usize {
    let &DeltaRuleSpec { key_size, value_size, .. } = spec;
    Scratch::bytes::<S::T>(&[
        key_size * value_size,
        value_size * key_size.max(CHUNK),
        2 * CHUNK * value_size,
        2 * CHUNK * CHUNK,
        2 * CHUNK * key_size,
    ])
}

/// One task's buffers.
pub struct Pass<'a, S: Simd> {
    operands: &'a Operands<'a, S>,
    /// `[chunks, a head's state]`
    history: MatrixMut<'a, S::T>,
    state: &'a mut [S::T],
    work: Work<'a, S>,
}

struct Work<'a, S: Simd> {
    s: S,
    chunk: Chunk<'a, S>,
    /// `[key size, value size]`: `dS`.
    state_grad: MatrixMut<'a, S::T>,
    /// `[value size, key size or CHUNK]`: `S^T`, `dS^T` or `U^T`, each in its turn.
    transposed: &'a mut [S::T],
    /// `[2 * CHUNK, value size]`: `Y`.
    incoming: MatrixMut<'a, S::T>,
    /// `[2 * CHUNK, CHUNK]`: `W`.
    scores_grad: MatrixMut<'a, S::T>,
    /// `[2 * CHUNK, key size]`: `dX`.
    directions_grad: MatrixMut<'a, S::T>,
    /// Each token's gradient of `b`.
    b_grads: [S::T; CHUNK],
    /// Each token's gradient of `log(alpha)`.
    log_alpha_grads: [S::T; CHUNK],
}

impl<'a, S: Simd> Pass<'a, S> {
    pub fn new<'s: 'a>(
        operands: &'a Operands<'a, S>,
        history: MatrixMut<'a, S::T>,
        scratch: &mut Scratch<'s>,
    ) -> Self {
        let spec = &operands.spec;
        let work = Work {
            s: operands.s,
            chunk: Chunk::new(operands.s, spec, scratch),
            state_grad: take(scratch, spec.key_size, spec.value_size),
            transposed: scratch.take(spec.value_size * spec.key_size.max(CHUNK)),
            incoming: take(scratch, 2 * CHUNK, spec.value_size),
            scores_grad: take(scratch, 2 * CHUNK, CHUNK),
            directions_grad: take(scratch, 2 * CHUNK, spec.key_size),
            b_grads: [S::T::zero(); CHUNK],
            log_alpha_grads: [S::T::zero(); CHUNK],
        };
        Self { operands, history, state: scratch.take(spec.head_state()), work }
    }

    /// Writes a value head's gradients in these documents, and returns its share of those of `a_log` and `dt_bias`.
    ///
    /// # Safety
    /// Nothing else may use the columns of this head, or of its key head, in those rows of `targets`.
    pub unsafe fn run(
        &mut self,
        index: usize,
        documents: impl Iterator<Item = Range<usize>>,
        targets: &Targets<'_, S::T>,
    ) -> [S::T; 2] {
        let spec = &self.operands.spec;
        let head = Head::new(self.operands, index);
        let mut sums = [S::T::zero(); 2];
        for document in documents {
            let chunks = document.len().div_ceil(CHUNK);
            let rows_of = |chunk: usize| piece(chunk, CHUNK, document.len());
            let rows_of =
                |chunk: usize| document.start + rows_of(chunk).start..document.start + rows_of(chunk).end;
            self.state.fill(S::T::zero());
            for chunk in 0..chunks {
                let mut state = State::new(spec, self.state);
                self.work.chunk.read(&head, rows_of(chunk), 0, &mut state);
                self.work.chunk.solve(&head, &mut state, None);
                self.history.row(chunk).copy_from_slice(self.state);
                if chunk + 1 < chunks {
                    self.work.chunk.close(&mut State::new(spec, self.state));
                }
            }

            self.work.state_grad.clear();
            for chunk in (0..chunks).rev() {
                let rows = rows_of(chunk);
                let work = &mut self.work;
                let mut state = State::new(spec, self.history.row(chunk));
                // SAFETY: the caller's promise.
                let [queries, keys, values] =
                    spec.columns(index).map(|columns| unsafe { targets.qkv.claim(rows.clone(), columns) });
                let output_grad = targets
                    .output_grad
                    .block(rows.clone(), piece(index, spec.value_size, spec.value_width()));
                work.chunk.read(&head, rows.clone(), 0, &mut state);
                work.through_updates(&state, output_grad, values);
                work.through_scores(&state);
                work.through_state(&mut state);
                work.through_lengths([queries, keys], !index.is_multiple_of(spec.group()));
                for (token, row) in rows.enumerate() {
                    let a_grad = work.log_alpha_grads[token] * head.log_alpha_slope(row);
                    sums[0] += work.log_alpha_grads[token] * head.log_alpha(row);
                    sums[1] += a_grad;
                    for (column, grad) in head.gate_columns.into_iter().zip([work.b_grads[token], a_grad]) {
                        // SAFETY: the caller's promise.
                        unsafe { targets.gates.claim(row..row + 1, column..column + 1) }.row(0)[0] = grad;
                    }
                }
            }
        }
        sums
    }
}

/// The transpose of `matrix`, made row-major in `buffer`.
fn transpose<'b, S: Simd>(s: S, matrix: Matrix<'_, S::T>, buffer: &'b mut [S::T]) -> Matrix<'b, S::T> {
    gemm::copy(s, matrix.transposed(), MatrixMut::new(buffer, matrix.cols(), matrix.rows()));
    Matrix::new(buffer, matrix.cols(), matrix.rows())
}

impl<S: Simd> Work<'_, S> {
    /// Makes `Y`, and the gradients of the values and of `b`. It starts those of `log(alpha)`, with the decays that
    /// lead to the next chunk's state.
    #[inline(never)]
    fn through_updates(
        &mut self,
        state: &State<'_, S::T>,
        output_grad: Matrix<'_, S::T>,
        mut values_grad: MatrixMut<'_, S::T>,
    ) {
        let s = self.s;
        let chunk = &self.chunk;
        let count = chunk.rows.len();
        let updates = state.updates.view();
        let scores = chunk.scores.view();
        let keys = chunk.directions.view().row_block(count..2 * count);
        gemm::copy(s, output_grad, self.incoming.row_block(0..count));
        let mut updates_grad = self.incoming.row_block(count..2 * count);
        product(s, keys, self.state_grad.view(), updates_grad.reborrow(), Addend::Zero);
        s.run(
            #[inline(always)]
            || {
                let mut spanning = S::T::zero();
                for row in 0..state.matrix.rows() {
                    spanning += math::dot(s, state.matrix.view().row(row), self.state_grad.row(row));
                }
                spanning *= chunk.gammas[count - 1];
                for token in 0..count {
                    self.log_alpha_grads[token] = spanning;
                    math::scale(s, updates_grad.row(token), chunk.decays.view().row(count - 1)[token]);
                    spanning += math::dot(s, updates_grad.row(token), updates.row(token));
                }
            },
        );
        let weights = scores.block(0..count, 0..count).transposed();
        product(s, weights, output_grad, updates_grad.reborrow(), Addend::Output);
        s.run(
            #[inline(always)]
            || {
                for token in (0..count).rev() {
                    // The rows after this one hold `-dR` by now.
                    let grad = values_grad.row(token);
                    across!(s, i in grad.len(), {
                        let mut sum = s.load(updates_grad.view().row(token), i);
                        for later in token + 1..count {
                            let score = s.splat(scores.row(count + later)[token]);
                            sum = score.mul_add(s.load(updates_grad.view().row(later), i), sum);
                        }
                        s.store(grad, i, sum);
                    });
                    let beta = chunk.betas[token];
                    self.b_grads[token] = math::dot(s, grad, updates.row(token)) * (S::T::one() - beta);
                    math::put_scaled(s, updates_grad.row(token), grad, -beta, false);
                    math::scale(s, grad, beta);
                }
            },
        );
    }

    /// Makes `W`, and adds the decays within the chunk to the gradients of `log(alpha)`.
    #[inline(never)]
    fn through_scores(&mut self, state: &State<'_, S::T>) {
        let s = self.s;
        let count = self.chunk.rows.len();
        let updates = transpose(s, state.updates.view().row_block(0..count), self.transposed);
        let incoming = self.incoming.view().row_block(0..2 * count);
        product(s, incoming, updates, self.scores_grad.block(0..2 * count, 0..count), Addend::Zero);
        for index in 0..2 * count {
            let token = index % count;
            let scores = self.chunk.scores.view().row(index);
            let decays = self.chunk.decays.view().row(token);
            let grads = &mut self.scores_grad.row(index)[..count];
            let mut spanning = S::T::zero();
            for earlier in 0..token {
                spanning += grads[earlier] * scores[earlier];
                self.log_alpha_grads[earlier + 1] += spanning;
                grads[earlier] *= decays[earlier];
            }
            // A query sees its own token's update, and a key does not.
            grads[token + usize::from(index < count)..].fill(S::T::zero());
        }
    }

    /// Makes `dX`, takes `dS` to the chunk's start, and adds the gammas to the gradients of `log(alpha)`.
    #[inline(never)]
    fn through_state(&mut self, state: &mut State<'_, S::T>) {
        let s = self.s;
        let chunk = &self.chunk;
        let count = chunk.rows.len();
        let directions = chunk.directions.view().row_block(0..2 * count);
        let scores_grad = self.scores_grad.view().block(0..2 * count, 0..count);
        let mut incoming = self.incoming.row_block(0..2 * count);
        let mut grad = self.directions_grad.row_block(0..2 * count);
        s.run(
            #[inline(always)]
            || {
                for token in 0..count {
                    math::scale(s, incoming.row(token), chunk.gammas[token]);
                    math::scale(s, incoming.row(count + token), chunk.gammas[token]);
                    math::scale(s, state.updates.row(token), chunk.decays.view().row(count - 1)[token]);
                }
            },
        );
        product(
            s,
            incoming.view(),
            transpose(s, state.matrix.view(), self.transposed),
            grad.reborrow(),
            Addend::Zero,
        );
        let carried = transpose(s, self.state_grad.view(), self.transposed);
        s.run(
            #[inline(always)]
            || {
                let mut spanning = S::T::zero();
                for token in (0..count).rev() {
                    for index in [token, count + token] {
                        spanning += math::dot(s, directions.row(index), grad.row(index));
                    }
                    self.log_alpha_grads[token] += spanning;
                }
                for row in 0..self.state_grad.rows() {
                    math::scale(s, self.state_grad.row(row), chunk.gammas[count - 1]);
                }
            },
        );
        product(s, scores_grad, directions.row_block(count..2 * count), grad.reborrow(), Addend::Output);
        let mut keys_grad = grad.row_block(count..2 * count);
        product(s, scores_grad.transposed(), directions, keys_grad.reborrow(), Addend::Output);
        product(s, state.updates.view().row_block(0..count), carried, keys_grad, Addend::Output);
        product(s, directions.transposed(), incoming.view(), self.state_grad.reborrow(), Addend::Output);
    }

    /// Takes `dX` through the scaling to length 1. It writes the gradients of the queries and the keys, or adds to them.
    #[inline(never)]
    fn through_lengths(&mut self, mut targets: [MatrixMut<'_, S::T>; 2], add: bool) {
        let s = self.s;
        let chunk = &self.chunk;
        let count = chunk.rows.len();
        s.run(
            #[inline(always)]
            || {
                for (side, scale) in chunk.scales().into_iter().enumerate() {
                    for token in 0..count {
                        let index = side * count + token;
                        let direction = chunk.directions.view().row(index);
                        let grad = self.directions_grad.view().row(index);
                        let along = math::dot(s, direction, grad) / (scale * scale);
                        let factor = chunk.inverse_lengths[index] * scale;
                        let target = targets[side].row(token);
                        across!(s, i in grad.len(), {
                            let sideways = s.load(grad, i) - s.load(direction, i) * s.splat(along);
                            s.put(target, i, sideways * s.splat(factor), add);
                        });
                    }
                }
            },
        );
    }
}

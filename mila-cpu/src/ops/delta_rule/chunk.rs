//! The forward pass of one head over tokens of one chunk.
//!
//! Every sum for a token is taken in an order that depends on its place in the chunk alone. So its bits are the same
//! whether it comes alone, as in decoding, or with others.

use std::ops::Range;

use mila_core::Element;
use mila_core::ops::DeltaRuleSpec;
use num_traits::{Float, One, Zero};

use super::Operands;
use crate::gemm::{self, Addend, BPanels, multiply};
use crate::matrix::{Matrix, MatrixMut};
use crate::pool::Scratch;
use crate::simd::{Floats, Simd, Vector, across, math};

pub const CHUNK: usize = DeltaRuleSpec::CHUNK;
/// A decay below this becomes zero, which keeps slow subnormal numbers out of the matmuls.
const NEGLIGIBLE: f64 = 1e-18;

/// `c = addend + a * b`, with a row-major `b`.
pub fn product<S: Simd>(
    s: S,
    a: Matrix<'_, S::T>,
    b: Matrix<'_, S::T>,
    c: MatrixMut<'_, S::T>,
    addend: Addend<'_, S::T>,
) {
    multiply(s, a, BPanels::in_place::<S>(b), c, addend);
}

/// A matrix in a thread's scratch.
pub fn take<'a, T: Element>(scratch: &mut Scratch<'a>, rows: usize, cols: usize) -> MatrixMut<'a, T> {
    MatrixMut::new(scratch.take(rows * cols), rows, cols)
}

/// What one head carries from token to token.
pub struct State<'a, T> {
    /// `[key size, value size]`: `S`, at the start of the open chunk.
    pub matrix: MatrixMut<'a, T>,
    /// `[key size, CHUNK]`: `K^T`. Columns past the latest token hold earlier chunks' keys, whose decays are zero.
    keys: MatrixMut<'a, T>,
    /// `[CHUNK, value size]`: `U`.
    pub updates: MatrixMut<'a, T>,
    /// `[2 * CHUNK]`: the latest token's row of `D`, and then its `gamma`.
    decays: &'a mut [T],
}

impl<'a, T: Element> State<'a, T> {
    pub fn new(spec: &DeltaRuleSpec, values: &'a mut [T]) -> Self {
        let (matrix, rest) = values.split_at_mut(spec.key_size * spec.value_size);
        let (keys, rest) = rest.split_at_mut(spec.key_size * CHUNK);
        let (updates, decays) = rest.split_at_mut(CHUNK * spec.value_size);
        Self {
            matrix: MatrixMut::new(matrix, spec.key_size, spec.value_size),
            keys: MatrixMut::new(keys, spec.key_size, CHUNK),
            updates: MatrixMut::new(updates, CHUNK, spec.value_size),
            decays,
        }
    }
}

/// One value head's columns of the inputs.
pub struct Head<'a, T> {
    /// The queries, the keys and the values.
    pub qkv: [Matrix<'a, T>; 3],
    gates: Matrix<'a, T>,
    /// The columns of `b` and `a` in `gates`.
    pub gate_columns: [usize; 2],
    /// `exp(a_log)`
    rate: T,
    dt_bias: T,
}

impl<'a, T: Element + Float> Head<'a, T> {
    pub fn new<S: Simd<T = T>>(operands: &Operands<'a, S>, head: usize) -> Self {
        Self {
            qkv: operands.spec.columns(head).map(|columns| operands.qkv.columns(columns)),
            gates: operands.gates,
            gate_columns: [head, operands.spec.value_heads + head],
            rate: operands.a_log[head].exp(),
            dt_bias: operands.dt_bias[head],
        }
    }

    #[inline(always)]
    fn beta(&self, row: usize) -> T {
        sigmoid(self.gates.row(row)[self.gate_columns[0]])
    }

    /// `log(alpha)`
    #[inline(always)]
    pub fn log_alpha(&self, row: usize) -> T {
        let a = self.gates.row(row)[self.gate_columns[1]] + self.dt_bias;
        let softplus = (a + a.abs()) / (T::one() + T::one()) + (-a.abs()).exp().ln_1p();
        -self.rate * softplus
    }

    /// The derivative of `log(alpha)` by `a`.
    #[inline(always)]
    pub fn log_alpha_slope(&self, row: usize) -> T {
        -self.rate * sigmoid(self.gates.row(row)[self.gate_columns[1]] + self.dt_bias)
    }
}

#[inline(always)]
fn sigmoid<T: Float>(x: T) -> T {
    (T::one() + (-x).exp()).recip()
}

/// The tokens that are being added to the open chunk. A matrix of `2 * CHUNK` rows has a row for each of their queries,
/// and then one for each of their keys.
pub struct Chunk<'a, S: Simd> {
    s: S,
    /// Their rows in the input.
    pub rows: Range<usize>,
    /// The chunk's tokens before them.
    filled: usize,
    /// `[2 * CHUNK, key size]`: `Q` and `K`.
    pub directions: MatrixMut<'a, S::T>,
    /// `[2 * CHUNK]`: one over each one's length before it was scaled.
    pub inverse_lengths: &'a mut [S::T],
    /// `[2 * CHUNK, CHUNK]`: `D * Q K^T` and `D * K K^T`.
    pub scores: MatrixMut<'a, S::T>,
    /// `[CHUNK, CHUNK]`: `D`.
    pub decays: MatrixMut<'a, S::T>,
    /// `[CHUNK]`
    pub gammas: &'a mut [S::T],
    /// `[CHUNK]`
    pub betas: &'a mut [S::T],
    /// `[2 * CHUNK, value size]`: `Q S` and `K S`.
    recalled: MatrixMut<'a, S::T>,
}

impl<'a, S: Simd> Chunk<'a, S> {
    pub fn bytes(spec: &DeltaRuleSpec) -> usize {
        let widths = [2 * spec.key_size, 2, 2 * CHUNK, CHUNK, 1, 1, 2 * spec.value_size];
        Scratch::bytes::<S::T>(&widths.map(|width| CHUNK * width))
    }

    pub fn new(s: S, spec: &DeltaRuleSpec, scratch: &mut Scratch<'a>) -> Self {
        Self {
            s,
            rows: 0..0,
            filled: 0,
            directions: take(scratch, 2 * CHUNK, spec.key_size),
            inverse_lengths: scratch.take(2 * CHUNK),
            scores: take(scratch, 2 * CHUNK, CHUNK),
            decays: take(scratch, CHUNK, CHUNK),
            gammas: scratch.take(CHUNK),
            betas: scratch.take(CHUNK),
            recalled: take(scratch, 2 * CHUNK, spec.value_size),
        }
    }

    /// What a query of length 1, and what a key, is multiplied by.
    pub fn scales(&self) -> [S::T; 2] {
        [S::T::from_f64(self.directions.cols() as f64).sqrt().recip(), S::T::one()]
    }

    /// Takes `rows` as the tokens after the chunk's first `filled`, and computes all that does not depend on `S`.
    #[inline(never)]
    pub fn read(
        &mut self,
        head: &Head<'_, S::T>,
        rows: Range<usize>,
        filled: usize,
        state: &mut State<'_, S::T>,
    ) {
        let s = self.s;
        let count = rows.len();
        self.rows = rows;
        self.filled = filled;
        s.run(
            #[inline(always)]
            || self.normalise(head),
        );
        let directions = self.directions.view().row_block(0..2 * count);
        let columns = state.keys.block(0..directions.cols(), filled..filled + count);
        gemm::copy(s, directions.row_block(count..2 * count).transposed(), columns);
        product(s, directions, state.keys.view(), self.scores.row_block(0..2 * count), Addend::Zero);
        s.run(
            #[inline(always)]
            || self.decay(head, state.decays),
        );
    }

    #[inline(always)]
    fn normalise(&mut self, head: &Head<'_, S::T>) {
        let s = self.s;
        for (side, scale) in self.scales().into_iter().enumerate() {
            for (index, row) in (side * self.rows.len()..).zip(self.rows.clone()) {
                gemm::prefetch_row_ahead(head.qkv[side], row);
                let raw = head.qkv[side].row(row);
                let inverse =
                    (math::dot(s, raw, raw) + S::T::from_f64(DeltaRuleSpec::EPSILON)).sqrt().recip();
                self.inverse_lengths[index] = inverse;
                math::put_scaled(s, self.directions.row(index), raw, inverse * scale, false);
            }
        }
    }

    /// Takes the `running` decays through the tokens, and multiplies each one's scores by its own. They are running
    /// products, as differences of summed logarithms would lose digits after a token that forgets much.
    #[inline(always)]
    fn decay(&mut self, head: &Head<'_, S::T>, running: &mut [S::T]) {
        let s = self.s;
        let count = self.rows.len();
        if self.filled == 0 {
            running.fill(S::T::zero());
            running[CHUNK] = S::T::one();
        }
        for (token, row) in self.rows.clone().enumerate() {
            let alpha = head.log_alpha(row).exp();
            for i in s.steps(CHUNK + 1) {
                let decayed = s.load(running, i) * s.splat(alpha);
                s.store(running, i, decayed.if_below(s.constant(NEGLIGIBLE), s.zero(), decayed));
            }
            running[self.filled + token] = S::T::one();
            self.gammas[token] = running[CHUNK];
            self.betas[token] = head.beta(row);
            self.decays.row(token).copy_from_slice(&running[..CHUNK]);
            for index in [token, count + token] {
                let scores = self.scores.row(index);
                for i in s.steps(CHUNK) {
                    s.store(scores, i, s.load(scores, i) * s.load(running, i));
                }
            }
        }
    }

    /// Finds the tokens' updates by forward substitution, and then their `output`, if that is wanted.
    #[inline(never)]
    pub fn solve(
        &mut self,
        head: &Head<'_, S::T>,
        state: &mut State<'_, S::T>,
        output: Option<MatrixMut<'_, S::T>>,
    ) {
        let s = self.s;
        let count = self.rows.len();
        let wanted = if output.is_some() { 0 } else { count }..2 * count;
        let directions = self.directions.view().row_block(wanted.clone());
        product(s, directions, state.matrix.view(), self.recalled.row_block(wanted), Addend::Zero);
        s.run(
            #[inline(always)]
            || {
                for (token, row) in self.rows.clone().enumerate() {
                    gemm::prefetch_row_ahead(head.qkv[2], row);
                    let own = self.filled + token;
                    let value = head.qkv[2].row(row);
                    let earlier = &self.scores.view().row(count + token)[..own];
                    let update = self.recalled.row(count + token);
                    across!(s, i in value.len(), {
                        let mut known = s.load(update, i) * s.splat(self.gammas[token]);
                        for (index, &score) in earlier.iter().enumerate() {
                            known = s.splat(score).mul_add(s.load(state.updates.view().row(index), i), known);
                        }
                        s.store(update, i, (s.load(value, i) - known) * s.splat(self.betas[token]));
                    });
                    math::put(s, state.updates.row(own), update, false);
                    if output.is_some() {
                        math::scale(s, self.recalled.row(token), self.gammas[token]);
                    }
                }
            },
        );
        if let Some(output) = output {
            let seen = self.filled + count;
            let recalled = Addend::Matrix(self.recalled.view().row_block(0..count));
            product(
                s,
                self.scores.view().block(0..count, 0..seen),
                state.updates.view().row_block(0..seen),
                output,
                recalled,
            );
        }
    }

    /// Adds the chunk, which is full, to `S`.
    #[inline(never)]
    pub fn close(&mut self, state: &mut State<'_, S::T>) {
        let s = self.s;
        s.run(
            #[inline(always)]
            || {
                for token in 0..CHUNK {
                    math::scale(s, state.updates.row(token), state.decays[token]);
                }
                for row in 0..state.matrix.rows() {
                    math::scale(s, state.matrix.row(row), state.decays[CHUNK]);
                }
            },
        );
        product(s, state.keys.view(), state.updates.view(), state.matrix.reborrow(), Addend::Output);
    }
}

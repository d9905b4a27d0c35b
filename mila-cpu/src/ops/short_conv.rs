//! The short causal convolution. A row is done a block of channels at a time, so that its sums stay in L1.

use std::ops::Range;

use anyhow::Result;
use bytemuck::Zeroable;
use mila_core::backend::Workspace;
use mila_core::ops::{ConvForm, Filters, ShortConvGrads, ShortConvOp, ShortConvSpec};
use mila_core::{Shape, Slot, StateView, Tensor};

use super::Widened;
use super::runs::{Sequences, StepRows};
use crate::engine::{ColumnBlocks, Engine, RowBlocks, rows_per_task};
use crate::matrix::{Matrix, MatrixMut, pieces};
use crate::simd::{Floats, Simd, Vector, across, math};

/// The channels of a block.
const BLOCK: usize = 512;

pub struct ShortConv<S: Simd> {
    engine: Engine<S>,
    spec: ShortConvSpec,
    weight: Widened<S::T>,
    bias: Widened<S::T>,
    /// `[rows, channels]`: the gradient of the convolution's sums.
    sums_grad: Slot,
}

/// What is convolved, for some channels of one token: `x`, or if gated `b * x`.
#[derive(Clone, Copy)]
struct Signal<'a, T> {
    x: &'a [T],
    b: Option<&'a [T]>,
}

impl<T> Signal<'_, T> {
    #[inline(always)]
    fn load<S: Floats<T = T>>(&self, s: S, at: usize) -> S::V {
        if let Some(b) = self.b { s.load(self.x, at) * s.load(b, at) } else { s.load(self.x, at) }
    }
}

/// The input and the filters of one call.
#[derive(Clone, Copy)]
struct Operands<'a, S: Simd> {
    s: S,
    spec: ShortConvSpec,
    input: Matrix<'a, S::T>,
    weight: Matrix<'a, S::T>,
    bias: Option<&'a [S::T]>,
}

impl<'a, S: Simd> Operands<'a, S> {
    /// Some channels of the first, the second or the third part of a gated row.
    #[inline(always)]
    fn part(&self, row: usize, part: usize, channels: &Range<usize>) -> &'a [S::T] {
        &self.input.row(row)[part * self.spec.channels..][channels.clone()]
    }

    #[inline(always)]
    fn signal(&self, row: usize, channels: &Range<usize>) -> Signal<'a, S::T> {
        match self.spec.form {
            ConvForm::Gated => {
                Signal { x: self.part(row, 2, channels), b: Some(self.part(row, 0, channels)) }
            }
            ConvForm::Silu { .. } => Signal { x: self.part(row, 0, channels), b: None },
        }
    }

    /// The weights of the token that is `lag` before the present one.
    #[inline(always)]
    fn tap(&self, lag: usize, channels: &Range<usize>) -> &'a [S::T] {
        &self.weight.row(self.spec.kernel - 1 - lag)[channels.clone()]
    }

    /// Writes the convolution of a token that has this many `before` it. `lagged` gives each one's signal.
    #[inline(always)]
    fn convolve<'b>(
        &self,
        before: usize,
        channels: &Range<usize>,
        lagged: impl Fn(usize) -> Signal<'b, S::T>,
        sums: &mut [S::T],
    ) {
        let s = self.s;
        match self.bias {
            Some(bias) => sums.copy_from_slice(&bias[channels.clone()]),
            None => sums.fill(S::T::zeroed()),
        }
        for lag in 0..self.spec.kernel.min(before + 1) {
            let signal = lagged(lag);
            let tap = self.tap(lag, channels);
            across!(s, i in sums.len(), {
                s.store(sums, i, signal.load(s, i).mul_add(s.load(tap, i), s.load(sums, i)));
            });
        }
    }

    /// Turns a row's sums into its output.
    #[inline(always)]
    fn finish(&self, row: usize, channels: &Range<usize>, sums: &mut [S::T]) {
        let s = self.s;
        let gate = (self.spec.form == ConvForm::Gated).then(|| self.part(row, 1, channels));
        across!(s, i in sums.len(), {
            let sum = s.load(sums, i);
            s.store(sums, i, sum * if let Some(gate) = gate { s.load(gate, i) } else { math::sigmoid(s, sum).0 });
        });
    }

    /// Replaces a row's sums with their gradient. If gated, it also writes the gradient of `c` to the row's `input_grad`.
    #[inline(always)]
    fn finish_backward(
        &self,
        row: usize,
        channels: &Range<usize>,
        output_grad: &[S::T],
        sums: &mut [S::T],
        input_grad: &mut [S::T],
    ) {
        let s = self.s;
        if self.spec.form == ConvForm::Gated {
            let gate = self.part(row, 1, channels);
            let gate_grad = &mut input_grad[self.spec.channels..][channels.clone()];
            across!(s, i in sums.len(), {
                s.store(gate_grad, i, s.load(output_grad, i) * s.load(sums, i));
                s.store(sums, i, s.load(output_grad, i) * s.load(gate, i));
            });
        } else {
            across!(s, i in sums.len(), {
                let (gate, slope) = math::sigmoid(s, s.load(sums, i));
                s.store(sums, i, s.load(output_grad, i) * s.load(sums, i).mul_add(slope, gate));
            });
        }
    }

    /// Writes the gradient of a row's `x`, and of its `b` if it is gated, from those of the sums that read it.
    #[inline(always)]
    fn signal_backward(&self, row: usize, sums_grad: Matrix<'_, S::T>, input_grad: &mut [S::T]) {
        let s = self.s;
        for channels in pieces(0..self.spec.channels, BLOCK) {
            let (first, rest) = input_grad.split_at_mut(self.spec.channels);
            let grad = &mut first[channels.clone()];
            grad.fill(S::T::zeroed());
            for lag in 0..sums_grad.rows() {
                let later = &sums_grad.row(lag)[channels.clone()];
                let tap = self.tap(lag, &channels);
                across!(s, i in grad.len(), {
                    s.store(grad, i, s.load(later, i).mul_add(s.load(tap, i), s.load(grad, i)));
                });
            }
            if let Signal { x, b: Some(b) } = self.signal(row, &channels) {
                let x_grad = &mut rest[self.spec.channels..][channels];
                across!(s, i in grad.len(), {
                    s.store(x_grad, i, s.load(grad, i) * s.load(b, i));
                    s.store(grad, i, s.load(grad, i) * s.load(x, i));
                });
            }
        }
    }
}

impl<S: Simd> ShortConv<S> {
    pub fn new(
        engine: Engine<S>,
        spec: &ShortConvSpec,
        input: Shape,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let room = if workspace.has_storage() { spec.channels } else { 0 };
        Ok(Self {
            engine,
            spec: *spec,
            weight: Widened::new(spec.kernel * room),
            bias: Widened::new(room),
            sums_grad: workspace.backward_scratch(workspace.dtype(), [input.rows(), spec.channels]),
        })
    }

    fn operands<'a>(
        &'a mut self,
        input: &'a Tensor,
        filters: Filters<'a>,
    ) -> Result<(&'a Engine<S>, Operands<'a, S>)> {
        let spec = self.spec;
        let weight = self.weight.of_shape(filters.weight, [spec.kernel, spec.channels].into())?;
        let operands = Operands {
            s: self.engine.simd,
            spec,
            input: Matrix::of(input)?,
            weight: Matrix::new(weight, spec.kernel, spec.channels),
            bias: self.bias.of(filters.bias, spec.channels)?,
        };
        Ok((&self.engine, operands))
    }
}

impl<S: Simd> ShortConvOp for ShortConv<S> {
    fn forward(
        &mut self,
        input: &Tensor,
        filters: Filters<'_>,
        starts: Option<&Tensor>,
        output: &mut Tensor,
    ) -> Result<()> {
        let sequences = Sequences::of(input, starts)?;
        let (engine, conv) = self.operands(input, filters)?;
        engine.rows(
            MatrixMut::sized(output, conv.input.rows(), conv.spec.channels)?,
            #[inline(always)]
            |row, output| {
                for channels in pieces(0..output.len(), BLOCK) {
                    let sums = &mut output[channels.clone()];
                    conv.convolve(
                        sequences.before(row),
                        &channels,
                        |lag| conv.signal(row - lag, &channels),
                        sums,
                    );
                    conv.finish(row, &channels, sums);
                }
            },
        );
        Ok(())
    }

    fn backward(
        &mut self,
        input: &Tensor,
        filters: Filters<'_>,
        starts: Option<&Tensor>,
        output_grad: &Tensor,
        grads: ShortConvGrads<'_>,
    ) -> Result<()> {
        let ShortConvSpec { channels: width, kernel, .. } = self.spec;
        let rows = input.shape().rows();
        let sequences = Sequences::of(input, starts)?;
        let mut sums_grad = self.sums_grad.fresh([rows, width])?;
        let (engine, conv) = self.operands(input, filters)?;
        let output_grad = Matrix::sized(output_grad, rows, width)?;
        let mut input_grad = MatrixMut::sized(grads.input, rows, conv.spec.stride())?;
        let grain = rows_per_task(width);
        engine.split(
            &mut (RowBlocks(MatrixMut::of(&mut sums_grad)?, grain), RowBlocks(input_grad.reborrow(), grain)),
            #[inline(always)]
            |((rows, mut sums), (_, mut input_grad))| {
                for (within, row) in rows.enumerate() {
                    for channels in pieces(0..width, BLOCK) {
                        let sums = &mut sums.row(within)[channels.clone()];
                        let incoming = &output_grad.row(row)[channels.clone()];
                        conv.convolve(
                            sequences.before(row),
                            &channels,
                            |lag| conv.signal(row - lag, &channels),
                            sums,
                        );
                        conv.finish_backward(row, &channels, incoming, sums, input_grad.row(within));
                    }
                }
            },
        );

        let sums_grad = Matrix::<S::T>::of(&sums_grad)?;
        engine.rows(
            input_grad,
            #[inline(always)]
            |row, input_grad| {
                let readers =
                    (row..rows.min(row + kernel)).take_while(|&later| sequences.before(later) >= later - row);
                conv.signal_backward(row, sums_grad.row_block(row..row + readers.count()), input_grad);
            },
        );
        if let Some(weight_grad) = grads.weight {
            let s = conv.s;
            engine.split(
                &mut ColumnBlocks(MatrixMut::sized(weight_grad, kernel, width)?, BLOCK / 4),
                #[inline(always)]
                |(channels, mut weight_grad)| {
                    for row in 0..rows {
                        let incoming = &sums_grad.row(row)[channels.clone()];
                        for lag in 0..kernel.min(sequences.before(row) + 1) {
                            let signal = conv.signal(row - lag, &channels);
                            let total = weight_grad.row(kernel - 1 - lag);
                            across!(s, i in total.len(), {
                                s.store(total, i, signal.load(s, i).mul_add(s.load(incoming, i), s.load(total, i)));
                            });
                        }
                    }
                },
            );
        }
        if let Some(bias_grad) = grads.bias {
            engine.add_rows(sums_grad, MatrixMut::sized(bias_grad, 1, width)?.into_row(0));
        }
        Ok(())
    }

    fn decode(
        &mut self,
        input: &Tensor,
        filters: Filters<'_>,
        step: StateView<'_>,
        output: &mut Tensor,
    ) -> Result<()> {
        let (engine, conv) = self.operands(input, filters)?;
        let s = conv.s;
        let kept = conv.spec.kernel - 1;
        let width = conv.spec.channels;
        let rows = StepRows::of(&step, conv.input.rows())?;
        let state_rows = step.state.shape().rows() * kept;
        let mut states = MatrixMut::<S::T>::sized(step.state, state_rows, width)?;
        // The row of `states` for the token that is `lag` before this row's.
        let place = |row: usize, lag: usize| {
            rows.sequences[row] as usize * kept + (rows.positions[row] as usize - lag) % kept
        };
        let earlier = states.view();
        engine.rows(
            MatrixMut::sized(output, conv.input.rows(), width)?,
            #[inline(always)]
            |row, output| {
                for channels in pieces(0..width, BLOCK) {
                    let lagged = |lag: usize| {
                        if lag <= row && rows.sequences[row - lag] == rows.sequences[row] {
                            return conv.signal(row - lag, &channels);
                        }
                        Signal { x: &earlier.row(place(row, lag))[channels.clone()], b: None }
                    };
                    let sums = &mut output[channels.clone()];
                    conv.convolve(rows.positions[row] as usize, &channels, lagged, sums);
                    conv.finish(row, &channels, sums);
                }
            },
        );
        s.run(
            #[inline(always)]
            || {
                for row in (0..rows.runs()).flat_map(|run| rows.run(run).rev().take(kept)) {
                    let signal = conv.signal(row, &(0..width));
                    let state = states.row(place(row, 0));
                    across!(s, i in width, {
                        s.store(state, i, signal.load(s, i));
                    });
                }
            },
        );
        Ok(())
    }
}

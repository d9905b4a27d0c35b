//! Windows over earlier tokens, and scans, on whole sequences or from a decoding state.

use anyhow::{Result, bail};
use mila_core::Tensor;
use mila_core::ops::{History, LookBack};

use crate::engine::{ColumnBlocks, Engine, GRAIN};
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::{Real, Simd};

/// How many tokens of its document come before each row.
#[derive(Clone, Copy)]
struct Reach<'a> {
    time: usize,
    starts: Option<&'a [i32]>,
}

impl Reach<'_> {
    #[inline(always)]
    fn of(&self, row: usize) -> usize {
        (row % self.time).saturating_sub(self.starts.map_or(0, |starts| starts[row] as usize))
    }
}

/// The columns of a task that walks down all rows.
fn block_width(rows: usize) -> usize {
    (GRAIN / rows).max(1).next_multiple_of(64)
}

/// `h = decay * h + x`
#[inline(always)]
fn carry<T: Real>(h: &mut [T], decay: &[T], x: &[T]) {
    for (h, (&decay, &x)) in h.iter_mut().zip(decay.iter().zip(x)) {
        *h = decay * *h + x;
    }
}

pub fn run<S: Simd>(
    engine: &Engine<S>,
    spec: LookBack,
    [rows, width]: [usize; 2],
    history: History<'_>,
    inputs: &[Tensor],
    output: &mut Tensor,
) -> Result<()> {
    let input = |index: usize, taps: usize| Matrix::<S::T>::sized(&inputs[index], rows, taps * width);
    let taps = if let LookBack::Window(taps) = spec { taps } else { 1 };
    let output = MatrixMut::sized(output, rows, taps * width)?;
    match history {
        History::Whole { time, starts } => {
            let reach = Reach { time, starts: starts.map(Tensor::as_slice).transpose()? };
            match spec {
                LookBack::Window(_) => window(engine, reach, input(0, 1)?, output),
                LookBack::WindowBackward(taps) => window_backward(engine, reach, input(0, taps)?, output),
                _ => {
                    scan(engine, reach, spec == LookBack::ScanBackward, [input(0, 1)?, input(1, 1)?], output)
                }
            }
        }
        History::Step { sequences, state } => {
            let sequences = sequences.as_slice::<i32>()?;
            let state = MatrixMut::of(state)?;
            match spec {
                LookBack::Window(_) => window_step(sequences, input(0, 1)?, state, output),
                LookBack::Scan => scan_step(sequences, [input(0, 1)?, input(1, 1)?], state, output),
                _ => bail!("decoding has no backward pass"),
            }
        }
    }
    Ok(())
}

fn window<S: Simd>(engine: &Engine<S>, reach: Reach<'_>, x: Matrix<'_, S::T>, y: MatrixMut<'_, S::T>) {
    engine.rows(y, |row, y| {
        for (tap, y) in y.chunks_mut(x.cols()).enumerate() {
            if tap <= reach.of(row) {
                y.copy_from_slice(x.row(row - tap))
            } else {
                y.fill(num_traits::zero())
            }
        }
    });
}

fn window_backward<S: Simd>(
    engine: &Engine<S>,
    reach: Reach<'_>,
    y_grad: Matrix<'_, S::T>,
    x_grad: MatrixMut<'_, S::T>,
) {
    let width = x_grad.cols();
    engine.rows(
        x_grad,
        #[inline(always)]
        |row, x_grad| {
            x_grad.fill(num_traits::zero());
            let taps = (y_grad.cols() / width).min(y_grad.rows() - row);
            for tap in (0..taps).filter(|&tap| tap <= reach.of(row + tap)) {
                let from = &y_grad.row(row + tap)[tap * width..];
                x_grad.iter_mut().zip(from).for_each(|(to, &from)| *to += from);
            }
        },
    );
}

/// Backwards, row `t` takes `decay[t + 1]` times the result of row `t + 1`.
fn scan<S: Simd>(
    engine: &Engine<S>,
    reach: Reach<'_>,
    is_backward: bool,
    [decay, x]: [Matrix<'_, S::T>; 2],
    h: MatrixMut<'_, S::T>,
) {
    let rows = h.rows();
    engine.split(
        &mut ColumnBlocks(h, block_width(rows)),
        #[inline(always)]
        |(columns, mut h)| {
            for step in 0..rows {
                let row = if is_backward { rows - 1 - step } else { step };
                // The later of this row and the one done before it.
                let link = row + usize::from(is_backward);
                let x = &x.row(row)[columns.clone()];
                if link == rows || reach.of(link) == 0 {
                    h.row(row).copy_from_slice(x);
                    continue;
                }
                h.copy_row(if is_backward { row + 1 } else { row - 1 }, row);
                carry(h.row(row), &decay.row(link)[columns.clone()], x);
            }
        },
    );
}

fn window_step<T: Real>(
    sequences: &[i32],
    x: Matrix<'_, T>,
    mut state: MatrixMut<'_, T>,
    mut y: MatrixMut<'_, T>,
) {
    for (row, &sequence) in sequences.iter().enumerate() {
        let state = state.row(sequence as usize);
        let y = y.row(row);
        let (newest, earlier) = y.split_at_mut(x.cols());
        newest.copy_from_slice(x.row(row));
        earlier.copy_from_slice(state);
        state.copy_from_slice(&y[..state.len()]);
    }
}

fn scan_step<T: Real>(
    sequences: &[i32],
    [decay, x]: [Matrix<'_, T>; 2],
    mut state: MatrixMut<'_, T>,
    mut h: MatrixMut<'_, T>,
) {
    for (row, &sequence) in sequences.iter().enumerate() {
        let state = state.row(sequence as usize);
        carry(state, decay.row(row), x.row(row));
        h.row(row).copy_from_slice(state);
    }
}

//! Which rows follow one another, for the operations that carry a state from token to token.

use std::ops::Range;

use anyhow::Result;
use mila_core::{StateView, Tensor};

use super::step_rows;
use crate::matrix::Matrix;

/// A batch of whole sequences, each of which may hold several documents.
#[derive(Clone, Copy)]
pub struct Sequences<'a> {
    pub count: usize,
    length: usize,
    /// For each row, the position at which its document starts. It is empty if each sequence is one document.
    starts: &'a [i32],
}

impl<'a> Sequences<'a> {
    /// For an input of `[batch, sequence, ..]`.
    pub fn of(input: &Tensor, starts: Option<&'a Tensor>) -> Result<Self> {
        let count = input.shape()[0];
        let length = input.shape()[1];
        let starts = match starts {
            Some(starts) => Matrix::sized(starts, 1, count * length)?.row(0),
            None => &[],
        };
        Ok(Self { count, length, starts })
    }

    /// How many tokens of its document come before a row.
    #[inline(always)]
    pub fn before(&self, row: usize) -> usize {
        let position = row % self.length;
        position.saturating_sub(self.starts.get(row).map_or(0, |&start| start as usize))
    }

    /// The rows of each document of a sequence.
    pub fn documents(self, sequence: usize) -> impl Iterator<Item = Range<usize>> {
        let end = (sequence + 1) * self.length;
        let from =
            move |first: usize| first..(first + 1..end).find(|&row| self.before(row) == 0).unwrap_or(end);
        std::iter::successors(Some(from(sequence * self.length)), move |last| {
            (last.end < end).then(|| from(last.end))
        })
    }
}

/// The rows of a decoding step.
#[derive(Clone, Copy)]
pub struct StepRows<'a> {
    /// `[rows]`: each row's position in its sequence.
    pub positions: &'a [i32],
    /// `[rows]`: each row's sequence id, which is its row of the state.
    pub sequences: &'a [i32],
    /// The row at which each sequence of the step starts, and then the number of rows.
    starts: &'a [i32],
}

impl<'a> StepRows<'a> {
    pub fn of(step: &StateView<'a>, rows: usize) -> Result<Self> {
        Ok(Self {
            positions: step_rows(step.positions, rows)?,
            sequences: step_rows(step.sequences, rows)?,
            starts: step.starts.as_slice()?,
        })
    }

    /// The number of sequences in the step.
    pub fn runs(&self) -> usize {
        self.starts.len() - 1
    }

    /// The rows of one of those sequences.
    pub fn run(&self, index: usize) -> Range<usize> {
        self.starts[index] as usize..self.starts[index + 1] as usize
    }
}

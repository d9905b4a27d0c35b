//! Top-k and top-p selection, without sorting the row.

use std::cmp::Ordering;

use bytemuck::{Pod, Zeroable};
use mila_core::Element;

use crate::pool::Scratch;

/// The ids that share one upper bound. Blocks whose bound is too low are skipped, and most are.
pub const BLOCK: usize = 128;

/// An id with its logit or its weight.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Candidate {
    pub value: f32,
    pub id: u32,
}

pub fn best_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.value.total_cmp(&a.value).then(a.id.cmp(&b.id))
}

/// Adding zero makes -0 the equal of 0.
fn narrow(value: impl Element) -> f32 {
    value.into_f64() as f32 + 0.0
}

pub fn total(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.value)).sum()
}

/// Some of a row's entries, always in the order of their ids.
pub struct Candidates<'a> {
    list: &'a mut [Candidate],
    len: usize,
    /// Room for a copy of the list, which quickselect reorders.
    spare: &'a mut [Candidate],
}

impl<'a> Candidates<'a> {
    pub fn scratch_bytes(ids: usize) -> usize {
        Scratch::bytes::<Candidate>(&[ids, ids])
    }

    pub fn new(ids: usize, scratch: &mut Scratch<'a>) -> Self {
        Self { list: scratch.take(ids), len: 0, spare: scratch.take(ids) }
    }

    pub fn kept(&mut self) -> &mut [Candidate] {
        &mut self.list[..self.len]
    }

    /// Starts with the entries from `floor` up. No entry of a block is above its bound.
    pub fn gather<T: Element>(&mut self, row: &[T], bounds: &[T], floor: f32) {
        self.len = 0;
        for (index, (block, &bound)) in row.chunks(BLOCK).zip(bounds).enumerate() {
            for (id, &value) in (index * BLOCK..).zip(if narrow(bound) >= floor { block } else { &[] }) {
                self.list[self.len] = Candidate { value: narrow(value), id: id as u32 };
                self.len += usize::from(narrow(value) >= floor);
            }
        }
    }

    /// Starts with the best `count` entries. `tops` has the largest of each block.
    pub fn gather_best<T: Element>(&mut self, row: &[T], tops: &[T], count: usize) {
        // The `count`th largest top is a lower bound, as `count` blocks each have an entry at least that large.
        let ranked = &mut self.spare[..tops.len()];
        for (to, &top) in ranked.iter_mut().zip(tops) {
            *to = Candidate { value: narrow(top), id: 0 };
        }
        let floor =
            (count <= tops.len()).then(|| ranked.select_nth_unstable_by(count - 1, best_first).1.value);
        self.gather(row, tops, floor.unwrap_or(f32::NEG_INFINITY));
        if count < self.len {
            let last = *self.copy().select_nth_unstable_by(count - 1, best_first).1;
            self.retain(|candidate| best_first(candidate, &last).is_le());
        }
    }

    /// Keeps the fewest of the best whose values add up to `need`. Each round halves what the cut may be in.
    pub fn keep_sum(&mut self, mut need: f64) {
        let mut open = self.copy();
        while open.len() > 1 {
            let half = open.len() / 2;
            open.select_nth_unstable_by(half, best_first);
            let (better, worse) = open.split_at_mut(half);
            let sum = total(better);
            if sum >= need {
                open = better;
            } else {
                open = worse;
                need -= sum;
            }
        }
        let last = open[0];
        self.retain(|candidate| best_first(candidate, &last).is_le());
    }

    pub fn retain(&mut self, keep: impl Fn(&Candidate) -> bool) {
        for index in 0..std::mem::take(&mut self.len) {
            self.list[self.len] = self.list[index];
            self.len += usize::from(keep(&self.list[index]));
        }
    }

    fn copy(&mut self) -> &mut [Candidate] {
        self.spare[..self.len].copy_from_slice(&self.list[..self.len]);
        &mut self.spare[..self.len]
    }
}

//! What a layer sees of the cache in one step.

use anyhow::{Context, Result};

use super::KvCache;
use crate::Tensor;
use crate::ops::Positions;

/// Where the tokens given to `decode` stand.
///
/// A plain `usize` converts to one: every sequence of the batch then starts at that position. Attention
/// also needs the earlier tokens, so it takes the position that [`KvCache::advance`] gives.
#[derive(Debug)]
pub struct Position<'a> {
    pub(super) start: usize,
    pub(super) cache: Option<&'a mut KvCache>,
}

impl From<usize> for Position<'_> {
    fn from(start: usize) -> Self {
        Self { start, cache: None }
    }
}

/// One layer's part of the cache, for one step.
pub struct CacheView<'a> {
    /// `[rows, 1]`: each row's position. A sequence's rows are adjacent, in rising order.
    pub positions: &'a Tensor,
    /// `[rows, 1]`: each row's sequence id.
    pub sequences: &'a Tensor,
    /// `[sequences of the step + 1, 1]`: the row at which each one starts, and then the number of rows.
    pub starts: &'a Tensor,
    /// The most rows that one sequence has.
    pub longest: usize,
    /// The page table, `[sequences, pages of the longest]`: indices into `pool`. It has those that the step may read.
    pub table: &'a Tensor,
    /// `[pages, PAGE * width]`, in the cache's own type. A page that the step writes to has one sequence.
    pub pool: &'a mut Tensor,
}

impl Position<'_> {
    /// Undoes the cache's last `advance` if `outcome` is an error, and passes `outcome` on.
    #[doc(hidden)]
    pub fn finish(self, outcome: Result<()>) -> Result<()> {
        if let (Some(cache), Err(_)) = (self.cache, &outcome) {
            cache.take_back_step();
        }
        outcome
    }

    #[doc(hidden)]
    pub fn positions(&self) -> Positions<'_> {
        match &self.cache {
            Some(cache) => Positions::Rows(&cache.row_positions.device),
            None => Positions::From(self.start),
        }
    }

    #[doc(hidden)]
    pub fn cache(&mut self, layer: usize, width: usize, window: Option<usize>) -> Result<CacheView<'_>> {
        let cache =
            self.cache.as_mut().context("attention decodes with a cache; pass `cache.advance(..)`")?;
        let layer = cache.layout.layers.get(layer).filter(|own| own.width == width && own.window == window);
        let pages = cache.groups.iter_mut().find(|pages| pages.window() == window);
        let (layer, pages) = layer.zip(pages).context("the cache was made for another model")?;
        Ok(CacheView {
            positions: &cache.row_positions.device,
            sequences: &cache.row_sequences.device,
            starts: &cache.starts.device,
            longest: cache.longest,
            table: &pages.table.device,
            pool: &mut pages.pools[layer.pool],
        })
    }
}

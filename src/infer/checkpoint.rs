//! A fork of a sequence in the KV cache, from which a later prompt can go on. `prefixes.rs` says where it is made.

use anyhow::Result;
use mila_core::KvCache;

#[derive(Clone, Copy)]
pub(super) struct Checkpoint {
    pub cache_id: usize,
    /// How many of the sequence's tokens it has, once it is made.
    pub tokens: usize,
}

impl Checkpoint {
    /// Forks the sequence, if it has just come this far.
    pub fn make_if_due(self, source: usize, cache: &mut KvCache) -> Result<()> {
        let is_due = cache.tokens(self.cache_id) == 0 && cache.tokens(source) >= self.tokens;
        if is_due && cache.separable(source, self.tokens) == self.tokens {
            cache.fork(source, self.cache_id, self.tokens)?;
        }
        Ok(())
    }
}

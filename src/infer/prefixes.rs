//! Prefix caching: the KV cache's sequence ids, and which cached tokens a new prompt can start from.
//!
//! Plain attention can go on from any prefix of a cached sequence. A recurrent state can't, and nor can a sliding
//! window that has given its pages back. For those the engine keeps a *checkpoint* of each sequence: a fork of it near
//! the end of its prompt. A conversation's next turn starts from there if the template has rewritten the reply.

use mila_core::KvCache;

use super::sequence::Sequence;

/// How far before the end of a prompt a recurrent state is kept. Some templates end a prompt with tokens, such as an
/// empty `<think>`, that they leave out of the same turn later.
const UNSTABLE_TOKENS: usize = 16;

/// The tokens after which a sequence needs a checkpoint, if it does.
pub(super) fn checkpoint_place(sequence: &Sequence, cache: &KvCache) -> Option<usize> {
    let prompt = sequence.window().len();
    if !cache.can_take_back() {
        return Some(prompt.saturating_sub(UNSTABLE_TOKENS).max(sequence.reused))
            .filter(|&tokens| tokens > 0);
    }
    cache.shortest_window().is_some_and(|window| sequence.longest() > window).then_some(prompt)
}

/// The KV cache's sequence ids. They are small, as one that is given back is used again.
#[derive(Default)]
pub(super) struct CacheIds {
    free: Vec<usize>,
    count: usize,
}

impl CacheIds {
    pub fn take(&mut self) -> usize {
        self.free.pop().unwrap_or_else(|| {
            self.count += 1;
            self.count - 1
        })
    }

    pub fn give_back(&mut self, ids: impl Iterator<Item = usize>) {
        self.free.extend(ids);
    }
}

/// The length of the longest common prefix. Each turn of a chat compares the whole conversation, so for speed this
/// compares blocks first.
fn common_prefix(ours: &[u32], theirs: &[u32]) -> usize {
    const BLOCK: usize = 256;
    let blocks = ours.chunks_exact(BLOCK).zip(theirs.chunks_exact(BLOCK));
    let start = BLOCK * blocks.take_while(|(ours, theirs)| ours == theirs).count();
    start + ours[start..].iter().zip(&theirs[start..]).take_while(|(ours, theirs)| ours == theirs).count()
}

/// The most of `tokens` that can be forked from what `sequences` have cached, and the id to fork them from.
pub(super) fn longest_cached(
    tokens: &[u32],
    sequences: &[Sequence],
    cache: &KvCache,
) -> Option<(usize, usize)> {
    let offers = sequences.iter().flat_map(|other| {
        let shared = common_prefix(other.window(), tokens);
        other.cache_ids().map(move |id| (cache.separable(id, shared.min(cache.tokens(id))), id))
    });
    offers.max()
}

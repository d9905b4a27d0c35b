//! One stream of token ids, over pieces held in memory or mapped from files.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use memmap2::Mmap;
use sha2::{Digest, Sha256};

/// A stream of token ids. Cloning is cheap.
///
/// Ids from `.bin` files are mapped and not copied, so those files must not change while it lives.
#[derive(Clone)]
pub struct Tokens {
    pieces: Arc<[Piece]>,
}

struct Piece {
    store: Arc<Store>,
    /// The index in `store` of the piece's first id.
    first: usize,
    /// Its place in the stream.
    span: Range<usize>,
}

enum Store {
    Owned(Vec<u32>),
    Mapped { map: Mmap, offset: usize, width: Width },
}

/// How a file holds each id, in little-endian order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Width {
    U16,
    U32,
}

impl Width {
    pub(super) fn bytes(self) -> usize {
        match self {
            Self::U16 => 2,
            Self::U32 => 4,
        }
    }
}

impl Store {
    fn copy_to(&self, first: usize, out: &mut [i32]) {
        match self {
            Self::Owned(ids) => fill(out, &ids[first..], u32::cast_signed),
            Self::Mapped { map, offset, width } => {
                let bytes = &map[offset + first * width.bytes()..];
                match width {
                    Width::U16 => fill(out, bytes.as_chunks().0, |id| u16::from_le_bytes(id).into()),
                    Width::U32 => fill(out, bytes.as_chunks().0, i32::from_le_bytes),
                }
            }
        }
    }
}

fn fill<T: Copy>(out: &mut [i32], ids: &[T], convert: impl Fn(T) -> i32) {
    for (out, &id) in out.iter_mut().zip(ids) {
        *out = convert(id);
    }
}

impl From<Vec<u32>> for Tokens {
    fn from(ids: Vec<u32>) -> Self {
        Self::whole(ids.len(), Store::Owned(ids))
    }
}

impl Tokens {
    /// The ids that fill `map` from the byte `offset` on.
    pub(super) fn mapped(map: Mmap, offset: usize, width: Width) -> Self {
        Self::whole((map.len() - offset) / width.bytes(), Store::Mapped { map, offset, width })
    }

    fn whole(len: usize, store: Store) -> Self {
        Self::from_ranges(std::iter::once((&Arc::new(store), 0..len)))
    }

    pub(super) fn concat(parts: &[Self]) -> Self {
        Self::from_ranges(parts.iter().flat_map(|part| part.ranges(0..part.len())))
    }

    fn from_ranges<'a>(ranges: impl Iterator<Item = (&'a Arc<Store>, Range<usize>)>) -> Self {
        let mut end = 0;
        let pieces = ranges.map(|(store, range)| {
            end += range.len();
            Piece { store: store.clone(), first: range.start, span: end - range.len()..end }
        });
        Self { pieces: pieces.collect() }
    }

    /// The ranges of the stores that make up a range of the stream.
    fn ranges(
        &self,
        Range { start, end }: Range<usize>,
    ) -> impl Iterator<Item = (&Arc<Store>, Range<usize>)> {
        assert!(start <= end && end <= self.len(), "tokens {start}..{end} of {}", self.len());
        let skipped = self.pieces.partition_point(|piece| piece.span.end <= start);
        self.pieces[skipped..].iter().take_while(move |piece| piece.span.start < end).map(move |piece| {
            let index =
                |at: usize| piece.first + at.clamp(piece.span.start, piece.span.end) - piece.span.start;
            (&piece.store, index(start)..index(end))
        })
    }

    /// The number of ids.
    pub fn len(&self) -> usize {
        self.pieces.last().map_or(0, |piece| piece.span.end)
    }

    /// Whether there are no ids.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Fills `out` with the ids from `start` on, without allocating. The range must lie in the stream.
    pub(crate) fn copy_to(&self, start: usize, mut out: &mut [i32]) {
        for (store, range) in self.ranges(start..start + out.len()) {
            let (part, rest) = out.split_at_mut(range.len());
            store.copy_to(range.start, part);
            out = rest;
        }
    }

    /// A part of the stream that shares its storage. The range must lie in the stream.
    pub(crate) fn slice(&self, range: Range<usize>) -> Self {
        Self::from_ranges(self.ranges(range))
    }

    /// The largest id. This reads the whole stream.
    pub(crate) fn largest(&self) -> Option<u32> {
        let mut largest = None;
        self.for_each_block(|ids| largest = largest.max(ids.iter().map(|id| id.cast_unsigned()).max()));
        largest
    }

    /// The SHA-256 of the ids as little-endian u32, however they are stored. This reads the whole stream.
    pub(crate) fn fingerprint(&self) -> String {
        let (mut hash, mut bytes) = (Sha256::new(), Vec::new());
        self.for_each_block(|ids| {
            bytes.clear();
            bytes.extend(ids.iter().map(|id| id.to_le_bytes()));
            hash.update(bytes.as_flattened());
        });
        format!("{:x}", hash.finalize())
    }

    fn for_each_block(&self, mut visit: impl FnMut(&[i32])) {
        const BLOCK: usize = 4096;
        let mut block = [0; BLOCK];
        for start in (0..self.len()).step_by(BLOCK) {
            let ids = &mut block[..BLOCK.min(self.len() - start)];
            self.copy_to(start, ids);
            visit(ids);
        }
    }

    #[cfg(test)]
    pub(crate) fn to_vec(&self) -> Vec<i32> {
        let mut ids = vec![-1; self.len()];
        self.copy_to(0, &mut ids);
        ids
    }
}

impl fmt::Debug for Tokens {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Tokens").field("len", &self.len()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pieced(ranges: &[Range<u32>]) -> Tokens {
        Tokens::concat(&ranges.iter().map(|ids| Vec::from_iter(ids.clone()).into()).collect::<Vec<_>>())
    }

    #[test]
    fn every_range_reads_across_pieces() {
        let tokens = pieced(&[0..3, 3..3, 3..4, 4..9]);
        for (start, end) in (0..=9).flat_map(|end| (0..=end).map(move |start| (start, end))) {
            let mut copied = vec![-1; end - start];
            tokens.copy_to(start, &mut copied);
            assert_eq!(copied, Vec::from_iter(start as i32..end as i32));
            assert_eq!(tokens.slice(start..9).slice(0..end - start).to_vec(), copied);
            assert_eq!(tokens.slice(start..end).largest(), copied.last().map(|&id| id as u32));
        }
        assert_eq!(Tokens::from(vec![1, u32::MAX]).largest(), Some(u32::MAX));
    }

    #[test]
    fn fingerprints_follow_the_ids_and_not_the_pieces() {
        let print = pieced(&[0..5, 5..9000]).fingerprint();
        assert_eq!(pieced(&[0..5000, 5000..9000]).fingerprint(), print);
        assert_ne!(pieced(&[0..8999, 0..1]).fingerprint(), print);
        assert_ne!(pieced(&[0..9000, 0..1]).fingerprint(), print);
    }
}

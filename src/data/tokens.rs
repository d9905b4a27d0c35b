//! One stream of token ids, over pieces held in memory or read from files.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use super::flags_file::{self, FlagsFile};
use super::id_file::{IdFile, fill};

/// The loss mask: the flag of a token that is no target, such as one of a prompt. Shards store this value.
pub(super) const LOSS_MASKED: u8 = 1;
/// The document boundary: the flag of a document's last token. Shards store this value.
pub(super) const DOCUMENT_END: u8 = 2;

/// Token ids with their flags. Both are `[tokens]`.
#[derive(Default)]
pub(super) struct FlaggedTokens {
    pub ids: Vec<u32>,
    pub flags: Vec<u8>,
}

impl FlaggedTokens {
    /// Gives `flag` to the ids that were appended since the last flags.
    pub fn flag_new(&mut self, flag: u8) {
        self.flags.resize(self.ids.len(), flag);
    }

    pub fn end_document(&mut self) {
        if let Some(last) = self.flags.last_mut() {
            *last |= DOCUMENT_END;
        }
    }
}

/// Token ids: a stream with its document boundaries, or SFT examples with their loss masks. Cloning is cheap.
///
/// It comes from [`LanguageModel::read_data`](crate::LanguageModel::read_data), or from a `Vec<u32>`.
/// Ids from `.bin` files are read as they are needed, which fails once something has written into such a file.
#[derive(Clone)]
pub struct Tokens {
    pieces: Arc<[Piece]>,
    holds_examples: bool,
    /// The id that ends a document, where ids have no flags.
    end: Option<u32>,
}

struct Piece {
    store: Arc<Store>,
    /// The index in `store` of the piece's first id.
    first: usize,
    /// The piece's range in the stream.
    span: Range<usize>,
}

enum Store {
    Owned { ids: Vec<u32>, flags: Option<Vec<u8>>, holds_examples: bool },
    File { ids: IdFile, flags: Option<FlagsFile> },
}

/// The ids that a pass over a stream takes at a time.
pub(super) const BLOCK: usize = 4096;

impl Store {
    fn copy_to(&self, first: usize, out: &mut [i32]) -> Result<()> {
        match self {
            Self::Owned { ids, .. } => fill(out, &ids[first..], u32::cast_signed),
            Self::File { ids, .. } => ids.copy_to(first, out)?,
        }
        Ok(())
    }

    /// Where ids have no flags, `end` is the one that ends a document.
    fn copy_flags_to(&self, first: usize, out: &mut [u8], end: Option<u32>) -> Result<()> {
        match self {
            Self::Owned { flags: Some(flags), .. } => out.copy_from_slice(&flags[first..first + out.len()]),
            Self::File { flags: Some(flags), .. } => flags.copy_to(first, out)?,
            _ => {
                let mut ids = [0; BLOCK];
                for (out, first) in out.chunks_mut(BLOCK).zip((first..).step_by(BLOCK)) {
                    self.copy_to(first, &mut ids[..out.len()])?;
                    for (flag, id) in out.iter_mut().zip(&ids) {
                        *flag = if Some(id.cast_unsigned()) == end { DOCUMENT_END } else { 0 };
                    }
                }
            }
        }
        Ok(())
    }

    fn holds_examples(&self) -> bool {
        match self {
            Self::Owned { holds_examples, .. } => *holds_examples,
            Self::File { flags, .. } => flags.as_ref().is_some_and(|flags| flags.holds_examples),
        }
    }
}

impl From<Vec<u32>> for Tokens {
    fn from(ids: Vec<u32>) -> Self {
        Self::whole(ids.len(), Store::Owned { ids, flags: None, holds_examples: false })
    }
}

impl Tokens {
    /// Opens the ids at `path`, with their token flags if a `.marks` file lies beside it.
    pub(super) fn open(path: &Path) -> Result<Self> {
        let tokens = || -> Result<Self> {
            let ids = IdFile::open(path)?;
            let beside = path.with_extension(flags_file::EXTENSION);
            let flags = beside.exists().then(|| FlagsFile::open(&beside, ids.len())).transpose()?;
            Ok(Self::in_file(ids, flags))
        };
        tokens().with_context(|| format!("can't read token ids from {}", path.display()))
    }

    pub(super) fn in_file(ids: IdFile, flags: Option<FlagsFile>) -> Self {
        Self::whole(ids.len(), Store::File { ids, flags })
    }

    pub(super) fn with_flags(tokens: FlaggedTokens, holds_examples: bool) -> Self {
        let FlaggedTokens { ids, flags } = tokens;
        Self::whole(ids.len(), Store::Owned { ids, flags: Some(flags), holds_examples })
    }

    pub(super) fn ending_at(self, end: Option<u32>) -> Self {
        Self { end, ..self }
    }

    /// The concatenation of the ranges `parts`, which shares their storage.
    pub(super) fn select(&self, parts: Vec<Range<usize>>) -> Self {
        Self::from_ranges(parts.into_iter().flat_map(|part| self.ranges(part))).ending_at(self.end)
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
        let pieces: Arc<[Piece]> = pieces.collect();
        Self { holds_examples: pieces.iter().any(|piece| piece.store.holds_examples()), pieces, end: None }
    }

    /// The ranges of the stores that make up a range of the stream.
    fn ranges(&self, range: Range<usize>) -> impl Iterator<Item = (&Arc<Store>, Range<usize>)> {
        let Range { start, end } = range;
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
    pub(crate) fn copy_to(&self, start: usize, mut out: &mut [i32]) -> Result<()> {
        for (store, range) in self.ranges(start..start + out.len()) {
            let (part, rest) = out.split_at_mut(range.len());
            store.copy_to(range.start, part)?;
            out = rest;
        }
        Ok(())
    }

    /// Fills `out` with the token flags from `start` on, without allocating.
    pub(super) fn copy_flags_to(&self, start: usize, mut out: &mut [u8]) -> Result<()> {
        for (store, range) in self.ranges(start..start + out.len()) {
            let (part, rest) = out.split_at_mut(range.len());
            store.copy_flags_to(range.start, part, self.end)?;
            out = rest;
        }
        Ok(())
    }

    /// The prompt that `range` starts with, or else its first few tokens.
    pub(super) fn sample_prompt(&self, range: Range<usize>) -> Result<Vec<u32>> {
        let mut flags = vec![0; range.len()];
        self.copy_flags_to(range.start, &mut flags)?;
        let prompt = flags.iter().take_while(|&&flag| flag & LOSS_MASKED != 0).count();
        let mut ids = vec![0; if prompt > 0 { prompt } else { (range.len() / 8).clamp(1, 8) }];
        self.copy_to(range.start, &mut ids)?;
        Ok(ids.into_iter().map(i32::cast_unsigned).collect())
    }

    /// Whether the documents are examples. Only examples have a loss mask.
    pub(crate) fn holds_examples(&self) -> bool {
        self.holds_examples
    }

    /// Whether it is known where documents end: from token flags, or from an end token.
    pub(crate) fn has_document_boundaries(&self) -> bool {
        let is_bare = |piece: &Piece| {
            matches!(*piece.store, Store::Owned { flags: None, .. } | Store::File { flags: None, .. })
        };
        self.end.is_some() || !self.pieces.iter().any(is_bare)
    }

    /// A part of the stream that shares its storage. The range must lie in the stream.
    pub(crate) fn slice(&self, range: Range<usize>) -> Self {
        Self::from_ranges(self.ranges(range)).ending_at(self.end)
    }

    /// The largest id. This reads the whole stream.
    pub(crate) fn largest(&self) -> Result<Option<u32>> {
        let mut largest = None;
        self.for_each_block(0, |ids, _| {
            largest = largest.max(ids.iter().map(|id| id.cast_unsigned()).max())
        })?;
        Ok(largest)
    }

    /// The SHA-256 of the ids as little-endian u32, however they are stored, with bit 30 set in those of prompts.
    /// This reads the whole stream.
    pub(crate) fn fingerprint(&self) -> Result<String> {
        let mut hash = Sha256::new();
        self.hash(&mut hash, if self.holds_examples { LOSS_MASKED } else { 0 })?;
        Ok(format!("{:x}", hash.finalize()))
    }

    pub(super) fn hash(&self, hash: &mut Sha256, wanted: u8) -> Result<()> {
        let mut bytes = Vec::new();
        self.for_each_block(wanted, |ids, flags| {
            bytes.clear();
            bytes.extend(
                ids.iter().zip(flags).map(|(id, &flag)| (id | (i32::from(flag) << 30)).to_le_bytes()),
            );
            hash.update(bytes.as_flattened());
        })
    }

    /// Calls `visit` with each block of ids and their flags. Only the flag bits in `wanted` are kept.
    pub(super) fn for_each_block(&self, wanted: u8, mut visit: impl FnMut(&[i32], &[u8])) -> Result<()> {
        let mut ids = [0; BLOCK];
        let mut flags = [0; BLOCK];
        for start in (0..self.len()).step_by(BLOCK) {
            let len = BLOCK.min(self.len() - start);
            self.copy_to(start, &mut ids[..len])?;
            if wanted != 0 {
                self.copy_flags_to(start, &mut flags[..len])?;
                for flag in &mut flags {
                    *flag &= wanted;
                }
            }
            visit(&ids[..len], &flags[..len]);
        }
        Ok(())
    }

    #[cfg(test)]
    pub(crate) fn to_vec(&self) -> Vec<i32> {
        let mut ids = vec![-1; self.len()];
        self.copy_to(0, &mut ids).unwrap();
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
            tokens.copy_to(start, &mut copied).unwrap();
            assert_eq!(copied, Vec::from_iter(start as i32..end as i32));
            assert_eq!(tokens.slice(start..9).slice(0..end - start).to_vec(), copied);
            assert_eq!(tokens.slice(start..end).largest().unwrap(), copied.last().map(|&id| id as u32));
        }
        assert_eq!(Tokens::from(vec![1, u32::MAX]).largest().unwrap(), Some(u32::MAX));
    }

    #[test]
    fn fingerprints_follow_the_ids_and_not_the_pieces() {
        let print = pieced(&[0..5, 5..9000]).fingerprint().unwrap();
        assert_eq!(pieced(&[0..5000, 5000..9000]).fingerprint().unwrap(), print);
        assert_ne!(pieced(&[0..8999, 0..1]).fingerprint().unwrap(), print);
        assert_ne!(pieced(&[0..9000, 0..1]).fingerprint().unwrap(), print);
    }
}

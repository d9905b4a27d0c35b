//! `.bin` files of token ids: nanoGPT's bare u16, or llm.c's header and ids.

use std::path::Path;

use anyhow::{Result, ensure};

use super::bare_ids;
use crate::io::files::PinnedFile;

/// How a file holds each id, in little-endian order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Width {
    U16,
    U32,
}

impl Width {
    fn bytes(self) -> usize {
        match self {
            Self::U16 => 2,
            Self::U32 => 4,
        }
    }
}

/// The bytes that are read at a time.
const BLOCK: usize = 8192;

/// llm.c's header is 256 little-endian i32: a magic number, a version, the count of ids, and zeros.
const HEADER_BYTES: usize = 1024;

/// llm.c's formats, as magic number, version and width.
const FORMATS: [(i32, i32, Width); 2] = [(20240520, 1, Width::U16), (20240801, 7, Width::U32)];

pub(super) fn has_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("bin"))
}

pub(super) fn header(width: Width, count: i32) -> Vec<u8> {
    let (magic, version, _) = FORMATS[usize::from(width == Width::U32)];
    let mut bytes = [magic, version, count].map(i32::to_le_bytes).concat();
    bytes.resize(HEADER_BYTES, 0);
    bytes
}

/// An open file of ids.
pub(super) struct IdFile {
    file: PinnedFile,
    /// The bytes before the first id.
    offset: usize,
    width: Width,
}

impl IdFile {
    pub fn open(path: &Path) -> Result<Self> {
        let file = PinnedFile::open(path)?;
        let head = file.read_up_to(0, HEADER_BYTES)?;
        let (offset, width) = layout(&head, file.len())?;
        if offset == 0 {
            bare_ids::expect_no_header(&head)?;
            bare_ids::expect_16_bits(&sample(&file)?)?;
        }
        Ok(Self { file, offset, width })
    }

    pub fn len(&self) -> usize {
        (self.file.len() as usize - self.offset) / self.width.bytes()
    }

    /// Fills `out` with the ids from `first` on, without allocating.
    pub fn copy_to(&self, mut first: usize, out: &mut [i32]) -> Result<()> {
        let width = self.width.bytes();
        let mut block = [0; BLOCK];
        for out in out.chunks_mut(BLOCK / width) {
            let bytes = &mut block[..out.len() * width];
            self.file.read_at((self.offset + first * width) as u64, bytes)?;
            first += out.len();
            match self.width {
                Width::U16 => fill(out, bytes.as_chunks().0, |id| u16::from_le_bytes(id).into()),
                Width::U32 => fill(out, bytes.as_chunks().0, i32::from_le_bytes),
            }
        }
        Ok(())
    }
}

pub(super) fn fill<T: Copy>(out: &mut [i32], ids: &[T], convert: impl Fn(T) -> i32) {
    for (out, &id) in out.iter_mut().zip(ids) {
        *out = convert(id);
    }
}

/// Blocks from the start, the middle and the end of a file, in whole groups of 4 bytes.
fn sample(file: &PinnedFile) -> Result<Vec<u8>> {
    let last = file.len().saturating_sub(BLOCK as u64);
    let mut starts = vec![0, last / 8 * 4, last / 4 * 4];
    starts.dedup();
    let mut sample = Vec::new();
    for start in starts {
        let block = file.read_up_to(start, BLOCK)?;
        sample.extend(&block[..block.len() / 4 * 4]);
    }
    Ok(sample)
}

/// The offset and the width of the ids, in a file of `size` bytes that starts with `bytes`. It checks that at least
/// one id follows, and that the ids fill the file.
fn layout(bytes: &[u8], size: u64) -> Result<(usize, Width)> {
    let word = |index: usize| bytes.as_chunks().0.get(index).copied().map_or(0, i32::from_le_bytes);
    let Some((_, version, width)) = FORMATS.into_iter().find(|&(magic, ..)| magic == word(0)) else {
        ensure!(size > 0, "the file is empty; copy or prepare it again");
        ensure!(
            size.is_multiple_of(2),
            "its {size} bytes are not a whole number of 16-bit ids; if it was cut short, copy it again"
        );
        return Ok((0, Width::U16));
    };
    ensure!(size >= HEADER_BYTES as u64, "it ends inside llm.c's {HEADER_BYTES}-byte header; copy it again");
    ensure!(word(1) == version, "its llm.c header has version {}; prepare it as version {version}", word(1));
    let count = word(2);
    ensure!(count > 0, "its llm.c header counts {count} ids; prepare it again");
    let expected = HEADER_BYTES as u64 + count as u64 * width.bytes() as u64;
    ensure!(
        size == expected,
        "its llm.c header counts {count} ids, which makes {expected} bytes, but it has {size}; copy it again"
    );
    Ok((HEADER_BYTES, width))
}

#[cfg(test)]
mod tests {
    use mila_core::Random;

    use super::*;

    fn with_header(words: [i32; 3], ids: &[u8]) -> Vec<u8> {
        let mut bytes = words.map(i32::to_le_bytes).concat();
        bytes.resize(HEADER_BYTES, 0);
        [&bytes, ids].concat()
    }

    fn ids_of(bytes: &[u8]) -> Result<Vec<i32>> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, bytes)?;
        let ids = IdFile::open(file.path())?;
        let mut all = vec![0; ids.len()];
        ids.copy_to(0, &mut all)?;
        Ok(all)
    }

    #[test]
    fn every_format_gives_its_ids() {
        let cases = [
            (vec![1, 2, 255, 255], [513, 65_535]),
            (with_header([20240520, 1, 2], &[1, 2, 255, 255]), [513, 65_535]),
            (with_header([20240801, 7, 2], &[7, 0, 0, 0, 0, 0, 1, 0]), [7, 65_536]),
        ];
        for (bytes, ids) in cases {
            assert_eq!(ids_of(&bytes).unwrap(), ids);
        }
    }

    #[test]
    fn damaged_files_say_how() {
        let cases = [
            (vec![], "is empty"),
            (vec![1, 2, 3], "3 bytes are not a whole number"),
            (with_header([20240520, 1, 2], &[])[..100].to_vec(), "ends inside"),
            ((1..9000u32).flat_map(u32::to_le_bytes).collect(), "look 32 or 64 bits wide"),
            (with_header([20240326, 3, 1], &[9; 2]), "with the number 20240326"),
            (with_header([20240520, 7, 1], &[0; 2]), "has version 7"),
            (with_header([20240520, 1, -1], &[]), "counts -1 ids"),
            (with_header([20240801, 7, 2], &[0; 4]), "makes 1032 bytes, but it has 1028"),
        ];
        for (bytes, cause) in cases {
            let message = format!("{:#}", ids_of(&bytes).unwrap_err());
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn a_header_is_accepted_only_with_exactly_its_ids() {
        for random in (0..5000).map(Random::new) {
            let (magic, version, width) = FORMATS[random.below(0, 2) as usize];
            let count = [i32::MIN, -1, 0, 1, 2, 3, i32::MAX][random.below(1, 7) as usize];
            let mut bytes = with_header([magic, version, count], &[9; 16]);
            bytes.truncate(1020 + random.below(2, 20) as usize);
            let whole = count > 0 && bytes.len() as i64 == 1024 + i64::from(count) * width.bytes() as i64;
            assert_eq!(layout(&bytes, bytes.len() as u64).ok(), whole.then_some((1024, width)));
        }
    }
}

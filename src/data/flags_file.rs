//! A `.marks` file: the token flags (loss mask and document boundary) of the ids in the `.bin` file beside it.
//!
//! The header is `milamark`, then the version and the number of prompt tokens as little-endian u32. The top bit of
//! that number is set if the documents are examples. Two bits for each id follow, from the low end of each byte.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::formats::version;
use crate::io::files::PinnedFile;

pub(super) const EXTENSION: &str = "marks";
const MAGIC: &[u8] = b"milamark";
const HEADER_BYTES: usize = 16;

const EXAMPLES: u32 = 1 << 31;

pub(super) fn header(prompt_tokens: u32, holds_examples: bool) -> Vec<u8> {
    let count = prompt_tokens | if holds_examples { EXAMPLES } else { 0 };
    [MAGIC, &version::TOKENS.to_le_bytes(), &count.to_le_bytes()].concat()
}

pub(super) struct FlagsFile {
    file: PinnedFile,
    pub holds_examples: bool,
}

impl FlagsFile {
    pub fn open(path: &Path, ids: usize) -> Result<Self> {
        let open = || -> Result<Self> {
            let file = PinnedFile::open(path)?;
            let header = file.read_up_to(0, HEADER_BYTES)?;
            let found = header.strip_prefix(MAGIC).and_then(|rest| rest.first_chunk());
            let found = found.context("it is damaged; prepare it again")?;
            version::expect_up_to(u32::from_le_bytes(*found).into(), version::TOKENS)?;
            ensure!(
                file.len() == (HEADER_BYTES + ids.div_ceil(4)) as u64,
                "it does not fit {ids} ids; prepare it again"
            );
            // Tokens that were prepared before the top bit had its meaning are examples if they have prompts.
            Ok(Self { file, holds_examples: header[12..] != [0; 4] })
        };
        open().with_context(|| format!("can't read {}", path.display()))
    }

    /// Fills `out` with the flags from `first` on, without allocating.
    pub fn copy_to(&self, mut first: usize, out: &mut [u8]) -> Result<()> {
        const BLOCK: usize = 1024;
        let mut block = [0; BLOCK + 1];
        for out in out.chunks_mut(4 * BLOCK) {
            let skipped = first % 4;
            let bytes = &mut block[..(skipped + out.len()).div_ceil(4)];
            self.file.read_at((HEADER_BYTES + first / 4) as u64, bytes)?;
            first += out.len();
            for (flag, index) in out.iter_mut().zip(skipped..) {
                *flag = (bytes[index / 4] >> (index % 4 * 2)) & 3;
            }
        }
        Ok(())
    }
}

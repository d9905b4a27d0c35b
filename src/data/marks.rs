//! A `.marks` file, which says of each id in the `.bin` file beside it what part it plays.
//!
//! `milamark`, then the version and the number of prompt tokens as little-endian u32, then two bits for each id, from
//! the low end of each byte. The top bit of that number is set if the documents are examples.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;

use crate::store::version;

pub(super) const EXTENSION: &str = "marks";
const MAGIC: &[u8] = b"milamark";
const HEADER_BYTES: usize = 16;

const EXAMPLES: u32 = 1 << 31;

pub(super) fn header(prompt_tokens: u32, holds_examples: bool) -> Vec<u8> {
    let count = prompt_tokens | if holds_examples { EXAMPLES } else { 0 };
    [MAGIC, &version::TOKENS.to_le_bytes(), &count.to_le_bytes()].concat()
}

pub(super) struct MarksFile(Mmap);

impl MarksFile {
    pub fn open(path: &Path, ids: usize) -> Result<Self> {
        let open = || -> Result<Self> {
            // SAFETY: the map is only read, as plain bytes, and `Tokens` documents that its files must not change.
            let map = unsafe { Mmap::map(&File::open(path)?) }?;
            let found = map.strip_prefix(MAGIC).and_then(|rest| rest.first_chunk());
            let found = found.context("it is damaged; prepare it again")?;
            version::expect_up_to(u32::from_le_bytes(*found).into(), version::TOKENS)?;
            ensure!(
                map.len() == HEADER_BYTES + ids.div_ceil(4),
                "it does not fit {ids} ids; prepare it again"
            );
            Ok(Self(map))
        };
        open().with_context(|| format!("can't read {}", path.display()))
    }

    /// Tokens that were prepared before that bit existed are examples if they have prompts.
    pub fn holds_examples(&self) -> bool {
        self.0[12..HEADER_BYTES] != [0; 4]
    }

    pub fn get(&self, index: usize) -> u8 {
        (self.0[HEADER_BYTES + index / 4] >> (index % 4 * 2)) & 3
    }
}

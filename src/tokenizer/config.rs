//! The `tokenizer` section of a config.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::io::files;

const SMALLEST_BPE: usize = 257;
/// The trainer reserves memory for the whole vocabulary before it starts.
const LARGEST_BPE: usize = 1 << 20;

/// How text becomes token ids.
// The braces of `Char {}` and `Byte {}` matter: serde lets a unit variant ignore unknown keys.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum TokenizerConfig {
    /// One id for each distinct character of the data, in code point order. This is the default.
    #[non_exhaustive]
    Char {},
    /// 256 ids, each the value of a UTF-8 byte.
    #[non_exhaustive]
    Byte {},
    /// A byte-level BPE on GPT-2's pre-tokenizer, trained on the training text.
    #[non_exhaustive]
    Bpe {
        /// The number of ids, counting 256 bytes and `<|endoftext|>`. Small data may give fewer.
        #[serde(default = "default_vocab")]
        vocab: usize,
    },
    /// An existing tokenizer.
    #[non_exhaustive]
    File {
        /// A `tokenizer.json`, or a folder that holds one.
        path: PathBuf,
    },
}

fn default_vocab() -> usize {
    2048
}

impl Default for TokenizerConfig {
    fn default() -> Self {
        Self::Char {}
    }
}

impl TokenizerConfig {
    /// One id for each character of the data.
    pub fn char() -> Self {
        Self::Char {}
    }

    /// One id for each byte.
    pub fn byte() -> Self {
        Self::Byte {}
    }

    /// A BPE of `vocab` ids, trained on the data.
    pub fn bpe(vocab: usize) -> Self {
        Self::Bpe { vocab }
    }

    /// The `tokenizer.json` at `path`, or in that folder.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self::File { path: path.into() }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if let Self::Bpe { vocab } = self {
            ensure!(
                (SMALLEST_BPE..=LARGEST_BPE).contains(vocab),
                "tokenizer.vocab is {vocab}; set it to at least {SMALLEST_BPE} (256 bytes and the end token) \
                 and at most {LARGEST_BPE}"
            );
        }
        Ok(())
    }

    /// Makes a path that is relative to `base` absolute.
    pub(crate) fn resolve_paths(&mut self, base: &Path) {
        if let Self::File { path } = self {
            *path = files::absolute(base, path);
        }
    }
}

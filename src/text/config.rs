//! The `tokenizer` section of a config.

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::files;

/// How text becomes token ids.
// The braces of `Char {}` and `Byte {}` matter: serde lets a unit variant ignore unknown keys.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum TokenizerConfig {
    /// One id for each distinct character of the data, in code point order. This is the default.
    Char {},
    /// 256 ids, each the value of a UTF-8 byte.
    Byte {},
    /// A byte-level BPE on GPT-2's pre-tokenizer, trained on the training text.
    Bpe {
        /// The number of ids, counting 256 bytes and `<|endoftext|>`. Small data may give fewer.
        #[serde(default = "default_vocab")]
        vocab: usize,
    },
    /// An existing tokenizer.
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
    /// Makes a path that is relative to `base` absolute.
    pub(crate) fn resolve_paths(&mut self, base: &Path) {
        if let Self::File { path } = self {
            *path = files::absolute(base, path);
        }
    }

    /// Whether the vocabulary comes from the data.
    pub(crate) fn learns_from_text(&self) -> bool {
        matches!(self, Self::Char {} | Self::Bpe { .. })
    }
}

//! GGUF files, in and out: the format of llama.cpp and of what is built on it.

mod names;
mod read;
mod reserved;
mod words;
mod write;

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub(crate) use read::{ENDS_BY_NAME_KEY, read, read_text};
pub(crate) use write::{block_layout, expect_new_file};

const MAGIC: &[u8; 4] = b"GGUF";
/// Each tensor's data starts at a multiple of this, unless the metadata gives another.
const ALIGNMENT: usize = 32;

/// The tensor by which llama.cpp divides RoPE's frequencies.
const ROPE_DIVISORS: &str = "rope_freqs.weight";
/// LongRoPE's tensors of such divisors, each with its key in transformers' `rope_scaling`.
const LONG_ROPE_DIVISORS: [(&str, &str); 2] =
    [("rope_factors_long.weight", "long_factor"), ("rope_factors_short.weight", "short_factor")];

/// Each key of `general.sampling`, and its name in `generation_config.json`.
const SAMPLING: [(&str, &str); 5] = [
    ("top_k", "top_k"),
    ("temp", "temperature"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("penalty_repeat", "repetition_penalty"),
];

/// llama.cpp's token types.
#[derive(Clone, Copy, PartialEq)]
enum TokenKind {
    Normal = 1,
    Unknown = 2,
    /// Matched whole, and not shown.
    Control = 3,
    /// Matched whole, and shown.
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

pub(crate) fn has_extension(path: &Path) -> bool {
    path.extension().is_some_and(|end| end.eq_ignore_ascii_case("gguf"))
}

/// Whether `path` is a GGUF file by its name, or by its first bytes, as Ollama's files are.
pub(crate) fn is_gguf(path: &Path) -> bool {
    let mut start = [0; 4];
    let mut has_magic =
        || File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == *MAGIC;
    path.is_file() && (has_extension(path) || has_magic())
}

//! The rules by which llama.cpp cuts text into words before byte-level BPE. A file only names one, as
//! `tokenizer.ggml.pre`.

use serde_json::{Value, json};

use crate::tokenizer::QWEN2_PATTERN;

const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT_4O: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

enum Cut {
    Gpt2,
    /// GPT-2's, after each digit has become a word.
    Digits,
    Pattern(&'static str),
}

pub(super) struct Words {
    /// An export writes the first.
    pub names: &'static [&'static str],
    cut: Cut,
    /// Whether a word that is a token skips the merges. With such rules, llama.cpp also adds BOS by default.
    pub ignores_merges: bool,
    /// Whether the models of these names were trained on text in Unicode's NFC. llama.cpp normalizes nothing.
    pub is_nfc: bool,
}

const fn plain(names: &'static [&'static str], cut: Cut) -> Words {
    Words { names, cut, ignores_merges: false, is_nfc: false }
}

pub(super) const ALL: [Words; 9] = [
    plain(&["gpt-2"], Cut::Gpt2),
    Words { is_nfc: true, ..plain(&["olmo", "mpt"], Cut::Gpt2) },
    plain(&["smollm", "refact", "starcoder"], Cut::Digits),
    Words { is_nfc: true, ..plain(&["qwen2", "deepseek-r1-qwen"], Cut::Pattern(QWEN2_PATTERN)) },
    Words { is_nfc: true, ..plain(&["qwen35"], Cut::Pattern(QWEN35)) },
    Words {
        ignores_merges: true,
        ..plain(&["llama-bpe", "llama3", "llama-v3", "lfm2", "falcon3"], Cut::Pattern(LLAMA3))
    },
    plain(&["dbrx", "smaug-bpe"], Cut::Pattern(LLAMA3)),
    plain(&["gpt-4o"], Cut::Pattern(GPT_4O)),
    Words { ignores_merges: true, ..plain(&["tekken"], Cut::Pattern(TEKKEN)) },
];

impl Words {
    /// The steps of the same pre-tokenizer in a `tokenizer.json`, less what bears only on offsets.
    pub fn steps(&self) -> Vec<Value> {
        let bytes =
            |words: bool| json!({ "type": "ByteLevel", "add_prefix_space": false, "use_regex": words });
        match self.cut {
            Cut::Gpt2 => vec![bytes(true)],
            Cut::Digits => vec![json!({ "type": "Digits", "individual_digits": true }), bytes(true)],
            Cut::Pattern(pattern) => vec![
                json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false }),
                bytes(false),
            ],
        }
    }
}

/// The first name of each of the rules, for an error message.
pub(super) fn known() -> String {
    ALL.map(|words| words.names[0]).join(", ")
}

/// If a file's `general.name` has this in it, llama.cpp has special tokens swallow the whitespace after them.
pub(super) const PHI3: &str = "phi-3";
/// The special tokens that then do not.
pub(super) const PHI3_KEEPS_SPACE: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

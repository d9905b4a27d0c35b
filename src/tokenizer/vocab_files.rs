//! The tokenizers that transformers builds by their class, from a `vocab.json` and a `merges.txt`.

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};
use tokenizers::AddedToken;

use super::END_OF_TEXT;
use super::Tokenizer;

/// How Qwen's tokenizers cut text into words.
pub(crate) const QWEN2_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// A tokenizer class of transformers. It supplies the normalizer and pre-tokenizer, which those files lack.
#[derive(Clone, Copy)]
pub(crate) enum TokenizerClass {
    Gpt2,
    Qwen2,
}

impl TokenizerClass {
    /// The class that a `tokenizer_class` names.
    pub fn named(name: &str) -> Option<Self> {
        match name.trim_end_matches("Fast") {
            "GPT2Tokenizer" => Some(Self::Gpt2),
            "Qwen2Tokenizer" => Some(Self::Qwen2),
            _ => None,
        }
    }

    /// Its `tokenizer.json`, less the tokens and the merges.
    fn rules(self, add_prefix_space: bool) -> Value {
        let bytes = |use_regex: bool| json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true, "use_regex": use_regex});
        let words = json!({"type": "Split", "pattern": {"Regex": QWEN2_PATTERN}, "behavior": "Isolated", "invert": false});
        let (normalizer, pre_tokenizer) = match self {
            Self::Gpt2 => (Value::Null, bytes(true)),
            Self::Qwen2 => {
                (json!({"type": "NFC"}), json!({"type": "Sequence", "pretokenizers": [words, bytes(false)]}))
            }
        };
        json!({"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "decoder": bytes(true), "model": {"type": "BPE"}})
    }
}

/// Whether `got` is `wanted`, but for what bears only on offsets.
fn is_alike(got: &Value, wanted: &Value) -> bool {
    match (got, wanted) {
        (Value::Array(got), Value::Array(wanted)) => {
            got.len() == wanted.len() && got.iter().zip(wanted).all(|(got, wanted)| is_alike(got, wanted))
        }
        (_, Value::Object(wanted)) => {
            wanted.iter().all(|(key, wanted)| key == "trim_offsets" || is_alike(&got[key], wanted))
        }
        _ => got == wanted,
    }
}

impl Tokenizer {
    /// Builds a tokenizer from the text of a `vocab.json` and a `merges.txt`. `added` is the text of an
    /// `added_tokens.json`, if the tokenizer's settings do not list its tokens.
    pub(crate) fn from_vocab_files(
        class: TokenizerClass,
        vocab: &str,
        merges: &str,
        added: Option<&str>,
        add_prefix_space: bool,
    ) -> Result<Self> {
        let vocab: Map<String, Value> = serde_json::from_str(vocab)?;
        let end = vocab.contains_key(END_OF_TEXT).then(|| AddedToken::from(END_OF_TEXT, true));
        let mut file = class.rules(add_prefix_space);
        file["model"]["vocab"] = vocab.into();
        file["model"]["merges"] = merges.lines().filter(|line| !line.is_empty()).collect();

        let added: Map<String, Value> =
            serde_json::from_str(added.unwrap_or("{}")).context("its added tokens are damaged")?;
        let mut added = Vec::from_iter(added);
        added.sort_by_key(|(_, id)| id.as_u64());
        let added = added.into_iter().map(|(name, _)| AddedToken::from(name, false));
        Self::from_json(&file.to_string())?.with_tokens(end.into_iter().chain(added), usize::MAX)
    }

    /// Whether `class` gives this tokenizer's ids and text, from its tokens and merges.
    pub(crate) fn is_of_class(&self, class: TokenizerClass) -> Result<bool> {
        let file = self.to_json()?;
        let mut rules = class.rules(false);
        rules["decoder"] = json!({"type": "ByteLevel"});
        rules["model"] =
            json!({"type": "BPE", "dropout": null, "byte_fallback": false, "ignore_merges": false});
        let has_affix = ["continuing_subword_prefix", "end_of_word_suffix"]
            .iter()
            .any(|key| file["model"][key].as_str().is_some_and(|affix| !affix.is_empty()));
        // The class would add this token.
        let has_end = self.standard().get_added_vocabulary().get_vocab().contains_key(END_OF_TEXT);
        Ok(is_alike(&file, &rules) && !has_affix && has_end)
    }
}

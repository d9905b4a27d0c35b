//! Which of llama.cpp's tokenizers gives the ids of a `tokenizer.json`. llama.cpp reads no such file: its rules for
//! cutting text are built in, and chosen by name.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::formats::gguf::words::{self, PHI3_KEEPS_SPACE};
use crate::tokenizer::{Tokenizer, byte_symbol};

pub(super) enum Scheme {
    /// Merges of bytes, within the words that the pre-tokenizer named `pre` cuts.
    ByteLevel { pre: &'static str },
    /// Merges of characters by the score of the result, with `▁` for a space and bytes for unknown characters.
    SentencePiece { space_prefix: bool, scores: HashMap<u32, f32> },
    /// One token for each character.
    Characters,
}

#[derive(Deserialize)]
pub(super) struct Added {
    pub id: u32,
    pub special: bool,
    pub content: String,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    normalized: bool,
}

#[derive(Deserialize)]
pub(super) struct Bpe {
    pub vocab: HashMap<String, u32>,
    pub merges: Vec<(String, String)>,
    pub unk_token: Option<String>,
    dropout: Option<f32>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    byte_fallback: bool,
    ignore_merges: bool,
}

/// What decides the ids in a `tokenizer.json`.
#[derive(Deserialize)]
pub(super) struct Rules {
    pub added_tokens: Vec<Added>,
    pub model: Bpe,
    normalizer: Value,
    pre_tokenizer: Value,
}

/// The name of a byte that SentencePiece falls back to.
pub(super) fn byte_token(byte: u8) -> String {
    format!("<0x{byte:02X}>")
}

/// The steps of a normalizer or a pre-tokenizer, with any sequences flattened.
fn steps(stage: &Value) -> Vec<&Value> {
    match stage["normalizers"].as_array().or(stage["pretokenizers"].as_array()) {
        Some(inner) => inner.iter().flat_map(steps).collect(),
        None => Vec::from_iter((!stage.is_null()).then_some(stage)),
    }
}

/// Whether `stage` has just the steps `wanted`, with the settings that those give.
fn has_steps(stage: &Value, wanted: &[&Value]) -> bool {
    let has = |(step, wanted): (&&Value, &&Value)| {
        wanted.as_object().into_iter().flatten().all(|(key, value)| step[key] == *value)
    };
    let steps = steps(stage);
    steps.len() == wanted.len() && steps.iter().zip(wanted).all(has)
}

impl Rules {
    pub fn of(tokenizer: &Tokenizer, architecture: &str) -> Result<Self> {
        let mut file = tokenizer.to_json()?;
        // Keeping only a pattern's matches is the same as isolating them, where all text matches, as it does in each of
        // llama.cpp's.
        if let Some(split) = file.pointer_mut("/pre_tokenizer/pretokenizers/0")
            && (split["behavior"] == "Removed" && split["invert"] == true)
        {
            split["behavior"] = "Isolated".into();
            split["invert"] = false.into();
        }
        let kind = &file["model"]["type"];
        ensure!(kind == "BPE", "its model is {kind}, and only BPE is exported");
        let rules: Self = serde_json::from_value(file)?;
        let model = &rules.model;
        for (key, is_set) in [
            ("dropout", model.dropout.is_some_and(|rate| rate > 0.0)),
            (
                "continuing_subword_prefix",
                model.continuing_subword_prefix.iter().any(|text| !text.is_empty()),
            ),
            ("end_of_word_suffix", model.end_of_word_suffix.iter().any(|text| !text.is_empty())),
        ] {
            ensure!(!is_set, "it sets `{key}`, which llama.cpp lacks");
        }
        let strips = architecture == "phi3" && rules.strips_as_phi3();
        for Added { content, single_word, lstrip, rstrip, .. } in &rules.added_tokens {
            let rstrip = &(*rstrip && !strips);
            for (key, is_set) in [("single_word", single_word), ("lstrip", lstrip), ("rstrip", rstrip)] {
                ensure!(
                    !is_set,
                    "its token `{content}` sets `{key}`, which GGUF has no place for; to have mila give llama.cpp's ids, \
                 set that to false for each token in the model's tokenizer.json"
                );
            }
        }
        Ok(rules)
    }

    /// Whether just those added tokens swallow the whitespace after them that llama.cpp has do so in Phi-3.
    pub fn strips_as_phi3(&self) -> bool {
        let has = |name: &&str| self.added_tokens.iter().any(|token| token.content == *name);
        PHI3_KEEPS_SPACE.iter().chain(&["</s>"]).all(has)
            && self
                .added_tokens
                .iter()
                .all(|token| token.rstrip != PHI3_KEEPS_SPACE.contains(&&*token.content))
    }

    pub fn scheme(&self, notes: &mut Vec<String>) -> Result<Scheme> {
        if steps(&self.pre_tokenizer).iter().any(|step| step["type"] == "ByteLevel") {
            self.byte_level(notes)
        } else if self.model.byte_fallback {
            self.sentence_piece()
        } else {
            self.characters(notes)
        }
    }

    fn byte_level(&self, notes: &mut Vec<String>) -> Result<Scheme> {
        let Self { normalizer, pre_tokenizer, model, .. } = self;
        if has_steps(normalizer, &[&json!({ "type": "NFC" })]) {
            notes.push("llama.cpp does not normalize text, so give it prompts in Unicode's NFC".into());
        } else {
            ensure!(
                has_steps(normalizer, &[]),
                "llama.cpp does not normalize text, and its normalizer is {normalizer}"
            );
        }
        let fits = |words: &&words::Words| {
            has_steps(pre_tokenizer, &Vec::from_iter(&words.steps()))
                && words.ignores_merges == model.ignore_merges
        };
        let is_nfc = !has_steps(normalizer, &[]);
        let nearest = words::ALL.iter().filter(fits).min_by_key(|words| words.is_nfc != is_nfc);
        let Some(pre) = nearest.map(|words| words.names[0]) else {
            bail!(
                "it cuts text into words by none of llama.cpp's rules {}: its pre-tokenizer is {pre_tokenizer}, \
                 and `ignore_merges` is {}",
                words::known(),
                model.ignore_merges
            );
        };
        // llama.cpp drops a byte that has no token. So does our tokenizer, unless it has a fallback.
        let absent = (0..=u8::MAX).find(|&byte| !model.vocab.contains_key(&byte_symbol(byte).to_string()));
        if let Some(byte) = absent.filter(|_| model.unk_token.is_some() || model.byte_fallback) {
            bail!("it has no token for the byte {byte}, which llama.cpp would drop");
        }
        Ok(Scheme::ByteLevel { pre })
    }

    fn sentence_piece(&self) -> Result<Scheme> {
        let Self { normalizer, pre_tokenizer, model, .. } = self;
        let prepend = json!({ "type": "Prepend", "prepend": "▁" });
        let replace = json!({ "type": "Replace", "pattern": { "String": " " }, "content": "▁" });
        let metaspace = json!({ "type": "Metaspace", "replacement": "▁", "split": false });
        // Gemma's, which finds no space once they are replaced.
        let at_spaces = json!({ "type": "Split", "pattern": { "String": " " }, "invert": false });
        let space_prefix = if has_steps(normalizer, &[&prepend, &replace]) && has_steps(pre_tokenizer, &[]) {
            true
        } else if has_steps(normalizer, &[&replace])
            && (has_steps(pre_tokenizer, &[]) || has_steps(pre_tokenizer, &[&at_spaces]))
        {
            false
        } else if has_steps(normalizer, &[]) && has_steps(pre_tokenizer, &[&metaspace]) {
            ensure!(
                steps(pre_tokenizer)[0]["prepend_scheme"] == "never",
                "llama.cpp puts a space before all text and after each special token, where its `Metaspace` may not, \
                 and so would give other ids; to have mila give those too, set `pre_tokenizer` to null in the model's \
                 tokenizer.json, and `normalizer` to {}",
                json!({ "type": "Sequence", "normalizers": [prepend, replace] })
            );
            false
        } else {
            bail!(
                "llama.cpp's SentencePiece only writes spaces as `▁`, but its normalizer is {normalizer} and its \
                 pre-tokenizer is {pre_tokenizer}"
            );
        };
        ensure!(!model.ignore_merges, "it sets `ignore_merges`, which llama.cpp's SentencePiece lacks");
        if let Some(name) = (0..=u8::MAX).map(byte_token).find(|name| !model.vocab.contains_key(name)) {
            bail!("it falls back to bytes, but has no token `{name}`");
        }
        if let Some(token) =
            self.added_tokens.iter().find(|token| token.normalized && !has_steps(normalizer, &[]))
        {
            bail!("its token `{}` sets `normalized`, which GGUF has no place for", token.content);
        }
        Ok(Scheme::SentencePiece { space_prefix, scores: self.scores()? })
    }

    /// A score for each token, such that llama.cpp's SentencePiece gives the ids of our merges.
    ///
    /// llama.cpp joins any two neighbours that spell a token, the best score first. In any text, the only pair that can
    /// come to spell a token is the pair that is left last when the token's own text is merged. So the token's score
    /// is minus the rank of that merge. If that pair has no merge, the ids would differ, and it is an error.
    fn scores(&self) -> Result<HashMap<u32, f32>> {
        let pairs = self.model.merges.iter().map(|(left, right)| (left.as_str(), right.as_str()));
        let ranks: HashMap<_, u32> = pairs.zip(0..).collect();
        let mut scores = HashMap::new();
        for (name, &id) in &self.model.vocab {
            let mut bounds: Vec<_> =
                name.char_indices().map(|(start, _)| start).chain([name.len()]).collect();
            let rank = |three: &[usize]| ranks.get(&(&name[three[0]..three[1]], &name[three[1]..three[2]]));
            while let Some((&rank, left)) =
                bounds.windows(3).enumerate().filter_map(|(left, three)| Some((rank(three)?, left))).min()
            {
                bounds.remove(left + 1);
                scores.insert(id, -(rank as f32));
            }
            if let [_, middle, _] = bounds[..]
                && self.added_tokens.iter().all(|token| token.id != id)
            {
                let (left, right) = name.split_at(middle);
                bail!(
                    "llama.cpp would join `{left}` and `{right}` into the token `{name}`, but no merge does"
                );
            }
        }
        Ok(scores)
    }

    fn characters(&self, notes: &mut Vec<String>) -> Result<Scheme> {
        let Bpe { vocab, unk_token, .. } = &self.model;
        let is_plain = has_steps(&self.normalizer, &[])
            && has_steps(&self.pre_tokenizer, &[])
            && self.added_tokens.iter().all(|token| token.special)
            && unk_token.as_ref().is_none_or(|name| !vocab.contains_key(name))
            && vocab.keys().all(|name| name.chars().count() == 1);
        ensure!(is_plain, "llama.cpp's BPE works on bytes or falls back to them, and this one does neither");
        // llama.cpp's matcher loops forever on an unknown character that begins with the same byte as a known one.
        if let Some(name) = vocab.keys().filter(|name| !name.is_ascii()).min() {
            bail!(
                "it has one token for each character, which llama.cpp follows safely only within ASCII, and \
                 `{name}` is among them; train with a \"byte\" or \"bpe\" tokenizer"
            );
        }
        notes.push("llama.cpp fails on a prompt with a character that the tokenizer lacks".into());
        Ok(Scheme::Characters)
    }
}

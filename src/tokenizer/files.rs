//! The files of a folder that say how its model reads and writes text.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Tokenizer, token_text};
use crate::io::files;
use crate::io::files::owned::CONFIG;

pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const GENERATION: &str = "generation_config.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// The `config.json` of the Hugging Face model that this one began as.
pub(crate) const SOURCE_CONFIG: &str = "source_config.json";
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// What transformers keeps beside a tokenizer. They are carried along as they are, for export.
pub(crate) const COMPANIONS: [&str; 4] = [TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE, SOURCE_CONFIG];
/// A tokenizer's older files. They are carried along too, if a model came with no `tokenizer.json`.
pub(crate) const VOCAB_FILES: [&str; 3] = ["vocab.json", "merges.txt", "added_tokens.json"];

/// A model's tokenizer, with its chat template, end tokens and generation settings.
#[derive(Clone, Debug, Default)]
pub(crate) struct TextFiles {
    pub tokenizer: Option<Tokenizer>,
    /// The ids that end a reply.
    pub end_tokens: Vec<u32>,
    /// The other settings of `generation_config.json`, such as `temperature`.
    pub generation: Map<String, Value>,
    /// The name and contents of each of the [`COMPANIONS`] and [`VOCAB_FILES`] that the model has.
    pub companions: Vec<(&'static str, String)>,
}

const END_TOKENS: &str = "eos_token_id";

/// transformers' `eos_token_id`.
#[derive(Debug, Default, Deserialize)]
struct EndTokens {
    #[serde(default)]
    eos_token_id: Option<OneOrMany>,
    /// The text model's config, where that is beside a vision tower's.
    #[serde(default)]
    text_config: Option<Box<EndTokens>>,
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "`eos_token_id` must be an id or a list of ids")]
enum OneOrMany {
    One(i64),
    Many(Vec<i64>),
}

impl EndTokens {
    fn read(path: &Path) -> Result<Vec<u32>> {
        let file = if path.exists() { files::read_json(path)? } else { Self::default() };
        let ids = match file.eos_token_id.or_else(|| file.text_config?.eos_token_id) {
            None => Vec::new(),
            Some(OneOrMany::One(id)) => vec![id],
            Some(OneOrMany::Many(ids)) => ids,
        };
        Ok(ids.into_iter().filter_map(|id| id.try_into().ok()).collect())
    }
}

/// The vocabulary size of the model in `folder`, from transformers' config or mila's. Without a model there is no
/// limit.
fn model_vocab(folder: &Path) -> usize {
    let config: Value = files::read_json(&folder.join(CONFIG)).unwrap_or_default();
    let stated = [&config["text_config"]["vocab_size"], &config["vocab_size"], &config["model"]["vocab"]];
    let vocab = stated.into_iter().find_map(Value::as_u64);
    vocab.filter(|&vocab| vocab > 0).map_or(usize::MAX, |vocab| vocab as usize)
}

impl TextFiles {
    pub fn of(tokenizer: Option<Tokenizer>) -> Self {
        Self {
            end_tokens: tokenizer.iter().filter_map(Tokenizer::end_token).collect(),
            tokenizer,
            ..Self::default()
        }
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let file = folder.join(TOKENIZER);
        Self::beside(folder, file.exists().then(|| Tokenizer::load(file)).transpose()?)
    }

    /// Combines `tokenizer` with the settings files in `folder`.
    pub fn beside(folder: &Path, tokenizer: Option<Tokenizer>) -> Result<Self> {
        Self::beside_model(folder, tokenizer, model_vocab(folder))
    }

    /// Like [`beside`](Self::beside), for a model that has `vocab` ids.
    pub fn beside_model(folder: &Path, tokenizer: Option<Tokenizer>, vocab: usize) -> Result<Self> {
        let mut text = Self::default();
        // One of mila's folders has the older files only if its source had no `tokenizer.json`.
        let keeps_vocab = !folder.join(TOKENIZER).exists() || folder.join(SOURCE_CONFIG).exists();
        let vocab_files = VOCAB_FILES.into_iter().filter(|_| keeps_vocab);
        for name in COMPANIONS.into_iter().chain(vocab_files).filter(|name| folder.join(name).exists()) {
            text.companions.push((name, files::read_text(&folder.join(name))?));
        }
        // Damaged settings are reported by what needs them.
        let settings = text.tokenizer_settings().unwrap_or_default();
        text.tokenizer = tokenizer.map(|tokenizer| tokenizer.with_tokens_of(&settings, vocab)).transpose()?;
        for file in [CONFIG, GENERATION] {
            let declared = EndTokens::read(&folder.join(file))?;
            if !declared.is_empty() {
                text.end_tokens = declared;
            }
        }
        if text.end_tokens.is_empty() {
            text.end_tokens.extend(text.tokenizer.as_ref().and_then(Tokenizer::end_token));
        }
        if folder.join(GENERATION).exists() {
            text.generation = files::read_json(&folder.join(GENERATION))?;
            text.generation.shift_remove(END_TOKENS);
        }
        Ok(text)
    }

    pub fn companion(&self, name: &str) -> Option<&str> {
        self.companions.iter().find(|file| file.0 == name).map(|file| file.1.as_str())
    }

    /// The JSON object in the companion file `name`, or an empty one if there is no such file.
    pub fn companion_json(&self, name: &str) -> Result<Value> {
        let text = self.companion(name).unwrap_or("{}");
        let object = serde_json::from_str(text).with_context(|| format!("the model's {name} is damaged"))?;
        Ok(Value::Object(object))
    }

    pub fn set_companion(&mut self, name: &'static str, contents: String) {
        self.companions.retain(|file| file.0 != name);
        self.companions.push((name, contents));
    }

    /// The settings of `special_tokens_map.json`, overridden by those of `tokenizer_config.json`.
    pub fn tokenizer_settings(&self) -> Result<Map<String, Value>> {
        let mut settings = Map::new();
        for name in [SPECIAL_TOKENS, TOKENIZER_CONFIG] {
            let read: Map<_, _> = serde_json::from_str(self.companion(name).unwrap_or("{}"))
                .with_context(|| format!("the model's {name} is damaged"))?;
            for (key, value) in read {
                if !value.is_null() || !settings.contains_key(&key) {
                    settings.insert(key, value);
                }
            }
        }
        Ok(settings)
    }

    /// The token that ends a text: the tokenizer's `eos_token`, or else the model's first end token. Only where
    /// nothing is declared does it go by the usual names.
    pub fn declared_end(&self) -> Option<u32> {
        let tokenizer = self.tokenizer.as_ref()?;
        let settings = self.tokenizer_settings().unwrap_or_default();
        let named = settings.get("eos_token").and_then(|name| tokenizer.single_id(token_text(name)?));
        let known = self.end_tokens.iter().copied().find(|&id| (id as usize) < tokenizer.vocab());
        named.or(known).or_else(|| tokenizer.end_token())
    }

    /// Makes generation stop at `ids` too.
    pub fn add_end_tokens(&mut self, ids: impl IntoIterator<Item = u32>) {
        for id in ids {
            if !self.end_tokens.contains(&id) {
                self.end_tokens.push(id);
            }
        }
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        if let Some(tokenizer) = &self.tokenizer {
            tokenizer.save(folder.join(TOKENIZER))?;
        }
        let mut generation = self.generation.clone();
        if !self.end_tokens.is_empty() {
            generation.insert(END_TOKENS.into(), json!(self.end_tokens));
        }
        if !generation.is_empty() {
            files::write_json(&folder.join(GENERATION), &generation)?;
        }
        for (name, text) in &self.companions {
            files::write_atomically(&folder.join(name), |out| Ok(out.write_all(text.as_bytes())?))?;
        }
        Ok(())
    }

    /// The files that `write` may write.
    pub fn names() -> impl Iterator<Item = &'static str> {
        [TOKENIZER, GENERATION].into_iter().chain(COMPANIONS).chain(VOCAB_FILES)
    }
}

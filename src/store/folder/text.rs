//! The files of a folder that say how its model reads and writes text.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{COMPANIONS, CONFIG, GENERATION, TOKENIZER};
use crate::{Tokenizer, files};

/// Everything about a model's text: its tokenizer, and what came with that.
#[derive(Clone, Debug, Default)]
pub(crate) struct TextFiles {
    pub tokenizer: Option<Tokenizer>,
    /// The ids that end a reply.
    pub end_tokens: Vec<u32>,
    pub companions: Vec<(&'static str, String)>,
}

/// transformers' `eos_token_id`.
#[derive(Debug, Default, Serialize, Deserialize)]
struct EndTokens {
    #[serde(default)]
    eos_token_id: Option<OneOrMany>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(untagged, expecting = "`eos_token_id` must be an id or a list of ids")]
enum OneOrMany {
    One(i64),
    Many(Vec<i64>),
}

impl EndTokens {
    fn read(path: &Path) -> Result<Vec<u32>> {
        let ids = match if path.exists() { files::read_json::<Self>(path)?.eos_token_id } else { None } {
            None => Vec::new(),
            Some(OneOrMany::One(id)) => vec![id],
            Some(OneOrMany::Many(ids)) => ids,
        };
        Ok(ids.into_iter().filter_map(|id| id.try_into().ok()).collect())
    }
}

impl TextFiles {
    pub fn of(tokenizer: Option<Tokenizer>) -> Self {
        Self {
            end_tokens: tokenizer.iter().filter_map(Tokenizer::end_token).collect(),
            tokenizer,
            companions: Vec::new(),
        }
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let mut text =
            Self::of(folder.join(TOKENIZER).exists().then(|| Tokenizer::load(folder)).transpose()?);
        for file in [CONFIG, GENERATION] {
            let declared = EndTokens::read(&folder.join(file))?;
            if !declared.is_empty() {
                text.end_tokens = declared;
            }
        }
        for name in COMPANIONS.into_iter().filter(|name| folder.join(name).exists()) {
            text.companions.push((name, files::read_text(&folder.join(name))?));
        }
        Ok(text)
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        self.tokenizer.as_ref().map_or(Ok(()), |tokenizer| tokenizer.save(folder.join(TOKENIZER)))?;
        if !self.end_tokens.is_empty() {
            let eos_token_id = Some(OneOrMany::Many(self.end_tokens.iter().map(|&id| id.into()).collect()));
            files::write_json(&folder.join(GENERATION), &EndTokens { eos_token_id })?;
        }
        let write = |(name, text): &(&str, String)| {
            files::write_atomically(&folder.join(name), |out| Ok(out.write_all(text.as_bytes())?))
        };
        self.companions.iter().try_for_each(write)
    }

    /// Deletes whatever `write` may have left in `folder`.
    pub fn remove(folder: &Path) -> Result<()> {
        let paths = [TOKENIZER, GENERATION].into_iter().chain(COMPANIONS).map(|name| folder.join(name));
        paths.filter(|path| path.exists()).try_for_each(|path| {
            fs::remove_file(&path).with_context(|| format!("can't remove {}", path.display()))
        })
    }
}

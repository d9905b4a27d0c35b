//! Which tokenizer a run's data gets.

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::reading::Plan;
use super::shards::Shards;
use crate::store::folder::{SOURCE_CONFIG, TOKENIZER, TextFiles};
use crate::{Tokenizer, TokenizerConfig};

/// Where a run's tokenizer comes from.
#[derive(Clone, Copy)]
pub(crate) enum TokenizerChoice<'a> {
    /// A new model makes its own.
    Make(&'a TokenizerConfig),
    /// A model that is fine-tuned or resumed keeps the one it has, or the lack of one.
    Given(&'a TextFiles),
}

/// That choice, once the kinds of the inputs are known.
pub(super) enum Choice<'a> {
    Learn(&'a TokenizerConfig),
    Known(TextFiles),
}

impl<'a> TokenizerChoice<'a> {
    /// A prepared folder brings its tokenizer, in place of one that would be learnt.
    pub(super) fn settle(self, plan: &Plan<'_>, prepared: &[Shards]) -> Result<Choice<'a>> {
        let first = |is_text: bool| plan.all().find(|input| input.tokens().is_none() == is_text);
        let mut text = match (self, prepared.first(), first(true), first(false)) {
            (Self::Given(text), ..) => text.clone(),
            (Self::Make(config), ..) if !config.learns_from_text() => {
                TextFiles::of(Some(Tokenizer::make(config, &[], &[])?))
            }
            (_, Some(shards), ..) => TextFiles::read(&shards.folder)?,
            (_, _, None, _) => TextFiles::default(),
            (Self::Make(config), _, _, None) => return Ok(Choice::Learn(config)),
            (_, _, Some(text), Some(ids)) => bail!(
                "{} is text and {} holds token ids, which a new tokenizer would not match; use one kind of \
                 file, or name the tokenizer of the ids with {{\"type\": \"file\", \"path\": ...}}",
                text.name.display(),
                ids.name.display()
            ),
        };
        if let (None, Some(input)) = (&text.tokenizer, first(true)) {
            bail!(
                "{} is text, but the model has no tokenizer; give token ids in a .bin file, or put a \
                 tokenizer.json in the model's folder",
                input.name.display()
            );
        }
        for (shards, ours) in prepared.iter().filter_map(|shards| Some((shards, text.tokenizer.as_ref()?))) {
            ensure!(
                Tokenizer::load(shards.folder.join(TOKENIZER))?.digest()? == ours.digest()?,
                "{} was prepared with another tokenizer; prepare it again with the same config and `--init`",
                shards.folder.display()
            );
        }
        if prepared.iter().any(|shards| shards.has_chats) {
            text.ensure_chat_template();
        }
        Ok(Choice::Known(text))
    }
}

impl Choice<'_> {
    /// Tells it from any choice that would give other tokens.
    pub fn identity(&self) -> Result<String> {
        match self {
            Self::Learn(config) => Ok(json!(config).to_string()),
            Self::Known(text) => text.identity(),
        }
    }

    /// What goes with the tokens that this choice once gave.
    pub fn text_of(&self, shards: &Shards) -> Result<TextFiles> {
        let mut text = match self {
            Self::Learn(_) => TextFiles::read(&shards.folder)?,
            Self::Known(text) => text.clone(),
        };
        text.tokenizer
            .as_ref()
            .with_context(|| format!("{} has lost its tokenizer", shards.folder.display()))?;
        if shards.has_chats {
            text.ensure_chat_template();
        }
        Ok(text)
    }

    pub fn into_text(self) -> TextFiles {
        if let Self::Known(text) = self { text } else { TextFiles::default() }
    }
}

impl TextFiles {
    /// The same after it has been saved and read again, so that a resumed run finds its tokens.
    pub(super) fn identity(&self) -> Result<String> {
        let mut companions: Vec<_> = self.companions.iter().filter(|file| file.0 != SOURCE_CONFIG).collect();
        companions.sort();
        let tokenizer = self.tokenizer.as_ref().map(Tokenizer::digest).transpose()?;
        Ok(json!([tokenizer, self.end_tokens, companions]).to_string())
    }
}

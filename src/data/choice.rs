//! Which tokenizer a run's data gets.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::reading::Plan;
use super::shards::Shards;
use crate::tokenizer::files::{CHAT_TEMPLATE, SOURCE_CONFIG, TOKENIZER, TextFiles};
use crate::tokenizer::{ChatTemplate, Tokenizer, TokenizerConfig};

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
        let with_tokens =
            prepared.iter().map(|shards| TextFiles::read(&shards.folder)).collect::<Result<Vec<_>>>()?;
        let mut text = match (self, with_tokens.first(), first(true), first(false)) {
            (Self::Given(text), ..) => text.clone(),
            (Self::Make(TokenizerConfig::File { path }), ..) => text_of_file(path)?,
            (Self::Make(config @ TokenizerConfig::Byte {}), prepared, ..) => {
                let bytes = Tokenizer::make(config, &[], &[])?;
                let theirs = prepared.and_then(|text| text.tokenizer.as_ref());
                let has_end = theirs.map_or(plan.has_records(), |theirs| theirs.end_token().is_some());
                TextFiles::of(Some(if has_end { bytes.with_end_token()? } else { bytes }))
            }
            (_, Some(text), ..) => text.clone(),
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
        for (shards, theirs) in prepared.iter().zip(&with_tokens) {
            expect_to_suit(shards, theirs, &text, plan.settings.legacy)?;
            text.follow(shards, theirs)?;
        }
        Ok(Choice::Known(text))
    }
}

/// The tokenizer at `path`, with the settings and the template beside it.
fn text_of_file(path: &Path) -> Result<TextFiles> {
    let tokenizer = Some(Tokenizer::load(path)?);
    match path.parent().filter(|_| path.ends_with(TOKENIZER)).or(path.is_dir().then_some(path)) {
        Some(folder) => {
            // What they say of their own model says nothing of a new one.
            let mut text = TextFiles::beside(folder, tokenizer)?;
            text.generation.clear();
            text.add_end_tokens(text.declared_end());
            text.companions.retain(|file| file.0 != SOURCE_CONFIG);
            Ok(text)
        }
        None => Ok(TextFiles::of(tokenizer)),
    }
}

/// Refuses prepared tokens that `ours` would have made otherwise. A run that began on them `legacy` goes on.
fn expect_to_suit(shards: &Shards, theirs: &TextFiles, ours: &TextFiles, legacy: bool) -> Result<()> {
    let Some(tokenizer) = &ours.tokenizer else { return Ok(()) };
    let other = |what| {
        format!(
            "{} was prepared with another {what}; prepare it again with the same config and `--init`",
            shards.folder.display()
        )
    };
    // Reading a folder adds the tokens of its settings, of which a model may have had no room for some.
    let digest = tokenizer.digest()?;
    let is_same = |theirs: &Tokenizer| theirs.digest().is_ok_and(|theirs| theirs == digest);
    ensure!(
        theirs.tokenizer.as_ref().is_some_and(is_same)
            || is_same(&Tokenizer::load(shards.folder.join(TOKENIZER))?),
        other("tokenizer")
    );
    if shards.summary.has_chats && ChatTemplate::exists(ours) && !legacy {
        let [ours, theirs] =
            [ours, theirs].map(|text| ChatTemplate::of(text).map(|template| template.identity()));
        ensure!(ours? == theirs?, other("chat template"));
    }
    Ok(())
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
        let Self::Known(text) = self else {
            let text = TextFiles::read(&shards.folder)?;
            text.tokenizer
                .as_ref()
                .with_context(|| format!("{} has lost its tokenizer", shards.folder.display()))?;
            return Ok(text);
        };
        let mut text = text.clone();
        text.follow(shards, &TextFiles::beside(&shards.folder, None)?)?;
        Ok(text)
    }

    pub fn into_text(self) -> TextFiles {
        if let Self::Known(text) = self { text } else { TextFiles::default() }
    }
}

impl TextFiles {
    /// Has a model stop where the examples in `shards`, which were prepared with `theirs`, end.
    fn follow(&mut self, shards: &Shards, theirs: &Self) -> Result<()> {
        if shards.splits[0].holds_examples() {
            self.add_end_tokens(theirs.end_tokens.iter().copied());
        }
        if !shards.summary.has_chats {
            return Ok(());
        }
        if !ChatTemplate::exists(self)
            && let (Some(template), _) = ChatTemplate::parts(theirs)?
        {
            self.set_companion(CHAT_TEMPLATE, template);
        }
        self.end_turns()
    }

    /// The same after it has been saved and read again, so that a resumed run finds its tokens.
    pub(super) fn identity(&self) -> Result<String> {
        let mut companions: Vec<_> = self.companions.iter().filter(|file| file.0 != SOURCE_CONFIG).collect();
        companions.sort();
        let tokenizer = self.tokenizer.as_ref().map(Tokenizer::digest).transpose()?;
        Ok(json!([tokenizer, self.end_tokens, companions]).to_string())
    }
}

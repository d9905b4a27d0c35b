//! Chooses the tokenizer for a run's data.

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
    /// A new model trains or loads the tokenizer of its config.
    Make(&'a TokenizerConfig),
    /// A model that is fine-tuned or resumed keeps the one it has, or the lack of one.
    Given(&'a TextFiles),
}

/// A [`TokenizerChoice`] after the inputs have been listed: a tokenizer still to train, or one that is known.
pub(super) enum ResolvedTokenizer<'a> {
    Learn(&'a TokenizerConfig),
    Known(TextFiles),
}

impl<'a> TokenizerChoice<'a> {
    /// Decides on the tokenizer for the inputs of `plan`. That of a `prepared` folder replaces one that would be
    /// trained.
    pub(super) fn resolve(self, plan: &Plan<'_>, prepared: &[Shards]) -> Result<ResolvedTokenizer<'a>> {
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
            (Self::Make(config), _, _, None) => return Ok(ResolvedTokenizer::Learn(config)),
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
            expect_same_tokenization(shards, theirs, &text, plan.settings.legacy)?;
            text.adopt_end_tokens(shards, theirs)?;
        }
        Ok(ResolvedTokenizer::Known(text))
    }
}

/// The tokenizer at `path`, with the settings and the template beside it.
fn text_of_file(path: &Path) -> Result<TextFiles> {
    let tokenizer = Some(Tokenizer::load(path)?);
    match path.parent().filter(|_| path.ends_with(TOKENIZER)).or(path.is_dir().then_some(path)) {
        Some(folder) => {
            // The folder's generation settings and source config describe its own model, so a new model drops them.
            let mut text = TextFiles::beside(folder, tokenizer)?;
            text.generation.clear();
            text.add_end_tokens(text.declared_end());
            text.companions.retain(|file| file.0 != SOURCE_CONFIG);
            Ok(text)
        }
        None => Ok(TextFiles::of(tokenizer)),
    }
}

/// Refuses shards whose tokenizer or chat template, in `theirs`, differs from `ours`. A `legacy` run may have another
/// template.
fn expect_same_tokenization(
    shards: &Shards,
    theirs: &TextFiles,
    ours: &TextFiles,
    legacy: bool,
) -> Result<()> {
    let Some(tokenizer) = &ours.tokenizer else { return Ok(()) };
    let other = |what| {
        format!(
            "{} was prepared with another {what}; prepare it again with the same config and `--init`",
            shards.folder.display()
        )
    };
    // Reading a folder adds the tokens of its `tokenizer_config.json`, which may not all have fitted the model's
    // vocabulary. So the bare `tokenizer.json` counts as a match too.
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

impl ResolvedTokenizer<'_> {
    /// A part of the cache key. It differs between any two choices that give different tokens.
    pub fn identity(&self) -> Result<String> {
        match self {
            Self::Learn(config) => Ok(json!(config).to_string()),
            Self::Known(text) => text.identity(),
        }
    }

    /// The tokenizer and settings for `shards`, which were cached under this choice.
    pub fn text_of(&self, shards: &Shards) -> Result<TextFiles> {
        let Self::Known(text) = self else {
            let text = TextFiles::read(&shards.folder)?;
            text.tokenizer
                .as_ref()
                .with_context(|| format!("{} has lost its tokenizer", shards.folder.display()))?;
            return Ok(text);
        };
        let mut text = text.clone();
        text.adopt_end_tokens(shards, &TextFiles::beside(&shards.folder, None)?)?;
        Ok(text)
    }

    pub fn into_text(self) -> TextFiles {
        if let Self::Known(text) = self { text } else { TextFiles::default() }
    }
}

impl TextFiles {
    /// Takes over the end tokens, and any missing chat template, from `theirs`, with which `shards` were prepared.
    /// Generation then stops where their examples end.
    fn adopt_end_tokens(&mut self, shards: &Shards, theirs: &Self) -> Result<()> {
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

    /// A part of the cache key. Saving and loading do not change it, so a resumed run finds its tokens.
    pub(super) fn identity(&self) -> Result<String> {
        let mut companions: Vec<_> = self.companions.iter().filter(|file| file.0 != SOURCE_CONFIG).collect();
        companions.sort();
        let tokenizer = self.tokenizer.as_ref().map(Tokenizer::digest).transpose()?;
        Ok(json!([tokenizer, self.end_tokens, companions]).to_string())
    }
}

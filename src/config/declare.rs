//! The model that a config describes, without training it.

use std::path::PathBuf;

use anyhow::Result;
use mila_core::quantize::Format;
use mila_core::{DType, Device};
use mila_nn::{Model, ModelConfig};

use crate::data::{Corpus, TokenizerChoice};
use crate::language_model::declare_held;
use crate::{Config, DataSource, Event, LanguageModel, Tokenizer, TokenizerConfig};

/// What [`Config::declare_model`] needs beside a config.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeclareOptions {
    /// The model that would be fine-tuned, as in [`TrainOptions::init`](crate::TrainOptions::init).
    pub init: Option<PathBuf>,
    /// The format that the weights are held in, in place of any quantization profile.
    pub weights: Option<Format>,
}

impl Config {
    /// The model that [`train`](crate::train) would start from, with unbound slots: enough for its tree and its
    /// [`Footprint`](crate::Footprint). It allocates no weights and fetches no data.
    ///
    /// The vocabulary is `model.vocab` if that is set, and otherwise the tokenizer's: the size asked of a BPE, or the
    /// characters of local data. With neither at hand it is 256, and `observe` gets a note.
    pub fn declare_model(
        &self,
        options: &DeclareOptions,
        device: &Device,
        mut observe: impl FnMut(Event<'_>),
    ) -> Result<Model> {
        self.check()?;
        let model = match &options.init {
            Some(init) => {
                self.tuned(LanguageModel::inspect(init, None, device)?.model.config().clone(), init)?
            }
            None => self.sized_model(self.expected_vocab(&mut observe)?),
        };
        declare_held(model, options.weights, DType::F32, device)
    }

    /// The model with its context, and with `vocab` unless the config gives one.
    pub(crate) fn sized_model(&self, vocab: usize) -> ModelConfig {
        let mut model = self.model.clone();
        model.vocab = if model.vocab == 0 { vocab } else { model.vocab };
        model.context = if model.context == 0 { self.train.sequence } else { model.context };
        model
    }

    /// The vocabulary that training would arrive at, without fetching anything or learning a BPE.
    pub(crate) fn expected_vocab(&self, observe: &mut dyn FnMut(Event<'_>)) -> Result<usize> {
        const GUESS: usize = 256;
        let sources = &self.data.train;
        let is_local =
            !sources.is_empty() && sources.iter().all(|source| matches!(source, DataSource::Path(_)));
        Ok(match &self.tokenizer {
            _ if self.model.vocab > 0 => self.model.vocab,
            TokenizerConfig::Byte {} => 256,
            TokenizerConfig::Bpe { vocab } => *vocab,
            TokenizerConfig::File { path } => Tokenizer::load(path)?.vocab(),
            TokenizerConfig::Char {} if is_local => {
                Corpus::load(&self.data, TokenizerChoice::Make(&self.tokenizer), observe)?.vocab()
            }
            TokenizerConfig::Char {} => {
                observe(Event::Note(&format!(
                    "assuming {GUESS} characters; pass `--data`, or set `model.vocab`, for exact figures"
                )));
                GUESS
            }
        })
    }
}

//! The model that a config describes, without training it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use mila_core::quantize::Format;
use mila_core::{DType, Device};
use mila_nn::{Model, ModelConfig};

use crate::app::config::Config;
use crate::app::event::{Event, relay};
use crate::app::fitting::Context;
use crate::data::{Corpus, DataSource, TokenizerChoice};
use crate::io::progress::Progress;
use crate::model::{LanguageModel, declare_held};
use crate::tokenizer::{Tokenizer, TokenizerConfig};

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
    /// The model that [`train`](crate::train) would start from, with unbound parameters: enough for its tree and its
    /// [`Footprint`](crate::Footprint). It allocates no weights and fetches no data.
    ///
    /// The vocabulary is `model.vocab` if that is set, and otherwise the tokenizer's: the size asked of a BPE, or the
    /// characters of local data. With neither at hand it is 256, and `observe` gets a note.
    pub fn declare_model(
        &self,
        options: &DeclareOptions,
        device: &Device,
        observe: impl FnMut(Event<'_>),
    ) -> Result<Model> {
        self.check()?;
        let model = match &options.init {
            Some(init) => {
                self.tuned(LanguageModel::inspect(init, None, device)?.model.config().clone(), init)?
            }
            None => self.sized_model(self.expected_vocab(&mut relay(observe))?),
        };
        declare_held(model, options.weights, DType::F32, device)
    }

    /// The model with its context, and with `vocab` unless the config gives one.
    pub(crate) fn sized_model(&self, vocab: usize) -> ModelConfig {
        let mut model = self.model.clone();
        if model.vocab == 0 {
            model.vocab = vocab;
        }
        if model.context == 0 {
            model.context = self.train.without_data(usize::MAX).sequence;
        }
        model
    }

    pub(crate) fn context_for(&self, init: Option<&Path>, device: &Device) -> Result<Context> {
        let tuned = init.map(|init| LanguageModel::inspect(init, None, device)).transpose()?;
        Ok(Context::of(self, tuned.map(|tuned| tuned.model.config().context)))
    }

    fn has_local_data(&self) -> bool {
        let sources = &self.data.train;
        !sources.is_empty() && sources.iter().all(|source| matches!(source, DataSource::Path(_)))
    }

    fn has_records(&self) -> bool {
        self.data_settings().is_ok_and(|settings| Corpus::has_records(&self.data, &settings))
    }

    fn corpus(&self, choice: TokenizerChoice, observe: &mut dyn FnMut(Progress<'_>)) -> Result<Corpus> {
        Corpus::load(&self.data, &self.data_settings()?, choice, observe)
    }

    /// Resolves a `train.sequence` of `"auto"` as training would, if the data is records that need no fetching.
    #[cfg(feature = "cli")]
    pub(crate) fn measure_sequence(
        &mut self,
        init: Option<&Path>,
        device: &Device,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<()> {
        if self.train.sequence != crate::train::TrainConfig::AUTO_SEQUENCE
            || !self.has_local_data()
            || !self.has_records()
        {
            return Ok(());
        }
        let context = self.context_for(init, device)?;
        let given = init.map(|init| self.text_for_tuning(init, observe)).transpose()?;
        let corpus = self.corpus(
            given.as_ref().map_or(TokenizerChoice::Make(&self.tokenizer), TokenizerChoice::Given),
            observe,
        )?;
        self.train.sequence = corpus.fit(self, context)?.sequence;
        Ok(())
    }

    /// The vocabulary that training would arrive at, without fetching anything or learning a BPE.
    pub(crate) fn expected_vocab(&self, observe: &mut dyn FnMut(Progress<'_>)) -> Result<usize> {
        const GUESS: usize = 256;
        Ok(match &self.tokenizer {
            _ if self.model.vocab > 0 => self.model.vocab,
            TokenizerConfig::Byte {} => 256 + usize::from(self.has_local_data() && self.has_records()),
            TokenizerConfig::Bpe { vocab } => *vocab,
            TokenizerConfig::File { path } => Tokenizer::load(path)?.vocab(),
            TokenizerConfig::Char {} if self.has_local_data() => {
                self.corpus(TokenizerChoice::Make(&self.tokenizer), observe)?.vocab()?
            }
            TokenizerConfig::Char {} => {
                observe(Progress::Note(&format!(
                    "assuming {GUESS} characters; pass `--data`, or set `model.vocab`, for exact sizes"
                )));
                GUESS
            }
        })
    }
}

//! The loss of a model on a stream of tokens, or on examples.

use anyhow::{Result, bail, ensure};
use mila_core::{Device, Random};
use mila_nn::{Batch, Build, Model, ModelConfig, ModuleExt};
use serde::Serialize;

use crate::data::{DataConfig, Fit, HostBatch, Packing, Tokens};
use crate::formats::trained_on::{TooLong, TrainedOn};
use crate::io::progress::Progress;
use crate::model::LanguageModel;

/// Roughly the tokens of one batch: enough for the matmuls to run at full speed.
const BATCH_TOKENS: usize = 1024;

/// How well a model predicts some tokens.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean cross-entropy, in nats.
    pub loss: f64,
    /// The exponential of the loss.
    pub perplexity: f64,
    /// How many tokens were predicted.
    pub tokens: usize,
}

/// How [`LanguageModel::evaluate_with`] cuts its tokens.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EvalOptions {
    /// The length of a stream's windows, and the most tokens that a record may have.
    pub sequence: Option<usize>,
    /// What to do with a longer record. The default is what the model's training run did.
    pub too_long: Option<TooLong>,
}

impl LanguageModel {
    /// How the model's training run read its records, as a starting point for
    /// [`read_data_with`](Self::read_data_with). It has no sources, and no `encoding`, which depends on the file.
    pub fn data_config(&self) -> DataConfig {
        let TrainedOn { field, columns, too_long, .. } = self.trained_on();
        DataConfig { field, columns, too_long, ..DataConfig::default() }
    }

    /// Cuts a stream into windows at 0, N, 2N, ... and predicts every token but the first exactly once. N is
    /// `sequence`: by default the training sequence, or where that is unknown, the context up to 1,024.
    ///
    /// Documents are masked if they were in training. Each record is scored alone and whole, and its prompt is not
    /// predicted.
    ///
    /// ```
    /// # let (run, folder) = ("tests/fixtures/formats/version-1", tempfile::tempdir()?);
    /// use mila::{DataSource, LanguageModel};
    ///
    /// let text = folder.path().join("held-out.txt");
    /// std::fs::write(&text, "abcabdabc")?;
    /// let mut model = LanguageModel::open(run, &mila::default_device()?)?;
    /// let tokens = model.read_data(&[DataSource::Path(text)], None, |_| {})?;
    /// let result = model.evaluate(&tokens, None)?;
    /// assert_eq!(result.tokens, 8);
    /// println!("perplexity {:.2}", result.perplexity);
    /// # Ok::<(), mila::Error>(())
    /// ```
    pub fn evaluate(&mut self, tokens: &Tokens, sequence: Option<usize>) -> Result<Evaluation> {
        self.evaluate_observed(tokens, &EvalOptions { sequence, too_long: None }, &mut |_| {})
    }

    /// Like [`evaluate`](Self::evaluate), and reports its progress to `observe`.
    pub(crate) fn evaluate_observed(
        &mut self,
        tokens: &Tokens,
        options: &EvalOptions,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Evaluation> {
        let trained_on = self.trained_on();
        let context = self.model.config().context;
        let window = options.sequence.unwrap_or(trained_on.sequence);
        ensure!(
            (1..=context).contains(&window),
            "the sequence must be from 1 to the model's context of {context}, got {window}"
        );
        expect_within(tokens, self.model.config().vocab)?;
        let mut fit = Fit::new(window, options.too_long.unwrap_or(trained_on.too_long));
        if options.sequence.is_none() && fit.too_long == TooLong::Refuse {
            fit.sequence = context;
        }
        let remedy = |needed: usize| {
            if needed <= context + 1 {
                format!("raise `--sequence`, which stands for `train.sequence`, to {}", needed.min(context))
            } else {
                format!("no `train.sequence` passes the model's context of {context}, so shorten them")
            }
        };
        if let Some(note) = fit.check(&[tokens], remedy)? {
            observe(Progress::Note(&note));
        }
        let Some(set) =
            EvalSet::new(tokens, fit, trained_on.mask_documents, self.model.config(), &self.device()?)?
        else {
            if tokens.holds_examples() {
                bail!("no record is left to score");
            }
            bail!("evaluation needs at least 2 tokens, got {}", tokens.len());
        };
        let length = set.length();
        let activations = self.model.estimate(Build::evaluation([1, length]))?.workspace_bytes;
        let what = format!("evaluating sequences of {length} tokens");
        self.expect_room_to_run(activations, &what, "lower `--sequence`, or take a smaller model")?;
        set.evaluate(&mut self.model, usize::MAX, observe)
    }
}

/// Refuses token ids that are outside the model's vocabulary.
pub(crate) fn expect_within(tokens: &Tokens, vocab: usize) -> Result<()> {
    let largest = tokens.largest()?.unwrap_or(0);
    ensure!(
        (largest as usize) < vocab,
        "the data holds id {largest}, but the model's vocabulary has {vocab} ids; use its tokenizer, or for a new model raise `model.vocab`"
    );
    Ok(())
}

/// The batches that one of `count` ranks takes: every `count`th, from `index`.
#[derive(Clone, Copy)]
pub(crate) struct Shard {
    pub index: usize,
    pub count: usize,
}

impl Shard {
    const WHOLE: Self = Self { index: 0, count: 1 };
}

/// Progress in token positions, padding included: `done` lie before the current batch, and `total` in all batches.
pub(crate) struct Covered {
    pub done: u64,
    pub total: u64,
}

/// Tokens to evaluate on, divided into sequences. There is at least one token to predict.
pub(crate) enum EvalSet {
    Stream { tokens: Tokens, sequence: usize, masks_documents: bool },
    Examples(Packing),
}

impl EvalSet {
    pub fn new(
        tokens: &Tokens,
        fit: Fit,
        masks_documents: bool,
        model: &ModelConfig,
        device: &Device,
    ) -> Result<Option<Self>> {
        if tokens.holds_examples() {
            // Long enough to pack tightly, and the same whatever the run's own sequence was.
            let length = (BATCH_TOKENS / 2).min(model.context);
            let packing = Packing::new(tokens, fit, length, Model::can_pack(model, device)?)?;
            return Ok((packing.sequences() > 0).then_some(Self::Examples(packing)));
        }
        let sequence = fit.window.min(tokens.len().saturating_sub(1));
        Ok((sequence > 0).then(|| Self::Stream { tokens: tokens.clone(), sequence, masks_documents }))
    }

    /// The tokens of its longest sequence.
    fn length(&self) -> usize {
        match self {
            Self::Stream { sequence, .. } => *sequence,
            Self::Examples(packing) => packing.length,
        }
    }

    /// How many sequences it has, and how many of them a `limit` of tokens takes.
    fn sequences(&self, limit: usize) -> (usize, usize) {
        let all = match self {
            Self::Stream { tokens, sequence, .. } => (tokens.len() - 1).div_ceil(*sequence),
            Self::Examples(packing) => packing.sequences(),
        };
        (all, all.min(limit.div_ceil(self.usual_length())))
    }

    fn usual_length(&self) -> usize {
        match self {
            Self::Stream { sequence, .. } => *sequence,
            Self::Examples(packing) => packing.capacity / packing.sequences(),
        }
    }

    /// Whether a `limit` of tokens covers the whole set.
    pub fn is_within(&self, limit: usize) -> bool {
        let (all, taken) = self.sequences(limit);
        taken == all
    }

    /// The first `limit` tokens of a stream. Examples have no order, so they have no start.
    pub fn start(&self, limit: usize) -> Option<Self> {
        let &Self::Stream { ref tokens, sequence, masks_documents } = self else { return None };
        Some(Self::Stream { tokens: tokens.slice(0..tokens.len().min(limit + 1)), sequence, masks_documents })
    }

    /// Builds `model` for evaluation, and calls `score` on each batch of the `shard`. If there are more than `limit`
    /// tokens, it takes evenly spread sequences. Returns how many positions all shards cover together.
    pub fn for_each_batch(
        &self,
        model: &mut Model,
        limit: usize,
        shard: Shard,
        score: &mut dyn FnMut(&mut Model, &Batch, Covered) -> Result<()>,
    ) -> Result<u64> {
        let (all, taken) = self.sequences(limit);
        let length = self.length();
        let usual = self.usual_length();
        let rows = (BATCH_TOKENS / length).clamp(1, taken);
        let device = model.build(Build::evaluation([rows, length]))?.device;

        let mut batch = Batch::with_capacity(rows, length, &device)?;
        let mut sequences = HostBatch::new(rows, length);
        let total = (taken * usual) as u64;
        for first in (0..taken).step_by(rows).skip(shard.index).step_by(shard.count) {
            let numbers = (first..taken.min(first + rows))
                .map(|index| (index as u128 * all as u128 / taken as u128) as usize);
            match self {
                Self::Stream { tokens, masks_documents, .. } => {
                    let windows =
                        numbers.map(|number| number * length..(tokens.len() - 1).min((number + 1) * length));
                    sequences.fill_windows(&mut batch, tokens, windows, *masks_documents)?;
                }
                Self::Examples(packing) => {
                    let packed = numbers.map(|number| packing.sequence(number, Random::new(0)));
                    sequences.fill_examples(&mut batch, &packing.tokens, packed)?;
                }
            }
            score(model, &batch, Covered { done: (first * usual) as u64, total })?;
        }
        Ok(total)
    }

    /// The cross-entropy of about `limit` tokens.
    pub fn evaluate(
        &self,
        model: &mut Model,
        limit: usize,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Evaluation> {
        let total = self.for_each_batch(model, limit, Shard::WHOLE, &mut |model, batch, covered| {
            observe(Progress::Evaluating { done: covered.done, total: covered.total });
            model.evaluate(batch)
        })?;
        observe(Progress::Evaluating { done: total, total });
        let metrics = model.take_metrics()?;
        Ok(Evaluation { loss: metrics.loss, perplexity: metrics.loss.exp(), tokens: metrics.tokens })
    }
}

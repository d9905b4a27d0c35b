//! The loss of a model on a stream of tokens, or on examples.

use anyhow::{Context, Result, ensure};
use mila_core::Random;
use mila_nn::{Batch, Build, Model, ModelConfig, ModuleExt};
use serde::Serialize;

use crate::data::{Corpus, Fit, Packing, Sequences};
use crate::language_model::TrainedOn;
use crate::ranks::Totals;
use crate::{DataConfig, DataSource, Event, LanguageModel, Ranks, Tokens, TooLong};

/// About the tokens of one batch: enough for the products to run at full speed.
const BATCH_TOKENS: usize = 1024;

/// How well a model predicts some tokens.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean cross-entropy, in nats.
    pub loss: f64,
    /// The exponential of the loss.
    pub perplexity: f64,
    /// The tokens that were predicted.
    pub tokens: usize,
}

/// How [`LanguageModel::evaluate_with`] cuts its tokens.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EvalOptions {
    /// The window of a stream, and the most that a record may take.
    pub sequence: Option<usize>,
    /// What becomes of a longer record. By default, what did in training.
    pub too_long: Option<TooLong>,
}

impl LanguageModel {
    /// How its run read records: a start for [`read_data_with`](Self::read_data_with). It has no sources, and no
    /// `encoding`, as that is each file's own.
    pub fn data_config(&self) -> DataConfig {
        let TrainedOn { field, columns, too_long, .. } = self.trained_on();
        DataConfig { field, columns, too_long, ..DataConfig::default() }
    }

    /// Reads `sources` for [`evaluate`](Self::evaluate), as the model's run read its own. `field` is as in
    /// [`DataConfig`], in place of the run's `field` and `columns`.
    pub fn read_data(
        &self,
        sources: &[DataSource],
        field: Option<&str>,
        observe: impl FnMut(Event<'_>),
    ) -> Result<Tokens> {
        let data = match field {
            Some(field) => DataConfig { field: Some(field.into()), ..DataConfig::default() },
            None => self.data_config(),
        };
        self.read_data_with(&DataConfig { train: sources.into(), ..data }, observe)
    }

    /// Reads all of `data.train`. Of a folder whose files have roles, it reads the test files, or else the validation files.
    pub fn read_data_with(&self, data: &DataConfig, mut observe: impl FnMut(Event<'_>)) -> Result<Tokens> {
        Corpus::read_whole(data, &self.text, &mut observe)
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
        self.evaluate_with(tokens, &EvalOptions { sequence, too_long: None }, |_| {})
    }

    /// Like [`evaluate`](Self::evaluate), and it tells `observe` how far it is.
    pub fn evaluate_with(
        &mut self,
        tokens: &Tokens,
        options: &EvalOptions,
        mut observe: impl FnMut(Event<'_>),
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
        let remedy = |needed: usize| match needed <= context + 1 {
            true => {
                format!("raise `--sequence`, which stands for `train.sequence`, to {}", needed.min(context))
            }
            false => format!("no `train.sequence` passes the model's context of {context}, so shorten them"),
        };
        fit.check(&[tokens], remedy)?.inspect(|text| observe(Event::Note(text)));
        let set = EvalSet::new(tokens, fit, trained_on.mask_documents, self.model.config())?;
        let set = set.with_context(|| match tokens.holds_examples() {
            true => "no record is left to score".into(),
            false => format!("evaluation needs at least 2 tokens, got {}", tokens.len()),
        })?;
        let length = set.length();
        let activations = self.model.estimate(Build::evaluation([1, length]))?.workspace_bytes;
        let what = format!("evaluating sequences of {length} tokens");
        self.expect_room_to_run(activations, &what, "lower `--sequence`, or take a smaller model")?;
        set.evaluate(&mut self.model, usize::MAX, &Ranks::default(), &mut observe)
    }
}

/// Refuses ids that the model has no row for.
pub(crate) fn expect_within(tokens: &Tokens, vocab: usize) -> Result<()> {
    let largest = tokens.largest()?.unwrap_or(0);
    ensure!(
        (largest as usize) < vocab,
        "the data holds id {largest}, but the model's vocabulary has {vocab} ids; use its tokenizer, or for a new model raise `model.vocab`"
    );
    Ok(())
}

/// Tokens with at least one to predict, divided into sequences.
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
    ) -> Result<Option<Self>> {
        if tokens.holds_examples() {
            // Long enough to pack tightly, and the same whatever the run's own sequence was.
            let length = (BATCH_TOKENS / 2).min(model.context);
            let packing = Packing::new(tokens, fit, length, !model.has_custom_layers()?)?;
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

    /// Whether a `limit` of tokens takes all of it.
    pub fn is_within(&self, limit: usize) -> bool {
        let (all, taken) = self.sequences(limit);
        taken == all
    }

    /// Over about `limit` tokens: the first of a stream, and a spread of examples, as those have no order.
    pub fn evaluate_start(
        &self,
        model: &mut Model,
        limit: usize,
        ranks: &Ranks,
        observe: &mut dyn FnMut(Event<'_>),
    ) -> Result<Evaluation> {
        let &Self::Stream { ref tokens, sequence, masks_documents } = self else {
            return self.evaluate(model, limit, ranks, observe);
        };
        let tokens = tokens.slice(0..tokens.len().min(limit + 1));
        Self::Stream { tokens, sequence, masks_documents }.evaluate(model, usize::MAX, ranks, observe)
    }

    /// Builds `model` for evaluation. If there are more than `limit` tokens, it takes evenly spread sequences. The
    /// ranks take the batches in turn.
    pub fn evaluate(
        &self,
        model: &mut Model,
        limit: usize,
        ranks: &Ranks,
        observe: &mut dyn FnMut(Event<'_>),
    ) -> Result<Evaluation> {
        let (all, taken) = self.sequences(limit);
        let length = self.length();
        let usual = self.usual_length();
        let rows = (BATCH_TOKENS / length).clamp(1, taken);
        let device = model.build(Build::evaluation([rows, length]))?.device;

        let mut batch = Batch::with_capacity(rows, length, &device)?;
        let mut sequences = Sequences::new(rows, length);
        let total = (taken * usual) as u64;
        for first in (0..taken).step_by(rows).skip(ranks.rank()).step_by(ranks.count()) {
            observe(Event::Evaluating { done: (first * usual) as u64, total });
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
            model.evaluate(&batch)?;
        }
        observe(Event::Evaluating { done: total, total });
        let metrics = model.take_metrics()?;
        let mut totals = Totals::default();
        let own = metrics.tokens as f64;
        let tokens = totals.sum(ranks, [own])?[0];
        let loss = totals.sum(ranks, [metrics.loss * (own / tokens.max(1.0))])?[0];
        Ok(Evaluation { loss, perplexity: loss.exp(), tokens: tokens as usize })
    }
}

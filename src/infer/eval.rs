//! The loss of a model on a stream of tokens, or on examples.

use anyhow::{Context, Result, bail, ensure};
use mila_nn::{Build, ModuleExt};
use serde::Serialize;

use super::eval_set::{BATCH_TOKENS, EvalSet};
use crate::data::{DataConfig, Dataset, Fit, Task, Tokens};
use crate::formats::trained_on::{TooLong, TrainedOn};
use crate::io::progress::Progress;
use crate::model::{LanguageModel, SequenceLimits, Teacher};
use crate::tokenizer::Tokenizer;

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
    /// The summed loss in bits, over the UTF-8 bytes of the predicted tokens, of which special tokens have none. Unlike
    /// the loss, it compares models that have different tokenizers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bits_per_byte: Option<f64>,
    /// Against another model, the mean of `KL(other, this)` a token, in nats.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kl: Option<f64>,
    /// Against another model, the share of tokens at which both find the same one likeliest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top1_agreement: Option<f64>,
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

    /// Lists `data.train`, to be read as `task` says or else as its first record does.
    pub(crate) fn open_data(
        &self,
        data: &DataConfig,
        task: Option<Task>,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Dataset> {
        Dataset::open(data, data.columns == self.trained_on().columns, &self.text, task, observe)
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
        self.evaluate_observed(tokens, &EvalOptions { sequence, too_long: None }, None, &mut |_| {})
    }

    /// Like [`evaluate`](Self::evaluate), with the KL from any model `against`. It reports its progress to `observe`.
    pub(crate) fn evaluate_observed(
        &mut self,
        tokens: &Tokens,
        options: &EvalOptions,
        against: Option<&mut Teacher>,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Evaluation> {
        let set = self.eval_set(tokens, options, against.as_deref(), observe)?;
        let length = set.length();
        let activations = self.model.estimate(Build::evaluation([1, length]))?.workspace_bytes;
        let what = format!("evaluating sequences of {length} tokens");
        self.expect_room_to_run(activations, &what, "lower `--sequence`, or take a smaller model")?;
        self.evaluate_set(&set, usize::MAX, against, observe)
    }

    /// How `options` fit `tokens` to this model and to any model `against`. Records that are too long are refused.
    pub(crate) fn fit_for_eval(
        &self,
        tokens: &Tokens,
        options: &EvalOptions,
        against: Option<&Teacher>,
        is_paired: bool,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Fit> {
        let trained_on = self.trained_on();
        let context = self.model.config().context.min(against.map_or(usize::MAX, Teacher::context));
        let window = options.sequence.unwrap_or(trained_on.sequence.min(context));
        ensure!(
            (1..=context).contains(&window),
            "the sequence must be from 1 to the model's context of {context}, got {window}"
        );
        expect_within(tokens, self.model.config().vocab)?;
        let mut fit = Fit { is_paired, ..Fit::new(window, options.too_long.unwrap_or(trained_on.too_long)) };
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
        Ok(fit)
    }

    /// `tokens` as the sequences that `options` ask for.
    pub(crate) fn eval_set(
        &self,
        tokens: &Tokens,
        options: &EvalOptions,
        against: Option<&Teacher>,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<EvalSet> {
        let fit = self.fit_for_eval(tokens, options, against, false, observe)?;
        let mut limits = SequenceLimits::of(self.model.config(), &self.device()?)?;
        if let Some(other) = against {
            expect_within(tokens, other.model().config().vocab).context("`--against`")?;
            limits = limits.and(other.limits()?);
        }
        match EvalSet::new(tokens, fit, self.trained_on().mask_documents, limits)? {
            Some(set) => Ok(set),
            None if tokens.holds_examples() => bail!("no record is left to score"),
            None => bail!("evaluation needs at least 2 tokens, got {}", tokens.len()),
        }
    }

    /// The loss on about `limit` tokens of `set`.
    pub(crate) fn evaluate_set(
        &mut self,
        set: &EvalSet,
        limit: usize,
        mut against: Option<&mut Teacher>,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Evaluation> {
        let mut batches = set.batches(limit, BATCH_TOKENS);
        let build = Build::evaluation(batches.shape);
        let plan = match &mut against {
            Some(other) => other.build_beside(&mut self.model, build, batches.shape)?,
            None => self.model.build(build)?,
        };
        let mut batch = batches.new_batch(&plan.device)?;
        let sizes = self.tokenizer().map(Tokenizer::text_sizes).unwrap_or_default();
        let mut bytes = 0;
        let total = batches.positions_before(batches.count());
        for index in 0..batches.count() {
            observe(Progress::Evaluating { done: batches.positions_before(index), total });
            batches.fill(index, &mut batch)?;
            bytes += batches.targets(&batch).filter_map(|id| sizes.get(id as usize)).sum::<usize>();
            match &mut against {
                Some(other) => self.model.evaluate_against(&batch, &other.teach(&batch)?)?,
                None => self.model.evaluate(&batch)?,
            }
        }
        observe(Progress::Evaluating { done: total, total });
        let metrics = self.model.take_metrics()?;
        let bits = metrics.loss * metrics.tokens as f64 / std::f64::consts::LN_2;
        Ok(Evaluation {
            loss: metrics.loss,
            perplexity: metrics.loss.exp(),
            tokens: metrics.tokens,
            bits_per_byte: (bytes > 0).then(|| bits / bytes as f64),
            kl: against.is_some().then_some(metrics.kl),
            top1_agreement: against.is_some().then_some(metrics.top1_agreement),
        })
    }
}

/// Refuses token ids that are outside the model's vocabulary.
fn expect_within(tokens: &Tokens, vocab: usize) -> Result<()> {
    expect_id_within(tokens.largest()?.unwrap_or(0), vocab)
}

/// Refuses data whose `largest` id is outside the model's vocabulary.
pub(crate) fn expect_id_within(largest: u32, vocab: usize) -> Result<()> {
    ensure!(
        (largest as usize) < vocab,
        "the data holds id {largest}, but the model's vocabulary has {vocab} ids; use its tokenizer, or for a new model raise `model.vocab`"
    );
    Ok(())
}

//! The loss of a model on a stream of tokens.

use anyhow::{Result, ensure};
use mila_nn::{Batch, Build, Model, ModuleExt};
use serde::Serialize;

use crate::data::{Corpus, Sequences};
use crate::ranks::Totals;
use crate::{DataSource, Event, LanguageModel, Ranks, Tokens};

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

impl LanguageModel {
    /// Reads `sources` as one stream for [`evaluate`](Self::evaluate). `field` is as in
    /// [`DataConfig`](crate::DataConfig), and by default that of the model's run.
    pub fn read_data(
        &self,
        sources: &[DataSource],
        field: Option<&str>,
        mut observe: impl FnMut(Event<'_>),
    ) -> Result<Tokens> {
        let field = field.or_else(|| self.run.as_ref()?.data.field.as_deref());
        Corpus::read_whole(sources, field, &self.text, &mut observe)
    }

    /// Cuts `tokens` into windows at 0, N, 2N, ... and predicts every token but the first exactly once. N is
    /// `sequence`: by default the training sequence, or where that is unknown, the context up to 1,024.
    ///
    /// Prompts are not predicted, and among them a window ends early rather than cut a record. Documents are masked
    /// if they were in training.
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
        let (sequence, context) = (sequence.unwrap_or(self.default_sequence()), self.model.config().context);
        ensure!(
            (1..=context).contains(&sequence),
            "the sequence must be from 1 to the model's context of {context}, got {sequence}"
        );
        expect_within(tokens, self.model.config().vocab)?;
        let masks_documents = self.run.as_ref().is_some_and(|run| run.train.mask_documents);
        let result =
            evaluate(&mut self.model, tokens, (sequence, masks_documents), usize::MAX, &Ranks::default())?;
        ensure!(result.tokens > 0, "the data is all prompts, so there is nothing to predict; add answers");
        Ok(result)
    }
}

/// Refuses ids that the model has no row for.
pub(crate) fn expect_within(tokens: &Tokens, vocab: usize) -> Result<()> {
    let largest = tokens.largest().unwrap_or(0);
    ensure!(
        (largest as usize) < vocab,
        "the data holds id {largest}, but the model's vocabulary has {vocab} ids; use its tokenizer, or raise `model.vocab`"
    );
    Ok(())
}

/// Builds `model` for evaluation. If there are more than `limit` tokens, it takes evenly spread windows. The
/// ranks take the batches in turn.
pub(crate) fn evaluate(
    model: &mut Model,
    tokens: &Tokens,
    (sequence, masks_documents): (usize, bool),
    limit: usize,
    ranks: &Ranks,
) -> Result<Evaluation> {
    ensure!(tokens.len() >= 2, "evaluation needs at least 2 tokens, got {}", tokens.len());
    let targets = tokens.len() - 1;
    let sequence = sequence.min(targets);
    let mut windows = tokens.windows(sequence);
    let all = windows.clone().count();
    let taken = all.min(limit.div_ceil(sequence));
    let rows = (BATCH_TOKENS / sequence).clamp(1, taken);
    let device = model.build(Build::evaluation([rows, sequence]))?.device;

    let mut batch = Batch::with_capacity(rows, sequence, &device)?;
    let mut sequences = Sequences::new(rows, sequence, masks_documents);
    let mut passed = 0;
    for first in (0..taken).step_by(rows).skip(ranks.rank()).step_by(ranks.count()) {
        let window = |index| {
            let number = (index as u128 * all as u128 / taken as u128) as usize;
            windows.nth(number - std::mem::replace(&mut passed, number + 1))
        };
        sequences.fill(&mut batch, tokens, (first..taken.min(first + rows)).filter_map(window))?;
        model.evaluate(&batch)?;
    }
    let metrics = model.take_metrics()?;
    let (mut totals, own) = (Totals::default(), metrics.tokens as f64);
    let tokens = totals.sum(ranks, [own])?[0];
    let loss = totals.sum(ranks, [metrics.loss * (own / tokens.max(1.0))])?[0];
    Ok(Evaluation { loss, perplexity: loss.exp(), tokens: tokens as usize })
}

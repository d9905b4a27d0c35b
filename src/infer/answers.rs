//! Scoring a model by its greedy answers.

use anyhow::{Context, Result, bail, ensure};

use super::accuracy::{Accuracy, OnWrong, Tally, Wrong};
use super::in_order::{InOrder, Meter};
use super::matching::Matching;
use super::{Completion, EngineOptions, Finish, Sampling};
use crate::data::{Question, Source};
use crate::formats::trained_on::TooLong;
use crate::io::progress::Progress;
use crate::model::LanguageModel;

/// The least default of `max_tokens` where only a part of an answer is compared, which may follow some working.
const ROOM_TO_WORK: usize = 256;

/// How a model's answers are generated, and compared with the records'.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AnswerOptions {
    /// `whole`, `number` for the last number, or a regular expression, whose last match or its first group is compared.
    /// The default is `number` if every record's answer ends as `#### 18` does, and otherwise `whole`.
    pub matching: Option<String>,
    /// The most tokens of an answer. The default is twice the records' longest and 16 more; unless answers match whole,
    /// it is at least 256.
    pub max_tokens: Option<usize>,
    /// Stop strings, as in [`Sampling`].
    pub stop: Vec<String>,
}

/// What a first pass over the questions settles.
pub(crate) struct Examination {
    matching: Matching,
    sampling: Sampling,
    /// The longest prompt that leaves room for an answer.
    longest_prompt: usize,
    records: usize,
}

impl Examination {
    /// Reads all `questions`, so that a fault in any is found before the long work.
    pub fn plan(
        model: &LanguageModel,
        questions: Source<'_, Question>,
        options: &AnswerOptions,
        too_long: TooLong,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Self> {
        let given = options.matching.as_deref().map(Matching::parse).transpose()?;
        let context = model.model.config().context;
        let mut records = 0;
        let mut skipped = 0;
        let mut longest = 0;
        let mut are_sums = true;
        questions(&mut |Question { origin, prompt, expected, .. }| {
            let place = &origin.place;
            let (expected, tokens) = expected.context("a question has no answer")?;
            if prompt.len() >= context {
                ensure!(
                    too_long != TooLong::Refuse,
                    "{place}: its prompt has {} tokens, and the model's context is {context}; shorten it, or add \
                     `--set data.too_long=skip`",
                    prompt.len()
                );
                skipped += 1;
                return Ok(());
            }
            if let Some((way, name)) = given.as_ref().zip(options.matching.as_ref())
                && way.extract(&expected).is_none()
            {
                bail!(
                    "{place}: its own answer has no match for `{name}`; choose `whole`, `number` or another pattern"
                );
            }
            records += 1;
            longest = longest.max(tokens);
            are_sums &= Matching::is_worked_sum(&expected);
            Ok(())
        })?;
        ensure!(records > 0, "no record is left to score");
        if skipped > 0 {
            observe(Progress::Note(&format!(
                "skipped {skipped} records whose prompts fill the model's context"
            )));
        }
        if given.is_none() && are_sums {
            observe(Progress::Note(
                "every answer ends with `####` and a number, so last numbers are compared",
            ));
        }
        let matching = given.unwrap_or(if are_sums { Matching::Number } else { Matching::Whole });
        let least = if matches!(matching, Matching::Whole) { 0 } else { ROOM_TO_WORK };
        let max_tokens = options.max_tokens.unwrap_or((2 * longest + 16).max(least));
        let sampling = Sampling { stop: options.stop.clone(), ..Sampling::greedy(max_tokens) };
        sampling.check(super::Bounds::of(model))?;
        Ok(Self { matching, sampling, longest_prompt: context - 1, records })
    }

    /// Has `model` answer `questions`, which are those that were planned for, or some of them. It also gives how many
    /// answers were cut off.
    pub fn run(
        &self,
        model: &mut LanguageModel,
        questions: Source<'_, Question>,
        on_wrong: OnWrong<'_>,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<(Accuracy, usize)> {
        let mut tally = Tally::default();
        let mut cut_off = 0;
        let mut judge = |question: Question, completion: Completion| {
            let (whole, _) = question.expected.unwrap_or_default();
            let expected = self.matching.extract(&whole).unwrap_or_default();
            cut_off += usize::from(matches!(completion.finish, Finish::Length | Finish::Context));
            if !tally.compare(&expected, self.matching.extract(&completion.text).as_deref()) {
                on_wrong(Wrong { origin: &question.origin, expected: &expected, answer: &completion.text })?;
            }
            Ok(())
        };
        let meter = Meter { task: "answering records", total: self.records, observe };
        let mut batch = InOrder::new(model, &EngineOptions::for_prompts(self.records), &mut judge, meter)?;
        questions(&mut |mut question| {
            let prompt = std::mem::take(&mut question.prompt);
            if prompt.len() > self.longest_prompt {
                return Ok(());
            }
            let sampling = Sampling { end_tokens: question.end_tokens.clone(), ..self.sampling.clone() };
            let place = question.origin.place.clone();
            batch.push(question, &prompt, &sampling).context(place)
        })?;
        batch.finish()?;
        Ok((tally.finish(), cut_off))
    }

    pub fn max_tokens(&self) -> usize {
        self.sampling.max_tokens
    }
}

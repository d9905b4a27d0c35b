//! Scoring a model on whatever its data is: text, records, multiple choice or preference pairs.

use std::cell::Cell;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use super::accuracy::{Accuracy, OnWrong};
use super::answers::{AnswerOptions, Examination};
use super::eval::{EvalOptions, Evaluation};
use super::preferences::score_pairs;
use crate::data::{DataConfig, Dataset, Pairs, Task};
use crate::io::files;
use crate::io::progress::Progress;
use crate::model::{LanguageModel, SequenceLimits, Teacher};

/// What [`LanguageModel::score`] measures.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ScoreOptions {
    /// For a loss, the length of a stream's windows, and the most tokens that a record may have.
    pub sequence: Option<usize>,
    /// Scores the model's greedy answers, in place of its loss.
    pub generate: Option<AnswerOptions>,
    /// A model with the same tokenizer, to give the KL from.
    pub against: Option<LanguageModel>,
    /// A new file for the records that are answered wrongly, as JSON Lines.
    pub wrong: Option<PathBuf>,
}

/// What [`LanguageModel::score`] found. In JSON, the fields of both parts stand side by side.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Scores {
    /// Of text and records, unless answers were generated. Of preference pairs, it covers the chosen answers.
    #[serde(flatten)]
    pub loss: Option<Evaluation>,
    /// Of multiple choice, generated answers and preference pairs.
    #[serde(flatten)]
    pub accuracy: Option<Accuracy>,
}

/// Runs `score`, and writes the wrong answers that it reports to `path`, if there is one.
fn keeping_wrong(
    path: Option<&PathBuf>,
    score: impl FnOnce(OnWrong<'_>) -> Result<Accuracy>,
) -> Result<Accuracy> {
    let Some(path) = path else { return score(&mut |_| Ok(())) };
    files::expect_absent(path)?;
    let mut outcome = None;
    let written = files::write_new_file(path, |out| {
        let scored = score(&mut |wrong| Ok(writeln!(out, "{}", serde_json::to_string(&wrong)?)?));
        let is_whole = outcome.insert(scored).is_ok();
        ensure!(is_whole, "scoring has failed");
        Ok(())
    });
    // A fault in scoring is not one of writing.
    let accuracy = outcome.transpose()?;
    written?;
    accuracy.context("nothing was scored")
}

impl LanguageModel {
    pub(crate) fn score_observed(
        &mut self,
        data: &DataConfig,
        options: &ScoreOptions,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Scores> {
        let dataset = self.open_data(data, None, observe)?;
        let is_choice = dataset.task() == Task::Choice;
        if !is_choice && options.generate.is_none() {
            ensure!(
                options.wrong.is_none(),
                "`--wrong` keeps generated answers and choices that are wrong; add `--generate`, or give multiple-choice records"
            );
            let eval = EvalOptions { sequence: options.sequence, too_long: Some(data.too_long) };
            return self.score_loss(dataset, &eval, options.against.as_ref(), observe);
        }
        let what = if is_choice { "multiple-choice records" } else { "generated answers" };
        for (flag, is_given) in
            [("--against", options.against.is_some()), ("--sequence", options.sequence.is_some())]
        {
            ensure!(!is_given, "`{flag}` is for a loss, and does not apply to {what}; leave it out");
        }
        let too_long = data.too_long;
        let accuracy = keeping_wrong(options.wrong.as_ref(), |on_wrong| match &options.generate {
            Some(_) if is_choice => {
                bail!("records with `choices` are scored by those; leave `--generate` out")
            }
            Some(answers) => {
                let notes = Cell::default();
                let questions = &|visit: &mut dyn FnMut(_) -> _| {
                    dataset.for_each_question(visit).map(|own| notes.set(own))
                };
                let examination = Examination::plan(self, questions, answers, too_long, observe);
                notes.take().iter().for_each(|note| observe(Progress::Note(note)));
                let examination = examination?;
                let (accuracy, cut_off) = examination.run(self, questions, on_wrong, observe)?;
                if cut_off > 0 {
                    observe(Progress::Note(&format!(
                        "{cut_off} answers did not end within {} tokens; `--max-tokens` gives them more, and `--stop` \
                         ends them sooner",
                        examination.max_tokens()
                    )));
                }
                Ok(accuracy)
            }
            None => {
                let questions = &|visit: &mut dyn FnMut(_) -> _| dataset.for_each_choice(visit);
                let total = self.count_choices(questions, too_long, observe)?;
                self.score_choices(questions, (too_long, total), on_wrong, observe)
            }
        })?;
        Ok(Scores { loss: None, accuracy: Some(accuracy) })
    }

    fn score_loss(
        &mut self,
        dataset: Dataset,
        options: &EvalOptions,
        against: Option<&LanguageModel>,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Scores> {
        const FIX: &str = "compare their `bits_per_byte` instead";
        let mut teacher =
            against.map(|other| Teacher::new(other, self, FIX).context("`--against`")).transpose()?;
        let is_paired = dataset.task() == Task::Preference;
        let tokens = dataset.into_tokens(observe)?;
        if !is_paired {
            let loss = self.evaluate_observed(&tokens, options, teacher.as_mut(), observe)?;
            return Ok(Scores { loss: Some(loss), accuracy: None });
        }
        let fit = self.fit_for_eval(&tokens, options, teacher.as_ref(), true, observe)?;
        let mut limits = SequenceLimits::of(self.model.config(), &self.device()?)?;
        if let Some(teacher) = &teacher {
            limits = limits.and(teacher.limits()?);
        }
        let pairs = Pairs::new(&tokens, fit, limits)?;
        ensure!(pairs.len() > 0, "no record is left to score");
        // The pairs have had their note on any that are too long.
        let mut without_notes = |progress: Progress<'_>| {
            if !matches!(progress, Progress::Note(_)) {
                observe(progress);
            }
        };
        let loss =
            self.evaluate_observed(&tokens.chosen_sides()?, options, teacher.as_mut(), &mut without_notes)?;
        let mut reference = teacher.map(|teacher| teacher.model().clone());
        let accuracy = score_pairs(&mut self.model, reference.as_mut(), &pairs, observe)?;
        Ok(Scores { loss: Some(loss), accuracy: Some(accuracy) })
    }
}

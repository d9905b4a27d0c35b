//! Scoring multiple choice, as lm-evaluation-harness does: the model's pick is the choice that it finds likeliest.
//!
//! What all of a question's choices start with, which is at least the prompt, is its *trunk*. It goes through the model
//! once. Each choice then forks the trunk's keys and values, and runs only its own *branch*. In the same way, the
//! trunks of a group of questions fork its *opening*, such as a system prompt or some examples, which they all start with.

use std::ops::Range;

use anyhow::{Result, ensure};
use mila_core::{DType, KvCache, Tensor};
use mila_nn::{Batch, Build, Model, ModuleExt};

use super::accuracy::{Accuracy, OnWrong, Tally, Wrong};
use crate::data::{MultipleChoice, Source};
use crate::formats::trained_on::TooLong;
use crate::io::progress::Progress;
use crate::model::LanguageModel;

/// The tokens of one forward pass.
const STEP_TOKENS: usize = 1024;
/// Questions are scored together until they have this many tokens, with a page of the KV cache for each sequence.
const GROUP_TOKENS: usize = 8192;
const PAGE_TOKENS: usize = 64;

/// A question as whole sequences: its prompt followed by each choice.
struct Sequences {
    question: MultipleChoice,
    ids: Vec<Vec<u32>>,
    /// The positions that are the same in all, targets included.
    trunk: usize,
}

impl Sequences {
    /// `None` if a sequence is longer than `context` and is to be skipped. Truncating cuts the prompt's start.
    fn of(mut question: MultipleChoice, context: usize, too_long: TooLong) -> Result<Option<Self>> {
        let longest = question.choices.iter().map(|choice| choice.1.len()).max().unwrap_or(0);
        let excess = (question.prompt.len() + longest - 1).saturating_sub(context);
        if excess > 0 {
            ensure!(
                too_long != TooLong::Refuse,
                "{}: it has {} tokens, more than the model's context of {context}; shorten it, or set `data.too_long` to \
                 \"skip\" or \"truncate\"",
                question.origin.place,
                context + excess
            );
            if too_long == TooLong::Skip || excess >= question.prompt.len() {
                return Ok(None);
            }
            question.prompt.drain(..excess);
        }
        let ids =
            Vec::from_iter(question.choices.iter().map(|choice| [&question.prompt[..], &choice.1].concat()));
        let is_shared = |&at: &usize| ids.iter().all(|own| own.get(at) == ids[0].get(at));
        let trunk = (0..ids[0].len()).take_while(is_shared).count() - 1;
        Ok(Some(Self { question, ids, trunk }))
    }

    fn cached_tokens(&self) -> usize {
        self.trunk + self.ids.iter().map(|ids| ids.len() - self.trunk + PAGE_TOKENS).sum::<usize>()
    }
}

/// Some positions of one sequence, to run through the model.
struct Piece<'a> {
    cache_id: usize,
    ids: &'a [u32],
    positions: Range<usize>,
    /// The index of the first token that is scored.
    scored_from: usize,
    log_prob: f64,
}

struct Scorer<'a> {
    model: &'a mut Model,
    cache: KvCache,
    /// `[STEP_TOKENS, 1]`
    ids: Tensor,
    targets: Tensor,
    log_probs: Tensor,
}

impl<'a> Scorer<'a> {
    fn new(model: &'a mut LanguageModel) -> Result<Self> {
        let build = Build::evaluation([STEP_TOKENS, 1]);
        let workspace = model.model.estimate(build.clone())?.workspace_bytes;
        model.expect_room_to_run(workspace, "scoring choices", "take a smaller model")?;
        let plan = model.model.build(build)?;
        let zeros = |dtype| Tensor::zeros([STEP_TOKENS, 1], dtype, &plan.device);
        Ok(Self {
            model: &mut model.model,
            cache: plan.new_cache()?,
            ids: zeros(DType::I32)?,
            targets: zeros(DType::I32)?,
            log_probs: zeros(if plan.dtype == DType::F64 { DType::F64 } else { DType::F32 })?,
        })
    }

    /// Runs all `pieces`, in steps that cut them wherever they are full, and adds up their log-probabilities.
    fn run(&mut self, pieces: &mut [Piece<'_>]) -> Result<()> {
        let all = pieces
            .iter()
            .enumerate()
            .flat_map(|(index, own)| own.positions.clone().map(move |at| (index, at)));
        for step in Vec::from_iter(all).chunks(STEP_TOKENS) {
            let target = |&(index, at): &(usize, usize)| {
                let Piece { ids, scored_from, .. } = pieces[index];
                if at + 1 >= scored_from { ids[at + 1] as i32 } else { Batch::IGNORE }
            };
            let ids = Vec::from_iter(step.iter().map(|&(index, at)| pieces[index].ids[at] as i32));
            for (tensor, values) in
                [(&mut self.ids, ids), (&mut self.targets, step.iter().map(target).collect())]
            {
                tensor.fit([step.len(), 1])?;
                tensor.write(&values)?;
            }
            let runs = step.chunk_by(|a, b| a.0 == b.0).map(|run| (pieces[run[0].0].cache_id, run.len()));
            let position = self.cache.advance(&Vec::from_iter(runs))?;
            self.model.decode_log_probs(&self.ids, &self.targets, &mut self.log_probs, position)?;
            for (&(index, _), log_prob) in step.iter().zip(self.log_probs.to_vec::<f64>()?) {
                pieces[index].log_prob += log_prob;
            }
        }
        Ok(())
    }

    /// The log-probability of each choice of each question.
    fn score(&mut self, group: &[Sequences]) -> Result<Vec<Vec<f64>>> {
        let Some(first) = group.first() else { return Ok(Vec::new()) };
        // No token of the opening is scored.
        let shared = |own: &Sequences| {
            let equal = own.question.prompt.iter().zip(&first.question.prompt).take_while(|(a, b)| a == b);
            equal.count().min(own.question.prompt.len() - 1)
        };
        let opening = group.iter().map(shared).min().unwrap_or(0);
        let mut trunks = Vec::from_iter(group.iter().enumerate().map(|(cache_id, own)| Piece {
            cache_id,
            ids: &own.ids[0],
            positions: opening..own.trunk,
            scored_from: own.question.prompt.len(),
            log_prob: 0.0,
        }));
        if opening > 0 {
            self.run(&mut [Piece { positions: 0..opening, ..trunks[0] }])?;
            for cache_id in 1..trunks.len() {
                self.cache.fork(0, cache_id, opening)?;
            }
        }
        self.run(&mut trunks)?;
        let mut branches = Vec::new();
        for (own, trunk) in group.iter().zip(&trunks) {
            for ids in &own.ids {
                let cache_id = trunks.len() + branches.len();
                if own.trunk > 0 {
                    self.cache.fork(trunk.cache_id, cache_id, own.trunk)?;
                }
                branches.push(Piece { cache_id, ids, positions: own.trunk..ids.len() - 1, ..*trunk });
            }
        }
        self.run(&mut branches)?;
        for cache_id in 0..trunks.len() + branches.len() {
            self.cache.rewind(cache_id, 0);
        }
        let mut log_probs = branches.iter().map(|branch| branch.log_prob);
        Ok(group.iter().map(|own| log_probs.by_ref().take(own.ids.len()).collect()).collect())
    }
}

/// The index of the first of the largest.
fn best(scores: impl Iterator<Item = f64>) -> usize {
    let better = |best: (usize, f64), (index, score)| if score > best.1 { (index, score) } else { best };
    scores.enumerate().fold((0, f64::NEG_INFINITY), better).0
}

impl LanguageModel {
    /// Reads all `questions`, so that a fault in any is found before the long work, and counts those that fit.
    pub(crate) fn count_choices(
        &self,
        questions: Source<'_, MultipleChoice>,
        too_long: TooLong,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<usize> {
        let config = self.model.config();
        let mut kept = 0;
        let mut skipped = 0;
        let mut first_is_right = false;
        let mut all_run_together = true;
        questions(&mut |question| {
            first_is_right |= question.answer == 0;
            all_run_together &= question.runs_together;
            let Some(own) = Sequences::of(question, config.context, too_long)? else {
                skipped += 1;
                return Ok(());
            };
            let is_known = own.ids.iter().flatten().all(|&id| (id as usize) < config.vocab);
            ensure!(is_known, "{}: it has a token that the model lacks", own.question.origin.place);
            kept += 1;
            Ok(())
        })?;
        ensure!(kept > 0, "no record is left to score");
        if skipped > 0 {
            observe(Progress::Note(&format!(
                "skipped {skipped} records that are longer than the model's context"
            )));
        }
        if !first_is_right && kept >= 30 {
            observe(Progress::Note("warning: the first choice is never the answer; indices count from 0"));
        }
        if all_run_together {
            observe(Progress::Note(
                "warning: each choice follows its `prompt` with no space; for one, name that column `question`, or add \
                 `--set data.columns.question=prompt`",
            ));
        }
        Ok(kept)
    }

    /// Scores `questions`, of which [`count_choices`](Self::count_choices) gave the `total`.
    pub(crate) fn score_choices(
        &mut self,
        questions: Source<'_, MultipleChoice>,
        (too_long, total): (TooLong, usize),
        on_wrong: OnWrong<'_>,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Accuracy> {
        let context = self.model.config().context;
        let mut scorer = Scorer::new(self)?;
        let mut plain = Tally::default();
        let mut normalized = Tally::default();
        let mut judge = |group: &mut Vec<Sequences>| -> Result<()> {
            let all = scorer.score(group)?;
            for (Sequences { question, .. }, log_probs) in group.drain(..).zip(all) {
                let MultipleChoice { origin, choices, answer, .. } = &question;
                ensure!(!log_probs.iter().any(|own| own.is_nan()), "{}: the model gives NaN", origin.place);
                let picked = best(log_probs.iter().copied());
                plain.add(picked == *answer);
                let per_character =
                    log_probs.iter().zip(choices).map(|(own, choice)| own / choice.0.chars().count() as f64);
                normalized.add(best(per_character) == *answer);
                if picked != *answer {
                    on_wrong(Wrong { origin, expected: &choices[*answer].0, answer: &choices[picked].0 })?;
                }
            }
            observe(Progress::Working {
                task: "scoring questions",
                done: plain.records as u64,
                total: total as u64,
            });
            Ok(())
        };
        let mut group = Vec::new();
        questions(&mut |question| {
            group.extend(Sequences::of(question, context, too_long)?);
            if group.iter().map(Sequences::cached_tokens).sum::<usize>() >= GROUP_TOKENS {
                judge(&mut group)?;
            }
            Ok(())
        })?;
        judge(&mut group)?;
        Ok(Accuracy { accuracy_norm: Some(normalized.share()), ..plain.finish() })
    }
}

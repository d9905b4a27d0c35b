//! Taking the score of `train.score` at each validation, beside any objective.

use anyhow::{Context, Result, ensure};
use mila_nn::StateDict;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::language_task::TokenData;
use super::objective::Objective;
use super::registry::LanguageObjective;
use super::score_config::{ScoreConfig, ScoreKind};
use super::step::{MicroBatch, Preparation, Step, TrainingBuild, ValidationPass};
use crate::data::{DataConfig, Dataset, MultipleChoice, Order, Question, Source, Task, Tokens};
use crate::formats::trained_on::TooLong;
use crate::infer::answers::{AnswerOptions, Examination};
use crate::infer::eval::EvalOptions;
use crate::infer::eval_set::EvalSet;
use crate::io::progress::Progress;
use crate::model::{LanguageModel, Teacher};

/// A score with its data. Every validation takes it on the same records.
pub(crate) enum Score {
    Generate(Examination, Vec<Question>),
    Choices(Vec<MultipleChoice>, TooLong),
    Loss { set: EvalSet, tokens: usize, against: Option<Box<Teacher>>, fingerprint: String },
}

/// Up to `most` of `all`, evenly spread.
fn spread<T>(all: Source<'_, T>, most: usize) -> Result<Vec<T>> {
    let mut count = 0u128;
    all(&mut |_| {
        count += 1;
        Ok(())
    })?;
    let mut kept = Vec::new();
    let mut number = 0;
    all(&mut |item| {
        if number * most as u128 >= kept.len() as u128 * count {
            kept.push(item);
        }
        number += 1;
        Ok(())
    })?;
    Ok(kept)
}

fn each_of<T: Clone>(items: &[T]) -> impl Fn(&mut dyn FnMut(T) -> Result<()>) -> Result<()> {
    move |visit| items.iter().cloned().try_for_each(visit)
}

impl Score {
    /// Reads the score's data, as the run reads its own `run_data`, or else takes the validation split of `data`.
    pub fn new(
        config: &ScoreConfig,
        model: &LanguageModel,
        (run_data, data): (&DataConfig, &TokenData),
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Self> {
        let too_long = run_data.too_long;
        let own = DataConfig { train: config.data.clone(), ..run_data.clone() };
        let dataset = (!own.train.is_empty())
            .then(|| Dataset::open(&own, true, &model.text, None, observe))
            .transpose()?;
        ensure!(
            dataset.as_ref().is_some_and(|own| own.task() == Task::Choice)
                == (config.kind == ScoreKind::Choices),
            "records with `choices` go with the type `choices`, and no others do"
        );
        let held_out = || -> Result<Tokens> {
            ensure!(
                !data.held_out.is_empty(),
                "the run has no validation split; set `data.validation`, or give it `data`"
            );
            if let Order::Pairs { .. } = data.order {
                data.held_out.chosen_sides()
            } else {
                Ok(data.held_out.clone())
            }
        };
        match (config.kind, dataset) {
            (ScoreKind::Choices, Some(dataset)) => {
                let questions = spread(&|visit| dataset.for_each_choice(visit), config.records)?;
                model.count_choices(&each_of(&questions), too_long, observe)?;
                Ok(Self::Choices(questions, too_long))
            }
            (ScoreKind::Generate, dataset) => {
                let questions = if let Some(dataset) = dataset {
                    spread(&|visit| dataset.for_each_question(visit).map(drop), config.records)?
                } else {
                    let tokens = held_out()?;
                    let tokenizer =
                        model.tokenizer().context("the model has no tokenizer, so it writes no text")?;
                    spread(
                        &|visit| tokens.for_each_question("the validation split", tokenizer, visit),
                        config.records,
                    )?
                };
                let ScoreConfig { matching, max_tokens, stop, .. } = config.clone();
                let options = AnswerOptions { matching, max_tokens, stop };
                let examination =
                    Examination::plan(model, &each_of(&questions), &options, too_long, observe)?;
                Ok(Self::Generate(examination, questions))
            }
            (_, dataset) => {
                let tokens = match dataset {
                    Some(own) if own.task() == Task::Preference => {
                        own.into_tokens(observe)?.chosen_sides()?
                    }
                    Some(own) => own.into_tokens(observe)?,
                    None => held_out()?,
                };
                let open = |path| {
                    let other = LanguageModel::open(path, &model.device()?)?;
                    Teacher::new(&other, model, "track `bits_per_byte` instead").map(Box::new)
                };
                let against = config.against.as_ref().map(open).transpose().context("`against`")?;
                ensure!(
                    against.is_some() || model.tokenizer().is_some(),
                    "the model has no tokenizer, so no bytes"
                );
                let options = EvalOptions { sequence: None, too_long: Some(too_long) };
                let set = model.eval_set(&tokens, &options, against.as_deref(), observe)?;
                Ok(Self::Loss { set, tokens: data.eval_tokens, against, fingerprint: tokens.fingerprint()? })
            }
        }
    }

    /// A hash of what it is taken on, wherever that is stored.
    pub fn fingerprint(&self) -> String {
        let contents = match self {
            Self::Generate(_, all) => {
                json!(Vec::from_iter(all.iter().map(|own| (&own.prompt, &own.expected))))
            }
            Self::Choices(all, _) => {
                json!(Vec::from_iter(all.iter().map(|own| (&own.prompt, &own.choices, own.answer))))
            }
            Self::Loss { tokens, fingerprint, .. } => json!((tokens, fingerprint)),
        };
        format!("{:x}", Sha256::digest(contents.to_string()))
    }

    /// Logs this rank's part.
    fn take(&mut self, model: &mut LanguageModel, pass: &mut ValidationPass<'_>) -> Result<()> {
        let ignore = &mut |_: crate::infer::accuracy::Wrong<'_>| Ok(());
        let (metrics, count) = match self {
            Self::Generate(examination, questions) => {
                let own = each_of(&questions[pass.examples(questions.len())]);
                let (accuracy, _) = examination.run(model, &own, ignore, pass.observe)?;
                ([("accuracy", Some(accuracy.accuracy)), ("", None)], accuracy.records)
            }
            Self::Choices(questions, too_long) => {
                let own = &questions[pass.examples(questions.len())];
                let accuracy =
                    model.score_choices(&each_of(own), (*too_long, own.len()), ignore, pass.observe)?;
                (
                    [("accuracy", Some(accuracy.accuracy)), ("accuracy_norm", accuracy.accuracy_norm)],
                    accuracy.records,
                )
            }
            // Bits per byte are no mean over tokens, so one rank takes them whole.
            Self::Loss { .. } if !pass.ranks.leads() => return Ok(()),
            Self::Loss { set, tokens, against, .. } => {
                let found = model.evaluate_set(set, *tokens, against.as_deref_mut(), pass.observe)?;
                match found.kl {
                    Some(kl) => ([("kl", Some(kl)), ("top1_agreement", found.top1_agreement)], found.tokens),
                    None => ([("bits_per_byte", found.bits_per_byte), ("", None)], found.tokens),
                }
            }
        };
        for (name, value) in metrics {
            if let Some(value) = value {
                ensure!(
                    !pass.metrics.has(name),
                    "the objective logs `{name}` too; rename that, or leave `train.score` out"
                );
                pass.log(name, value, count)?;
            }
        }
        Ok(())
    }

    /// `objective`, with this score added to its validations.
    pub fn beside(self, objective: LanguageObjective) -> LanguageObjective {
        Box::new(Scored { objective, score: self })
    }
}

struct Scored {
    objective: LanguageObjective,
    score: Score,
}

impl Objective for Scored {
    type Module = LanguageModel;

    fn module(&mut self) -> &mut LanguageModel {
        self.objective.module()
    }

    fn prepare(&mut self, preparation: &mut Preparation<'_>) -> Result<()> {
        self.objective.prepare(preparation)
    }

    fn state(&mut self) -> Result<StateDict> {
        self.objective.state()
    }

    fn build(&mut self, build: &TrainingBuild) -> Result<()> {
        self.objective.build(build)
    }

    fn load(&mut self, step: &mut Step<'_>) -> Result<()> {
        self.objective.load(step)
    }

    fn backpropagate(&mut self, micro: &mut MicroBatch<'_>) -> Result<()> {
        self.objective.backpropagate(micro)
    }

    fn validate(&mut self, pass: &mut ValidationPass<'_>) -> Result<()> {
        self.objective.validate(pass)?;
        self.score.take(self.objective.module(), pass).context("`train.score`")
    }

    fn dataset_size(&self) -> Option<u64> {
        self.objective.dataset_size()
    }
}

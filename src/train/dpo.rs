//! Direct preference optimization (DPO): a model learns to prefer each pair's chosen answer to its rejected one.
//!
//! An answer's reward is `beta * (log_prob - reference's log_prob)`, where the reference is the model as the run began. A
//! pair's loss is `-log(sigmoid(chosen reward - rejected reward))`.
//!
//! The reference's log-probabilities are computed before the first step, while the model is still the reference, and
//! each checkpoint keeps them. So no second model is ever held.
//!
//! See Rafailov et al., 2023, "Direct Preference Optimization" (arXiv:2305.18290).

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use mila_core::Tensor;
use mila_nn::{Batch, Build, Model, ModuleExt, StateDict, limits};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::language_task::{FINAL_EVAL_TOKENS, LanguageTask};
use super::objective::Objective;
use super::step::{MicroBatch, Preparation, Step, TrainingBuild, ValidationPass};
use crate::data::{Order, Pairs};
use crate::infer::preferences::{PairScorer, TokenValues};
use crate::model::LanguageModel;

/// The names of the reference's tensors in a checkpoint: each pair's key as two i32, and its two log-probabilities.
const KEYS: &str = "reference.keys";
const LOG_PROBS: &str = "reference.log_probs";

/// Direct preference optimization, on records with `prompt`, `chosen` and `rejected`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct DpoSettings {
    /// How strongly the model is held near the one that the run began from.
    beta: f64,
}

impl Default for DpoSettings {
    fn default() -> Self {
        Self { beta: 0.1 }
    }
}

/// The log-probabilities of the chosen and of the rejected answer.
type Sides = [f64; 2];

/// The loss, given the reference's log-probabilities under each pair's key.
struct PreferenceLoss {
    beta: f64,
    reference: BTreeMap<u64, Sides>,
}

/// A pair's metrics under TRL's names, and the loss's gradient by the chosen log-probability. That by the rejected one is
/// its negative.
struct Judgement {
    metrics: [(&'static str, f64); 7],
    slope: f64,
}

impl PreferenceLoss {
    fn judge(&self, key: u64, log_probs: Sides) -> Result<Judgement> {
        let reference =
            self.reference.get(&key).context("a pair has no log-probabilities of the reference")?;
        let [chosen, rejected] = [0, 1].map(|side| self.beta * (log_probs[side] - reference[side]));
        let margin = chosen - rejected;
        let metrics = [
            ("loss", (-margin).max(0.0) + (-margin.abs()).exp().ln_1p()),
            ("rewards/accuracies", f64::from(chosen > rejected)),
            ("rewards/margins", margin),
            ("rewards/chosen", chosen),
            ("rewards/rejected", rejected),
            ("logps/chosen", log_probs[0]),
            ("logps/rejected", log_probs[1]),
        ];
        Ok(Judgement { metrics, slope: -self.beta / (1.0 + margin.exp()) })
    }
}

/// The pairs of one micro-batch, and the buffers for their tokens.
struct Scratch {
    numbers: Vec<usize>,
    slopes: Vec<f64>,
    values: TokenValues,
}

impl Scratch {
    /// Adds the gradient of the pairs' summed loss over `count`, and gives `log` each pair's metrics.
    fn backpropagate(
        &mut self,
        (model, batch): (&mut Model, &Batch),
        pairs: &Pairs,
        loss: &PreferenceLoss,
        count: f64,
        log: &mut dyn FnMut(&str, f64) -> Result<()>,
    ) -> Result<()> {
        self.slopes.clear();
        for (log_probs, &number) in self.values.sums(model, batch, pairs, &self.numbers)?.zip(&self.numbers) {
            let Judgement { metrics, slope } = loss.judge(pairs.key(number), log_probs)?;
            for (name, value) in metrics {
                log(name, value)?;
            }
            self.slopes.extend([slope / count, -slope / count]);
        }
        for (span, &slope) in pairs.spans(batch, &self.numbers).zip(&self.slopes) {
            self.values.host[span].fill(slope);
        }
        self.values.upload()?;
        model.log_probs_backward(batch, &self.values.tensor)
    }
}

pub(super) struct Dpo {
    task: LanguageTask,
    pairs: Arc<Pairs>,
    held_out: Pairs,
    loss: PreferenceLoss,
    scratch: Option<Scratch>,
    /// The first example of the current step in the run, its size, and how many pairs it really has over all ranks.
    step: (u64, u64, f64),
}

/// `build` with dropout off, as in TRL. It would add noise to rewards, which are small differences.
fn without_dropout(build: &TrainingBuild, shape: [usize; 2]) -> Build {
    build.for_input(shape).without_dropout()
}

/// The first rank's micro-batch. All ranks must cut the reference's pairs alike, and their own may differ.
fn common_batch(preparation: &mut Preparation<'_>) -> Result<usize> {
    let mut size = [if preparation.ranks().leads() { preparation.build().batch() as f64 } else { 0.0 }];
    preparation.sum_over_ranks(&mut size)?;
    Ok(size[0] as usize)
}

impl Dpo {
    pub fn new(DpoSettings { beta }: DpoSettings, task: LanguageTask) -> Result<Self> {
        limits::positive(&[("beta", beta)])?;
        let data = task.data();
        let Order::Pairs { pairs, .. } = &data.order else { bail!("it needs preference pairs") };
        let held_out = Pairs::new(&data.held_out, data.fit, data.limits)?;
        let loss = PreferenceLoss { beta, reference: BTreeMap::new() };
        Ok(Self { pairs: pairs.clone(), held_out, loss, scratch: None, step: (0, 0, 0.0), task })
    }

    /// The held-out pairs that a validation covers.
    fn validated(&self, is_final: bool) -> Vec<usize> {
        self.held_out.spread(if is_final { FINAL_EVAL_TOKENS } else { self.task.data().eval_tokens })
    }

    /// The batches of pairs whose reference is not known yet: those of the run's steps, and those of its validations.
    fn unknown(&self, preparation: &Preparation<'_>, batch: usize) -> [Vec<Vec<usize>>; 2] {
        let mut seen = HashSet::new();
        let mut is_new = |key: u64| !self.loss.reference.contains_key(&key) && seen.insert(key);
        let order = &self.task.data().order;
        let size = preparation.step_size();
        // Two epochs' worth of steps have a whole epoch among them.
        let steps = preparation.steps().take(2 * order.steps_per_epoch(size) as usize);
        let mut training = Vec::new();
        let mut numbers = Vec::new();
        for step in steps {
            order.list_pairs(step - 1, size, 0..size, &mut numbers);
            numbers.retain(|&number| is_new(self.pairs.key(number)));
            training.extend(numbers.chunks(batch).map(Vec::from));
        }
        numbers = [false, true].into_iter().flat_map(|is_final| self.validated(is_final)).collect();
        numbers.sort_unstable();
        numbers.retain(|&number| is_new(self.held_out.key(number)));
        [training, numbers.chunks(PairScorer::evaluation_size(&self.held_out)).map(Vec::from).collect()]
    }
}

impl Objective for Dpo {
    type Module = LanguageModel;

    fn module(&mut self) -> &mut LanguageModel {
        self.task.model()
    }

    fn prepare(&mut self, preparation: &mut Preparation<'_>) -> Result<()> {
        if let Some(saved) = preparation.saved_state() {
            let keys = saved.get(KEYS)?.to_vec::<i32>()?;
            let log_probs = saved.get(LOG_PROBS)?.to_vec::<f64>()?;
            let keys = keys.as_chunks::<2>().0.iter().map(|&halves| bytemuck::cast(halves));
            self.loss.reference = keys.zip(log_probs.as_chunks().0.iter().copied()).collect();
        }
        let batch = common_batch(preparation)?;
        let unknown = self.unknown(preparation, batch);
        let total = unknown.iter().flatten().map(Vec::len).sum::<usize>();
        if total == 0 {
            return Ok(());
        }
        // A resumed run lacks some only if it has been given more steps or other validation data.
        let is_fresh = *preparation.steps().start() == 1;
        let mut model = if is_fresh { self.task.model().model.clone() } else { self.task.initial_model()? };
        let mut values = vec![0.0; 2 * total];
        let mut done = 0;
        for ((pairs, batches), is_training) in
            [&*self.pairs, &self.held_out].into_iter().zip(&unknown).zip([true, false])
        {
            if batches.is_empty() {
                continue;
            }
            // The arithmetic is that of the steps and of the validations, so that rewards start from 0, but for rounding.
            let build = preparation.build();
            let mut scorer = match is_training {
                true => PairScorer::new(&mut model, pairs, batch, |shape| without_dropout(build, shape))?,
                false => PairScorer::for_evaluation(&mut model, pairs)?,
            };
            for (index, numbers) in batches.iter().enumerate() {
                preparation.progress("scoring pairs with the reference model", done as u64, total as u64);
                if index % preparation.ranks().count() == preparation.ranks().rank() {
                    values[2 * done..][..2 * numbers.len()]
                        .copy_from_slice(scorer.score(numbers)?.as_flattened());
                }
                done += numbers.len();
            }
        }
        preparation.sum_over_ranks(&mut values)?;
        preparation.progress("scoring pairs with the reference model", total as u64, total as u64);
        let of_training = unknown[0].iter().flatten().map(|&number| self.pairs.key(number));
        let keys = of_training.chain(unknown[1].iter().flatten().map(|&number| self.held_out.key(number)));
        self.loss.reference.extend(keys.zip(values.as_chunks().0.iter().copied()));
        Ok(())
    }

    fn state(&mut self) -> Result<StateDict> {
        let device = self.task.model().device()?;
        let reference = &self.loss.reference;
        let keys = Vec::from_iter(reference.keys().flat_map(|&key| bytemuck::cast::<u64, [i32; 2]>(key)));
        let log_probs = Vec::from_iter(reference.values().flatten().copied());
        let mut state = StateDict::new();
        if !reference.is_empty() {
            state.insert(KEYS, Tensor::from_slice(&keys, [reference.len(), 2], &device)?);
            state.insert(LOG_PROBS, Tensor::from_slice(&log_probs, [reference.len(), 2], &device)?);
        }
        Ok(state)
    }

    fn build(&mut self, build: &TrainingBuild) -> Result<()> {
        let (plan, shape) =
            self.task.build_with(build, |model, shape| model.build(without_dropout(build, shape)))?;
        let numbers = Vec::with_capacity(build.batch());
        let slopes = Vec::with_capacity(2 * build.batch());
        self.scratch = Some(Scratch { numbers, slopes, values: TokenValues::new(shape, &plan)? });
        Ok(())
    }

    fn load(&mut self, step: &mut Step<'_>) -> Result<()> {
        self.task.load(step)?;
        let whole = step.examples();
        let size = whole.end - whole.start;
        self.step = (whole.start, size, self.task.data().order.pairs_in_step(step.number() - 1, size) as f64);
        Ok(())
    }

    fn backpropagate(&mut self, micro: &mut MicroBatch<'_>) -> Result<()> {
        let (first, size, count) = self.step;
        let scratch = self.scratch.as_mut().context("the objective is not built")?;
        let part = micro.examples().start - first..micro.examples().end - first;
        self.task.data().order.list_pairs(micro.step() - 1, size, part, &mut scratch.numbers);
        // A short step may leave a micro-batch with no pair.
        micro.log("loss", 0.0, 0)?;
        if !scratch.numbers.is_empty() {
            let pass = self.task.micro_batch(micro)?;
            scratch.backpropagate(pass, &self.pairs, &self.loss, count, &mut |name, value| {
                micro.log(name, value, 1)
            })?;
        }
        if micro.is_last() {
            self.task.take_metrics(micro)?;
        }
        Ok(())
    }

    fn validate(&mut self, pass: &mut ValidationPass<'_>) -> Result<()> {
        let numbers = self.validated(pass.is_final());
        if numbers.is_empty() {
            return Ok(());
        }
        if numbers != self.validated(false) {
            pass.covers_other_data()?;
        }
        let mut scorer = PairScorer::for_evaluation(&mut self.task.model().model, &self.held_out)?;
        let batches = numbers.chunks(scorer.size).enumerate();
        for (index, batch) in batches.skip(pass.ranks().rank()).step_by(pass.ranks().count()) {
            pass.working("validating on pairs", (index * scorer.size) as u64, numbers.len() as u64);
            for (log_probs, &number) in scorer.score(batch)?.into_iter().zip(batch) {
                for (name, value) in self.loss.judge(self.held_out.key(number), log_probs)?.metrics {
                    pass.log(name, value, 1)?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use mila_core::{DType, Random};
    use mila_nn::{Component, Depth, InitSpec, ModelConfig};

    use super::*;
    use crate::data::{DataConfig, DataSource, Dataset, Fit, HostBatch};
    use crate::formats::trained_on::TooLong;
    use crate::model::SequenceLimits;
    use crate::tokenizer::files::TextFiles;
    use crate::tokenizer::{Tokenizer, TokenizerConfig};

    #[test]
    fn the_gradient_is_that_of_central_differences() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let file = folder.path().join("pairs.jsonl");
        let pair = |[prompt, chosen, rejected]: [&str; 3]| {
            format!("{}\n", serde_json::json!({"prompt": prompt, "chosen": chosen, "rejected": rejected}))
        };
        std::fs::write(
            &file,
            [["ab", "c", "bba"], ["c", "abca", "b"], ["bca", "aa", "cb"]].map(pair).concat(),
        )?;
        let text =
            TextFiles::of(Some(Tokenizer::make(&TokenizerConfig::char(), &[], &["abc"])?.with_end_token()?));
        let data = DataConfig { train: vec![DataSource::Path(file)], ..DataConfig::default() };
        let tokens = Dataset::open(&data, false, &text, None, &mut |_| {})?.into_tokens(&mut |_| {})?;
        // Two sides fit a row, so the batch has three, with padding.
        let fit = Fit { is_paired: true, ..Fit::new(5, TooLong::Refuse) };
        let pairs = Pairs::new(&tokens, fit, SequenceLimits { context: 10, can_pack: true })?;

        let device = mila_cpu::CpuOptions::default().threads(1).open()?;
        let config = r#"{"vocab": 4, "context": 10, "width": 4, "layers": 1, "init": {"std": 0.5},
            "block": {"attention": {"heads": 1}, "mlp": {"hidden": 3}}}"#;
        let mut model = Model::declare(ModelConfig::from_json(config)?, &device)?;
        model.to(DType::F64)?;
        model.init_weights(&InitSpec::new(1))?;
        let shape = pairs.shape(3);
        let plan = model.build(shape)?;
        let mut batch = Batch::with_capacity(shape[0], shape[1], &device)?;
        let numbers = vec![2, 0, 1];
        pairs.fill(&mut HostBatch::new(shape[0], shape[1]), &mut batch, &numbers)?;
        let mut scratch = Scratch { numbers, slopes: Vec::new(), values: TokenValues::new(shape, &plan)? };
        let reference =
            |index| (pairs.key(index), [0, 1].map(|side| Random::new(index as u64).normal(side) - 4.0));
        let loss = PreferenceLoss { beta: 0.7, reference: (0..3).map(reference).collect() };
        let mut mean_loss = |model: &mut Model| -> Result<f64> {
            let mut total = 0.0;
            scratch.backpropagate((model, &batch), &pairs, &loss, 3.0, &mut |name, value| {
                total += if name == "loss" { value / 3.0 } else { 0.0 };
                Ok(())
            })?;
            Ok(total)
        };

        mean_loss(&mut model)?;
        let parameters = model.named_parameters(Depth::All);
        let grads =
            parameters.iter().map(|(_, own)| own.grad_mut()?.to_vec::<f64>()).collect::<Result<Vec<_>>>()?;
        assert!(grads.concat().iter().any(|grad| grad.abs() > 0.05));
        for ((name, parameter), grads) in parameters.iter().zip(grads) {
            for (index, grad) in grads.into_iter().enumerate() {
                let mut after = |step: f64| {
                    parameter.update(|value| value.as_mut_slice::<f64>().map(|own| own[index] += step))?;
                    mean_loss(&mut model)
                };
                let difference = (after(1e-5)? - after(-2e-5)?) / 2e-5;
                after(1e-5)?;
                assert!((grad - difference).abs() < 1e-7, "{name}[{index}]: {grad}, not {difference}");
            }
        }
        Ok(())
    }
}

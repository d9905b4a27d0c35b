//! The `train` section of a config.

use anyhow::{Context, Result, ensure};
use mila_core::quantize::Integers;
use mila_core::{DType, Device};
use mila_nn::number_or_auto::NumberOrAuto;
use mila_nn::schema::typed;
use mila_nn::{Build, Depth, Module, ModuleExt, OptimizerConfig, Schedule, ScheduleKind, json, limits};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize};

use super::ranks::Ranks;
use super::registry::ObjectiveConfig;
use super::score_config::{BestBy, ScoreConfig, ScoreKind};
use crate::data::{Lengths, Task};

/// How a model is trained. A step takes `batch * accumulate` sequences, and its loss is the mean over their targets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TrainConfig {
    /// The loss that is minimized: `"next_token"`, `"dpo"`, `"distill"`, or an objective that the program has registered.
    pub objective: ObjectiveConfig,
    /// The updates of the whole run.
    pub steps: u64,
    /// The passes over the training data, in place of `steps`.
    pub epochs: Option<f64>,
    /// What `steps` was when a config that has `epochs` was read. A program that has changed it since means it.
    #[serde(skip)]
    pub(crate) steps_as_read: Option<u64>,
    /// The sequences of a micro-batch, which are in memory at once. In DPO, its pairs.
    pub batch: usize,
    /// The tokens of each sequence. `"auto"`, in Rust `TrainConfig::AUTO_SEQUENCE`, is what the longest record needs.
    #[serde(with = "NumberOrAuto::<0>")]
    #[schemars(with = "NumberOrAuto<0>")]
    pub sequence: usize,
    /// The micro-batches of each step, whose gradients are accumulated.
    pub accumulate: usize,
    /// Whether attention stays within each document of a stream. Records never see each other.
    pub mask_documents: bool,
    /// Decides the first weights, the data's order and dropout.
    pub seed: u64,
    /// What a step computes in.
    pub precision: Precision,
    /// Activation checkpointing: each block keeps only its input, and runs again in the backward pass. Less memory, the same bits.
    pub recompute: bool,
    /// Patterns for the parameters and modules that training leaves as they are.
    pub freeze: Vec<String>,
    /// Patterns for parameters that train although `freeze` or the model's adapters froze them.
    pub unfreeze: Vec<String>,
    /// The largest gradient norm, or 0 for no limit.
    pub clip: f64,
    /// The steps between validations, or 0 for only the last.
    pub eval_every: u64,
    /// About the tokens that a validation before the last one covers, spread over the whole split.
    pub eval_tokens: usize,
    /// A score that each validation also takes, such as `"generate"` for the accuracy of greedy answers.
    #[serde(deserialize_with = "score")]
    #[schemars(schema_with = "score_schema")]
    pub score: Option<ScoreConfig>,
    /// What picks the best checkpoint, such as `{"highest": "accuracy"}`. By default the score, or else the loss.
    #[serde(deserialize_with = "BestBy::read")]
    pub best: Option<BestBy>,
    /// Stops the run after this many validations in a row without a new best checkpoint, or 0 for never.
    pub early_stop: u64,
    /// The steps between checkpoints, or 0 for only the last.
    pub checkpoint_every: u64,
    /// How many of the latest checkpoints are kept.
    pub keep_checkpoints: usize,
    /// What makes the updates.
    #[serde(deserialize_with = "optimizer")]
    #[schemars(schema_with = "optimizer_schema")]
    pub optimizer: OptimizerConfig,
    /// The learning rate over the run.
    #[serde(deserialize_with = "schedule")]
    #[schemars(schema_with = "schedule_schema")]
    pub schedule: Schedule,
}

/// The type that a training step computes in. Weights, gradients, sums and the optimizer's state stay in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// On any device.
    F32,
    /// Mixed precision, on CUDA GPUs from sm_80.
    Bf16,
    /// The fastest that trains as well as `F32`: `Bf16` on a GPU that has it, and 12-bit integer matmuls on a CPU
    /// that gains from them.
    Auto,
}

fn optimizer_schema(generator: &mut SchemaGenerator) -> Schema {
    typed::<OptimizerConfig>(generator, "adamw")
}

fn schedule_schema(generator: &mut SchemaGenerator) -> Schema {
    json_schema!({"anyOf": [generator.subschema_for::<Schedule>(), generator.subschema_for::<ScheduleKind>()]})
}

fn score_schema(generator: &mut SchemaGenerator) -> Schema {
    json_schema!({"anyOf": [generator.subschema_for::<Option<ScoreConfig>>(), generator.subschema_for::<ScoreKind>()]})
}

fn score<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<ScoreConfig>, D::Error> {
    json::typed(deserializer, "generate")
}

fn optimizer<'de, D: Deserializer<'de>>(deserializer: D) -> Result<OptimizerConfig, D::Error> {
    json::typed(deserializer, "adamw")
}

fn schedule<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Schedule, D::Error> {
    json::typed(deserializer, "cosine")
}

impl Default for TrainConfig {
    fn default() -> Self {
        let mut schedule = Schedule::default();
        schedule.warmup = Schedule::AUTO_WARMUP;
        Self {
            objective: ObjectiveConfig::default(),
            steps: 2000,
            epochs: None,
            steps_as_read: None,
            batch: 12,
            sequence: 64,
            accumulate: 1,
            mask_documents: false,
            seed: 1337,
            precision: Precision::F32,
            recompute: false,
            freeze: Vec::new(),
            unfreeze: Vec::new(),
            clip: 1.0,
            eval_every: 250,
            eval_tokens: 32_768,
            score: None,
            best: None,
            early_stop: 0,
            checkpoint_every: 500,
            keep_checkpoints: 3,
            optimizer: OptimizerConfig::default(),
            schedule,
        }
    }
}

impl TrainConfig {
    /// The value of [`sequence`](Self::sequence) that JSON spells `"auto"`.
    pub const AUTO_SEQUENCE: usize = 0;

    /// `sequence`, or what `"auto"` comes to for records of these `lengths` and a model of this `context`.
    pub(crate) fn sequence_for(&self, lengths: Lengths, context: usize) -> usize {
        /// For a stream, or with no data at hand.
        const USUAL: usize = 256;
        /// Texts can be cut, so they do not raise it further.
        const LONGEST_FOR_TEXTS: usize = 1024;
        match self.sequence {
            Self::AUTO_SEQUENCE if lengths.records == 0 => USUAL.min(context),
            Self::AUTO_SEQUENCE => {
                lengths.prompted.max(lengths.text.min(LONGEST_FOR_TEXTS)).clamp(1, context)
            }
            given => given,
        }
    }

    /// This with a number as its `sequence`, where there is no data to go by.
    pub(crate) fn without_data(&self, context: usize) -> Self {
        Self { sequence: self.sequence_for(Lengths::default(), context), ..self.clone() }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { batch, sequence, accumulate, eval_tokens, keep_checkpoints, .. } = *self;
        limits::sizes(&[
            ("train.batch", batch),
            ("train.sequence", sequence.max(1)),
            ("train.accumulate", accumulate),
            ("train.eval_tokens", eval_tokens),
            ("train.keep_checkpoints", keep_checkpoints),
        ])?;
        let tokens = batch.saturating_mul(sequence).saturating_mul(accumulate);
        ensure!(
            tokens <= 1 << 30,
            "a step of {tokens} tokens is too large; lower `train.batch`, `sequence` or `accumulate`"
        );
        limits::non_negative(&[("train.clip", self.clip), ("train.epochs", self.epochs.unwrap_or(0.0))])?;
        ensure!(
            self.early_stop == 0 || (self.eval_every > 0 && self.checkpoint_every > 0),
            "`train.early_stop` counts validations since the best checkpoint; set `train.eval_every` and \
             `train.checkpoint_every` above 0"
        );
        self.score.as_ref().map(ScoreConfig::check).transpose().context("`train.score`")?;
        self.optimizer.check().context("`train.optimizer`")?;
        self.schedule.check().context("`train.schedule`")
    }

    /// What picks the best checkpoint, unless that is the lowest loss.
    pub(crate) fn best_by(&self) -> Option<BestBy> {
        let best_by = self.best.clone().or(self.score.as_ref().map(ScoreConfig::best_by));
        best_by.filter(|own| own.metric() != "loss" || own.cost(1.0) < 0.0)
    }

    /// The type of a step's activations on `device`.
    pub(crate) fn dtype(&self, device: &Device) -> DType {
        if self.precision == Precision::F32 { DType::F32 } else { device.backend().arithmetic(DType::BF16) }
    }

    /// What a model on `device` is built for.
    pub(crate) fn build(&self, device: &Device) -> Result<Build> {
        self.build_with(device, device.backend().fastest_training_math())
    }

    /// Like `build`, for a run in which a precision of `"auto"` has come to `auto_math` on the CPU.
    pub(crate) fn build_with(&self, device: &Device, auto_math: Option<Integers>) -> Result<Build> {
        let dtype = self.dtype(device);
        ensure!(
            self.precision != Precision::Bf16 || dtype == DType::BF16,
            "`train.precision` is bf16, which needs a CUDA GPU from sm_80, and {device} is not one; set it to f32 or auto"
        );
        let math = auto_math.filter(|_| self.precision == Precision::Auto);
        let sides = if self.objective.task() == Task::Preference { 2 } else { 1 };
        Ok(Build::training([self.batch * sides, self.sequence])
            .dtype(dtype)
            .default_math(math)
            .recompute(self.recompute))
    }

    /// The sequences of a step.
    pub(crate) fn sequences(&self) -> u64 {
        (self.batch * self.accumulate) as u64
    }

    /// This with the fewest and smallest micro-batches that hold one rank's sequences. The last may not be full.
    pub(crate) fn share_of(&self, ranks: &Ranks) -> Result<Self> {
        let sequences = self.sequences();
        let count = ranks.count();
        ensure!(
            sequences >= count as u64,
            "a step has {sequences} sequences, which is too few for {count} ranks; raise `train.batch` or \
             `train.accumulate`, or start fewer"
        );
        let own = ranks.share(sequences).count();
        let accumulate = own.div_ceil(self.batch);
        Ok(Self { batch: own.div_ceil(accumulate), accumulate, ..self.clone() })
    }

    /// Drops `epochs` if a program has changed `steps` since the config was read.
    pub(crate) fn prefer_changed_steps(&mut self) {
        if self.steps_as_read.take().is_some_and(|steps| steps != self.steps) {
            self.epochs = None;
        }
    }

    /// Turns `epochs` into `steps`, and a warm-up of `"auto"` into a number.
    pub(crate) fn settle_steps(&mut self, steps_per_epoch: f64) {
        if let Some(epochs) = self.epochs {
            // The nudge keeps 1.1 epochs of 100 steps from coming to 111.
            self.steps = (epochs * steps_per_epoch * (1.0 - 4.0 * f64::EPSILON)).ceil() as u64;
        }
        self.schedule.warmup = self.schedule.warmup_steps(self.steps);
    }

    /// Takes the warm-up that a resumed run settled when it began, if this leaves it open.
    pub(crate) fn keep_warmup_of(&mut self, before: &Self) {
        if self.schedule.warmup == Schedule::AUTO_WARMUP {
            self.schedule.warmup = before.schedule.warmup;
        }
        self.schedule.max_warmup = before.schedule.max_warmup;
    }

    /// Applies `freeze` and then `unfreeze`. What is frozen needs no master weights, so it takes its storage format.
    pub(crate) fn freeze(&self, module: &dyn Module) -> Result<()> {
        for pattern in &self.freeze {
            module.freeze(pattern).context("`train.freeze`")?;
        }
        for pattern in &self.unfreeze {
            module.unfreeze(pattern).context("`train.unfreeze`")?;
        }
        ensure!(
            module.trainable_count() > 0,
            "`train.freeze` leaves nothing to train; narrow it, or set `train.unfreeze`"
        );
        for (_, parameter) in module.named_parameters(Depth::All) {
            if parameter.is_frozen() {
                parameter.adopt_float_storage()?;
            }
        }
        Ok(())
    }
}

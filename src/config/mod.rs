//! The config of a run.

mod declare;
mod load;
mod misplaced;
mod recipes;
mod schema;

use anyhow::{Context, Result, ensure};
pub use declare::DeclareOptions;
use mila_core::{DType, Device};
use mila_nn::number_or_auto::NumberOrAuto;
use mila_nn::{Build, ModelConfig, OptimizerConfig, Schedule, json, limits};
#[cfg(feature = "cli")]
pub(crate) use recipes::is_recipe;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::data::Lengths;
use crate::{DataConfig, ReportConfig, TokenizerConfig};

/// Everything that decides a training run. Every key has a default.
///
/// It comes from a file, a built-in recipe or JSON text, and its fields can then be changed:
///
/// ```
/// use mila::{Config, DataSource};
///
/// let mut config = Config::load("llama-small", &["train.steps=100"])?;
/// config.data.train = vec![DataSource::Path("books".into())];
/// assert_eq!(config.train.steps, 100);
///
/// let error = Config::from_json(r#"{"train": {"step": 100}}"#).unwrap_err();
/// assert!(error.to_string().contains("did you mean `steps`?"));
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(description = "Everything that decides a training run. Every key has a default.")]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// Written with every saved model, so that a later format is not misread.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) format_version: Option<u32>,
    /// A note for people.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub description: String,
    /// The architecture.
    pub model: ModelConfig,
    /// How text becomes ids.
    #[serde(deserialize_with = "tokenizer")]
    #[schemars(schema_with = "schema::tokenizer")]
    pub tokenizer: TokenizerConfig,
    /// What is trained and validated on.
    pub data: DataConfig,
    /// How it is trained.
    pub train: TrainConfig,
    /// What the run's page shows, and how often it is written.
    pub report: ReportConfig,
}

/// How a model is trained. A step takes `batch * accumulate` sequences, and its loss is the mean over their targets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TrainConfig {
    /// The updates of the whole run.
    pub steps: u64,
    /// The passes over the training data, in place of `steps`.
    pub epochs: Option<f64>,
    /// What `steps` was when a config that has `epochs` was read. A program that has changed it since means it.
    #[serde(skip)]
    pub(crate) steps_as_read: Option<u64>,
    /// The sequences in memory at once.
    pub batch: usize,
    /// The tokens of each sequence. `"auto"`, in Rust `TrainConfig::AUTO_SEQUENCE`, is what the longest record needs.
    #[serde(with = "NumberOrAuto::<0>")]
    #[schemars(with = "NumberOrAuto<0>")]
    pub sequence: usize,
    /// The batches of each step.
    pub accumulate: usize,
    /// Whether attention stays within each document of a stream. Records never see each other.
    pub mask_documents: bool,
    /// Decides the first weights, the data's order and dropout.
    pub seed: u64,
    /// The type of activations.
    pub precision: Precision,
    /// Whether each block keeps only its input, and runs again in the backward pass: less memory, the same bits.
    pub recompute: bool,
    /// Patterns for the parameters and modules that training leaves as they are.
    pub freeze: Vec<String>,
    /// Those that train all the same, though `freeze` or the model's adapters froze them.
    pub unfreeze: Vec<String>,
    /// The largest gradient norm, or 0 for no limit.
    pub clip: f64,
    /// The steps between validations, or 0 for only the last.
    pub eval_every: u64,
    /// About the tokens that a validation before the last one covers, spread over the whole split.
    pub eval_tokens: usize,
    /// The steps between checkpoints, or 0 for only the last.
    pub checkpoint_every: u64,
    /// How many of the latest checkpoints are kept.
    pub keep_checkpoints: usize,
    /// What makes the updates.
    #[serde(deserialize_with = "optimizer")]
    #[schemars(schema_with = "schema::optimizer")]
    pub optimizer: OptimizerConfig,
    /// The learning rate over the run.
    #[serde(deserialize_with = "schedule")]
    #[schemars(schema_with = "schema::schedule")]
    pub schedule: Schedule,
}

/// The type that a training step computes in. Weights, gradients, sums and the optimizer's state stay in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// On any device.
    F32,
    /// Mixed precision, on CUDA cards from sm_80.
    Bf16,
    /// `Bf16` where the device has it, else `F32`.
    Auto,
}

fn tokenizer<'de, D: Deserializer<'de>>(deserializer: D) -> Result<TokenizerConfig, D::Error> {
    json::typed(deserializer, "char")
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

    fn check(&self) -> Result<()> {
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
        self.optimizer.check().context("`train.optimizer`")?;
        self.schedule.check().context("`train.schedule`")
    }

    /// What a model on `device` is built for.
    pub(crate) fn build(&self, device: &Device) -> Result<Build> {
        let narrowest = device.backend().arithmetic(DType::BF16);
        ensure!(
            self.precision != Precision::Bf16 || narrowest == DType::BF16,
            "`train.precision` is bf16, which needs a CUDA card from sm_80, and {device} is not one; set it to f32 or auto"
        );
        let dtype = if self.precision == Precision::F32 { DType::F32 } else { narrowest };
        Ok(Build::training([self.batch, self.sequence]).dtype(dtype).recompute(self.recompute))
    }

    /// The sequences of a step.
    pub(crate) fn sequences(&self) -> u64 {
        (self.batch * self.accumulate) as u64
    }
}

impl Config {
    /// A program may have changed any field since it was read.
    pub(crate) fn check(&self) -> Result<()> {
        self.train.check()?;
        self.data.check()?;
        self.tokenizer.check()?;
        self.report.check()?;
        self.model.blocks().map(drop)
    }
}

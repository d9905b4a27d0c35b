//! Distillation: a student learns a teacher's whole distribution over each next token, and not only the data's token.
//!
//! The loss is that of [`Teaching`](mila_nn::Teaching), over the targets that next-token loss would cover.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use mila_core::Tensor;
use mila_nn::{Build, StateDict, limits};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::language_task::LanguageTask;
use super::objective::Objective;
use super::step::{MicroBatch, Preparation, Step, TrainingBuild, ValidationPass};
use crate::model::{LanguageModel, Teacher};

/// The name in a checkpoint of the hash of the teacher's weights.
const SHA256: &str = "teacher.sha256";

/// Distillation from a teacher that has the same tokenizer.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct DistillSettings {
    /// A run or checkpoint folder, a Hugging Face or PEFT folder, a GGUF file or a hub name.
    teacher: PathBuf,
    /// What both models' logits are divided by. Above 1, unlikely tokens count for more.
    #[serde(default = "one")]
    temperature: f64,
    /// The share of the loss, from 0 to 1, that is the cross-entropy of the data's own tokens.
    #[serde(default)]
    label_weight: f64,
}

fn one() -> f64 {
    1.0
}

pub(super) struct Distill {
    task: LanguageTask,
    teacher: Teacher,
    settings: DistillSettings,
    /// The characters of the hash of the teacher's weights.
    sha256: Vec<i32>,
}

impl Distill {
    pub fn new(settings: DistillSettings, mut task: LanguageTask) -> Result<Self> {
        let DistillSettings { temperature, label_weight, .. } = settings;
        limits::positive(&[("temperature", temperature)])?;
        ensure!(
            (0.0..=1.0).contains(&label_weight),
            "`label_weight` must be from 0 to 1, got {label_weight}"
        );
        let found = LanguageModel::locate(&settings.teacher, |_| {})?;
        let model = LanguageModel::open(&found, &task.model().device()?)?;
        let fix = format!(
            "start from a model of its family with `--init`, or give a new one its tokenizer with `--set \
             tokenizer.type=file --set tokenizer.path={}`",
            found.display()
        );
        let teacher = Teacher::new(&model, task.model(), &fix).context("the teacher")?;
        task.expect_to_suit(&teacher).context("the teacher")?;
        let sha256 = LanguageModel::weights_sha256(&found)?.bytes().map(i32::from).collect();
        Ok(Self { task, teacher, settings, sha256 })
    }
}

impl Objective for Distill {
    type Module = LanguageModel;

    fn module(&mut self) -> &mut LanguageModel {
        self.task.model()
    }

    fn prepare(&mut self, preparation: &mut Preparation<'_>) -> Result<()> {
        let Some(saved) = preparation.saved_state() else { return Ok(()) };
        ensure!(
            saved.get(SHA256)?.to_vec::<i32>()? == self.sha256,
            "can't resume: the teacher {} has other weights than when the run began; restore it, or start a new run \
             with `--init`",
            self.settings.teacher.display()
        );
        Ok(())
    }

    fn state(&mut self) -> Result<StateDict> {
        let mut state = StateDict::new();
        state.insert(
            SHA256,
            Tensor::from_slice(&self.sha256, [self.sha256.len()], &self.task.model().device()?)?,
        );
        Ok(state)
    }

    fn build(&mut self, build: &TrainingBuild) -> Result<()> {
        self.task.build_with(build, |model, shape| {
            self.teacher.build_beside(model, build.for_input(shape), shape)
        })?;
        Ok(())
    }

    fn load(&mut self, step: &mut Step<'_>) -> Result<()> {
        self.task.load(step)
    }

    fn backpropagate(&mut self, micro: &mut MicroBatch<'_>) -> Result<()> {
        let DistillSettings { temperature, label_weight, .. } = self.settings;
        let (model, batch) = self.task.micro_batch(micro)?;
        let teaching = self.teacher.teach(batch)?.temperature(temperature).label_weight(label_weight);
        model.backpropagate_against(batch, &teaching, &mut |blocks| micro.blocks_left(blocks))?;
        if micro.is_last() {
            let metrics = self.task.take_metrics(micro)?;
            micro.log("loss", teaching.loss(metrics), metrics.tokens)?;
            micro.log("cross_entropy", metrics.loss, metrics.tokens)?;
            micro.log("teacher_kl", metrics.kl, metrics.tokens)?;
            micro.log("teacher_agreement", metrics.top1_agreement, metrics.tokens)?;
        }
        Ok(())
    }

    /// Its `loss` is the cross-entropy, as in a run on labels alone, so that the two can be compared.
    fn validate(&mut self, pass: &mut ValidationPass<'_>) -> Result<()> {
        if self.task.data().validation.is_none() {
            return Ok(());
        }
        let temperature = self.settings.temperature;
        self.task.validate_built(
            pass,
            &mut self.teacher,
            |teacher, model, shape| teacher.build_beside(model, Build::evaluation(shape), shape),
            |teacher, model, batch, _| {
                model.evaluate_against(batch, &teacher.teach(batch)?.temperature(temperature))
            },
        )?;
        let metrics = self.task.model().model.take_metrics()?;
        pass.log("loss", metrics.loss, metrics.tokens)?;
        pass.log("teacher_kl", metrics.kl, metrics.tokens)?;
        pass.log("teacher_agreement", metrics.top1_agreement, metrics.tokens)
    }
}

//! Next-token loss: the objective of pretraining and of supervised fine-tuning (SFT).

use anyhow::Result;

use super::language_task::LanguageTask;
use super::objective::Objective;
use super::step::{MicroBatch, Step, TrainingBuild, ValidationPass};
use crate::model::LanguageModel;

/// The mean cross-entropy of a step's targets: `"next_token"`, the default of `train.objective`.
///
/// It uses only public methods, so its source is a start for an objective of your own.
#[derive(Debug)]
pub struct NextToken {
    task: LanguageTask,
}

impl NextToken {
    /// Next-token loss on the model and the data of `task`.
    pub fn new(task: LanguageTask) -> Self {
        Self { task }
    }
}

impl Objective for NextToken {
    type Module = LanguageModel;

    fn module(&mut self) -> &mut LanguageModel {
        self.task.model()
    }

    fn build(&mut self, build: &TrainingBuild) -> Result<()> {
        self.task.build(build)
    }

    fn load(&mut self, step: &mut Step<'_>) -> Result<()> {
        self.task.load(step)
    }

    fn backpropagate(&mut self, micro: &mut MicroBatch<'_>) -> Result<()> {
        let (model, batch) = self.task.micro_batch(micro)?;
        model.backpropagate_micro_batch(batch, &mut |blocks| micro.blocks_left(blocks))?;
        // The model sums the loss on the device, so a step waits for it only once.
        if micro.is_last() {
            let metrics = self.task.take_metrics(micro)?;
            micro.log("loss", metrics.loss, metrics.tokens)?;
        }
        Ok(())
    }

    fn validate(&mut self, pass: &mut ValidationPass<'_>) -> Result<()> {
        self.task.validate(pass)
    }
}

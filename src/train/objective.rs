//! What differs between runs: the module, its batches and its loss.

use anyhow::Result;
use mila_nn::{Module, StateDict};

use super::step::{MicroBatch, Preparation, Step, TrainingBuild, ValidationPass};
use crate::model::LanguageModel;

/// A module, its data and its loss. A [`Trainer`](crate::Trainer) does the rest, and its page has a whole example.
///
/// For each step the trainer calls [`load`](Self::load), and then [`backpropagate`](Self::backpropagate) for each
/// micro-batch. It then sums the gradients over the ranks, clips them and updates the weights.
///
/// A checkpoint holds the module's parameters and buffers, and the objective's [`state`](Self::state). So let each batch
/// follow from the position in the run that the trainer gives, and a resumed run has the same bits.
pub trait Objective {
    /// What is trained: a [`LanguageModel`], or any [`Module`].
    type Module: AsModule;

    /// The module whose parameters are updated and saved.
    fn module(&mut self) -> &mut Self::Module;

    /// Does any work that comes before the steps, and takes back what [`state`](Self::state) gave if the run is resumed.
    /// The trainer calls it once, when the module has the weights that the steps start from.
    fn prepare(&mut self, preparation: &mut Preparation<'_>) -> Result<()> {
        let _ = preparation;
        Ok(())
    }

    /// What each checkpoint keeps of the objective, beside the module. Among several ranks, it is the first one's.
    fn state(&mut self) -> Result<StateDict> {
        Ok(StateDict::new())
    }

    /// Builds the module for training, and allocates what the steps need. The trainer calls it before the first step,
    /// and again after each validation.
    fn build(&mut self, build: &TrainingBuild) -> Result<()>;

    /// Loads this rank's micro-batches of a step. Only an objective that must see them all first needs it, as one
    /// does whose loss is a mean over tokens.
    fn load(&mut self, step: &mut Step<'_>) -> Result<()> {
        let _ = step;
        Ok(())
    }

    /// Runs forward and backward on one micro-batch: adds its part of the gradient of the step's loss, and
    /// [logs](MicroBatch::log) a metric named `loss`, and any others.
    fn backpropagate(&mut self, micro: &mut MicroBatch<'_>) -> Result<()>;

    /// Scores this rank's part of the held-out data, and [logs](ValidationPass::log) its `loss`, which by default picks
    /// the best checkpoint. Dropout is off meanwhile. It may build the module again, with `Build::evaluation`, for larger batches.
    fn validate(&mut self, pass: &mut ValidationPass<'_>) -> Result<()> {
        let _ = pass;
        Ok(())
    }

    /// The examples in the training data, which `train.epochs` needs.
    fn dataset_size(&self) -> Option<u64> {
        None
    }
}

/// What a [`Trainer`](crate::Trainer) can train: every [`Module`], and a [`LanguageModel`].
pub trait AsModule {
    /// The tree of parameters.
    fn as_module(&self) -> &dyn Module;

    /// A language model is saved with its tokenizer, so that its run opens as a model, and its page has samples.
    fn as_language_model(&mut self) -> Option<&mut LanguageModel> {
        None
    }
}

impl<M: Module> AsModule for M {
    fn as_module(&self) -> &dyn Module {
        self
    }
}

impl AsModule for LanguageModel {
    fn as_module(&self) -> &dyn Module {
        &self.model
    }

    fn as_language_model(&mut self) -> Option<&mut LanguageModel> {
        Some(self)
    }
}

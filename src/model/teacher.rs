//! A model whose predictions another's are compared with: the teacher of a distillation, or `--against`.

use anyhow::{Context, Result, bail, ensure};
use mila_core::{DType, Tensor};
use mila_nn::{Batch, Build, Model, ModuleExt, Plan, Teaching};

use super::{LanguageModel, SequenceLimits};

pub(crate) struct Teacher {
    model: LanguageModel,
    /// `[sequences, length, width]`, once it is built.
    hidden: Option<Tensor>,
}

impl Teacher {
    /// Refuses a `model` whose ids mean something else than those of `student`. `fix` is the advice for that.
    pub fn new(model: &LanguageModel, student: &LanguageModel, fix: &str) -> Result<Self> {
        if let (Some(ours), Some(theirs)) = (student.tokenizer(), model.tokenizer()) {
            let all_ids = 0..ours.vocab().max(theirs.vocab()) as u32;
            if let Some((id, [ours, theirs])) = ours.first_difference(theirs, all_ids) {
                bail!(
                    "it has another tokenizer: its id {id} is {theirs:?}, and the model's is {ours:?}; {fix}"
                );
            }
        } else {
            let [ours, theirs] = [student, model].map(|own| own.model.config().vocab);
            ensure!(
                ours == theirs,
                "it has another tokenizer, with {theirs} ids to the model's {ours}; {fix}"
            );
        }
        // The fused loss reads the teacher's head as one matrix.
        let adapts_head = mila_nn::low_ranks(&model.model)?.iter().any(|own| own.weight == "head.weight");
        Ok(Self { model: if adapts_head { model.merged(None)? } else { model.clone() }, hidden: None })
    }

    pub fn model(&self) -> &Model {
        &self.model.model
    }

    pub fn context(&self) -> usize {
        self.model().config().context
    }

    pub fn limits(&self) -> Result<SequenceLimits> {
        SequenceLimits::of(self.model().config(), &self.model.device()?)
    }

    /// Builds `student` as `build` says, and the teacher for the same `shape` of batches.
    pub fn build_beside(&mut self, student: &mut Model, build: Build, shape: [usize; 2]) -> Result<Plan> {
        let mut build = build.against(self.model());
        let own = Build::evaluation(shape);
        let estimate = self.model.model.estimate(own.clone())?;
        let what = format!("running the other model on {} sequences of {} tokens", shape[0], shape[1]);
        self.model.expect_room_to_run(estimate.workspace_bytes, &what, "take fewer or shorter sequences")?;
        // Both compute in one type, and f16 could overflow a teacher that does not use it.
        if estimate.dtype != DType::F16 && student.estimate(build.clone())?.dtype == DType::F16 {
            build = build.dtype(DType::F32);
        }
        let plan = student.build(build)?;
        self.model.model.build(own.dtype(plan.dtype))?;
        let width = self.model().config().width;
        self.hidden = Some(Tensor::zeros([shape[0], shape[1], width], plan.dtype, &plan.device)?);
        Ok(plan)
    }

    /// Runs the teacher on `batch`.
    pub fn teach(&mut self, batch: &Batch) -> Result<Teaching<'_>> {
        let hidden = self.hidden.as_mut().context("the teacher is not built")?;
        self.model.model.hidden_states(batch, hidden)?;
        Ok(Teaching::new(&self.model.model, hidden))
    }
}

//! What a run keeps between steps, and how it gets that: from its checkpoint, or afresh.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use mila_core::Device;
use mila_core::custom::catch;
use mila_core::quantize::Format;
use mila_nn::{Module, Optimizer, StateDict};
use serde_json::{Value, json};

use super::checkpoint::{self, Contents, RunState};
use super::config::TrainConfig;
use super::non_finite;
use super::objective::{AsModule, Objective};
use super::options::TrainOptions;
use super::ranks::Ranks;
use super::report::ReportConfig;
use super::run_folder::{Claim, RunFolder};
use super::sample::Opening;
use crate::formats::folder;

/// Where a run starts. Nothing in its folder has been changed yet.
pub(crate) struct StartingPoint {
    /// On rank 0, the folder of the run that is resumed.
    claim: Option<Claim>,
    /// The latest sound checkpoint of that run.
    pub checkpoint: Option<PathBuf>,
}

impl StartingPoint {
    /// Refuses a folder that is in use, or that holds anything but the run to resume.
    pub fn find(options: &TrainOptions, note: &mut dyn FnMut(&str)) -> Result<Self> {
        let leads = options.ranks.leads();
        let claim = if leads { Claim::existing(options)? } else { None };
        let checkpoint = match (&claim, &options.out) {
            (Some(run), _) => checkpoint::latest_sound(&run.path, note)?,
            // Rank 0 has checked it, and has set any later one aside.
            (None, Some(out)) if options.resume && !leads => folder::checkpoints(out)?.pop(),
            (None, _) => None,
        };
        Ok(Self { claim, checkpoint })
    }

    /// The state of the run at its checkpoint, if it has one.
    pub fn state(&self) -> Result<Option<RunState>> {
        self.checkpoint.as_deref().map(checkpoint::read_state).transpose()
    }

    fn optimizer_state(&self, device: &Device) -> Result<Option<StateDict>> {
        self.checkpoint.as_ref().map(|folder| checkpoint::read_optimizer(folder, device)).transpose()
    }
}

/// What a run is, once all that its config left open is settled.
pub(crate) struct RunSpec {
    pub train: TrainConfig,
    pub report: ReportConfig,
    /// What is saved as `config.json`.
    pub config: Value,
    pub device: Device,
    /// What samples of a language model continue.
    pub opening: Opening,
    /// A hash of the records that `train.score` is taken on.
    pub score_data: Option<String>,
    /// What else the ranks must have in common, beside their device, their checkpoint and their config.
    pub common: Common,
}

/// A value that must be the same on all ranks, and the words for when it is not.
pub(crate) struct Common {
    pub what: &'static str,
    pub value: String,
    pub advice: &'static str,
}

/// A run that is ready to step.
pub(crate) struct Session {
    pub(super) spec: RunSpec,
    pub(super) state: RunState,
    pub(super) optimizer: Optimizer,
    /// What the objective kept in the checkpoint, until it has taken that back.
    pub(super) objective_state: Option<StateDict>,
    /// On rank 0.
    pub(super) folder: Option<RunFolder>,
    /// Whether there is a checkpoint of the current step.
    pub(super) is_saved: bool,
}

impl Session {
    /// Makes the run's folder, or takes it back to `state`. `module` has the weights of the starting point.
    pub fn begin(
        start: StartingPoint,
        spec: RunSpec,
        mut state: RunState,
        module: &dyn Module,
        options: &TrainOptions,
        note: &mut dyn FnMut(&str),
    ) -> Result<Self> {
        let train = &spec.train;
        ensure!(
            state.step <= train.steps,
            "the run is already at step {}; raise `train.{}` to carry it on",
            state.step,
            if train.epochs.is_some() { "epochs" } else { "steps" }
        );
        if start.checkpoint.is_none() {
            state.auto_math = spec.device.backend().fastest_training_math().map(Format::Integer);
        }
        let optimizer = Optimizer::for_precision(&train.optimizer, module, train.dtype(&spec.device));
        let mut optimizer = optimizer.context("`train.optimizer`")?.with_clip(train.clip)?;
        if let Some(saved) = start.optimizer_state(&spec.device)? {
            optimizer.load_state_dict(&saved).context("can't restore the optimizer from the checkpoint")?;
        }

        let saved =
            start.checkpoint.as_deref().map(|folder| checkpoint::read_objective(folder, &spec.device));
        let objective_state = saved.transpose()?.flatten();
        let score = train
            .score
            .as_ref()
            .map(|own| (own.kind, &own.matching, own.max_tokens, &own.stop, &own.against, &spec.score_data));
        let best_by = json!(train.best_by().map(|best_by| (best_by, score)));
        if std::mem::replace(&mut state.best_by, best_by) != state.best_by {
            state.choose_best_anew("what picks the best checkpoint has changed", note);
        }

        let mut folder = None;
        if options.ranks.leads() {
            let claim = match start.claim {
                Some(claim) => claim,
                None => Claim::create(options, &spec.config)?,
            };
            folder = Some(claim.begin(start.checkpoint.as_deref(), &spec.config, module, &state, note)?);
        }
        Ok(Self { spec, state, optimizer, objective_state, folder, is_saved: start.checkpoint.is_some() })
    }

    /// Each rank updates its own copy of the weights, so they stay equal only if all do the same, up to step `to`.
    pub(super) fn expect_ranks_to_agree(&self, ranks: &Ranks, to: u64) -> Result<()> {
        let backend = self.spec.device.backend();
        let kind = if backend.is_host() { backend.flavour() } else { "a GPU" };
        ranks.expect_same(
            "their kind of device",
            kind,
            "give all the same `--device`, and on CPUs the same MILA_ISA",
        )?;
        ranks.expect_same(
            "their checkpoint",
            self.state.step,
            "put `--out` on a file system that all can read",
        )?;
        let Common { what, value, advice } = &self.spec.common;
        ranks.expect_same(what, value, advice)?;
        ranks.expect_same(
            "their config",
            json!([self.spec.config, to]),
            "give all the same command and config",
        )
    }

    /// On rank 0, writes a checkpoint of the current step, unless there is one.
    pub(super) fn save(
        &mut self,
        objective: &mut (impl Objective + ?Sized),
        note: &mut dyn FnMut(&str),
    ) -> Result<()> {
        let was_saved = std::mem::replace(&mut self.is_saved, true);
        let Some(folder) = self.folder.as_mut().filter(|_| !was_saved) else { return Ok(()) };
        let state = catch(|| objective.state())?;
        let module = objective.module();
        let text = module.as_language_model().map(|model| model.text.clone());
        let module = module.as_module();
        // A finite gradient can still overflow a weight, and such a checkpoint would push a good one out.
        if non_finite::any_weight(module)? {
            return Err(non_finite::stop(self.state.step, "update", module));
        }
        let contents = Contents {
            config: &self.spec.config,
            module,
            text: text.as_ref(),
            optimizer: &self.optimizer,
            objective: &state,
        };
        folder.save(&contents, self.spec.train.keep_checkpoints, &mut self.state, note)
    }
}

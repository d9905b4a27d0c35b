//! Focal loss (Lin et al., 2017) on the stock trainer: `cargo run --release --example custom_objective`.
//!
//! With arguments it is the whole `mila` command, so `train examples/focal.json --out runs/focal --resume` survives a
//! kill. Built with `--features mpi`, it also runs under `mpirun -np 2`.

use mila::{DType, LanguageModel, LanguageTask, MicroBatch, Objective, Result, Tensor};

#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) struct Settings {
    gamma: f32,
}

/// `-(1 - p)^gamma * log(p)`, where `p` is the probability of the target: easy tokens count for less.
pub(crate) struct Focal {
    pub settings: Settings,
    pub task: LanguageTask,
}

impl Objective for Focal {
    type Module = LanguageModel;

    fn module(&mut self) -> &mut LanguageModel {
        self.task.model()
    }
    fn build(&mut self, build: &mila::TrainingBuild) -> Result<()> {
        self.task.build(build)
    }
    fn load(&mut self, step: &mut mila::Step) -> Result<()> {
        self.task.load(step)
    }
    fn validate(&mut self, pass: &mut mila::ValidationPass) -> Result<()> {
        self.task.validate(pass) // plain cross-entropy, to compare with other runs
    }

    fn backpropagate(&mut self, micro: &mut MicroBatch) -> Result<()> {
        let gamma = self.settings.gamma;
        let (model, batch) = self.task.micro_batch(micro)?;
        let ids = batch.ids();
        let mut log_probs = Tensor::zeros(ids.shape(), DType::F32, ids.device())?;
        model.log_probs(batch, &mut log_probs)?;

        let mut weights = log_probs.to_vec::<f32>()?; // each becomes d(the step's mean loss) / d(log p)
        for (weight, target) in weights.iter_mut().zip(batch.targets().to_vec::<i32>()?) {
            let log_p = *weight;
            let miss = (-log_p.exp_m1()).max(1e-12); // 1 - p
            let slope = miss.powf(gamma) * (gamma * log_p.exp() * log_p / miss - 1.0);
            *weight = slope / batch.step_counts().targets as f32;
            let scored = usize::from(target >= 0);
            micro.log("loss", f64::from(-miss.powf(gamma) * log_p), scored)?;
            micro.log("hard_tokens", f64::from(miss > 0.9), scored)?;
        }
        model.log_probs_backward(batch, &Tensor::from_slice(&weights, ids.shape(), ids.device())?)
    }
}

fn main() -> Result<std::process::ExitCode> {
    mila::register_objective("focal", |settings, task| Ok(Focal { settings, task }))?;
    Ok(mila::cli::main_or(&["train", concat!(env!("CARGO_MANIFEST_DIR"), "/examples/focal.json")]))
}

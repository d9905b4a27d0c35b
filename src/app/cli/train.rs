//! `mila train`

use std::fmt;
use std::io::{IsTerminal, stdout};
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use mila_nn::ModuleExt;
use serde_json::json;
use signal_hook::consts::SIGTERM;

use super::Changes;
use super::output::{Output, duration, note, print};
use super::progress::Progress;
use crate::app::event::Event;
use crate::app::run::Trained;
use crate::formats::folder::checkpoint_path;
use crate::train::TrainOptions;
use crate::train::ranks::Ranks;

/// A run that was saved, and is not finished.
#[derive(Debug)]
pub(super) struct Interrupted {
    /// The status that a shell gives for the signal.
    pub status: u8,
}

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}

#[derive(Args)]
pub(super) struct Train {
    /// A JSON file, or a recipe: quickstart, shakespeare-char, shakespeare-fast, llama-small, moe-small, hybrid-small, gpt2-124m, smollm2-lora, smollm2-dpo, smollm2-distill, bench/NAME
    config: PathBuf,
    #[command(flatten)]
    changes: Changes,
    /// Fine-tune this model, keeping its architecture and tokenizer
    #[arg(long, value_name = "MODEL")]
    init: Option<PathBuf>,
    /// The run folder [default: a fresh one under runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Carry on from the latest checkpoint in --out, or start if there is none
    #[arg(long)]
    resume: bool,
    /// Save and stop at this step, with the schedule unchanged
    #[arg(long, value_name = "STEP")]
    stop_after: Option<u64>,
}

impl Train {
    pub fn run(self, device: Option<&str>, threads: Option<usize>, output: Output) -> Result<()> {
        let ranks = Ranks::join()?;
        let rank = ranks.rank();
        let outcome = self.train(device, threads, &ranks);
        let mut trained =
            outcome.map_err(|error| if rank > 0 { error.context(format!("rank {rank}")) } else { error })?;
        ranks.leave();
        if rank > 0 {
            // Only rank 0 reports the status. If another rank exited with a failure, `mpirun` would kill rank 0.
            return Ok(());
        }

        let Trained { steps, val_loss, elapsed_s, interrupted, stopped_early, ref folder, ref best, .. } =
            trained;
        let parameters = trained.model.model.parameter_count();
        let out = folder.display().to_string();
        let best = best.as_ref().map(|best| best.display().to_string());
        let summary = json!({
            "steps": steps, "val_loss": val_loss, "parameters": parameters, "elapsed_s": elapsed_s, "out": out,
            "best": best, "interrupted": interrupted, "stopped_early": stopped_early
        });
        output.result(&summary, || {
            if interrupted {
                return format!("Stopped after step {steps}, and saved; `--out {out} --resume` carries on");
            }
            let validation =
                val_loss.map_or(String::new(), |loss| format!(" to a validation loss of {loss:.4}"));
            format!("Trained {steps} steps in {}{validation}, saved in {out}", duration(elapsed_s))
        })?;
        if interrupted {
            // Another rank may have been the only one to get the signal.
            let signal = trained.signal.unwrap_or(SIGTERM as u8);
            return Err(Interrupted { status: 128 + signal }.into());
        }
        let crate::app::config::Config { train: config, report, .. } = trained.config.clone();
        let has_ended = steps == config.steps || stopped_early;
        let better = best.filter(|best| has_ended && checkpoint_path(folder, steps) != Path::new(best));
        if !has_ended {
            note(&format!("That is {steps} of {} steps; `--out {out} --resume` carries on", config.steps));
        } else if let Some(best) = better.as_ref().filter(|_| !output.json) {
            let was_best = match config.best_by() {
                Some(by) => format!("The validation's `{}` was best", by.metric()),
                None => "The validation loss was lowest".into(),
            };
            let advice = match stopped_early {
                true => format!(
                    "The run stopped early, as {} validations since were no better.",
                    config.early_stop
                ),
                false => format!(
                    "If it got far worse, use more data or fewer `train.{}`.",
                    if config.epochs.is_some() { "epochs" } else { "steps" }
                ),
            };
            note(&format!("{was_best} at {best}, which can be given as the model `{out}/best`. {advice}"));
        }
        if let Some(tokenizer) = trained.model.tokenizer().filter(|_| !output.json) {
            // What does not go to a terminal is likely a log.
            let report = if stdout().is_terminal() {
                Some(report)
            } else {
                trained.opening.for_sharing(&report, tokenizer)
            };
            let report = report.filter(|report| report.sample_tokens > 0);
            // The run has already said why a prompt can't be sampled, and its model is saved.
            if let Some(Ok(sample)) = report.map(|report| trained.sample_as(&report)) {
                print(&format!("\nA sample:\n\n{sample}\n\n"))?;
            }
            let out = if better.is_some() { format!("{out}/best") } else { out };
            if trained.on_chats {
                note(&format!("For more: mila chat {out}"));
            } else {
                note(&format!("For more: mila generate {out} --prompt TEXT"));
            }
        }
        Ok(())
    }

    fn train(self, device: Option<&str>, threads: Option<usize>, ranks: &Ranks) -> Result<Trained> {
        let device = ranks.open_device(device, threads)?;
        let config = self.changes.load(&self.config)?;
        let options = TrainOptions {
            out: self.out,
            init: self.init,
            resume: self.resume,
            stop_after: self.stop_after,
            interrupt: Default::default(),
            catch_signals: true,
            ranks: ranks.clone(),
        };
        let mut progress = ranks.leads().then(Progress::default);
        let observe = move |event: Event<'_>| {
            if let Some(progress) = &mut progress {
                progress.observe(event);
            }
        };
        if ranks.leads() && ranks.count() > 1 {
            note(&format!("{} ranks divide each step", ranks.count()));
        }
        crate::app::run::train(&config, &options, &device, observe)
    }
}

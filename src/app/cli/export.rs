//! `mila export`

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use mila_core::Device;
use mila_nn::{Depth, ModuleExt, Residency};
use serde_json::json;

use super::Weights;
use super::output::{Output, note};
use crate::formats::export::Exported;
use crate::formats::{folder, gguf};
use crate::io::show::show_bytes;
use crate::model::{LanguageModel, OpenOptions};

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// A folder for Hugging Face's transformers, with any adapters merged
    Hf,
    /// A file for llama.cpp and what is built on it, with any adapters merged
    Gguf,
    /// The adapters alone, for Hugging Face's PEFT
    Peft,
    /// A folder of mila's own, with any adapters merged
    Mila,
}

#[derive(Args)]
pub(super) struct Export {
    /// A run or checkpoint folder, a Hugging Face or PEFT folder, a GGUF file or a hub name
    model: PathBuf,
    /// What to write [default: gguf if PATH ends in .gguf, else hf]
    #[arg(long)]
    format: Option<Format>,
    /// Where to write it: a new or empty folder, or for gguf a new file
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    #[command(flatten)]
    weights: Weights,
}

/// A note, if `model` is a run whose last weights are not its best.
pub(super) fn better_checkpoint(model: &Path) -> Option<String> {
    let best = folder::best(model)?;
    let last = folder::checkpoints(model).ok()?.pop()?;
    (last != folder::checkpoint_path(model, best.step)).then(|| {
        let was_best = match (best.score, best.val_loss) {
            (None, Some(loss)) => {
                format!("its validation loss was lowest at step {}, at {loss:.4}", best.step)
            }
            _ => format!("it validated best at step {}", best.step),
        };
        format!(
            "these are the run's last weights, but {was_best}; for those, give {}",
            model.join("best").display()
        )
    })
}

impl Export {
    pub fn run(self, device: &Device, output: Output) -> Result<()> {
        crate::formats::locate::expect_not_best(&self.out)?;
        // Left on disk, the weights pass through memory a tensor at a time.
        let own = Weights { weights: None }.open(&self.model, Residency::OnDisk, device)?;
        let whole = || match self.weights.weights {
            // Adapters belong to the weights as they were in training, so they are merged before any rounding.
            weights if own.has_adapters() => own.merged(weights),
            None => Ok(own.clone()),
            weights => LanguageModel::open_with(
                &self.model,
                &OpenOptions { weights, residency: Residency::OnDisk },
                device,
            ),
        };
        let is_gguf = gguf::has_extension(&self.out);
        let format = self.format.unwrap_or(if is_gguf { Format::Gguf } else { Format::Hf });
        let Exported { model_type, weight_bytes, notes } = match format {
            Format::Hf => whole()?.export_hf(&self.out)?,
            Format::Gguf => own.export_gguf(&self.out, self.weights.weights)?,
            Format::Peft => {
                ensure!(self.weights.weights.is_none(), "adapters are always f32; leave `--weights` out");
                own.export_peft(&self.out)?
            }
            Format::Mila => {
                let whole = whole()?;
                whole.save(&self.out)?;
                let parameters = whole.model.named_parameters(Depth::All);
                let weight_bytes = parameters.iter().map(|(_, parameter)| parameter.stored_bytes()).sum();
                Exported { model_type: "mila", weight_bytes, notes: Vec::new() }
            }
        };
        let what = if matches!(format, Format::Peft) { "adapter" } else { "model" };
        for text in notes.iter().chain(&better_checkpoint(&self.model)) {
            note(text);
        }
        let out = self.out.display().to_string();
        output.result(&json!({ "out": out, "model_type": model_type, "weight_bytes": weight_bytes }), || {
            format!("Wrote a {model_type} {what} with {} of weights to {out}", show_bytes(weight_bytes))
        })
    }
}

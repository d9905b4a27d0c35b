//! `mila export`

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use mila_core::Device;
use mila_nn::Residency;
use serde_json::json;

use super::Weights;
use super::output::{Output, note};
use crate::formats::export::{ExportFormat, Exported};
use crate::formats::folder;
use crate::io::show::show_bytes;

#[derive(Args)]
pub(super) struct Export {
    /// A run or checkpoint folder, a Hugging Face or PEFT folder, a GGUF file or a hub name
    model: PathBuf,
    /// What to write [default: gguf if PATH ends in .gguf, else hf]
    #[arg(long)]
    format: Option<ExportFormat>,
    /// Where to write it: a new or empty folder, or for gguf a new file
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    #[command(flatten)]
    weights: Weights,
}

/// A note, if `model` is a run whose last weights are not its best.
pub fn better_checkpoint(model: &Path) -> Option<String> {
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
        // Left on disk, the weights pass through memory a tensor at a time.
        let own = Weights { weights: None }.open(&self.model, Residency::OnDisk, device)?;
        let Exported { model_type, weight_bytes, notes } =
            own.export(&self.out, self.format, self.weights.weights)?;
        let what = if self.format == Some(ExportFormat::Peft) { "adapter" } else { "model" };
        for text in notes.iter().chain(&better_checkpoint(&self.model)) {
            note(text);
        }
        let out = self.out.display().to_string();
        output.result(&json!({ "out": out, "model_type": model_type, "weight_bytes": weight_bytes }), || {
            format!("Wrote a {model_type} {what} with {} of weights to {out}", show_bytes(weight_bytes))
        })
    }
}

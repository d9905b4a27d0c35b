//! `mila train`

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use mila_core::Device;
use mila_nn::ModuleExt;
use serde_json::json;

use super::Changes;
use super::output::{Output, duration, note, print};
use super::progress::Progress;
use crate::{Engine, EngineOptions, Sampling, TrainOptions, Trained};

const SAMPLE_TOKENS: usize = 240;

#[derive(Args)]
pub(super) struct Train {
    /// A JSON file, or a recipe: quickstart, shakespeare-char, shakespeare-fast, llama-small, moe-small, gpt2-124m, smollm2-lora, bench/NAME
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
    pub fn run(self, device: &Device, output: Output) -> Result<()> {
        let config = self.changes.load(&self.config)?;
        let options =
            TrainOptions { out: self.out, init: self.init, resume: self.resume, stop_after: self.stop_after };
        let mut progress = Progress::default();
        let mut trained = crate::train(&config, &options, device, move |event| progress.observe(event))?;

        let Trained { steps, val_loss, elapsed_s, ref folder, .. } = trained;
        let (parameters, out) = (trained.model.model.parameter_count(), folder.display().to_string());
        let summary = json!({ "steps": steps, "val_loss": val_loss, "parameters": parameters, "elapsed_s": elapsed_s, "out": out });
        output.result(&summary, || {
            let validation =
                val_loss.map_or(String::new(), |loss| format!(" to a validation loss of {loss:.4}"));
            format!("Trained {steps} steps in {}{validation}, saved in {out}", duration(elapsed_s))
        })?;
        if !output.json && trained.model.tokenizer().is_some() {
            print_sample(&mut trained, config.train.seed)?;
            note(&format!("For more: mila generate {out} --prompt TEXT"));
        }
        Ok(())
    }
}

/// Continues the start of the data, within the positions that were trained.
fn print_sample(Trained { model, opening, .. }: &mut Trained, seed: u64) -> Result<()> {
    let sampling = Sampling {
        max_tokens: SAMPLE_TOKENS.saturating_sub(opening.len()),
        temperature: 0.8,
        top_k: 40,
        seed,
        ignore_eos: true,
        slide: true,
        ..Sampling::default()
    };
    let options =
        EngineOptions { batch: 1, context: Some(model.default_sequence()), ..EngineOptions::default() };
    let generation =
        Engine::new(&mut *model, &options)?
            .generate(std::slice::from_ref(opening), &sampling, |_, _| Ok(()))?;
    let tokens = [&opening[..], &generation.completions[0].ids].concat();
    print(&format!(
        "\nA sample:\n\n{}\n\n",
        model.tokenizer().map_or(String::new(), |text| text.decode(&tokens))
    ))
}

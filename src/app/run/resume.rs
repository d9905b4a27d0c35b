//! Resuming a language model's run: its model, its tokenizer and its data must be those of the checkpoint.

use std::path::Path;

use anyhow::{Result, bail};
use mila_core::Device;
use mila_nn::{ModuleExt, Residency};

use super::state::LanguageRunState;
use crate::app::config::Config;
use crate::data::{Corpus, DataConfig};
use crate::formats::folder::{self, Best};
use crate::io::secrets::hide_secrets;
use crate::model::{LanguageModel, OpenOptions};
use crate::train::TrainConfig;
use crate::train::checkpoint::RunState;
use crate::train::language_task::TokenData;
use crate::train::resume::{compare, expect_same};

/// Gives `now` what the run settled when it began, where `now` leaves that open.
pub(super) fn keep_settled(
    now: &mut TrainConfig,
    before: &TrainConfig,
    earlier: &LanguageRunState,
    note: &mut dyn FnMut(&str),
) {
    if now.sequence == TrainConfig::AUTO_SEQUENCE {
        now.sequence = before.sequence;
    }
    now.keep_warmup_of(before);
    // The recipes of mila 0.1.0 counted steps, and gave a final rate.
    if earlier.is_legacy() {
        now.schedule.final_lr = now.schedule.final_lr.or(before.schedule.final_lr);
        if now.epochs.take().is_some() {
            now.steps = before.steps;
            note(&format!(
                "the run began before mila counted epochs, so it keeps its `train.steps` of {}",
                now.steps
            ));
        }
    }
}

/// Refuses a config that would not have led to the checkpoint. It tells `note` of the changes that are allowed.
pub(super) fn expect_same_run(
    before: &Config,
    now: &Config,
    earlier: &LanguageRunState,
    note: &mut dyn FnMut(&str),
) -> Result<()> {
    let mut before = before.clone();
    if let (Some(old), Some(new)) = (&mut before.model.lora, &now.model.lora) {
        // mila sets this itself.
        old.base_changed = new.base_changed;
    }
    // Paths may move, so the data and a tokenizer's file are compared by their tokens.
    let mut paths = vec!["model", "train", "tokenizer.type", "tokenizer.vocab"];
    if !earlier.is_legacy() {
        paths.push("data.too_long");
    }
    expect_same(&serde_json::to_value(before)?, &serde_json::to_value(now)?, &paths, note)
}

/// The state to carry on with: `earlier`, if `corpus`, whose hashes are in `fresh`, would have led to it.
pub(super) fn carry_on(
    earlier: &LanguageRunState,
    fresh: LanguageRunState,
    corpus: &Corpus,
    before: &DataConfig,
    now: &DataConfig,
    note: &mut dyn FnMut(&str),
) -> Result<LanguageRunState> {
    let hashes = LanguageRunState {
        data_sha256: fresh.data_sha256,
        validation_sha256: fresh.validation_sha256,
        ..earlier.clone()
    };
    if earlier.is_legacy() && earlier.examples_from.is_none() && corpus.train.holds_examples() {
        note(
            "the run began with its records in one stream; it goes on with each as an example, in a new order",
        );
        // Records now give other tokens, so the old hashes say nothing of them.
        if corpus.read_records {
            return Ok(hashes);
        }
    }
    if earlier.data_sha256 == hashes.data_sha256 {
        return Ok(hashes);
    }
    let mut before = serde_json::to_value(before)?;
    let mut now = serde_json::to_value(now)?;
    hide_secrets(&mut before);
    hide_secrets(&mut now);
    let mut changes = Vec::new();
    compare("data", &before, &now, &mut changes);
    let cause = changes.first().map_or("a file was changed, added or removed", |(_, change)| change);
    bail!(
        "the training data has changed since the checkpoint: {cause}; restore it, or start a new run with `--init`"
    )
}

/// Gives the best checkpoint of `run` its loss on the validation data as that is now, so that it stays the best
/// until a later one beats it on the same tokens.
pub(super) fn score_best_again(
    run: &Path,
    state: &mut RunState,
    data: &TokenData,
    device: &Device,
    note: &mut dyn FnMut(&str),
) {
    const CHANGED: &str = "the validation data has changed";
    let Some(Best { step, val_loss, score }) = state.best.filter(|_| !data.held_out.is_empty()) else {
        return;
    };
    let (Some(before), None, Some(validation)) = (val_loss, score, &data.validation) else {
        return state.choose_best_anew(CHANGED, note);
    };
    let score = || -> Result<f64> {
        let options = OpenOptions { weights: None, residency: Residency::OnDisk };
        let mut model = LanguageModel::open_with(folder::checkpoint_path(run, step), &options, device)?;
        model.model.prefetch_weights()?;
        Ok(model.evaluate_set(validation, data.eval_tokens, None, &mut |_| {})?.loss)
    };
    match score() {
        Ok(now) if now.is_finite() => {
            note(&format!(
                "{CHANGED} since the checkpoint; the best one, of step {step}, scored {before:.4} and now scores {now:.4}"
            ));
            state.best = Some(Best { step, val_loss: Some(now), score: None });
        }
        Ok(_) => state.choose_best_anew(CHANGED, note),
        Err(error) => {
            state.choose_best_anew(&format!("{CHANGED}, and the best can't be scored ({error:#})"), note)
        }
    }
}

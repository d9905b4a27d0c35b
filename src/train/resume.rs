//! What may differ between a checkpoint and the run that carries it on.

use std::path::Path;

use anyhow::{Result, bail};
use mila_core::Device;
use mila_nn::{ModuleExt, Residency, Schedule};
use serde_json::Value;

use super::checkpoint::Progress;
use super::course::Course;
use crate::data::Corpus;
use crate::store::folder::{self, Best};
use crate::{Config, DataConfig, LanguageModel, OpenOptions, Ranks, TrainConfig};

/// The keys of `train` that would not have changed what the steps so far stand for.
const FREE: [&str; 8] = [
    "steps",
    "epochs",
    "eval_every",
    "eval_tokens",
    "checkpoint_every",
    "keep_checkpoints",
    "precision",
    "recompute",
];

/// Gives `now` what the run settled when it began, where `now` leaves that open.
pub(super) fn keep_settled(
    now: &mut TrainConfig,
    before: &TrainConfig,
    earlier: &Progress,
    note: &mut dyn FnMut(&str),
) {
    if now.sequence == TrainConfig::AUTO_SEQUENCE {
        now.sequence = before.sequence;
    }
    if now.schedule.warmup == Schedule::AUTO_WARMUP {
        now.schedule.warmup = before.schedule.warmup;
    }
    now.schedule.max_warmup = before.schedule.max_warmup;
    // The recipes of that release counted steps, and gave a final rate.
    if earlier.began_as_released() {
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

/// Adds the path of each value that differs, and the difference in words.
fn compare(path: &str, before: &Value, now: &Value, changes: &mut Vec<(String, String)>) {
    if let (Value::Object(old), Value::Object(new)) = (before, now) {
        for key in old.keys().chain(new.keys().filter(|&key| !old.contains_key(key))) {
            compare(&format!("{path}.{key}"), &before[key], &now[key], changes);
        }
    } else if before != now {
        changes.push((path.into(), format!("`{path}` was {before} and is now {now}")));
    }
}

/// Refuses a config that would not have led to the checkpoint. It tells `note` of the changes that are allowed.
pub(super) fn expect_same_run(
    before: &Config,
    now: &Config,
    earlier: &Progress,
    note: &mut dyn FnMut(&str),
) -> Result<()> {
    let old = serde_json::to_value(before)?;
    let mut changes = Vec::new();
    let new = serde_json::to_value(now)?;
    // Paths may move, so the data and a tokenizer's file are compared by their tokens.
    let long_records = (!earlier.began_as_released()).then_some("data.too_long");
    for path in ["model", "train", "tokenizer.type", "tokenizer.vocab"].into_iter().chain(long_records) {
        let [old, new] = [&old, &new].map(|root| path.split('.').fold(root, |value, key| &value[key]));
        compare(path, old, new, &mut changes);
    }
    // Epochs are compared themselves, and mila sets the other.
    changes.retain(|(path, _)| {
        path != "model.lora.base_changed" && (path != "train.steps" || now.train.epochs.is_none())
    });
    let is_free = |path: &str| path.strip_prefix("train.").is_some_and(|key| FREE.contains(&key));
    if let Some((_, change)) = changes.iter().find(|(path, _)| !is_free(path)) {
        bail!("can't resume: {change}; change it back, or start a new run with `--init`");
    }
    changes.iter().for_each(|(_, change)| note(change));
    Ok(())
}

/// The progress to carry on with: `earlier`, if `corpus`, whose hashes are in `fresh`, would have led to it.
pub(super) fn carry_on(
    earlier: &Progress,
    fresh: Progress,
    corpus: &Corpus,
    [before, now]: [&DataConfig; 2],
    note: &mut dyn FnMut(&str),
) -> Result<Progress> {
    let hashes = Progress {
        data_sha256: fresh.data_sha256,
        validation_sha256: fresh.validation_sha256,
        ..earlier.clone()
    };
    if earlier.began_as_released() && earlier.examples_from.is_none() && corpus.train.holds_examples() {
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
    let [before, now] = [before, now].map(|data| {
        let mut data = data.clone();
        data.hide_secrets();
        serde_json::to_value(data)
    });
    let mut changes = Vec::new();
    compare("data", &before?, &now?, &mut changes);
    let cause = changes.first().map_or("a file was changed, added or removed", |(_, change)| change);
    bail!(
        "the training data has changed since the checkpoint: {cause}; restore it, or start a new run with `--init`"
    )
}

/// The `best` checkpoint of `run` with its loss on the validation data as that is now, so that it stays the best
/// until a later one beats it on the same tokens.
pub(super) fn score_best_again(
    run: &Path,
    best: Option<Best>,
    course: &Course,
    train: &TrainConfig,
    device: &Device,
    note: &mut dyn FnMut(&str),
) -> Option<Best> {
    let (Some(Best { step, val_loss: before }), Some(validation)) = (best, &course.validation) else {
        return best;
    };
    let score = || -> Result<f64> {
        let options = OpenOptions { weights: None, residency: Residency::OnDisk };
        let mut model = LanguageModel::open_with(folder::checkpoint_path(run, step), &options, device)?.model;
        model.prefetch_weights()?;
        Ok(validation.evaluate(&mut model, train.eval_tokens, &Ranks::default(), &mut |_| {})?.loss)
    };
    let outcome = score();
    note(&match &outcome {
        Ok(now) => format!(
            "the validation data has changed since the checkpoint; the best one, of step {step}, scored {before:.4} \
             and now scores {now:.4}"
        ),
        Err(error) => {
            format!("the validation data has changed, and the best checkpoint is chosen anew: {error:#}")
        }
    });
    outcome.ok().filter(|loss| loss.is_finite()).map(|val_loss| Best { step, val_loss })
}

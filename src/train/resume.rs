//! What may differ between a checkpoint and the run that carries it on.

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::checkpoint::Progress;
use crate::Config;

/// The keys of `train` that would not have changed what the steps so far stand for.
const FREE: [&str; 7] =
    ["steps", "eval_every", "eval_tokens", "checkpoint_every", "keep_checkpoints", "precision", "recompute"];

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

/// The progress to carry on with: `earlier`, if `now` and the data in `fresh` would have led to it. It tells `note`
/// of the changes that are allowed.
pub(super) fn carry_on(
    (before, earlier): (&Config, &Progress),
    (now, fresh): (&Config, Progress),
    note: &mut dyn FnMut(&str),
) -> Result<Progress> {
    let (old, new, mut changes) = (serde_json::to_value(before)?, serde_json::to_value(now)?, Vec::new());
    // Paths may move, so the data and a tokenizer's file are compared by their tokens.
    for path in ["model", "train", "tokenizer.type", "tokenizer.vocab"] {
        let [old, new] = [&old, &new].map(|root| path.split('.').fold(root, |value, key| &value[key]));
        compare(path, old, new, &mut changes);
    }
    let is_free = |path: &str| path.strip_prefix("train.").is_some_and(|key| FREE.contains(&key));
    if let Some((_, change)) = changes.iter().find(|(path, _)| !is_free(path)) {
        bail!("can't resume: {change}; change it back, or start a new run with `--init`");
    }
    ensure!(
        earlier.data_sha256 == fresh.data_sha256,
        "the training data has changed since the checkpoint; restore it, or start a new run with `--init`"
    );
    ensure!(
        earlier.step <= now.train.steps,
        "the run is already at step {}; raise `train.steps` to carry it on",
        earlier.step
    );
    changes.iter().for_each(|(_, change)| note(change));
    if earlier.validation_sha256 == fresh.validation_sha256 {
        return Ok(earlier.clone());
    }
    note(
        "warning: the validation data has changed since the checkpoint, so the best checkpoint is chosen anew",
    );
    Ok(Progress { step: earlier.step, elapsed_s: earlier.elapsed_s, ..fresh })
}

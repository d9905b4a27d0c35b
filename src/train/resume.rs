//! What may differ between the config of a checkpoint and that of the run that carries it on.

use anyhow::{Result, bail};
use serde_json::Value;

use crate::io::secrets::hide_secrets;

/// The keys of `train` that a resume may change, as the steps so far stay valid under the new values.
const FREE: [&str; 11] = [
    "steps",
    "epochs",
    "eval_every",
    "eval_tokens",
    "score",
    "best",
    "early_stop",
    "checkpoint_every",
    "keep_checkpoints",
    "precision",
    "recompute",
];

/// Adds the path of each value that differs, and the difference in words.
pub(crate) fn compare(path: &str, before: &Value, now: &Value, changes: &mut Vec<(String, String)>) {
    if let (Value::Object(old), Value::Object(new)) = (before, now) {
        for key in old.keys().chain(new.keys().filter(|&key| !old.contains_key(key))) {
            compare(&format!("{path}.{key}"), &before[key], &now[key], changes);
        }
    } else if before != now {
        changes.push((path.into(), format!("`{path}` was {before} and is now {now}")));
    }
}

/// Refuses a config that would not have led to the checkpoint, going by the values under the dotted `paths`. It tells
/// `note` of the changes that are allowed.
pub(crate) fn expect_same(
    before: &Value,
    now: &Value,
    paths: &[&str],
    note: &mut dyn FnMut(&str),
) -> Result<()> {
    // The checkpoint has its URLs without their secrets.
    let mut now = now.clone();
    hide_secrets(&mut now);
    let mut changes = Vec::new();
    for path in paths {
        let [old, new] = [before, &now].map(|root| path.split('.').fold(root, |value, key| &value[key]));
        compare(path, old, new, &mut changes);
    }
    // Epochs are compared themselves, and the steps follow from them.
    if !now["train"]["epochs"].is_null() {
        changes.retain(|(path, _)| path != "train.steps");
    }
    let is_free = |path: &str| {
        path.starts_with("train.") && path.split('.').nth(1).is_some_and(|key| FREE.contains(&key))
    };
    if let Some((_, change)) = changes.iter().find(|(path, _)| !is_free(path)) {
        bail!("can't resume: {change}; change it back, or start a new run with `--init`");
    }
    for (_, change) in &changes {
        note(change);
    }
    Ok(())
}

//! Models by name, through the cache and the variables of `huggingface_hub`.

mod cache;
mod client;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use cache::Repository;
use client::Client;

use super::checkpoint::{self, CONVERT, INDEX};
use crate::locate::{Download, Wanted};
use crate::store::folder::{COMPANIONS, CONFIG, GENERATION, SOURCE_CONFIG, TOKENIZER, WEIGHTS};

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_set(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_ascii_lowercase()))
}

/// The snapshot of `owner/name[@revision]`. One that the cache holds whole is used without asking the hub.
pub(super) fn fetch(name: &str, wanted: Wanted, observe: &mut dyn FnMut(Download<'_>)) -> Result<PathBuf> {
    let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
    let (repository, offline) =
        (Repository::new(name)?, is_set("HF_HUB_OFFLINE") || is_set("TRANSFORMERS_OFFLINE"));
    let cached = repository.commit(revision);
    if let Some(commit) = &cached {
        let snapshot = repository.snapshot(commit);
        let has = |file: &str| snapshot.join(file).exists();
        let sharded =
            || checkpoint::shards(&snapshot.join(INDEX)).is_ok_and(|all| all.iter().all(|shard| has(shard)));
        // Another program may have fetched the model without its tokenizer.
        let text = offline || has(TOKENIZER) || repository.lacks(commit, TOKENIZER);
        if has(CONFIG) && (wanted == Wanted::Config || (text && (has(WEIGHTS) || sharded()))) {
            return Ok(snapshot);
        }
    }
    ensure!(!offline, "it is not whole in {}, and HF_HUB_OFFLINE is set", repository.folder().display());

    let client = Client::new(name)?;
    // Asked even for a cached commit: only a hub that knows it can say which files it lacks.
    let config = client.describe(cached.as_deref().unwrap_or(revision), CONFIG)?;
    let commit = config
        .with_context(|| format!("it has no {CONFIG} for `{name}` at `{revision}`; check the name"))?
        .commit;
    if cached.is_none() {
        repository.remember(revision, &commit)?;
    }
    let snapshot = repository.snapshot(&commit);
    let mut get = |file: &str| -> Result<bool> {
        if !snapshot.join(file).exists() && !repository.lacks(&commit, file) {
            match client.describe(&commit, file)? {
                Some(remote) => repository.store(&commit, file, &remote, &client, observe)?,
                None => repository.mark_lacking(&commit, file)?,
            }
        }
        Ok(snapshot.join(file).exists())
    };
    get(CONFIG)?;
    if wanted == Wanted::Config {
        return Ok(snapshot);
    }
    // A model that would be refused is not worth gigabytes. The weights come last, so they mark a whole snapshot.
    if super::is_config(&snapshot.join(CONFIG)) {
        super::read_config(&snapshot.join(CONFIG))?;
    }
    for file in COMPANIONS.into_iter().filter(|&file| file != SOURCE_CONFIG).chain([GENERATION, TOKENIZER]) {
        get(file)?;
    }
    if !get(WEIGHTS)? {
        ensure!(get(INDEX)?, "`{name}` has no {WEIGHTS}; if its weights are in pytorch_model.bin, {CONVERT}");
        for shard in checkpoint::shards(&snapshot.join(INDEX))? {
            ensure!(get(&shard)?, "`{name}` lacks {shard}, which its {INDEX} lists");
        }
    }
    Ok(snapshot)
}

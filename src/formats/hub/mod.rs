//! Models by name, through the cache and the variables of `huggingface_hub`.

mod cache;
mod client;
mod variables;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use cache::Repository;
use client::{Client, Entry, Remote, is_hash};
use mila_nn::json;

use super::hf::checkpoint::{self, CONVERT, INDEX};
use super::hf::config::{import, is_config};
use crate::formats::folder::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, WEIGHTS, Wanted};
use crate::io::files;
use crate::io::http::Retries;
use crate::io::progress::Progress;
use crate::tokenizer::files::{COMPANIONS, GENERATION, SOURCE_CONFIG, TOKENIZER, VOCAB_FILES};

/// How long a model that is in the cache waits to hear of a newer commit.
const CHECK_TIMEOUT: Duration = Duration::from_secs(2);

/// The files that a model is opened with if it has them. The last few count only if `snapshot` has no tokenizer by
/// the time that they are reached.
fn optional_files(snapshot: PathBuf) -> impl Iterator<Item = &'static str> {
    let usual = COMPANIONS.into_iter().filter(|&file| file != SOURCE_CONFIG).chain([GENERATION, TOKENIZER]);
    usual.chain(VOCAB_FILES.into_iter().filter(move |_| !snapshot.join(TOKENIZER).exists()))
}

fn has_weights(snapshot: &Path) -> bool {
    let has = |file: &str| snapshot.join(file).exists();
    has(WEIGHTS)
        || (has(ADAPTER_CONFIG) && has(ADAPTER_WEIGHTS))
        || checkpoint::shards(&snapshot.join(INDEX)).is_ok_and(|all| all.iter().all(|shard| has(shard)))
}

/// Refuses a model that mila can't run, before its weights are downloaded.
fn expect_supported(name: &str, snapshot: &Path) -> Result<()> {
    let path = snapshot.join(CONFIG);
    if is_config(&path) {
        let config = json::from_text(&files::read_text(&path)?)?;
        import(&config).with_context(|| format!("can't open the model {name}"))?;
    }
    Ok(())
}

/// The snapshot of `owner/name[@revision]`: the hub's latest, or the cache's if the hub can't be asked.
pub(super) fn fetch(source: &str, wanted: Wanted, observe: &mut dyn FnMut(Progress<'_>)) -> Result<PathBuf> {
    let (name, revision) = source.split_once('@').unwrap_or((source, "main"));
    let repository = Repository::new(name)?;
    let commit = fetch_commit(&repository, source, name, revision, wanted, observe)?;
    let snapshot = repository.snapshot(&commit);
    let unknown =
        Vec::from_iter(optional_files(snapshot.clone()).filter(|file| !repository.knows(&commit, file)));
    if wanted == Wanted::Everything && !unknown.is_empty() {
        observe(Progress::Note(&format!(
            "the hub has not said whether {name} has {}; going on without, and asking again next time",
            unknown.join(", ")
        )));
    }
    Ok(snapshot)
}

/// Brings the cache up to date, and returns the commit to use. `source` is `name` and `revision` as the user wrote them.
fn fetch_commit(
    repository: &Repository,
    source: &str,
    name: &str,
    revision: &str,
    wanted: Wanted,
    observe: &mut dyn FnMut(Progress<'_>),
) -> Result<String> {
    let has_config = |commit: &String| {
        [CONFIG, ADAPTER_CONFIG].iter().any(|file| repository.snapshot(commit).join(file).exists())
    };
    let known = repository.commit(revision).filter(has_config);
    let whole = known.as_deref().filter(|commit| has_weights(&repository.snapshot(commit)));
    let usable = if wanted == Wanted::Config { known.as_deref() } else { whole };
    // Another program may have fetched only the files that it needed.
    let is_settled = usable.is_some_and(|commit| {
        wanted == Wanted::Config
            || optional_files(repository.snapshot(commit)).all(|file| repository.knows(commit, file))
    });
    let is_offline = variables::is_offline();
    if let Some(commit) = usable.filter(|_| is_offline || (is_settled && is_hash(revision))) {
        return Ok(commit.into());
    }
    let no_folder = format!("there is no folder {source} either");
    if is_offline {
        if let Some(commit) = &known {
            expect_supported(name, &repository.snapshot(commit))?;
        }
        bail!("HF_HUB_OFFLINE is set, and {} lacks the model; {no_folder}", repository.folder().display());
    }

    let client = Client::new(name)?;
    // With a copy to fall back on, a hub that can't be reached must not hold the command up.
    let retries = Retries { when_busy: !is_settled, when_broken: usable.is_none() };
    let timeout = usable.map(|_| variables::seconds("HF_HUB_ETAG_TIMEOUT").unwrap_or(CHECK_TIMEOUT));
    let mut note = |text: &str| observe(Progress::Note(text));
    let mut describe = |file: &str| retries.run(&mut note, |_| client.describe(revision, file, timeout));
    let (file, answer) = match describe(CONFIG) {
        Ok(Entry::Absent) => (ADAPTER_CONFIG, describe(ADAPTER_CONFIG)),
        answer => (CONFIG, answer),
    };
    let config = match (answer.and_then(|entry| expect_config(entry, name, revision)), usable) {
        (Ok(config), _) => config,
        (Err(error), Some(commit)) => {
            note(&format!("using the cached commit {commit:.7} of {name}: {error:#}"));
            return Ok(commit.into());
        }
        (Err(error), None) => bail!("{error:#}; {no_folder}"),
    };

    let commit = &config.commit;
    let replaced = whole.filter(|old| old != commit);
    if replaced.is_none() {
        repository.remember(revision, commit)?;
    }
    let mut fill = Fill { repository, client: &client, name, commit, observe };
    let filled = fill.model(file, &config, wanted);
    match replaced {
        Some(old) => {
            filled.map_err(|error| anyhow!("{error:#}; the cache has an earlier commit, as {name}@{old}"))?;
            // The revision names the old commit until the new one can take its place.
            if wanted == Wanted::Everything {
                repository.remember(revision, commit)?;
            }
        }
        None => filled?,
    }
    Ok(commit.clone())
}

fn expect_config(entry: Entry, name: &str, revision: &str) -> Result<Remote> {
    match entry {
        Entry::File(config) => Ok(config),
        Entry::NoRevision => bail!("`{name}` has no branch, tag or commit `{revision}` on the hub"),
        Entry::NotFound => bail!("the hub has no {CONFIG} for `{name}` at `{revision}`; check the name"),
        Entry::Absent => bail!(
            "`{name}` has no {CONFIG} and no {ADAPTER_CONFIG}; check the name, or if it holds GGUF files, download one \
             and give its path"
        ),
    }
}

/// Fetches what the snapshot of one commit lacks.
struct Fill<'a> {
    repository: &'a Repository,
    client: &'a Client,
    name: &'a str,
    commit: &'a str,
    observe: &'a mut dyn FnMut(Progress<'_>),
}

impl Fill<'_> {
    /// `config` is that of a model or of an adapter, as `file` says.
    fn model(&mut self, file: &str, config: &Remote, wanted: Wanted) -> Result<()> {
        let name = self.name;
        let snapshot = self.repository.snapshot(self.commit);
        if !snapshot.join(file).exists() {
            self.repository.store(self.commit, file, config, self.client, self.observe)?;
        }
        expect_supported(name, &snapshot)?;
        if wanted == Wanted::Config && file == CONFIG {
            return Ok(());
        }
        for file in optional_files(snapshot.clone()) {
            self.file(file)?;
        }
        if file == ADAPTER_CONFIG {
            let advice =
                "if they are in adapter_model.bin, load it with PEFT, and call `save_pretrained` again";
            ensure!(
                self.file(ADAPTER_WEIGHTS)?,
                "`{name}` has no {ADAPTER_WEIGHTS} for its weights; {advice}"
            );
        }
        if has_weights(&snapshot) || self.file(WEIGHTS)? {
            return Ok(());
        }
        if !self.file(INDEX)? {
            // Some adapters come with their base model's config.
            if self.file(ADAPTER_CONFIG)? && self.file(ADAPTER_WEIGHTS)? {
                return Ok(());
            }
            let cause = if self.repository.knows(self.commit, WEIGHTS) {
                format!("`{name}` has no {WEIGHTS}")
            } else {
                format!("the hub answers 404 for the {WEIGHTS} of `{name}` with no reason, so try again")
            };
            bail!("{cause}; if its weights are in pytorch_model.bin, {CONVERT}");
        }
        for shard in checkpoint::shards(&snapshot.join(INDEX))? {
            ensure!(self.file(&shard)?, "`{name}` lacks {shard}, which its {INDEX} lists");
        }
        Ok(())
    }

    /// Fetches one file if need be, and says whether the model has it.
    fn file(&mut self, file: &str) -> Result<bool> {
        let Self { repository, client, commit, .. } = *self;
        if !repository.knows(commit, file) {
            let mut note = |text: &str| (self.observe)(Progress::Note(text));
            let entry = Retries::ALL.run(&mut note, |_| client.describe(commit, file, None));
            match entry.with_context(|| format!("can't download {file}"))? {
                Entry::File(remote) => repository.store(commit, file, &remote, client, self.observe)?,
                Entry::Absent => repository.mark_lacking(commit, file),
                Entry::NoRevision | Entry::NotFound => {}
            }
        }
        Ok(repository.snapshot(commit).join(file).exists())
    }
}

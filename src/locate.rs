//! From what a user calls a model to a folder.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::store::folder::{self, CONFIG};
use crate::{LanguageModel, files, hf};

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Download<'a> {
    /// The file's name.
    pub file: &'a str,
    /// The bytes that are there.
    pub done: u64,
    /// The bytes of the whole. The last report of a file has `done` equal to this.
    pub total: u64,
}

/// How much of a hub model must be at hand.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wanted {
    Config,
    Everything,
}

/// `owner/name`, perhaps with `@revision`. `runs/typo` is not one if there is a folder `runs`.
fn hub_name(source: &Path) -> Option<&str> {
    let name = source.to_str()?;
    let (repository, revision) = name.split_once('@').unwrap_or((name, "main"));
    let (owner, model) = repository.split_once('/')?;
    let plain = [owner, model].into_iter().chain(revision.split('/')).all(files::is_plain_name);
    (plain && !Path::new(owner).exists()).then_some(name)
}

/// The checkpoint that `source` names, if it is `RUN/best`.
pub(crate) fn best_checkpoint(source: &Path) -> Result<Option<PathBuf>> {
    let run = source.parent().map(|run| if run.as_os_str().is_empty() { Path::new(".") } else { run });
    let Some(run) = run.filter(|run| source.ends_with("best") && !source.exists() && folder::is_run(run))
    else {
        return Ok(None);
    };
    let best = folder::best(run).with_context(|| {
        format!(
            "{} has no best checkpoint: a run keeps one once it has validated, unless `train.checkpoint_every` is 0",
            run.display()
        )
    })?;
    Ok(Some(folder::checkpoint_path(run, best.step)))
}

pub(crate) fn locate(
    source: &Path,
    wanted: Wanted,
    observe: &mut dyn FnMut(Download<'_>),
) -> Result<PathBuf> {
    let shown = source.display();
    if let Some(best) = best_checkpoint(source)? {
        return Ok(best);
    }
    if source.is_dir() {
        ensure!(source.join(CONFIG).exists(), "{shown} is not a model: it has no {CONFIG}");
        return Ok(source.into());
    }
    ensure!(!source.exists(), "{shown} is a file; give the folder that holds the model");
    let Some(name) = hub_name(source) else {
        bail!(
            "there is no folder {shown}; give a run folder, one of its checkpoints, a Hugging Face folder, \
             or a hub name such as openai-community/gpt2"
        );
    };
    hf::fetch(name, wanted, observe)
        .with_context(|| format!("there is no folder {shown}, and the hub can't provide it"))
}

impl LanguageModel {
    /// The folder that [`open`](Self::open) would read. For a hub name that is not in the cache yet, it
    /// downloads the model and tells `observe` how that goes.
    pub fn locate(source: impl AsRef<Path>, mut observe: impl FnMut(Download<'_>)) -> Result<PathBuf> {
        locate(source.as_ref(), Wanted::Everything, &mut observe)
    }
}

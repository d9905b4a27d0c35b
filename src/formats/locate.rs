//! Resolving a `MODEL` argument, which is a path or a hub name, to a folder.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

#[cfg(feature = "hub")]
use super::hub::fetch;
use crate::formats::folder::{self, CONFIG, Wanted};
use crate::io::files;
use crate::io::progress::Progress;
use crate::io::secrets::public_url;

/// `source`, if it is a hub name: `owner/name`, perhaps with `@revision`. `runs/typo` is not one if there is a folder `runs`.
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

fn is_gguf(path: &Path) -> bool {
    path.extension().is_some_and(|end| end.eq_ignore_ascii_case("gguf")) && !path.is_dir()
}

/// Refuses what is a model, or a part of one, in a format that mila only writes.
pub(crate) fn expect_readable_format(source: &Path) -> Result<()> {
    const ADAPTER: &str = "adapter_config.json";
    let shown = source.display();
    if source.join(CONFIG).exists() {
        return Ok(());
    }
    let holds_gguf = || source.read_dir().is_ok_and(|all| all.flatten().any(|entry| is_gguf(&entry.path())));
    ensure!(
        !is_gguf(source) && !holds_gguf(),
        "GGUF is a format that mila writes but does not read; in place of {shown}, give the folder or the hub name \
         of the model that it was made from"
    );
    ensure!(
        !source.join(ADAPTER).exists(),
        "{shown} is a PEFT adapter, which mila writes but does not read; give the run that trained it, or merge it \
         into its base with PEFT's `merge_and_unload`"
    );
    Ok(())
}

pub(crate) fn locate(
    source: &Path,
    wanted: Wanted,
    observe: &mut dyn FnMut(Progress<'_>),
) -> Result<PathBuf> {
    let shown = source.display();
    if let Some(best) = best_checkpoint(source)? {
        return Ok(best);
    }
    expect_readable_format(source)?;
    if source.is_dir() {
        ensure!(source.join(CONFIG).exists(), "{shown} is not a model: it has no {CONFIG}");
        return Ok(source.into());
    }
    ensure!(!source.exists(), "{shown} is a file; give the folder that holds the model");
    if let Some(name) = hub_name(source) {
        return fetch(name, wanted, observe);
    }
    let typed = source.to_string_lossy();
    let advice = "give a run folder, one of its checkpoints, a Hugging Face folder, or a hub name such as \
                  openai-community/gpt2";
    ensure!(!typed.contains("://"), "a URL such as {} names no model; {advice}", public_url(&typed));
    ensure!(
        !files::is_plain_name(&typed),
        "a hub name needs its owner, as in OWNER/{shown}, and there is no folder {shown}; {advice}"
    );
    bail!("there is no folder {shown}; {advice}")
}

#[cfg(not(feature = "hub"))]
pub(crate) fn fetch(name: &str, _: Wanted, _: &mut dyn FnMut(Progress<'_>)) -> Result<PathBuf> {
    anyhow::bail!("mila was built without its `hub` feature, and there is no folder {name}")
}

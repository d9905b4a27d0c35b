//! Resolving a `MODEL` argument, which is a path or a hub name, to a folder or a GGUF file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

#[cfg(feature = "hub")]
use super::hub::fetch;
use crate::formats::folder::{self, ADAPTER_CONFIG, CONFIG, Wanted};
use crate::formats::{gguf, peft};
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

/// `source` as seen from the folder `base`, if a model is there. Otherwise it stays as it is, and may be a hub name.
pub(crate) fn absolute_model(base: &Path, source: &Path) -> PathBuf {
    let path = crate::io::files::absolute(base, source);
    let is_best_of_run = path.ends_with("best") && path.parent().is_some_and(folder::is_run);
    if path.exists() || is_best_of_run { path } else { source.into() }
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

/// Refuses to write at `out` if it is `RUN/best`, which would no longer name the run's best checkpoint.
pub(crate) fn expect_not_best(out: &Path) -> Result<()> {
    if let Ok(None) = best_checkpoint(out) {
        return Ok(());
    }
    bail!("{} is the name of that run's best checkpoint; choose another `--out`", out.display())
}

/// The one GGUF model in `folder`, if it has any.
fn gguf_within(folder: &Path) -> Result<Option<PathBuf>> {
    let mut names = files::names_in(folder).unwrap_or_default();
    names.retain(|name| gguf::has_extension(Path::new(name)) && !name.contains("mmproj"));
    names.sort();
    ensure!(
        names.len() <= 1,
        "{} has several GGUF files; give one of {}",
        folder.display(),
        names.join(", ")
    );
    Ok(names.pop().map(|name| folder.join(name)))
}

/// The folder or the file of a model, and that of its base model if it is an adapter.
pub(crate) struct Located {
    pub path: PathBuf,
    pub base: Option<PathBuf>,
}

pub(crate) fn locate(
    source: &Path,
    wanted: Wanted,
    observe: &mut dyn FnMut(Progress<'_>),
) -> Result<Located> {
    let path = locate_alone(source, wanted, observe)?;
    let base = peft::is_adapter(&path).then(|| base_of(&path, observe)).transpose();
    Ok(Located { path, base: base.with_context(|| format!("can't open the model {}", source.display()))? })
}

/// The folder or the file of the base model of the adapter in `folder`, fetched if need be.
fn base_of(folder: &Path, observe: &mut dyn FnMut(Progress<'_>)) -> Result<PathBuf> {
    let name = peft::base_name(folder)?;
    let advice = format!(
        "to name another, set `base_model_name_or_path` in {}",
        folder.join(ADAPTER_CONFIG).display()
    );
    let base = locate_alone(&name, Wanted::Everything, observe)
        .with_context(|| format!("can't use the adapter's base model ({advice})"))?;
    ensure!(
        !peft::is_adapter(&base),
        "the adapter's base model, {}, is an adapter too; {advice}",
        name.display()
    );
    Ok(base)
}

fn locate_alone(source: &Path, wanted: Wanted, observe: &mut dyn FnMut(Progress<'_>)) -> Result<PathBuf> {
    let shown = source.display();
    if let Some(best) = best_checkpoint(source)? {
        return Ok(best);
    }
    if gguf::is_gguf(source) || source.join(CONFIG).exists() || peft::is_adapter(source) {
        return Ok(source.into());
    }
    if source.is_dir() {
        return gguf_within(source)?.with_context(|| format!("{shown} is not a model: it has no {CONFIG}"));
    }
    ensure!(!source.exists(), "{shown} is a file, and not GGUF; give the folder that holds the model");
    ensure!(!gguf::has_extension(source), "there is no file {shown}; a GGUF file must be downloaded first");
    if let Some(name) = hub_name(source) {
        return fetch(name, wanted, observe);
    }
    let typed = source.to_string_lossy();
    let advice = "give a run folder, one of its checkpoints, a Hugging Face folder, a GGUF file, or a hub name such as \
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

//! Finding the files in a folder, or those that a glob matches.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use ignore::{DirEntry, WalkBuilder};

use super::exclusions::has_key_name;
use super::left_out::{LeftOut, Reason};
use super::settings::Settings;
use super::splits::is_notice;
use super::wildcards::Wildcards;
use crate::formats::folder::{ADAPTER_WEIGHTS, CHECKPOINTS, CONFIG, METRICS, WEIGHTS};
use crate::io::files::owned::is_marked;

/// What a folder or a glob stands for.
#[derive(Default)]
pub(super) struct Found {
    /// Sorted by path.
    pub files: Vec<PathBuf>,
    pub left_out: LeftOut,
}

/// Whose `.gitignore` files apply.
#[derive(Clone, Copy, PartialEq)]
enum Rules {
    /// The `.gitignore` files in the folder, and above it up to the top of its checkout.
    All,
    /// Only the `.gitignore` files in the folder.
    Own,
    /// No `.gitignore` applies, and a linked file is read twice, as in mila 0.1.0. A run that began then must find
    /// the same files.
    Legacy,
}

/// The files that a folder or glob stands for. It is an error if nothing matches, not even a file that is left out.
pub(super) fn files(path: &Path, settings: &Settings) -> Result<Found> {
    // What exists is taken literally, so `[` and `*` in the names of real folders are harmless.
    let root = path.ancestors().find(|ancestor| ancestor.exists());
    let patterns: Vec<&OsStr> = path.iter().skip(root.map_or(0, |root| root.iter().count())).collect();
    let found = search(root.unwrap_or(Path::new(".")), &patterns, settings)
        .with_context(|| format!("can't search {}", path.display()))?;
    let problem = if patterns.is_empty() { "there are no files in" } else { "no file matches" };
    ensure!(
        !found.files.is_empty() || !found.left_out.is_empty(),
        "{problem} {}; give the path of a file, a folder or a glob",
        path.display()
    );
    Ok(found)
}

fn search(root: &Path, patterns: &[&OsStr], settings: &Settings) -> Result<Found> {
    let wildcards = Wildcards::new(patterns)?;
    if settings.legacy {
        return walk(root, &wildcards, Rules::Legacy);
    }
    // Data is often kept out of git, by a rule such as `data/`, `data/*` or `*.jsonl`. Naming its folder asks for it.
    if !is_ignored(&root.canonicalize()?) {
        let found = walk(root, &wildcards, Rules::All)?;
        if !found.files.iter().all(|file| is_notice(file) || has_key_name(file)) {
            return Ok(found);
        }
    }
    walk(root, &wildcards, Rules::Own)
}

/// The top of the checkout that the canonical path `real` is in.
fn checkout(real: &Path) -> Option<&Path> {
    real.ancestors().find(|folder| folder.join(".git").exists())
}

/// One user's global rules are not read, so that a folder is the same data for everyone.
fn walker(root: &Path, is_in_checkout: bool) -> WalkBuilder {
    let mut walker = WalkBuilder::new(root);
    walker.standard_filters(false).git_ignore(true).git_exclude(true).require_git(is_in_checkout);
    walker
}

/// Whether a rule above the canonical folder `real` ignores it.
fn is_ignored(real: &Path) -> bool {
    let checkout = checkout(real);
    let top = checkout.or(real.ancestors().last()).unwrap_or(real);
    let relative = real.strip_prefix(top).unwrap_or(real);
    let mut matchers = walker(top, checkout.is_some()).build_matchers();
    matchers.iter_mut().any(|matcher| matcher.matched(relative, true).is_ignore())
}

/// Whether `folder` is a run, or a model or an adapter that may have been exported from one.
fn is_model(folder: &Path) -> bool {
    let has = |name: &str| folder.join(name).is_file();
    is_marked(folder) || (has(CONFIG) && has(WEIGHTS)) || has(ADAPTER_WEIGHTS)
}

fn is_legacy_run(folder: &Path) -> bool {
    let is_step = |name: &str| name.strip_prefix("step-").is_some_and(|step| step.parse::<u64>().is_ok());
    let mut checkpoints = folder.join(CHECKPOINTS).read_dir().into_iter().flatten().flatten();
    (folder.join(METRICS).is_file() && is_marked(folder))
        || checkpoints.any(|entry| is_step(&entry.file_name().to_string_lossy()))
}

/// Decides on the entries that git does not ignore.
struct Filter {
    root: PathBuf,
    wildcards: Wildcards,
    rules: Rules,
    /// Every entry that the walk has passed to this filter.
    offered: HashSet<PathBuf>,
    /// The folders that links have led to, each with what was left of the glob.
    followed: HashSet<(PathBuf, Vec<usize>)>,
    left_out: LeftOut,
}

impl Filter {
    /// Whether the glob matches the file at `path`, or may match something in the folder there.
    fn wants(&self, path: &Path, is_folder: bool) -> bool {
        let next_levels = self.next_levels(path);
        if is_folder { !next_levels.is_empty() } else { self.wildcards.is_matched(&next_levels) }
    }

    fn next_levels(&self, path: &Path) -> Vec<usize> {
        self.wildcards.next_levels(path.strip_prefix(&self.root).unwrap_or(path))
    }

    fn admits(&mut self, entry: &DirEntry) -> bool {
        let path = entry.path();
        let is_folder = entry.file_type().is_some_and(|kind| kind.is_dir());
        self.offered.insert(path.into());
        if !self.wants(path, is_folder) {
            return false;
        }
        if !is_folder {
            return true;
        }
        if self.rules == Rules::Legacy {
            return self.wildcards.names_level(entry.depth()) || !is_legacy_run(path);
        }
        if is_model(path) {
            self.left_out.add(Reason::Run, path);
            return false;
        }
        // Links that lead to folders with more links would otherwise multiply the walk.
        if entry.path_is_symlink()
            && let Ok(real) = path.canonicalize()
            && !self.followed.insert((real, self.next_levels(path)))
        {
            self.left_out.add(Reason::Link, path);
            return false;
        }
        true
    }

    /// Records the entries of `folder` that never reached this filter, which are those that git ignores.
    fn note_ignored(&mut self, folder: &Path) -> Result<()> {
        for entry in folder.read_dir()? {
            let path = entry?.path();
            if !self.offered.contains(&path) && self.wants(&path, path.is_dir()) && path.exists() {
                self.left_out.add(Reason::Ignored, &path);
            }
        }
        Ok(())
    }
}

/// A link that leads nowhere or in a circle is no error, and nor is a line of a `.gitignore` that is no pattern.
fn is_harmless(error: &ignore::Error) -> bool {
    error.io_error().is_none()
        || matches!(error, ignore::Error::WithPath { path, .. } if path.is_symlink() && !path.exists())
}

/// The link that `error` says leads in a circle.
fn circle(error: ignore::Error) -> Option<PathBuf> {
    match error {
        ignore::Error::WithDepth { err, .. } => circle(*err),
        ignore::Error::Loop { child, .. } => Some(child),
        _ => None,
    }
}

fn walk(root: &Path, wildcards: &Wildcards, rules: Rules) -> Result<Found> {
    let filter = Arc::new(Mutex::new(Filter {
        root: root.into(),
        wildcards: wildcards.clone(),
        rules,
        offered: HashSet::new(),
        followed: HashSet::new(),
        left_out: LeftOut::default(),
    }));
    let shared = filter.clone();
    let mut walker = walker(root, checkout(&root.canonicalize()?).is_some());
    walker.parents(rules == Rules::All).follow_links(true).sort_by_file_name(OsStr::cmp);
    walker.filter_entry(move |entry| shared.lock().unwrap_or_else(PoisonError::into_inner).admits(entry));
    if rules == Rules::Legacy {
        walker.standard_filters(false);
    }

    let mut files = Vec::new();
    let mut folders = Vec::new();
    let mut circles = Vec::new();
    for entry in walker.build() {
        let entry = match entry {
            Err(error) if is_harmless(&error) => {
                circles.extend(circle(error));
                continue;
            }
            entry => entry?,
        };
        match entry.file_type() {
            Some(kind) if kind.is_dir() => folders.push(entry.into_path()),
            Some(kind) if kind.is_file() && entry.depth() > 0 => files.push(entry.into_path()),
            _ => {}
        }
    }
    if rules == Rules::Legacy {
        return Ok(Found { files, ..Found::default() });
    }
    let mut filter = filter.lock().unwrap_or_else(PoisonError::into_inner);
    filter.offered.extend(circles);
    for folder in &folders {
        filter.note_ignored(folder)?;
    }
    let mut left_out = std::mem::take(&mut filter.left_out);
    let files = each_once(files, root, &mut left_out)?;
    Ok(Found { files, left_out })
}

/// Removes duplicates from `files`, and links into what was left out. A file's own name is preferred to a link's.
fn each_once(files: Vec<PathBuf>, root: &Path, left_out: &mut LeftOut) -> Result<Vec<PathBuf>> {
    let real_root = root.canonicalize()?;
    let literal = |path: &Path| real_root.join(path.strip_prefix(root).unwrap_or(path));
    let unwanted = [Reason::Ignored, Reason::Run].into_iter().flat_map(|reason| left_out.paths(reason));
    let unwanted = HashSet::<PathBuf>::from_iter(unwanted.map(literal));
    let mut resolved = Vec::new();
    for file in files {
        let real = file.canonicalize()?;
        let is_link = real != literal(&file);
        resolved.push((is_link, real, file));
    }
    resolved.sort_by_key(|&(is_link, ..)| is_link);

    let mut seen = HashSet::new();
    let mut kept = BTreeSet::new();
    for (is_link, real, file) in resolved {
        if (is_link && real.ancestors().any(|place| unwanted.contains(place))) || !seen.insert(real) {
            left_out.add(Reason::Link, &file);
        } else {
            kept.insert(file);
        }
    }
    Ok(Vec::from_iter(kept))
}

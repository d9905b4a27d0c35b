//! Finding the files in a folder, or those that a glob matches.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use glob::{MatchOptions, Pattern};
use walkdir::{DirEntry, WalkDir};

use crate::store::folder;

/// The files that a folder or glob stands for, sorted. There is at least one.
pub(super) fn files(path: &Path) -> Result<Vec<PathBuf>> {
    // What exists is taken literally, so `[` and `*` in the names of real folders are harmless.
    let root = path.ancestors().find(|ancestor| ancestor.exists());
    let patterns: Vec<&OsStr> = path.iter().skip(root.map_or(0, |root| root.iter().count())).collect();
    let mut found = Vec::new();
    collect(root.unwrap_or(Path::new(".")), &patterns, &mut found)
        .with_context(|| format!("can't search {}", path.display()))?;
    found.sort();
    found.dedup();
    let problem = if patterns.is_empty() { "there are no files in" } else { "no file matches" };
    ensure!(!found.is_empty(), "{problem} {}; give the path of a file, a folder or a glob", path.display());
    Ok(found)
}

/// Adds the files at or under whatever `patterns`, one for each level, match from `path` on.
fn collect(path: &Path, patterns: &[&OsStr], found: &mut Vec<PathBuf>) -> Result<()> {
    let Some((&pattern, rest)) = patterns.split_first() else {
        found.extend(
            walk(path)?.into_iter().filter(|entry| entry.file_type().is_file()).map(DirEntry::into_path),
        );
        return Ok(());
    };
    if !path.is_dir() {
        return Ok(());
    }
    if path.join(pattern).exists() {
        return collect(&path.join(pattern), rest, found);
    }
    if pattern == "**" {
        return walk(path)?.iter().try_for_each(|entry| collect(entry.path(), rest, found));
    }
    let pattern =
        Pattern::new(&pattern.to_string_lossy()).context("it neither exists nor is a valid glob")?;
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    for entry in path.read_dir()? {
        let entry = entry?;
        if pattern.matches_with(&entry.file_name().to_string_lossy(), options) {
            collect(&entry.path(), rest, found)?;
        }
    }
    Ok(())
}

/// `root` and all that is under it, without hidden entries, runs, and links that lead nowhere or in a circle.
fn walk(root: &Path) -> Result<Vec<DirEntry>> {
    let is_run = |entry: &DirEntry| entry.file_type().is_dir() && folder::is_run(entry.path());
    let hidden = |entry: &DirEntry| {
        entry.depth() > 0 && (entry.file_name().as_encoded_bytes().starts_with(b".") || is_run(entry))
    };
    let bad_link = |error: &walkdir::Error| {
        error.loop_ancestor().is_some()
            || error.path().is_some_and(|path| path.is_symlink() && !path.exists())
    };
    let entries = WalkDir::new(root).follow_links(true).into_iter().filter_entry(|entry| !hidden(entry));
    Ok(entries.filter(|entry| !entry.as_ref().is_err_and(bad_link)).collect::<Result<_, _>>()?)
}

//! Matching a glob a level at a time, so that a walk enters only the folders that may hold a match.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Context, Result};
use glob::{MatchOptions, Pattern};

/// A glob's path components. A match includes everything under it, so the last level is always `**`.
#[derive(Clone)]
pub(super) struct Wildcards(Vec<Level>);

#[derive(Clone)]
enum Level {
    Name(Pattern),
    /// `**`: any number of names that are not hidden.
    Any,
}

impl Wildcards {
    pub fn new(patterns: &[&OsStr]) -> Result<Self> {
        let mut levels = Vec::new();
        for pattern in patterns {
            levels.push(match &*pattern.to_string_lossy() {
                "**" => Level::Any,
                name => Level::Name(Pattern::new(name).context("it neither exists nor is a valid glob")?),
            });
        }
        levels.push(Level::Any);
        Ok(Self(levels))
    }

    /// The levels at which matching may go on after `relative`. There are none if nothing at or under it matches.
    pub fn next_levels(&self, relative: &Path) -> Vec<usize> {
        let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
        let mut next_levels = self.with_skips(vec![0]);
        for name in relative.iter().map(OsStr::to_string_lossy) {
            let after = |index: usize| match self.0.get(index)? {
                Level::Any => (!name.starts_with('.')).then_some(index),
                Level::Name(pattern) => {
                    (pattern.as_str() == name || pattern.matches_with(&name, options)).then_some(index + 1)
                }
            };
            next_levels = self.with_skips(next_levels.into_iter().filter_map(after).collect());
        }
        next_levels
    }

    /// Adds the level after each `**`, which may match no name.
    fn with_skips(&self, mut next_levels: Vec<usize>) -> Vec<usize> {
        for (index, level) in self.0.iter().enumerate() {
            if matches!(level, Level::Any) && next_levels.contains(&index) {
                next_levels.push(index + 1);
            }
        }
        next_levels.sort_unstable();
        next_levels.dedup();
        next_levels
    }

    pub fn is_matched(&self, next_levels: &[usize]) -> bool {
        next_levels.contains(&self.0.len())
    }

    /// Whether the glob has a name, and no `**`, for each of the first `depth` levels.
    pub fn names_level(&self, depth: usize) -> bool {
        self.0.iter().take(depth).all(|level| matches!(level, Level::Name(_)))
    }
}

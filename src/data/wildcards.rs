//! Matching a glob a level at a time, so that a walk enters only the folders that may hold a match.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Context, Result};
use glob::{MatchOptions, Pattern};

/// The levels of a glob. What they match stands for all under it too, so a plain folder has no levels.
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
    pub fn places(&self, relative: &Path) -> Vec<usize> {
        let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
        let mut places = self.with_skips(vec![0]);
        for name in relative.iter().map(OsStr::to_string_lossy) {
            let after = |place: usize| match self.0.get(place)? {
                Level::Any => (!name.starts_with('.')).then_some(place),
                Level::Name(pattern) => {
                    (pattern.as_str() == name || pattern.matches_with(&name, options)).then_some(place + 1)
                }
            };
            places = self.with_skips(places.into_iter().filter_map(after).collect());
        }
        places
    }

    /// Adds the level after each `**`, which may match no name.
    fn with_skips(&self, mut places: Vec<usize>) -> Vec<usize> {
        for (place, level) in self.0.iter().enumerate() {
            if matches!(level, Level::Any) && places.contains(&place) {
                places.push(place + 1);
            }
        }
        places.sort_unstable();
        places.dedup();
        places
    }

    pub fn is_matched(&self, places: &[usize]) -> bool {
        places.contains(&self.0.len())
    }

    /// Whether the glob has a name, and no `**`, for each of the first `depth` levels.
    pub fn names_level(&self, depth: usize) -> bool {
        self.0.iter().take(depth).all(|level| matches!(level, Level::Name(_)))
    }
}

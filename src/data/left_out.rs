//! The one line that says what was left out of a folder or a glob.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reason {
    Ignored,
    Key,
    Markup,
    Binary,
    Run,
    Link,
    Description,
    UnknownLayout,
    OtherSplit,
    NotText,
}

impl Reason {
    fn label(self) -> &'static str {
        match self {
            Self::Ignored => "ignored by git",
            Self::Key => "keys",
            Self::Markup => "HTML, RTF or PDF",
            Self::Binary => ".bin files among text",
            Self::Run => "runs and models",
            Self::Link => "links to other entries",
            Self::Description => "what describes the data",
            Self::UnknownLayout => "tables in no known layout",
            Self::OtherSplit => "other splits, by name",
            Self::NotText => "not text",
        }
    }
}

#[derive(Default)]
pub(super) struct LeftOut {
    paths: BTreeMap<Reason, BTreeSet<PathBuf>>,
    /// The error of the first file that is not text.
    first_fault: Option<String>,
}

impl LeftOut {
    pub fn add(&mut self, reason: Reason, path: &Path) {
        self.paths.entry(reason).or_default().insert(path.into());
    }

    pub fn add_not_text(&mut self, path: &Path, error: &anyhow::Error) {
        self.add(Reason::NotText, path);
        self.first_fault.get_or_insert_with(|| format!("{error:#}"));
    }

    pub fn paths(&self, reason: Reason) -> impl Iterator<Item = &Path> {
        self.paths.get(&reason).into_iter().flatten().map(PathBuf::as_path)
    }

    pub fn is_empty(&self) -> bool {
        self.paths.is_empty()
    }
}

impl fmt::Display for LeftOut {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let group = |&reason: &Reason| format!("{} ({})", reason.label(), brief_list(self.paths(reason)));
        write!(f, "left out: {}", Vec::from_iter(self.paths.keys().map(group)).join("; "))?;
        if let Some(fault) = &self.first_fault {
            write!(f, "; {fault}")?;
        }
        Ok(())
    }
}

/// The first few of `names`, and how many more there are.
pub(super) fn brief_list<'a>(mut names: impl Iterator<Item = &'a Path>) -> String {
    const NAMED: usize = 3;
    let named = Vec::from_iter(names.by_ref().take(NAMED).map(|name| name.display().to_string())).join(", ");
    match names.count() {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

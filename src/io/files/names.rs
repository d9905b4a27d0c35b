//! Telling drafts from finished files by their names.

use std::io;
use std::path::Path;

/// How the name of each draft starts.
pub(super) const DRAFT_PREFIX: &str = ".mila-draft-";

pub(super) fn is_draft(path: &Path) -> bool {
    path.file_name().and_then(|name| name.to_str()).is_some_and(|name| name.starts_with(DRAFT_PREFIX))
}

/// The names in `folder`, drafts aside.
pub(crate) fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    let paths = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    let finished = paths.iter().filter(|path| !is_draft(path));
    Ok(finished.filter_map(|path| Some(path.file_name()?.to_string_lossy().into_owned())).collect())
}

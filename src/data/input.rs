//! A file of data, and what it holds.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};

use super::settings::Settings;
use super::table::{Format, FormatHints};
use super::{Tokens, id_file};
use crate::io::files::TemporaryFile;

#[derive(Clone, Debug)]
pub(super) enum Kind {
    Text,
    Records(Format),
    Ids(Tokens),
}

/// A file that is not empty.
pub(super) struct Input {
    /// The path or URL to show in messages.
    pub name: PathBuf,
    pub file: PathBuf,
    pub kind: Kind,
    /// The size and modification time when the file was listed.
    pub stamp: Stamp,
    /// Whether it was found in a folder or by a glob, where files that are not text are to be expected.
    pub was_found: bool,
    /// A temporary copy of a pipe's contents, as a pipe can't be read twice.
    _spool: Option<TemporaryFile>,
}

/// A file's size in bytes, and its modification time.
type Stamp = (u64, Option<SystemTime>);

pub(super) fn stamp(file: &Path) -> Stamp {
    file.metadata().map_or((0, None), |file| (file.len(), file.modified().ok()))
}

/// The extension in lower case, looking through that of a compression.
pub(super) fn extension(name: &Path) -> String {
    let name = name.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    let inner = [".gz", ".zst", ".zstd"].iter().find_map(|outer| name.strip_suffix(outer)).unwrap_or(&name);
    inner.rsplit_once('.').map_or("", |(_, extension)| extension).into()
}

/// A copy of what comes through `pipe`, in UTF-8. Its byte-order mark keeps `data.encoding` from applying twice.
fn spool(pipe: &Path, settings: &Settings) -> Result<TemporaryFile> {
    const FAILED: &str = "can't copy it to the temporary folder";
    let mut reader = settings.open_text(pipe)?;
    let (spool, mut copy) = TemporaryFile::new().context(FAILED)?;
    copy.write_all("\u{FEFF}".as_bytes()).context(FAILED)?;
    while let Some(block) = reader.next_block()? {
        copy.write_all(block.as_bytes()).context(FAILED)?;
    }
    Ok(spool)
}

/// Detects what a file holds. Returns `None` for an empty file.
fn kind(name: &Path, file: &Path, was_found: bool, settings: &Settings) -> Result<Option<Kind>> {
    let extension = &extension(name);
    ensure!(
        extension != "bin",
        "token ids are read in any order, so they can't be compressed; unpack the file"
    );
    Ok(match Format::of(file, &FormatHints { extension, was_found }, settings)? {
        Some(format) => Some(Kind::Records(format)),
        None => settings.open_text(file)?.next_block()?.map(|_| Kind::Text),
    })
}

impl Input {
    pub fn open(name: PathBuf, file: PathBuf, was_found: bool, settings: &Settings) -> Result<Option<Self>> {
        if id_file::has_extension(&name) {
            return Ok(Some(Self::ids(name, Tokens::open(&file)?)));
        }
        let open = || -> Result<_> {
            let spool = (!file.is_file()).then(|| spool(&file, settings)).transpose()?;
            let file = spool.as_ref().map_or(file, |spool| spool.path().into());
            let kind = kind(&name, &file, was_found, settings)?;
            Ok(kind.map(|kind| Self {
                name: name.clone(),
                stamp: stamp(&file),
                file,
                kind,
                was_found,
                _spool: spool,
            }))
        };
        open().with_context(|| format!("can't read {}", name.display()))
    }

    pub fn ids(name: PathBuf, ids: Tokens) -> Self {
        let stamp = (2 * ids.len() as u64, None);
        Self { file: name.clone(), name, kind: Kind::Ids(ids), stamp, was_found: false, _spool: None }
    }

    pub fn is_records(&self) -> bool {
        matches!(self.kind, Kind::Records(_))
    }

    pub fn holds_examples(&self) -> bool {
        self.is_records() || self.tokens().is_some_and(Tokens::holds_examples)
    }

    pub fn tokens(&self) -> Option<&Tokens> {
        if let Kind::Ids(ids) = &self.kind { Some(ids) } else { None }
    }
}

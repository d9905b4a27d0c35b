//! From sources to files, and what each holds.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use tempfile::{NamedTempFile, TempPath};

use super::lines::Lines;
use super::record::Record;
use super::shards::{self, Shards};
use super::{DataSource, Tokens, download, find, id_file};
use crate::files::{NotText, TextReader};

#[derive(Clone, Debug)]
pub(super) enum Kind {
    Text,
    Records,
    Ids(Tokens),
}

/// A file that is not empty.
pub(super) struct Input {
    /// What the user calls it.
    pub name: PathBuf,
    pub file: PathBuf,
    pub kind: Kind,
    /// From when it was listed.
    pub stamp: Stamp,
    /// Whether it was found in a folder or by a glob, where files that are not text are to be expected.
    pub was_found: bool,
    /// What came through a pipe, which can't be read twice.
    _spool: Option<TempPath>,
}

/// A file's bytes, and when it was last written.
type Stamp = (u64, Option<SystemTime>);

pub(super) fn stamp(file: &Path) -> Stamp {
    file.metadata().map_or((0, None), |file| (file.len(), file.modified().ok()))
}

/// The extension in lower case, looking through `.gz`.
fn extension(name: &Path) -> String {
    let name = name.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    let inner = name.strip_suffix(".gz").unwrap_or(&name);
    inner.rsplit_once('.').map_or("", |(_, extension)| extension).into()
}

fn spool(pipe: &Path) -> Result<TempPath> {
    let (mut reader, mut copy) = (TextReader::open(pipe)?, NamedTempFile::new()?);
    while let Some(block) = reader.next_block()? {
        copy.write_all(block.as_bytes()).context("can't copy it to the temporary folder")?;
    }
    Ok(copy.into_temp_path())
}

/// Goes by the name where that is plain, and otherwise by the first line. An empty file has no kind.
fn kind(name: &Path, file: &Path, was_found: bool, field: Option<&str>) -> Result<Option<Kind>> {
    let extension = extension(name);
    ensure!(extension != "bin", "token ids are mapped, so they can't be in gzip; unpack the file");
    if matches!(&*extension, "jsonl" | "ndjson" | "jsonlines") || (extension == "json" && !was_found) {
        return Ok(Some(Kind::Records));
    }
    let mut reader = TextReader::open(file)?;
    let Some(opening) = reader.next_block()? else { return Ok(None) };
    if !opening.trim_start().starts_with('{') {
        return Ok(Some(Kind::Text));
    }
    let mut lines = Lines::new(TextReader::open(file)?);
    let has_known_key = lines.next_line().ok().flatten().and_then(|(line, _)| Record::resembles(line, field));
    let is_records = has_known_key.is_some_and(|known| known || !(was_found || extension == "txt"));
    Ok(Some(if is_records { Kind::Records } else { Kind::Text }))
}

impl Input {
    fn open(name: PathBuf, file: PathBuf, was_found: bool, field: Option<&str>) -> Result<Option<Self>> {
        if id_file::has_extension(&name) {
            return Ok(Some(Self::ids(name, id_file::read(&file)?)));
        }
        let open = || -> Result<_> {
            let spool = (!file.is_file()).then(|| spool(&file)).transpose()?;
            let file = spool.as_deref().map_or(file, PathBuf::from);
            let kind = kind(&name, &file, was_found, field)?;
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

    fn ids(name: PathBuf, ids: Tokens) -> Self {
        let stamp = (2 * ids.len() as u64, None);
        Self { file: name.clone(), name, kind: Kind::Ids(ids), stamp, was_found: false, _spool: None }
    }

    pub fn tokens(&self) -> Option<&Tokens> {
        if let Kind::Ids(ids) = &self.kind { Some(ids) } else { None }
    }
}

/// Notes on the files that are passed over: the first few, and then their number.
#[derive(Default)]
pub(super) struct Skipped(usize);

impl Skipped {
    const NAMED: usize = 3;

    pub fn add(&mut self, error: &anyhow::Error, note: &mut dyn FnMut(&str)) {
        self.0 += 1;
        if self.0 <= Self::NAMED {
            note(&format!("skipped a file: {error:#}"));
        }
    }

    pub fn sum_up(self, note: &mut dyn FnMut(&str)) {
        if self.0 > Self::NAMED {
            note(&format!("skipped {} files in all that are not text", self.0));
        }
    }
}

/// What some sources come to, in order.
#[derive(Default)]
pub(super) struct Listing {
    pub inputs: Vec<Input>,
    /// The validation splits of prepared folders.
    pub held_out: Vec<Input>,
    pub prepared: Vec<Shards>,
}

impl Listing {
    /// Each source gives at least one input.
    pub fn of(sources: &[DataSource], field: Option<&str>, note: &mut dyn FnMut(&str)) -> Result<Self> {
        let mut listing = Self::default();
        for source in sources {
            source.check()?;
            let (name, file) = match source {
                DataSource::Path(path) => (path.clone(), path.clone()),
                DataSource::Url { url, sha256 } => {
                    let cache = mila_core::backend::cache_folder()?.join("data");
                    let name = url.split(['?', '#']).next().unwrap_or(url);
                    (name.into(), download::fetch(url, sha256, &cache, note)?)
                }
            };
            if file.exists() && !file.is_dir() {
                let empty = format!("{} is empty; give a file with text", name.display());
                listing.inputs.push(Input::open(name, file, false, field)?.context(empty)?);
            } else {
                listing.add_many(&file, field, note)?;
            }
        }
        // Shards that are named singly still have the tokenizer of their folder.
        let of_ids = listing.inputs.iter().filter(|input| input.tokens().is_some());
        for folder in BTreeSet::from_iter(of_ids.filter_map(|input| input.name.parent())) {
            if folder.join(shards::MANIFEST).exists() {
                listing.prepared.push(Shards::open(folder)?);
            }
        }
        Ok(listing)
    }

    fn add_many(&mut self, path: &Path, field: Option<&str>, note: &mut dyn FnMut(&str)) -> Result<()> {
        let (files, before, mut skipped) = (find::files(path)?, self.inputs.len(), Skipped::default());
        let manifests = files.iter().filter(|file| file.ends_with(shards::MANIFEST));
        let prepared: Vec<_> = manifests.filter_map(|manifest| manifest.parent()).collect();
        for file in &files {
            match prepared.iter().find(|&&folder| file.parent() == Some(folder)) {
                Some(folder) if file.ends_with(shards::MANIFEST) => self.add_prepared(Shards::open(folder)?),
                Some(_) => {}
                None => match Input::open(file.clone(), file.clone(), true, field) {
                    Err(error) if error.is::<NotText>() => skipped.add(&error, note),
                    input => self.inputs.extend(input?),
                },
            }
        }
        skipped.sum_up(note);
        let mut found = self.inputs[before..].iter();
        if let Some(json) =
            found.find(|input| matches!(input.kind, Kind::Text) && extension(&input.name) == "json")
        {
            note(&format!(
                "{} does not start with a record, so it is read as plain text; for JSON Lines with other keys, set `data.field`",
                json.name.display()
            ));
        }
        ensure!(
            self.inputs.len() > before,
            "found no text in {}; data must be text, JSON Lines, or token ids in .bin files",
            path.display()
        );
        Ok(())
    }

    fn add_prepared(&mut self, shards: Shards) {
        let [train, validation] = shards.splits.clone().map(|ids| Input::ids(shards.folder.clone(), ids));
        self.inputs.push(train);
        self.held_out.extend((!shards.splits[1].is_empty()).then_some(validation));
        self.prepared.push(shards);
    }
}

//! Expands data sources (paths, globs and URLs) into input files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::exclusions::Exclusions;
use super::input::{Input, Kind, extension};
use super::left_out::{LeftOut, Reason, brief_list};
use super::settings::Settings;
use super::shards::{self, Shards};
use super::splits::{self, Split};
use super::{DataSource, download, find};
use crate::io::files::NotText;

/// Notes on the files that turn out not to be text as they are read: the first few, and then their number.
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

/// What sources are read for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Training,
    Validation,
    Evaluation,
}

/// The inputs of a list of sources, in order.
#[derive(Default)]
pub(super) struct Listing {
    pub inputs: Vec<Input>,
    /// The validation splits of folders.
    pub held_out: Vec<Input>,
    pub prepared: Vec<Shards>,
}

impl Listing {
    /// Lists `sources`. A source that gives no input is an error.
    pub fn of(
        sources: &[DataSource],
        purpose: Purpose,
        settings: &Settings,
        note: &mut dyn FnMut(&str),
    ) -> Result<Self> {
        let mut listing = Self::default();
        for source in sources {
            source.check()?;
            let (name, file) = match source {
                DataSource::Path(path) => (path.clone(), path.clone()),
                DataSource::Url { url, sha256 } => {
                    let cache = mila_core::backend::cache_folder()?.join("data");
                    (crate::io::secrets::public_url(url).into(), download::fetch(url, sha256, &cache, note)?)
                }
            };
            if file.exists() && !file.is_dir() {
                let empty = format!("{} is empty; give a file with text", name.display());
                listing.inputs.push(Input::open(name, file, false, settings)?.context(empty)?);
            } else {
                listing.add_many(&file, purpose, settings, note)?;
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

    fn add_many(
        &mut self,
        path: &Path,
        purpose: Purpose,
        settings: &Settings,
        note: &mut dyn FnMut(&str),
    ) -> Result<()> {
        let find::Found { files, mut left_out } = find::files(path, settings)?;
        let mut found = self.open_all(&files, path, settings, &mut left_out)?;
        if !settings.legacy {
            splits::drop_non_data(&mut found, settings, &mut left_out);
            found = self.apply_splits(found, path, purpose, &mut left_out, note)?;
        }
        ensure!(
            !found.is_empty() || left_out.is_empty(),
            "found no text in {}; to read a file that was left out, give its own path; {left_out}",
            path.display()
        );
        if !left_out.is_empty() {
            note(&left_out.to_string());
        }
        if let Some(json) =
            found.iter().find(|input| matches!(input.kind, Kind::Text) && extension(&input.name) == "json")
        {
            let json = json.name.display();
            // Among prose or code, JSON is text. Alone, it is a data set that was not understood.
            ensure!(
                settings.legacy || !found.iter().all(splits::is_description),
                "{json} does not start with a record; give its own path to hear why, or end its name in `.md` to \
                 learn it as raw text"
            );
            note(&format!(
                "{json} does not start with a record, so it is read as plain text; for records with other keys, set `data.columns`"
            ));
        }
        ensure!(
            !found.is_empty(),
            "found no text in {}; data must be text, records, or token ids in .bin files",
            path.display()
        );
        self.inputs.extend(found);
        Ok(())
    }

    /// Opens the data files among `files`, which the folder or glob `source` gave, in order.
    fn open_all(
        &mut self,
        files: &[PathBuf],
        source: &Path,
        settings: &Settings,
        left_out: &mut LeftOut,
    ) -> Result<Vec<Input>> {
        let manifests = files.iter().filter(|file| file.ends_with(shards::MANIFEST));
        let prepared = BTreeSet::from_iter(manifests.filter_map(|manifest| manifest.parent()));
        let exclusions = Exclusions::in_source(source);
        let mut found = Vec::new();
        let mut binaries = Vec::new();
        for file in files {
            if let Some(folder) = file.parent().filter(|folder| prepared.contains(folder)) {
                if file.ends_with(shards::MANIFEST) {
                    found.push(self.add_prepared(Shards::open(folder)?));
                }
            } else if extension(file) == "bin" && !settings.legacy {
                binaries.push(file);
            } else {
                found.extend(open_found(file, &exclusions, settings, left_out)?);
            }
        }
        let are_strays = splits::are_strays(&binaries, &found);
        for file in binaries {
            if are_strays {
                left_out.add(Reason::Binary, file);
            } else {
                found.extend(Input::open(file.clone(), file.clone(), true, settings)?);
            }
        }
        if !settings.legacy {
            found.sort_by(|a, b| a.name.cmp(&b.name));
        }
        Ok(found)
    }

    /// Keeps the files whose names put them in the split for `purpose`. In training, validation files go to
    /// `held_out`.
    fn apply_splits(
        &mut self,
        found: Vec<Input>,
        path: &Path,
        purpose: Purpose,
        left_out: &mut LeftOut,
        note: &mut dyn FnMut(&str),
    ) -> Result<Vec<Input>> {
        let root = path.ancestors().find(|ancestor| ancestor.is_dir()).unwrap_or(Path::new(""));
        let Some(splits) = splits::splits(&found, root) else { return Ok(found) };
        let preferred: &[Split] = match purpose {
            Purpose::Training => &[Split::Train],
            Purpose::Validation => &[Split::Validation, Split::Test],
            Purpose::Evaluation => &[Split::Test, Split::Validation],
        };
        let wanted = preferred.iter().find(|split| splits.contains(split));
        let wanted = *wanted.with_context(|| {
            format!("{} has only validation and test files; name the one to train on", path.display())
        })?;
        let mut kept = Vec::new();
        let mut held_out = Vec::new();
        for (input, split) in found.into_iter().zip(splits) {
            match split {
                _ if split == wanted => kept.push(input),
                Split::Validation if purpose == Purpose::Training => {
                    held_out.push(input.name.clone());
                    self.held_out.push(input);
                }
                _ => left_out.add(Reason::OtherSplit, &input.name),
            }
        }
        if !held_out.is_empty() {
            note(&format!(
                "kept for validation, by name: {}",
                brief_list(held_out.iter().map(PathBuf::as_path))
            ));
        }
        Ok(kept)
    }

    /// Adds a prepared folder, holds out its validation split, and returns its training split.
    fn add_prepared(&mut self, shards: Shards) -> Input {
        let [train, validation] = shards.splits.clone().map(|ids| Input::ids(shards.folder.clone(), ids));
        self.held_out.extend((!shards.splits[1].is_empty()).then_some(validation));
        self.prepared.push(shards);
        train
    }
}

/// Opens a file of a folder or a glob, unless it is empty or is to be left out.
fn open_found(
    file: &Path,
    exclusions: &Exclusions,
    settings: &Settings,
    left_out: &mut LeftOut,
) -> Result<Option<Input>> {
    let mut leaves_out = |reason: Option<Reason>| -> Result<bool> {
        // A legacy run can't leave the key out: it resumes only on the same tokens.
        ensure!(
            !settings.legacy || reason != Some(Reason::Key),
            "the run was learning {}, which is or holds a key; start a new run, which leaves that out",
            file.display()
        );
        let reason = reason.filter(|_| !settings.legacy);
        if let Some(reason) = reason {
            left_out.add(reason, file);
        }
        Ok(reason.is_some())
    };
    let opened = Input::open(file.into(), file.into(), true, settings);
    let is_read = !matches!(opened, Err(_) | Ok(None));
    if (is_read || !settings.legacy) && leaves_out(exclusions.by_name(file))? {
        return Ok(None);
    }
    match opened {
        Ok(Some(Input { kind: Kind::Text, .. })) if leaves_out(exclusions.by_content(file, settings)?)? => {
            Ok(None)
        }
        Err(error) if error.is::<NotText>() => {
            left_out.add_not_text(file, &error);
            Ok(None)
        }
        opened => opened,
    }
}

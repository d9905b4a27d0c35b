//! From sources to the files that they stand for.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::input::{Input, Kind, extension};
use super::roles::{self, Role};
use super::settings::Settings;
use super::shards::{self, Shards};
use super::{DataSource, download, find};
use crate::files::NotText;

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

/// What sources are read for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Training,
    Validation,
    Evaluation,
}

/// What some sources come to, in order.
#[derive(Default)]
pub(super) struct Listing {
    pub inputs: Vec<Input>,
    /// The validation splits of folders.
    pub held_out: Vec<Input>,
    pub prepared: Vec<Shards>,
}

impl Listing {
    /// Each source gives at least one input.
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
                    (crate::secrets::public_url(url).into(), download::fetch(url, sha256, &cache, note)?)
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
        let (files, mut found, mut skipped) = (find::files(path)?, Vec::new(), Skipped::default());
        let manifests = files.iter().filter(|file| file.ends_with(shards::MANIFEST));
        let prepared: Vec<_> = manifests.filter_map(|manifest| manifest.parent()).collect();
        for file in &files {
            match prepared.iter().find(|&&folder| file.parent() == Some(folder)) {
                Some(folder) if file.ends_with(shards::MANIFEST) => {
                    found.push(self.add_prepared(Shards::open(folder)?))
                }
                Some(_) => {}
                None => match Input::open(file.clone(), file.clone(), true, settings) {
                    Err(error) if error.is::<NotText>() => skipped.add(&error, note),
                    input => found.extend(input?),
                },
            }
        }
        skipped.sum_up(note);
        if !settings.as_released {
            roles::drop_bystanders(&mut found, settings, note);
            found = self.apply_roles(found, path, purpose, note)?;
        }
        if let Some(json) =
            found.iter().find(|input| matches!(input.kind, Kind::Text) && extension(&input.name) == "json")
        {
            note(&format!(
                "{} does not start with a record, so it is read as plain text; for records with other keys, set `data.columns`",
                json.name.display()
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

    /// Those of the files under `path` that serve `purpose`. In training, the validation files are held out.
    fn apply_roles(
        &mut self,
        found: Vec<Input>,
        path: &Path,
        purpose: Purpose,
        note: &mut dyn FnMut(&str),
    ) -> Result<Vec<Input>> {
        let root = path.ancestors().find(|ancestor| ancestor.is_dir()).unwrap_or(Path::new(""));
        let Some(roles) = roles::roles(&found, root) else { return Ok(found) };
        let preferred: &[Role] = match purpose {
            Purpose::Training => &[Role::Train],
            Purpose::Validation => &[Role::Validation, Role::Test],
            Purpose::Evaluation => &[Role::Test, Role::Validation],
        };
        let wanted = preferred.iter().find(|role| roles.contains(role));
        let wanted = *wanted.with_context(|| {
            format!("{} has only validation and test files; name the one to train on", path.display())
        })?;
        let (mut kept, mut held_out, mut left_out) = (Vec::new(), Vec::new(), Vec::new());
        for (input, role) in found.into_iter().zip(roles) {
            match role {
                _ if role == wanted => kept.push(input),
                Role::Validation if purpose == Purpose::Training => {
                    held_out.push(input.name.clone());
                    self.held_out.push(input);
                }
                _ => left_out.push(input.name),
            }
        }
        for (what, names) in [("kept for validation", held_out), ("left out", left_out)] {
            if !names.is_empty() {
                note(&format!("{what}, by name: {}", roles::brief_list(&names)));
            }
        }
        Ok(kept)
    }

    /// It gives the training split.
    fn add_prepared(&mut self, shards: Shards) -> Input {
        let [train, validation] = shards.splits.clone().map(|ids| Input::ids(shards.folder.clone(), ids));
        self.held_out.extend((!shards.splits[1].is_empty()).then_some(validation));
        self.prepared.push(shards);
        train
    }
}

//! The checksums of a folder, in the form that `sha256sum --check` reads.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::Path;
use std::thread;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

pub(crate) const SUMS: &str = "SHA256SUMS";

/// The SHA-256 of a file, in hexadecimal.
pub(crate) fn sha256(file: &Path) -> io::Result<String> {
    let mut hash = Sha256::new();
    io::copy(&mut BufReader::with_capacity(1 << 18, File::open(file)?), &mut hash)?;
    Ok(format!("{:x}", hash.finalize()))
}

pub(crate) fn has_sha256(file: &Path, expected: &str) -> bool {
    sha256(file).is_ok_and(|found| found == expected)
}

/// The SHA-256 of each of `names`. The files are read side by side.
fn hashes<'a>(folder: &Path, names: impl Iterator<Item = &'a String>) -> Result<Vec<String>> {
    let hash = |name: &str| sha256(&folder.join(name)).with_context(|| format!("can't read {name}"));
    thread::scope(|scope| {
        let readers: Vec<_> = names.map(|name| scope.spawn(move || hash(name))).collect();
        readers
            .into_iter()
            .map(|reader| reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

/// The text of [`SUMS`] for every file in `folder`. `last` ends the list, so that a list that was cut short shows.
pub(crate) fn list(folder: &Path, last: &str) -> Result<String> {
    let mut names = super::names_in(folder)?;
    names.sort_by_key(|name| (name == last, name.clone()));
    let hashes = hashes(folder, names.iter())?;
    Ok(names.iter().zip(hashes).map(|(name, hash)| format!("{hash}  {name}\n")).collect())
}

struct Listed {
    name: String,
    sha256: String,
}

fn read(folder: &Path) -> Result<Vec<Listed>> {
    const MOST_FILES: usize = 64;
    let bytes = fs::read(folder.join(SUMS)).with_context(|| format!("can't read {SUMS}"))?;
    let parse = |line: &str| {
        let (sha256, name) = line.split_once("  ")?;
        super::is_plain_name(name).then(|| Listed { name: name.into(), sha256: sha256.into() })
    };
    let listed: Option<Vec<Listed>> = String::from_utf8_lossy(&bytes).lines().map(parse).collect();
    listed.filter(|listed| listed.len() <= MOST_FILES).with_context(|| format!("{SUMS} is not whole"))
}

/// Checks every listed file against its checksum, and that the list ends with `last`. An error names the file.
pub(crate) fn verify(folder: &Path, last: &str) -> Result<()> {
    let listed = read(folder)?;
    ensure!(listed.last().is_some_and(|file| file.name == last), "{SUMS} is not whole");
    for (file, found) in listed.iter().zip(hashes(folder, listed.iter().map(|file| &file.name))?) {
        ensure!(found == file.sha256, "{} does not match its checksum in {SUMS}", file.name);
    }
    Ok(())
}

/// Whether nobody has added to `folder` or changed it since [`write`]. Of large files, it reads only those that are
/// newer than the list.
pub(super) fn is_untouched(folder: &Path) -> bool {
    const LARGE: u64 = 1 << 20;
    let check = || -> Result<bool> {
        let listed = read(folder)?;
        let listed_at = folder.join(SUMS).metadata()?.modified()?;
        for name in super::names_in(folder)?.iter().filter(|&name| name != SUMS) {
            let Some(file) = listed.iter().find(|file| file.name == *name) else { return Ok(false) };
            let found = folder.join(name).metadata()?;
            let is_trusted = found.len() > LARGE && found.modified()? <= listed_at;
            if !is_trusted && !has_sha256(&folder.join(name), &file.sha256) {
                return Ok(false);
            }
        }
        Ok(true)
    };
    check().unwrap_or(false)
}

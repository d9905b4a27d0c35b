//! A checkpoint's checksums, in the form that `sha256sum --check` reads.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::Path;
use std::thread;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::files;

const SUMS: &str = "SHA256SUMS";

/// One line for each file. They are read side by side.
fn lines(folder: &Path, names: &[&str]) -> Result<Vec<String>> {
    let line = |name: &str| -> Result<String> {
        let mut hash = Sha256::new();
        File::open(folder.join(name))
            .and_then(|file| io::copy(&mut BufReader::with_capacity(1 << 18, file), &mut hash))
            .with_context(|| format!("can't read {name}"))?;
        Ok(format!("{:x}  {name}\n", hash.finalize()))
    };
    thread::scope(|scope| {
        let readers: Vec<_> = names.iter().map(|name| scope.spawn(move || line(name))).collect();
        readers
            .into_iter()
            .map(|reader| reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

/// Lists every file in `folder`. `last` ends the list, so that a list that was cut short shows.
pub(super) fn write(folder: &Path, last: &str) -> Result<()> {
    let names = folder.read_dir()?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<io::Result<Vec<String>>>()?;
    names.sort_by_key(|name| (name == last, name.clone()));
    let text = lines(folder, &names.iter().map(String::as_str).collect::<Vec<_>>())?.concat();
    files::write_atomically(&folder.join(SUMS), |out| Ok(out.write_all(text.as_bytes())?))
}

/// Fails, naming the file, unless all are as [`write`] saw them.
pub(super) fn verify(folder: &Path, last: &str) -> Result<()> {
    const MOST_FILES: usize = 64;
    let bytes = std::fs::read(folder.join(SUMS)).with_context(|| format!("can't read {SUMS}"))?;
    let text = String::from_utf8_lossy(&bytes);
    let names =
        text.lines().map(|line| Some(line.split_once("  ")?.1).filter(|name| files::is_plain_name(name)));
    let names = names.collect::<Option<Vec<&str>>>().filter(|names| names.len() <= MOST_FILES);
    let names =
        names.filter(|names| names.last() == Some(&last)).with_context(|| format!("{SUMS} is not whole"))?;
    for ((name, listed), found) in names.iter().zip(text.lines()).zip(lines(folder, &names)?) {
        ensure!(found.trim_end() == listed, "{name} does not match its checksum in {SUMS}");
    }
    Ok(())
}

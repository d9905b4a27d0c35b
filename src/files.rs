//! Reading users' text, writing files whole, and the cache folder.

use std::fmt;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Why a file is not text. Errors from [`read_text`] downcast to this, unless reading itself failed.
#[derive(Debug)]
pub(crate) struct NotText {
    line: usize,
    cause: &'static str,
}

impl NotText {
    fn after(good: &[u8], cause: &'static str) -> Self {
        Self { line: 1 + good.iter().filter(|&&byte| byte == b'\n').count(), cause }
    }
}

impl fmt::Display for NotText {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "line {} holds {}; if this is text, save it as UTF-8", self.line, self.cause)
    }
}

impl std::error::Error for NotText {}

/// Reads UTF-8, or UTF-16 with a byte-order mark. The mark is dropped and line ends are kept.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let text = || -> Result<String> { Ok(decode(read_unless_binary(path)?)?) };
    text().with_context(|| format!("cannot read {}", path.display()))
}

/// Stops early in a binary file, which may be gigabytes of weights lying in a folder of text.
fn read_unless_binary(path: &Path) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    let mut bytes = Vec::new();
    (&mut file).take(8192).read_to_end(&mut bytes)?;
    if !bytes.contains(&0) || matches!(bytes[..], [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..]) {
        file.read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}

fn decode(bytes: Vec<u8>) -> Result<String, NotText> {
    let mut text = match bytes[..] {
        [0xFF, 0xFE, ..] => decode_utf16(&bytes, u16::from_le_bytes)?,
        [0xFE, 0xFF, ..] => decode_utf16(&bytes, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            NotText::after(&error.as_bytes()[..error.utf8_error().valid_up_to()], "invalid UTF-8")
        })?,
    };
    if let Some(at) = text.find('\0') {
        return Err(NotText::after(&text.as_bytes()[..at], "a NUL byte"));
    }
    if text.starts_with('\u{FEFF}') {
        text.remove(0);
    }
    Ok(text)
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, NotText> {
    let (pairs, odd) = bytes.as_chunks();
    let mut text = String::with_capacity(pairs.len());
    for character in char::decode_utf16(pairs.iter().copied().map(unit)) {
        text.push(character.map_err(|_| NotText::after(text.as_bytes(), "invalid UTF-16"))?);
    }
    if odd.is_empty() { Ok(text) } else { Err(NotText::after(text.as_bytes(), "half a UTF-16 character")) }
}

/// Writes a file so that a reader, or a crash, sees either its old contents or all of the new ones.
pub(crate) fn write_atomically(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let failed = || format!("cannot write {}", path.display());

    // `tempfile` would create it readable by its owner alone.
    let mut draft =
        tempfile::Builder::new().make_in(folder, |name| File::create_new(name)).with_context(failed)?;
    let mut buffer = BufWriter::with_capacity(1 << 16, draft.as_file_mut());
    write(&mut buffer).with_context(failed)?;
    buffer.into_inner().map_err(io::Error::from).and_then(|file| file.sync_all()).with_context(failed)?;
    draft.persist(path).map_err(io::Error::from).with_context(failed)?;

    sync_folder(folder);
    Ok(())
}

/// Deletes what [`write_atomically`] left in `folder` when it was killed. Nobody may be writing there.
pub(crate) fn remove_drafts(folder: &Path) -> Result<()> {
    for entry in folder.read_dir()? {
        let entry = entry?;
        let is_draft =
            entry.file_name().to_str().is_some_and(|name| name.len() == 10 && name.starts_with(".tmp"));
        if is_draft && entry.file_type()?.is_file() {
            std::fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

/// Makes a rename in `folder` durable. Some systems can't sync a folder, and what was renamed is whole anyway.
pub(crate) fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).with_context(|| format!("can't read {}", path.display()))
}

pub(crate) fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write_atomically(path, |out| Ok(writeln!(out, "{}", serde_json::to_string_pretty(value)?)?))
}

/// Makes `folder` if need be, and refuses one that holds anything, with `advice`.
pub(crate) fn create_empty_folder(folder: &Path, advice: &str) -> Result<()> {
    let entries = std::fs::create_dir_all(folder).and_then(|()| folder.read_dir());
    let empty =
        entries.with_context(|| format!("can't create the folder {}", folder.display()))?.next().is_none();
    ensure!(empty, "{} is not empty, and mila overwrites nothing; {advice}", folder.display());
    Ok(())
}

/// Whether `name` is one part of a path or of a URL, and means itself in both.
pub(crate) fn is_plain_name(name: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    !name.is_empty() && !name.starts_with('.') && name.bytes().all(plain)
}

/// `path` as seen from the folder `base`, in a form that no longer depends on the current folder.
pub(crate) fn absolute(base: &Path, path: &Path) -> PathBuf {
    let joined = base.join(path);
    std::path::absolute(&joined).unwrap_or(joined)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use mila_core::Random;

    use super::*;

    fn read(bytes: &[u8]) -> Result<String> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("input.txt");
        fs::write(&path, bytes)?;
        read_text(&path)
    }

    #[test]
    fn every_encoding_gives_the_same_text() {
        for text in [String::new(), "añb\r\n😸\n".repeat(2000)] {
            let marked = format!("\u{FEFF}{text}");
            let utf16 = |order: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(order).collect::<Vec<_>>();
            let (little, big) = (utf16(u16::to_le_bytes), utf16(u16::to_be_bytes));
            for bytes in [text.as_bytes(), marked.as_bytes(), &little, &big] {
                assert_eq!(read(bytes).unwrap(), text);
            }
        }
    }

    #[test]
    fn errors_give_file_line_and_fix() {
        let cases: [(&[u8], &str); 4] = [
            (b"a\nb\ncaf\xE9", "line 3 holds invalid UTF-8"),
            (b"a\n\0", "line 2 holds a NUL byte"),
            (b"\xFF\xFE\n\0\0\xD8a\0", "line 2 holds invalid UTF-16"),
            (b"\xFE\xFF\0a\0", "line 1 holds half a UTF-16 character"),
        ];
        for (bytes, cause) in cases {
            let error = read(bytes).unwrap_err();
            let expected = format!("input.txt: {cause}; if this is text, save it as UTF-8");
            assert!(error.is::<NotText>() && format!("{error:#}").ends_with(&expected), "{error:#}");
        }
    }

    #[test]
    fn random_bytes_are_refused_or_read_without_loss() {
        const BYTES: &[u8] = b"\0\na\xC3\xA9\xD8\xDC\xEF\xBB\xBF\xFE\xFF";
        for random in (0..20_000).map(Random::new) {
            let bytes: Vec<u8> =
                (1..=random.below(0, 7)).map(|i| BYTES[random.below(i, 12) as usize]).collect();
            let Ok(text) = decode(bytes.clone()) else { continue };
            let marked = format!("\u{FEFF}{text}");
            let utf16 = |order: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(order).collect();
            let forms = [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), marked.into_bytes(), text.into()];
            assert!(forms.contains(&bytes), "{bytes:x?}");
        }
    }

    #[test]
    fn a_failed_write_leaves_the_old_file_alone() {
        let folder = tempfile::tempdir().unwrap();
        let (path, plain) = (folder.path().join("atomic"), folder.path().join("plain"));
        fs::write(&plain, "").unwrap();
        write_atomically(&path, |out| Ok(out.write_all(b"old")?)).unwrap();
        let interrupted = write_atomically(&path, |out| {
            out.write_all(b"new")?;
            anyhow::bail!("interrupted")
        });
        assert!(interrupted.is_err());
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
        assert_eq!(path.metadata().unwrap().permissions(), plain.metadata().unwrap().permissions());
    }
}

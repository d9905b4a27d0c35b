//! Reading users' text a block at a time, however it was saved.

use std::fmt;
use std::fs::File;
use std::io::{self, Cursor, Read, Seek};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};
use flate2::read::MultiGzDecoder;

const BLOCK_BYTES: usize = 1 << 16;
/// Several times the largest `tokenizer.json`.
const LARGEST_TEXT: usize = 256 << 20;

const GZIP: &[u8] = b"\x1F\x8B";
const ZSTANDARD: &[u8] = b"\x28\xB5\x2F\xFD";
/// How other files start, and what to say of each.
const NOT_TEXT: [(&[u8], &str); 4] = [
    (b"\xFD7zXZ\0", "it is an xz file; unpack it, or use gzip or Zstandard"),
    (b"PK\x03\x04", "it is a zip file or a workbook; unpack it, or save the sheet as CSV"),
    (b"\xD0\xCF\x11\xE0", "it is an Office file; save the sheet as CSV"),
    (b"PAR1\x15", "it is a Parquet file, which can't be read as text or through a pipe"),
];

/// Why a file is not text. Errors of this module downcast to it, unless reading itself failed.
#[derive(Debug)]
pub(crate) struct NotText(String);

impl fmt::Display for NotText {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for NotText {}

/// Text in gzip, in Zstandard or plain. A byte-order mark decides the encoding, and is dropped. Line ends are kept.
pub(crate) struct TextReader {
    file: Arc<File>,
    source: Box<dyn Read>,
    /// The name of the compression, if there is any.
    compression: Option<&'static str>,
    /// `None` once the whole file has been read.
    decoder: Option<Decoder>,
    bytes: Vec<u8>,
    block: String,
    /// How much of `block` has been given out through [`Read`].
    taken: usize,
    line: usize,
}

#[cfg(feature = "tables")]
fn zstandard(source: impl Read + 'static) -> Result<Box<dyn Read>> {
    Ok(Box::new(zstd::Decoder::new(source)?))
}

#[cfg(not(feature = "tables"))]
fn zstandard(_: impl Read) -> Result<Box<dyn Read>> {
    bail!("it is in Zstandard, and mila was built without its `tables` feature")
}

impl TextReader {
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_in(path, UTF_8)
    }

    /// Opens a text file. `encoding` applies unless the file has a byte-order mark.
    pub fn open_in(path: &Path, encoding: &'static Encoding) -> Result<Self> {
        let file = Arc::new(File::open(path)?);
        let mut magic = Vec::new();
        file.clone().take(8).read_to_end(&mut magic)?;
        if let Some(&(_, why)) = NOT_TEXT.iter().find(|kind| magic.starts_with(kind.0)) {
            bail!(NotText(why.into()));
        }
        let whole = Cursor::new(magic.clone()).chain(file.clone());
        let (source, compression): (Box<dyn Read>, _) = if magic.starts_with(GZIP) {
            (Box::new(MultiGzDecoder::new(whole)), Some("gzip"))
        } else if magic.starts_with(ZSTANDARD) {
            (zstandard(whole)?, Some("Zstandard"))
        } else {
            (Box::new(whole), None)
        };
        let decoder = Some(encoding.new_decoder());
        Ok(Self {
            file,
            source,
            compression,
            decoder,
            bytes: Vec::new(),
            block: String::new(),
            taken: 0,
            line: 1,
        })
    }

    /// How many bytes of the file have been read.
    pub fn position(&self) -> u64 {
        (&*self.file).stream_position().unwrap_or(0)
    }

    /// The next part of the text, which is never empty.
    pub fn next_block(&mut self) -> Result<Option<&str>> {
        let Some(decoder) = &mut self.decoder else { return Ok(None) };
        self.bytes.clear();
        let read = self.source.by_ref().take(BLOCK_BYTES as u64).read_to_end(&mut self.bytes);
        if let (Err(error), Some(compression)) = (&read, self.compression) {
            bail!("its {compression} data is damaged or cut short ({error}); copy it again");
        }
        let is_last = read? < BLOCK_BYTES;
        self.block.clear();
        // One input byte decodes to at most three, and a character may be left over from the previous block.
        self.block.reserve(3 * self.bytes.len() + 16);
        let (result, _) = decoder.decode_to_string_without_replacement(&self.bytes, &mut self.block, is_last);

        let nul = self.block.find('\0');
        let good = &self.block.as_bytes()[..nul.unwrap_or(self.block.len())];
        self.line += good.iter().filter(|&&byte| byte == b'\n').count();
        if nul.is_some() {
            bail!(NotText(format!("line {} holds a NUL byte; if this is text, save it as UTF-8", self.line)));
        }
        if result != DecoderResult::InputEmpty {
            bail!(NotText(format!(
                "line {} holds invalid {}; if this is text, save it as UTF-8, or for data name its encoding, as in \
                 `--set data.encoding=windows-1252`",
                self.line,
                decoder.encoding().name()
            )));
        }
        if is_last {
            self.decoder = None;
        }
        Ok(Some(self.block.as_str()).filter(|block| !block.is_empty()))
    }
}

/// The text as UTF-8.
impl Read for TextReader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.taken == self.block.len() {
            self.block.clear();
            self.taken = 0;
            self.next_block().map_err(io::Error::other)?;
        }
        let count = (&self.block.as_bytes()[self.taken..]).read(out)?;
        self.taken += count;
        Ok(count)
    }
}

/// The whole text of a file that describes a model.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    read_text_within(path, LARGEST_TEXT)
}

/// The whole text of a file, or an error if it is over `limit` bytes. `limit` is a whole number of MiB.
pub(crate) fn read_text_within(path: &Path, limit: usize) -> Result<String> {
    let text = || -> Result<String> {
        let mut reader = TextReader::open(path)?;
        let mut text = String::new();
        while let Some(block) = reader.next_block()? {
            text.push_str(block);
            ensure!(
                text.len() <= limit,
                "it is over the limit of {} MiB; is it the right file?",
                limit >> 20
            );
        }
        Ok(text)
    };
    text().with_context(|| format!("can't read {}", path.display()))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::write::GzEncoder;
    use mila_core::Random;

    use super::*;

    fn read(bytes: &[u8]) -> Result<String> {
        let mut file = tempfile::Builder::new().suffix("input.txt").tempfile()?;
        file.write_all(bytes)?;
        read_text_within(file.path(), 1 << 20)
    }

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
    }

    fn forms(text: &str) -> [Vec<u8>; 4] {
        let with_bom = format!("\u{FEFF}{text}");
        let utf16 = |order: fn(u16) -> [u8; 2]| with_bom.encode_utf16().flat_map(order).collect();
        [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), with_bom.into_bytes(), text.into()]
    }

    #[test]
    fn every_encoding_gives_the_same_text() {
        // Blocks end within characters, and exactly at the end.
        for text in
            [String::new(), "añb\r\n😸\n".repeat(30_000), "猫".repeat(70_000), "a".repeat(BLOCK_BYTES)]
        {
            for bytes in forms(&text) {
                let (first, second) = bytes.split_at(bytes.len() / 3);
                for bytes in [gzip(&bytes), [gzip(first), gzip(second)].concat(), bytes] {
                    assert!(read(&bytes).unwrap() == text);
                }
            }
        }
    }

    #[test]
    fn errors_give_file_line_and_fix() {
        let late = [&b"a\n".repeat(70_000)[..], b"\xE9"].concat();
        let cases: [(&[u8], &str, bool); 8] = [
            (b"a\nb\ncaf\xE9", "line 3 holds invalid UTF-8; if this is text, save it as UTF-8", true),
            (&late, "line 70001 holds invalid UTF-8", true),
            (b"a\n\0\n", "line 2 holds a NUL byte", true),
            (b"\xFF\xFE\n\0\0\xD8a\0", "line 2 holds invalid UTF-16", true),
            (b"\xFE\xFF\0a\0", "line 1 holds invalid UTF-16", true),
            (b"PK\x03\x04", "it is a zip file or a workbook", true),
            (&gzip(b"some text")[..15], "its gzip data is damaged or cut short", false),
            (&gzip(&vec![b' '; 2 << 20]), "it is over the limit of 1 MiB", false),
        ];
        for (bytes, cause, is_not_text) in cases {
            let error = read(bytes).unwrap_err();
            assert!(format!("{error:#}").contains(&format!("input.txt: {cause}")), "{error:#}");
            assert_eq!(error.is::<NotText>(), is_not_text, "{error:#}");
        }
    }

    #[test]
    fn random_bytes_are_refused_or_read_without_loss() {
        const BYTES: &[u8] = b"\0\na\xC3\xA9\xD8\xDC\xEF\xBB\xBF\xFE\xFF";
        for random in (0..4000).map(Random::new) {
            let bytes: Vec<u8> =
                (1..=random.below(0, 7)).map(|i| BYTES[random.below(i, 12) as usize]).collect();
            assert!(read(&bytes).ok().is_none_or(|text| forms(&text).contains(&bytes)), "{bytes:x?}");
        }
    }
}

//! Reading users' text a block at a time, however it was saved.

use std::fmt;
use std::fs::File;
use std::io::{Cursor, Read, Seek};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{Decoder, DecoderResult, UTF_8};
use flate2::read::MultiGzDecoder;

const BLOCK_BYTES: usize = 1 << 16;
/// Several times the largest `tokenizer.json`.
const LARGEST_TEXT: usize = 256 << 20;

const GZIP: &[u8] = b"\x1F\x8B";
const OTHER_PACKINGS: [(&[u8], &str); 4] = [
    (b"\x28\xB5\x2F\xFD", "Zstandard"),
    (b"\xFD7zXZ\0", "xz"),
    (b"PK\x03\x04", "zip"),
    (b"PAR1\x15", "Parquet"),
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

/// UTF-8, or UTF-16 with a byte-order mark, in gzip or not. The mark is dropped and line ends are kept.
pub(crate) struct TextReader {
    file: Arc<File>,
    source: Box<dyn Read>,
    is_gzip: bool,
    /// Until the end.
    decoder: Option<Decoder>,
    bytes: Vec<u8>,
    block: String,
    line: usize,
}

impl TextReader {
    pub fn open(path: &Path) -> Result<Self> {
        let (file, mut magic) = (Arc::new(File::open(path)?), Vec::new());
        file.clone().take(8).read_to_end(&mut magic)?;
        if let Some((_, name)) = OTHER_PACKINGS.iter().find(|packing| magic.starts_with(packing.0)) {
            bail!(NotText(format!("it is a {name} file; give text or JSON Lines, plain or in gzip")));
        }
        let (is_gzip, whole) = (magic.starts_with(GZIP), Cursor::new(magic).chain(file.clone()));
        let source: Box<dyn Read> =
            if is_gzip { Box::new(MultiGzDecoder::new(whole)) } else { Box::new(whole) };
        let decoder = Some(UTF_8.new_decoder());
        Ok(Self { file, source, is_gzip, decoder, bytes: Vec::new(), block: String::new(), line: 1 })
    }

    /// The bytes of the file that have been read.
    pub fn position(&self) -> u64 {
        (&*self.file).stream_position().unwrap_or(0)
    }

    /// The next part of the text, which is never empty.
    pub fn next_block(&mut self) -> Result<Option<&str>> {
        let Some(decoder) = &mut self.decoder else { return Ok(None) };
        self.bytes.clear();
        let read = self.source.by_ref().take(BLOCK_BYTES as u64).read_to_end(&mut self.bytes);
        if let (Err(error), true) = (&read, self.is_gzip) {
            bail!("its gzip data is damaged or cut short ({error}); copy it again");
        }
        let is_last = read? < BLOCK_BYTES;
        self.block.clear();
        // Two bytes of UTF-16 make at most three, and a character may be left over from the block before.
        self.block.reserve(2 * self.bytes.len() + 16);
        let (result, _) = decoder.decode_to_string_without_replacement(&self.bytes, &mut self.block, is_last);

        let nul = self.block.find('\0');
        let good = &self.block.as_bytes()[..nul.unwrap_or(self.block.len())];
        self.line += good.iter().filter(|&&byte| byte == b'\n').count();
        let cause = match result {
            _ if nul.is_some() => "a NUL byte",
            DecoderResult::InputEmpty => "",
            _ if decoder.encoding() == UTF_8 => "invalid UTF-8",
            _ => "invalid UTF-16",
        };
        if !cause.is_empty() {
            bail!(NotText(format!("line {} holds {cause}; if this is text, save it as UTF-8", self.line)));
        }
        self.decoder.take_if(|_| is_last);
        Ok(Some(self.block.as_str()).filter(|block| !block.is_empty()))
    }
}

/// The whole text of a file that describes a model.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    read_text_within(path, LARGEST_TEXT)
}

/// `limit` is in bytes of text, and a whole number of MiB.
pub(crate) fn read_text_within(path: &Path, limit: usize) -> Result<String> {
    let text = || -> Result<String> {
        let (mut reader, mut text) = (TextReader::open(path)?, String::new());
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
        let marked = format!("\u{FEFF}{text}");
        let utf16 = |order: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(order).collect();
        [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), marked.into_bytes(), text.into()]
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
            (b"\x28\xB5\x2F\xFD", "it is a Zstandard file", true),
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

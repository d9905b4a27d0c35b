//! A prepared folder: both splits as shards of ids with their flags, the tokenizer, and a manifest.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::id_file::Width;
use super::tokens::LOSS_MASKED;
use super::{FlaggedTokens, Tokens, flags_file, id_file};
use crate::formats::version;
use crate::io::files;
use crate::tokenizer::files::TextFiles;

/// The manifest's file name. It is written last, so a folder that has it is complete.
pub(super) const MANIFEST: &str = "mila-tokens.json";
const SPLITS: [&str; 2] = ["train", "validation"];
/// The tokens in a full shard, as in llm.c's data sets.
pub(super) const SHARD_TOKENS: usize = 100_000_000;

#[derive(Serialize, Deserialize)]
struct Manifest {
    format_version: u32,
    /// The number of ids in each shard.
    train: Vec<usize>,
    validation: Vec<usize>,
    /// The checksum of each `.bin` and `.marks` file, by its name. Folders from mila 0.1.0 have none.
    #[serde(default)]
    crc32: BTreeMap<String, u32>,
    #[serde(flatten)]
    summary: DataSummary,
}

/// What reading the data showed. Its fields are keys of the manifest.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct DataSummary {
    pub has_chats: bool,
    /// Whether the documents are preference pairs: a chosen side, and then its rejected one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub holds_pairs: bool,
    /// Notes for the user, such as on skipped files. They are shown again when the cached tokens are used.
    pub notes: Vec<String>,
    /// The keys of records that played no part.
    #[serde(default)]
    pub unused_keys: Vec<String>,
}

fn shard_path(folder: &Path, split: usize, number: usize) -> PathBuf {
    folder.join(format!("{}-{number:05}.bin", SPLITS[split]))
}

/// The checksums of the shards in `folder`, of which each split has as many as `counts` says.
fn checksums(folder: &Path, counts: [usize; 2]) -> Result<BTreeMap<String, u32>> {
    let mut checksums = BTreeMap::new();
    for (split, count) in counts.into_iter().enumerate() {
        for ids in (0..count).map(|number| shard_path(Path::new(""), split, number)) {
            for name in [ids.with_extension(flags_file::EXTENSION), ids] {
                let checksum =
                    crc32(&folder.join(&name)).with_context(|| format!("can't read {}", name.display()))?;
                checksums.insert(name.display().to_string(), checksum);
            }
        }
    }
    Ok(checksums)
}

/// A file's CRC-32, which is enough to detect damage and is as fast as reading the file.
fn crc32(file: &Path) -> Result<u32> {
    let mut reader = BufReader::with_capacity(1 << 18, File::open(file)?);
    let mut hasher = crc32fast::Hasher::new();
    while !reader.fill_buf()?.is_empty() {
        hasher.update(reader.buffer());
        reader.consume(reader.buffer().len());
    }
    Ok(hasher.finalize())
}

pub(super) struct Shards {
    pub folder: PathBuf,
    pub splits: [Tokens; 2],
    pub summary: DataSummary,
}

impl Shards {
    pub fn open(folder: &Path) -> Result<Self> {
        let open = || -> Result<Self> {
            let manifest: serde_json::Value = files::read_json(&folder.join(MANIFEST))?;
            version::expect_known(&manifest, version::TOKENS)?;
            let Manifest { train, validation, crc32, summary, .. } = serde_json::from_value(manifest)?;
            let counts = [train.len(), validation.len()];
            let split = |split, counts: Vec<usize>| -> Result<Tokens> {
                let shard = |(number, count)| -> Result<Tokens> {
                    let path = shard_path(folder, split, number);
                    let ids = Tokens::open(&path)?;
                    let is_whole = ids.len() == count && ids.has_document_boundaries();
                    ensure!(
                        is_whole,
                        "{} or its .marks file is not as it was written; prepare it again",
                        path.display()
                    );
                    Ok(ids)
                };
                Ok(Tokens::concat(&counts.into_iter().enumerate().map(shard).collect::<Result<Vec<_>>>()?))
            };
            let splits = [split(0, train)?, split(1, validation)?];
            if !crc32.is_empty() {
                for (name, found) in checksums(folder, counts)? {
                    ensure!(
                        crc32.get(&name) == Some(&found),
                        "{name} does not match its checksum; prepare it again"
                    );
                }
            }
            Ok(Self { folder: folder.into(), splits, summary })
        };
        open().with_context(|| format!("can't read the prepared tokens in {}", folder.display()))
    }
}

/// A shard that is being written. The counts in its headers are 0 until it is closed.
struct Shard {
    ids: BufWriter<File>,
    flags: BufWriter<File>,
    count: usize,
    prompt_tokens: u32,
    /// The flags that do not fill a byte yet.
    partial: u8,
}

impl Shard {
    fn create(path: &Path, width: Width) -> Result<Self> {
        let start = |path: &Path, header: Vec<u8>| -> Result<_> {
            let mut file = BufWriter::with_capacity(1 << 18, File::create_new(path)?);
            file.write_all(&header)?;
            Ok(file)
        };
        let ids = start(path, id_file::header(width, 0))?;
        let flags = start(&path.with_extension(flags_file::EXTENSION), flags_file::header(0, false))?;
        Ok(Self { ids, flags, count: 0, prompt_tokens: 0, partial: 0 })
    }

    fn write(&mut self, ids: &[u32], flags: &[u8], width: Width) -> Result<()> {
        let bytes: Vec<u8> = match width {
            Width::U16 => ids.iter().flat_map(|&id| (id as u16).to_le_bytes()).collect(),
            Width::U32 => ids.iter().flat_map(|id| id.to_le_bytes()).collect(),
        };
        self.ids.write_all(&bytes)?;
        for &flag in flags {
            self.partial |= flag << (self.count % 4 * 2);
            self.prompt_tokens += u32::from(flag & LOSS_MASKED != 0);
            self.count += 1;
            if self.count.is_multiple_of(4) {
                self.flags.write_all(&[std::mem::take(&mut self.partial)])?;
            }
        }
        Ok(())
    }

    fn close(mut self, width: Width, holds_examples: bool) -> Result<usize> {
        if !self.count.is_multiple_of(4) {
            self.flags.write_all(&[self.partial])?;
        }
        let headers = [
            flags_file::header(self.prompt_tokens, holds_examples),
            id_file::header(width, self.count as i32),
        ];
        for (mut file, header) in [self.flags, self.ids].into_iter().zip(headers) {
            file.rewind()?;
            file.write_all(&header)?;
            file.flush()?;
            file.get_ref().sync_all()?;
        }
        Ok(self.count)
    }
}

/// Writes the shards and the manifest of a prepared folder.
pub(super) struct Writer<'a> {
    folder: &'a Path,
    width: Width,
    shard_tokens: usize,
    holds_examples: bool,
    open: [Option<Shard>; 2],
    counts: [Vec<usize>; 2],
}

impl<'a> Writer<'a> {
    /// `folder` must be empty. `largest` is the largest id, which decides between 16 and 32 bits.
    pub fn new(folder: &'a Path, largest: u32, shard_tokens: usize, holds_examples: bool) -> Self {
        let width = if largest > u16::MAX.into() { Width::U32 } else { Width::U16 };
        Self { folder, width, shard_tokens, holds_examples, open: [None, None], counts: Default::default() }
    }

    fn failed(&self) -> String {
        format!("can't write tokens to {}", self.folder.display())
    }

    pub fn write(&mut self, split: usize, tokens: &FlaggedTokens) -> Result<()> {
        let mut done = 0;
        let width = self.width;
        let mut write = || -> Result<()> {
            while done < tokens.ids.len() {
                let path = shard_path(self.folder, split, self.counts[split].len());
                let mut shard = match self.open[split].take() {
                    Some(shard) => shard,
                    None => Shard::create(&path, width)?,
                };
                let part = done..tokens.ids.len().min(done + self.shard_tokens - shard.count);
                done = part.end;
                shard.write(&tokens.ids[part.clone()], &tokens.flags[part], width)?;
                if shard.count == self.shard_tokens {
                    self.counts[split].push(shard.close(width, self.holds_examples)?);
                } else {
                    self.open[split] = Some(shard);
                }
            }
            Ok(())
        };
        write().with_context(|| self.failed())
    }

    pub fn finish(mut self, text: &TextFiles, summary: DataSummary) -> Result<()> {
        for (split, shard) in std::mem::take(&mut self.open).into_iter().enumerate() {
            let count = shard
                .map(|shard| shard.close(self.width, self.holds_examples))
                .transpose()
                .with_context(|| self.failed())?;
            self.counts[split].extend(count);
        }
        text.write(self.folder)?;
        let [train, validation] = self.counts;
        let crc32 = checksums(self.folder, [train.len(), validation.len()])?;
        let manifest = Manifest { format_version: version::TOKENS, train, validation, crc32, summary };
        files::write_json(&self.folder.join(MANIFEST), &manifest)
    }
}

//! TensorBoard's event files: checksummed records, each of which is one `Event` message of protocol buffers.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use crc::{CRC_32_ISCSI, Crc};

use super::run::{Figure, News};
use crate::store::folder::METRICS;

const FOLDER: &str = "tensorboard";
const NAME: [&str; 2] = ["events.out.tfevents.", ".mila"];
static CHECKSUM: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

/// A message's bytes. Each method appends the field of that number.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.raw(&[value as u8])
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    fn integer(self, field: u64, value: u64) -> Self {
        self.varint(field << 3).varint(value)
    }

    fn double(self, field: u64, value: f64) -> Self {
        self.varint(field << 3 | 1).raw(&value.to_le_bytes())
    }

    fn float(self, field: u64, value: f32) -> Self {
        self.varint(field << 3 | 5).raw(&value.to_le_bytes())
    }

    /// Text, or a message within this one.
    fn bytes(self, field: u64, bytes: impl AsRef<[u8]>) -> Self {
        self.varint(field << 3 | 2).varint(bytes.as_ref().len() as u64).raw(bytes.as_ref())
    }
}

/// A `Summary.Value` with a `simple_value`.
fn scalar(&(figure, value): &(Figure, f64)) -> Message {
    let tag = match figure {
        Figure::Loss => "loss/train",
        Figure::Validation => "loss/validation",
        Figure::Rate => "optimizer/lr",
        Figure::GradNorm => "optimizer/grad_norm",
        Figure::Speed => "speed/tokens_per_s",
        Figure::Balance => "experts/balance_loss",
        Figure::RouterZ => "experts/z_loss",
        Figure::Busiest => "experts/busiest_load",
    };
    Message::default().bytes(1, tag).float(2, value as f32)
}

/// One with a `tensor` of one string, and `metadata` for the text plugin. That reads Markdown, so it is indented as code.
fn text(tag: &str, text: &str) -> Message {
    const STRING: u64 = 7;
    let code: String = text.split(['\n', '\r']).map(|line| format!("    {line}\n")).collect();
    let tensor = Message::default().integer(1, STRING).bytes(2, []).bytes(8, code);
    let metadata = Message::default().bytes(1, Message::default().bytes(1, "text").0);
    Message::default().bytes(1, tag).bytes(8, tensor.0).bytes(9, metadata.0)
}

fn seconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

pub(super) struct Events {
    path: PathBuf,
    file: BufWriter<File>,
    /// When the run began, in Unix time.
    origin: f64,
}

impl Events {
    /// Starts a file in place of any earlier one of ours, whose last steps a resumed run may have dropped.
    pub fn create(run: &Path) -> Result<Self> {
        let (folder, now) = (run.join(FOLDER), SystemTime::now());
        let path = folder.join(format!("{}{:.6}{}", NAME[0], seconds(now), NAME[1]));
        let create = || {
            fs::create_dir_all(&folder)?;
            for entry in folder.read_dir()? {
                let entry = entry?;
                if entry
                    .file_name()
                    .to_str()
                    .is_some_and(|name| name.starts_with(NAME[0]) && name.ends_with(NAME[1]))
                {
                    fs::remove_file(entry.path())?;
                }
            }
            File::create(&path)
        };
        let file = BufWriter::new(create().with_context(|| format!("can't write in {}", folder.display()))?);
        let origin = seconds(run.join(METRICS).metadata().and_then(|log| log.created()).unwrap_or(now));
        let mut events = Self { path, file, origin };
        events.record(Message::default().double(1, origin).bytes(3, "brain.Event:2"))?;
        Ok(events)
    }

    pub fn add(&mut self, news: News<'_>) -> Result<()> {
        let (step, elapsed_s, values): (_, _, Vec<_>) = match news {
            News::Step(step, elapsed_s, figures) => (step, elapsed_s, figures.iter().map(scalar).collect()),
            News::Samples(samples, elapsed_s) => {
                let texts = samples.iter().enumerate().map(|(index, sample)| {
                    text(&format!("samples/{index}"), &format!("{}{}", sample.prompt, sample.text))
                });
                (samples[0].step, elapsed_s, texts.collect())
            }
        };
        let summary = values.into_iter().fold(Message::default(), |summary, value| summary.bytes(1, value.0));
        self.record(
            Message::default().double(1, self.origin + elapsed_s).integer(2, step).bytes(5, summary.0),
        )
    }

    /// The length and then the message, each followed by its masked checksum.
    fn record(&mut self, Message(event): Message) -> Result<()> {
        for part in [&(event.len() as u64).to_le_bytes()[..], &event] {
            let masked = CHECKSUM.checksum(part).rotate_right(15).wrapping_add(0xa282_ead8);
            let written = self.file.write_all(part).and_then(|()| self.file.write_all(&masked.to_le_bytes()));
            written.with_context(|| format!("can't write {}", self.path.display()))?;
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        self.file.flush().with_context(|| format!("can't write {}", self.path.display()))
    }
}

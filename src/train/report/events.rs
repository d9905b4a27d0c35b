//! TensorBoard's event files: checksummed records, each of which is one `Event` message of protocol buffers.

use std::fs::{self, File, TryLockError};
use std::io::{BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use crc::{CRC_32_ISCSI, Crc};

use super::run::{Entry, Metric};
use crate::formats::folder::METRICS;
use crate::io::files;
use crate::train::metrics::VALIDATION_PREFIX;

const FOLDER: &str = "tensorboard";
const NAME: [&str; 2] = ["events.out.tfevents.", ".mila"];
/// Fields of an `Event`.
const STEP: u8 = 2;
const SESSION_LOG: u8 = 7;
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
fn scalar(metric: &Metric, value: f64) -> Message {
    let tag = match metric {
        Metric::Loss => "loss/train",
        Metric::ValLoss => "loss/validation",
        Metric::LearningRate => "optimizer/lr",
        Metric::GradNorm => "optimizer/grad_norm",
        Metric::Speed => "speed/tokens_per_s",
        Metric::Balance => "experts/balance_loss",
        Metric::RouterZ => "experts/z_loss",
        Metric::Busiest => "experts/busiest_load",
        Metric::Named(key) => &match key.strip_prefix(VALIDATION_PREFIX) {
            Some(name) => format!("{name}/validation"),
            None => format!("{key}/train"),
        },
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

/// The event in the record that `reader` is at, if that is whole.
fn read_record(reader: &mut impl Read) -> Option<Vec<u8>> {
    let mut read_part = |length: u64| {
        let mut part = Vec::new();
        reader.by_ref().take(length.checked_add(4)?).read_to_end(&mut part).ok()?;
        let checksum = part.split_off(part.len().checked_sub(4)?);
        (part.len() as u64 == length && checksum == masked_checksum(&part)).then_some(part)
    };
    let length = u64::from_le_bytes(read_part(8)?.try_into().ok()?);
    read_part(length)
}

fn masked_checksum(bytes: &[u8]) -> [u8; 4] {
    CHECKSUM.checksum(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// The step of one of our events, which follows its time, and the number of the field after that.
fn step_of(event: &[u8]) -> Option<(u64, u8)> {
    let rest = event.get(9..)?.strip_prefix(&[STEP << 3])?;
    let (digits, after) = rest.split_at(rest.iter().position(|&byte| byte < 0x80)? + 1);
    let step = digits.iter().rev().fold(0, |step, &digit| step << 7 | u64::from(digit & 0x7f));
    Some((step, after.first()? >> 3))
}

/// The name of the event file that mila has written for `run`, among those of other programs.
fn own_file(run: &Path) -> Option<String> {
    let names = files::names_in(&run.join(FOLDER)).ok()?;
    names.into_iter().filter(|name| name.starts_with(NAME[0]) && name.ends_with(NAME[1])).max()
}

/// A run's one event file. It only grows: a reader that follows it stops for good if it is replaced.
pub(super) struct Events {
    path: PathBuf,
    file: BufWriter<File>,
    /// When the run began, in Unix time.
    origin: f64,
    /// The file has the steps before this one already.
    first_new: u64,
}

impl Drop for Events {
    fn drop(&mut self) {
        // Closing is not enough: a child process that another thread is starting holds a copy of the handle.
        let _ = self.file.flush().and_then(|()| self.file.get_ref().unlock());
    }
}

impl Events {
    pub fn exist(run: &Path) -> bool {
        own_file(run).is_some()
    }

    /// Opens the file of `run`, or starts it. There is nothing to open while the run itself keeps it up to date.
    pub fn open(run: &Path) -> Result<Option<Self>> {
        let folder = run.join(FOLDER);
        let now = SystemTime::now();
        let failed = || format!("can't write in {}", folder.display());
        fs::create_dir_all(&folder).with_context(failed)?;
        let path = folder
            .join(own_file(run).unwrap_or_else(|| format!("{}{:.6}{}", NAME[0], seconds(now), NAME[1])));
        let file = File::options().read(true).append(true).create(true).open(&path).with_context(failed)?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Ok(None);
        }

        let mut reader = BufReader::new(&file);
        let mut whole_bytes = 0;
        let mut first_new = 0;
        while let Some(event) = read_record(&mut reader) {
            whole_bytes += event.len() as u64 + 16;
            if let Some((step, field)) = step_of(&event) {
                first_new = if field == SESSION_LOG { step } else { step + 1 };
            }
        }
        let is_torn = whole_bytes < file.metadata()?.len();
        file.set_len(whole_bytes).with_context(failed)?;
        let origin = seconds(run.join(METRICS).metadata().and_then(|log| log.created()).unwrap_or(now));
        let mut events = Self { path, file: BufWriter::new(file), origin, first_new };
        if whole_bytes == 0 {
            events.record(Message::default().double(1, origin).bytes(3, "brain.Event:2"))?;
        } else if is_torn {
            // The torn record may have been a sample of the last step.
            events.rewind(first_new.saturating_sub(2))?;
        }
        Ok(Some(events))
    }

    /// Has readers forget the steps after `step`, which a resumed run writes again.
    pub fn rewind(&mut self, step: u64) -> Result<()> {
        const START: u64 = 1;
        if self.first_new <= step + 1 {
            return Ok(());
        }
        self.first_new = step + 1;
        // TensorBoard takes the first start of a session that it sees for that of the run, and forgets nothing.
        for _ in 0..2 {
            let event =
                Message::default().double(1, seconds(SystemTime::now())).integer(STEP.into(), step + 1);
            self.record(event.bytes(SESSION_LOG.into(), Message::default().integer(1, START).0))?;
        }
        Ok(())
    }

    pub fn add(&mut self, entry: Entry<'_>) -> Result<()> {
        let (step, elapsed_s, values): (_, _, Vec<_>) = match entry {
            Entry::Step(step, elapsed_s, metrics) => {
                (step, elapsed_s, metrics.iter().map(|(metric, value)| scalar(metric, *value)).collect())
            }
            Entry::Samples(samples, elapsed_s) => {
                let texts = samples.iter().enumerate().map(|(index, sample)| {
                    text(&format!("samples/{index}"), &format!("{}{}", sample.prompt, sample.text))
                });
                (samples[0].step, elapsed_s, texts.collect())
            }
        };
        if step < self.first_new {
            return Ok(());
        }
        let summary = values.into_iter().fold(Message::default(), |summary, value| summary.bytes(1, value.0));
        self.record(
            Message::default()
                .double(1, self.origin + elapsed_s)
                .integer(STEP.into(), step)
                .bytes(5, summary.0),
        )
    }

    /// The length and then the message, each followed by its masked checksum.
    fn record(&mut self, Message(event): Message) -> Result<()> {
        for part in [&(event.len() as u64).to_le_bytes()[..], &event] {
            let written =
                self.file.write_all(part).and_then(|()| self.file.write_all(&masked_checksum(part)));
            written.with_context(|| format!("can't write {}", self.path.display()))?;
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        self.file.flush().with_context(|| format!("can't write {}", self.path.display()))
    }
}

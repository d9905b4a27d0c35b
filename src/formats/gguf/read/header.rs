//! The metadata and the list of tensors, in versions 2 and 3. Every count is checked before it sizes anything.

use std::collections::HashSet;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use mila_core::Shape;
use serde_json::{Map, Value};

use super::AGAIN;
use super::blocks::Kind;
use crate::formats::gguf::{ALIGNMENT, MAGIC};

// The largest tokenizers take a tenth of the first limit and a quarter of the second.
const MOST_BYTES: u64 = 256 << 20;
const MOST_VALUES: u64 = 1 << 22;
const MOST_TENSORS: u64 = 1 << 16;
const MOST_AXES: u32 = 4;

const STRING: u32 = 8;
const LIST: u32 = 9;

/// A tensor, as the file lists it.
#[derive(Debug)]
pub(super) struct Entry {
    pub name: String,
    pub shape: Shape,
    pub kind: Kind,
    /// Where its bytes are in the file.
    pub offset: u64,
    pub bytes: usize,
}

#[derive(Debug)]
pub(super) struct Header {
    /// An object. A float that is not finite is null.
    pub metadata: Value,
    pub tensors: Vec<Entry>,
}

struct Cursor<R> {
    from: R,
    at: u64,
    /// The size of the file.
    len: u64,
    /// How many more values the metadata may have.
    values_left: u64,
}

impl<R: Read> Cursor<R> {
    /// Refuses a claim that this many more bytes of header follow, unless they can.
    fn expect(&self, bytes: u64) -> Result<()> {
        let end = self.at.saturating_add(bytes);
        ensure!(
            end <= self.len,
            "its header runs past its {} bytes, so it is cut or damaged; {AGAIN}",
            self.len
        );
        ensure!(end <= MOST_BYTES, "its header is over the limit of 256 MiB, so it is damaged; {AGAIN}");
        Ok(())
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.expect(bytes.len() as u64)?;
        self.at += bytes.len() as u64;
        Ok(self.from.read_exact(bytes)?)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn text(&mut self) -> Result<String> {
        let len = self.u64()?;
        self.expect(len)?;
        let mut bytes = vec![0; len as usize];
        self.fill(&mut bytes)?;
        String::from_utf8(bytes)
            .ok()
            .with_context(|| format!("a text is not UTF-8, so the file is damaged; {AGAIN}"))
    }

    /// A count of values that follow.
    fn count(&mut self) -> Result<u64> {
        let count = self.u64()?;
        self.expect(count)?;
        self.values_left = (self.values_left.checked_sub(count)).with_context(|| {
            format!("its metadata is over the limit of {MOST_VALUES} values, so it is damaged; {AGAIN}")
        })?;
        Ok(count)
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => decimal(f32::from_le_bytes(self.bytes()?)).into(),
            7 => (self.bytes()? != [0]).into(),
            STRING => self.text()?.into(),
            LIST => {
                let kind = self.u32()?;
                ensure!(kind != LIST, "it is a list of lists, which llama.cpp does not read either");
                (0..self.count()?).map(|_| self.value(kind)).collect::<Result<_>>()?
            }
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => bail!("GGUF has no value of type {kind}, so the file is damaged; {AGAIN}"),
        })
    }

    /// A tensor, whose offset still counts from the start of the data.
    fn entry(&mut self, name: &str) -> Result<Entry> {
        let axes = self.u32()?;
        ensure!((1..=MOST_AXES).contains(&axes), "it has {axes} axes, so the file is damaged; {AGAIN}");
        let mut sizes = (0..axes).map(|_| self.u64()).collect::<Result<Vec<_>>>()?;
        // The innermost size comes first.
        sizes.reverse();
        let kind = Kind::numbered(self.u32()?)?;
        let offset = self.u64()?;
        let values = sizes.iter().try_fold(1u64, |product, &size| product.checked_mul(size));
        let values = values.filter(|values| {
            (1..1 << 48).contains(values) && sizes[sizes.len() - 1].is_multiple_of(kind.values as u64)
        });
        let values = values.with_context(|| {
            format!("no {} tensor is {sizes:?}, so the file is damaged; {AGAIN}", kind.name)
        })?;
        let shape = Shape::try_from(&Vec::from_iter(sizes.iter().map(|&size| size as usize))[..])?;
        Ok(Entry {
            name: name.into(),
            shape,
            kind,
            offset,
            bytes: values as usize / kind.values * kind.bytes,
        })
    }
}

/// The shortest decimal that rounds to `float`, which is what a config said before it was stored as f32.
pub(super) fn decimal(float: f32) -> f64 {
    float.to_string().parse().unwrap_or(f64::NAN)
}

/// A name from the file, short enough for an error message.
fn shown(name: &str) -> String {
    name.chars().take(80).flat_map(char::escape_debug).collect()
}

impl Header {
    /// Reads the header of a file of `len` bytes, and checks that the file holds each tensor once.
    pub fn read(from: impl Read, len: u64) -> Result<Self> {
        let mut cursor = Cursor { from, at: 0, len, values_left: MOST_VALUES };
        let start = cursor.bytes()?;
        ensure!(
            &start != b"vers",
            "it is a Git LFS pointer, not the weights; run `git lfs pull` in its repository"
        );
        ensure!(&start == MAGIC, "it does not start as a GGUF file does; {AGAIN}");
        let version = cursor.u32()?;
        ensure!(
            !matches!(version.swap_bytes(), 2 | 3),
            "it is big-endian; take the usual, little-endian file"
        );
        ensure!(matches!(version, 2 | 3), "it is of GGUF version {version}, and mila reads 2 and 3");
        let tensor_count = cursor.u64()?;
        ensure!(
            tensor_count <= MOST_TENSORS,
            "it lists {tensor_count} tensors, over the limit of {MOST_TENSORS}, so it is damaged; {AGAIN}"
        );

        let mut metadata = Map::new();
        for _ in 0..cursor.count()? {
            let key = cursor.text()?;
            let value = cursor
                .u32()
                .and_then(|kind| cursor.value(kind))
                .with_context(|| format!("at `{}`", shown(&key)))?;
            ensure!(
                !metadata.contains_key(&key),
                "it has `{}` twice, so it is damaged; {AGAIN}",
                shown(&key)
            );
            metadata.insert(key, value);
        }
        let mut tensors = Vec::new();
        let mut names = HashSet::new();
        for _ in 0..tensor_count {
            let name = cursor.text()?;
            tensors.push(cursor.entry(&name).with_context(|| format!("at the tensor `{}`", shown(&name)))?);
            let is_plain = name.len() <= 80 && name.bytes().all(|byte| byte.is_ascii_graphic());
            ensure!(
                is_plain && !names.contains(&name),
                "a tensor's name, `{}`, is damaged; {AGAIN}",
                shown(&name)
            );
            names.insert(name);
        }
        let mut header = Self { metadata: metadata.into(), tensors };
        header.place_tensors(cursor.at, len)?;
        Ok(header)
    }

    /// Makes the offsets count from the start of the file. As llama.cpp requires, each tensor follows the last.
    fn place_tensors(&mut self, header_bytes: u64, len: u64) -> Result<()> {
        let alignment = self.metadata.get("general.alignment").map_or(Some(ALIGNMENT as u64), Value::as_u64);
        let alignment = (alignment.filter(|alignment| alignment.is_power_of_two() && *alignment <= 1 << 30))
            .with_context(|| format!("`general.alignment` is no power of two, so it is damaged; {AGAIN}"))?;
        let start = header_bytes.next_multiple_of(alignment);
        let mut next = 0;
        for Entry { name, offset, bytes, .. } in &mut self.tensors {
            ensure!(
                *offset == next,
                "`{name}` does not follow the tensor before it, so the file is damaged; {AGAIN}"
            );
            *offset += start;
            ensure!(
                *offset + *bytes as u64 <= len,
                "its {len} bytes end within `{name}`, as after a cut download; {AGAIN}"
            );
            next += (*bytes as u64).next_multiple_of(alignment);
        }
        Ok(())
    }
}

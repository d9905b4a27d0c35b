//! The file's layout, in version 3: typed metadata, a list of tensors, and then their data. All is little-endian.

use std::io::{self, Write};

use mila_core::Shape;
use serde_json::Value;

use super::encoding::Encoding;
use crate::formats::gguf::{ALIGNMENT, MAGIC};

const VERSION: u32 = 3;

/// What metadata can hold.
pub(super) trait Field {
    /// The number that tells a reader its type.
    const TYPE: u32;
    fn append(&self, out: &mut Vec<u8>);
}

macro_rules! numbers {
    ($($number:ty = $type:literal),*) => {$(
        impl Field for $number {
            const TYPE: u32 = $type;
            fn append(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}

numbers!(u32 = 4, i32 = 5, f32 = 6, u64 = 10);

impl Field for bool {
    const TYPE: u32 = 7;
    fn append(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
}

impl Field for &str {
    const TYPE: u32 = 8;
    fn append(&self, out: &mut Vec<u8>) {
        (self.len() as u64).append(out);
        out.extend(self.as_bytes());
    }
}

impl<T: Field> Field for Vec<T> {
    const TYPE: u32 = 9;
    fn append(&self, out: &mut Vec<u8>) {
        T::TYPE.append(out);
        (self.len() as u64).append(out);
        for item in self {
            item.append(out);
        }
    }
}

/// Keys and their values, as the file has them.
#[derive(Default)]
pub(super) struct Metadata {
    count: u64,
    bytes: Vec<u8>,
}

impl Metadata {
    pub fn put<T: Field>(&mut self, key: &str, value: T) {
        self.count += 1;
        key.append(&mut self.bytes);
        T::TYPE.append(&mut self.bytes);
        value.append(&mut self.bytes);
    }

    /// A whole number becomes u32, or i32 within a list, and any other f32. Null is left out.
    pub fn put_json(&mut self, key: &str, value: &Value) {
        match value {
            Value::Bool(flag) => self.put(key, *flag),
            Value::String(text) => self.put(key, text.as_str()),
            Value::Number(number) => match number.as_u64() {
                Some(whole) => self.put(key, whole as u32),
                None => self.put(key, number.as_f64().unwrap_or_default() as f32),
            },
            Value::Array(items) if items.iter().all(Value::is_boolean) => {
                self.put(key, Vec::from_iter(items.iter().map(|item| item == true)));
            }
            Value::Array(items) => {
                self.put(
                    key,
                    Vec::from_iter(items.iter().map(|item| item.as_i64().unwrap_or_default() as i32)),
                );
            }
            Value::Null | Value::Object(_) => {}
        }
    }
}

/// A tensor, as the file lists it.
#[derive(Clone)]
pub(super) struct Entry {
    pub name: String,
    pub shape: Shape,
    pub encoding: Encoding,
}

impl Entry {
    pub fn bytes(&self) -> usize {
        self.encoding.bytes(self.shape.elements())
    }
}

/// Writes all that comes before the data. The data must follow in the order of `entries`, each with its [`pad`].
pub(super) fn write_header(out: &mut dyn Write, metadata: &Metadata, entries: &[&Entry]) -> io::Result<()> {
    let mut header = MAGIC.to_vec();
    let mut offset = 0;
    VERSION.append(&mut header);
    (entries.len() as u64).append(&mut header);
    metadata.count.append(&mut header);
    header.extend(&metadata.bytes);
    for entry in entries {
        entry.name.as_str().append(&mut header);
        (entry.shape.len() as u32).append(&mut header);
        // The innermost size comes first.
        for &size in entry.shape.iter().rev() {
            (size as u64).append(&mut header);
        }
        entry.encoding.tensor_type().append(&mut header);
        (offset as u64).append(&mut header);
        offset += entry.bytes().next_multiple_of(ALIGNMENT);
    }
    out.write_all(&header)?;
    pad(out, header.len())
}

/// Writes the zeros that align the file again after `bytes` bytes.
pub(super) fn pad(out: &mut dyn Write, bytes: usize) -> io::Result<()> {
    out.write_all(&[0; ALIGNMENT][..bytes.next_multiple_of(ALIGNMENT) - bytes])
}

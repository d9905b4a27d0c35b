//! A GGUF reader that shares nothing with the writer.

use std::collections::BTreeMap;

use mila::{bf16, f16};
use serde_json::{Value, json};

pub struct File {
    pub metadata: Value,
    pub tensors: BTreeMap<String, Stored>,
}

pub struct Stored {
    /// The dimensions, innermost first.
    pub sizes: Vec<usize>,
    pub kind: &'static str,
    pub bytes: Vec<u8>,
}

/// Each type's number, name, values in a block and bytes in a block.
const TYPES: [(usize, &str, usize, usize); 5] =
    [(0, "F32", 1, 4), (1, "F16", 1, 2), (2, "Q4_0", 32, 18), (8, "Q8_0", 32, 34), (30, "BF16", 1, 2)];

struct Cursor<'a>(&'a [u8]);

impl Cursor<'_> {
    fn take(&mut self, bytes: usize) -> &[u8] {
        self.0.split_off(..bytes).unwrap()
    }

    fn number(&mut self, bytes: usize) -> usize {
        self.take(bytes).iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte))
    }

    fn text(&mut self) -> String {
        let length = self.number(8);
        String::from_utf8(self.take(length).into()).unwrap()
    }

    /// A whole number, a real and a flag are told apart by their JSON types. Only lists hold signed numbers.
    fn value(&mut self, kind: usize, in_list: bool) -> Value {
        match (kind, in_list) {
            (4, _) | (5, true) => json!(self.number(4)),
            (6, _) => json!(f32::from_bits(self.number(4) as u32)),
            (7, _) => json!(self.number(1) == 1),
            (8, _) => json!(self.text()),
            (9, false) => {
                let kind = self.number(4);
                let length = self.number(8);
                (0..length).map(|_| self.value(kind, true)).collect()
            }
            _ => panic!("llama.cpp expects no value of type {kind} here"),
        }
    }
}

/// A tensor's name, sizes, type and offset.
type Entry = (String, Vec<usize>, usize, usize);

/// The metadata, the tensors, and where their data starts.
fn header(bytes: &[u8]) -> (Value, Vec<Entry>, usize) {
    let mut at = Cursor(bytes);
    let mut metadata = json!({});
    assert_eq!(at.take(8), b"GGUF\x03\0\0\0");
    let count = at.number(8);
    let keys = at.number(8);
    for _ in 0..keys {
        let key = at.text();
        let kind = at.number(4);
        assert!(metadata.get(&key).is_none(), "{key}");
        metadata[key] = at.value(kind, false);
    }
    let mut entry = |_| {
        let name = at.text();
        let rank = at.number(4);
        (name, Vec::from_iter((0..rank).map(|_| at.number(8))), at.number(4), at.number(8))
    };
    let entries = Vec::from_iter((0..count).map(&mut entry));
    (metadata, entries, (bytes.len() - at.0.len()).next_multiple_of(32))
}

impl File {
    /// The bytes before the first tensor's data.
    pub fn header_bytes(bytes: &[u8]) -> usize {
        header(bytes).2
    }

    pub fn parse(bytes: &[u8]) -> Self {
        let (metadata, entries, start) = header(bytes);
        let data = &bytes[start..];
        let mut tensors = BTreeMap::new();
        let mut end = 0;
        for (name, sizes, number, offset) in entries {
            let (_, kind, block, block_bytes) = *TYPES.iter().find(|row| row.0 == number).unwrap();
            // llama.cpp allows neither a block across rows nor a gap between tensors.
            assert_eq!((sizes[0] % block, offset), (0, end), "{name}");
            let bytes = data[offset..][..sizes.iter().product::<usize>() / block * block_bytes].to_vec();
            end += bytes.len().next_multiple_of(32);
            assert!(tensors.insert(name, Stored { sizes, kind, bytes }).is_none());
        }
        assert_eq!(end, data.len());
        Self { metadata, tensors }
    }
}

impl Stored {
    pub fn values(&self) -> Vec<f32> {
        let half = |bytes: &[u8]| f16::from_le_bytes([bytes[0], bytes[1]]).to_f32();
        let block = |bytes: &[u8]| match self.kind {
            "F32" => vec![f32::from_le_bytes(bytes.try_into().unwrap())],
            "F16" => vec![half(bytes)],
            "BF16" => vec![bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32()],
            "Q8_0" => bytes[2..].iter().map(|&code| half(bytes) * f32::from(code as i8)).collect(),
            _ => (0..32)
                .map(|i| half(bytes) * (f32::from(bytes[2 + i % 16] >> (i / 16 * 4) & 15) - 8.0))
                .collect(),
        };
        self.bytes.chunks(TYPES.iter().find(|row| row.1 == self.kind).unwrap().3).flat_map(block).collect()
    }
}

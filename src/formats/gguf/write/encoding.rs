//! How GGUF stores numbers: as floats, or in blocks of 32 integers that share an f16 scale.

use anyhow::{Result, bail, ensure};
use mila_core::quantize::{Blocks, Codes, Format};
use mila_core::{DType, bf16, f16};
use mila_nn::Source;

/// The values in a block. No block spans two rows.
pub(super) const BLOCK: usize = 32;
/// The blocks of Q4_0 and of Q8_0.
pub(super) const PLAIN_BLOCKS: Blocks = Blocks { size: BLOCK, has_offsets: false, is_half: true };

/// The `ggml_type`s that mila writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Encoding {
    F32,
    F16,
    BF16,
    Q8_0,
    Q4_0,
}

impl Encoding {
    pub fn of(format: Format) -> Result<Self> {
        Ok(match format {
            Format::Float(DType::F32) => Self::F32,
            Format::Float(DType::F16) => Self::F16,
            Format::Float(DType::BF16) => Self::BF16,
            Format::INT8 => Self::Q8_0,
            Format::INT4 => Self::Q4_0,
            _ => bail!("GGUF has no such {format} weights; use f32, f16, bf16, int8 or int4"),
        })
    }

    /// The encoding that holds the values of `source` as they are. Integers that neither kind of block holds take floats.
    pub fn like(source: &dyn Source) -> Self {
        match source.code_layout() {
            Some(_) => {
                [Self::Q4_0, Self::Q8_0].into_iter().find(|blocks| blocks.holds(source)).unwrap_or(Self::F32)
            }
            None => Self::of(source.dtype().into()).unwrap_or(Self::F32),
        }
    }

    /// Whether `source` has codes and scales that this encoding takes as they are.
    pub fn holds(self, source: &dyn Source) -> bool {
        let layout = source.code_layout().filter(|layout| layout.blocks == Some(PLAIN_BLOCKS));
        layout.is_some_and(|layout| self == Self::Q8_0 || (self == Self::Q4_0 && layout.bits <= 4))
    }

    /// Writes a row of codes that it [`holds`](Self::holds).
    pub fn append_codes(self, codes: &Codes, row: usize, out: &mut Vec<u8>) {
        for (block, &scale) in codes.floats(row).iter().enumerate() {
            append_scale(scale, out);
            let own: [i8; BLOCK] =
                std::array::from_fn(|at| codes.layout.code(codes.row(row).0, block * BLOCK + at));
            if self == Self::Q8_0 {
                out.extend(own.map(|code| code as u8));
            } else {
                append_nibbles(own.map(|code| (code + 8) as u8), out);
            }
        }
    }

    pub fn has_blocks(self) -> bool {
        matches!(self, Self::Q8_0 | Self::Q4_0)
    }

    /// Its `ggml_type` number, which the list of tensors stores.
    pub fn tensor_type(self) -> u32 {
        match self {
            Self::F32 => 0,
            Self::F16 => 1,
            Self::BF16 => 30,
            Self::Q8_0 => 8,
            Self::Q4_0 => 2,
        }
    }

    /// Its number in `general.file_type`.
    pub fn file_type(self) -> u32 {
        match self {
            Self::BF16 => 32,
            Self::Q8_0 => 7,
            same => same.tensor_type(),
        }
    }

    pub fn bytes(self, values: usize) -> usize {
        match self {
            Self::F32 => 4 * values,
            Self::F16 | Self::BF16 => 2 * values,
            Self::Q8_0 => values / BLOCK * (2 + BLOCK),
            Self::Q4_0 => values / BLOCK * (2 + BLOCK / 2),
        }
    }

    /// The largest magnitude that stays finite. In a block, that is a matter of its scale.
    fn largest(self) -> f32 {
        match self {
            Self::F32 => f32::MAX,
            Self::F16 => f16::MAX.to_f32(),
            Self::BF16 => bf16::MAX.to_f32(),
            Self::Q8_0 => 127.0 * f16::MAX.to_f32(),
            Self::Q4_0 => 8.0 * f16::MAX.to_f32(),
        }
    }

    pub fn append(self, row: &[f32], out: &mut Vec<u8>) -> Result<()> {
        let largest = self.largest();
        if let Some(value) = row.iter().find(|value| value.is_nan() || value.abs() > largest) {
            ensure!(value.is_finite(), "it holds {value}; export an earlier checkpoint");
            bail!("it holds {value}, which is too large for {self:?}; use `--weights f32`");
        }
        let blocks = row.as_chunks::<BLOCK>().0;
        match self {
            Self::F32 => out.extend(row.iter().flat_map(|value| value.to_le_bytes())),
            Self::F16 => out.extend(row.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes())),
            Self::BF16 => out.extend(row.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes())),
            Self::Q8_0 => {
                for block in blocks {
                    q8_0(block, out);
                }
            }
            Self::Q4_0 => {
                for block in blocks {
                    q4_0(block, out);
                }
            }
        }
        Ok(())
    }
}

/// The first value of the largest magnitude, with its sign.
fn extreme(block: &[f32; BLOCK]) -> f32 {
    block.iter().fold(0.0, |most, &value| if value.abs() > most.abs() { value } else { most })
}

/// Writes a block's scale, and returns the inverse, by which its values are quantized.
fn append_scale(scale: f32, out: &mut Vec<u8>) -> f32 {
    out.extend(f16::from_f32(scale).to_le_bytes());
    if scale.is_normal() { scale.recip() } else { 0.0 }
}

/// A value is the scale times a signed byte.
fn q8_0(block: &[f32; BLOCK], out: &mut Vec<u8>) {
    let inverse = append_scale(extreme(block).abs() / 127.0, out);
    out.extend(block.map(|value| (value * inverse).round() as i8 as u8));
}

/// A value is the scale times (nibble - 8). The scale's sign puts the extreme at -8, so all 16 steps serve.
fn q4_0(block: &[f32; BLOCK], out: &mut Vec<u8>) {
    let inverse = append_scale(extreme(block) / -8.0, out);
    append_nibbles(block.map(|value| ((value * inverse + 8.5) as u8).min(15)), out);
}

/// The first half of a block is in the low nibbles.
fn append_nibbles(nibbles: [u8; BLOCK], out: &mut Vec<u8>) {
    let (low, high) = nibbles.split_at(BLOCK / 2);
    out.extend(low.iter().zip(high).map(|(low, high)| low | high << 4));
}

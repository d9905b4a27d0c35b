//! GGUF's types of tensors, and how the quantized ones become our [`Codes`](mila_core::quantize::Codes) exactly.
//!
//! A K-quant is a *super-block* of 256 values, whose blocks have small integer scales under one f16. Their product is
//! exact in f32, and is each block's scale here.

use anyhow::{Result, bail};
use mila_core::quantize::{Blocks, Layout};
use mila_core::{DType, f16};

/// Unpacks the bytes of one unit to a code for each value, and the floats of each block.
type Unpack = fn(&[u8], &mut [i8], &mut [f32]);

#[derive(Clone, Copy, Debug)]
pub(super) enum Form {
    Float(DType),
    Codes { bits: u32, blocks: Blocks, unpack: Unpack },
}

/// A `ggml_type`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Kind {
    number: u32,
    pub name: &'static str,
    /// The values and the bytes of a unit. No unit spans two rows.
    pub values: usize,
    pub bytes: usize,
    pub form: Form,
}

const fn float(number: u32, name: &'static str, dtype: DType, bytes: usize) -> Kind {
    Kind { number, name, values: 1, bytes, form: Form::Float(dtype) }
}

/// A type whose unit is one block of 32.
const fn simple(
    number: u32,
    name: &'static str,
    bytes: usize,
    bits: u32,
    has_offsets: bool,
    unpack: Unpack,
) -> Kind {
    let blocks = Blocks { size: 32, has_offsets, is_half: true };
    Kind { number, name, values: 32, bytes, form: Form::Codes { bits, blocks, unpack } }
}

/// A type whose unit is a super-block, with blocks of a size that have offsets or not.
const fn nested(
    number: u32,
    name: &'static str,
    bytes: usize,
    bits: u32,
    (size, has_offsets): (usize, bool),
    unpack: Unpack,
) -> Kind {
    let blocks = Blocks { size, has_offsets, is_half: false };
    Kind { number, name, values: 256, bytes, form: Form::Codes { bits, blocks, unpack } }
}

/// Codes of five bits without a sign count as six.
const KINDS: [Kind; 15] = [
    float(0, "F32", DType::F32, 4),
    float(1, "F16", DType::F16, 2),
    float(30, "BF16", DType::BF16, 2),
    simple(8, "Q8_0", 34, 8, false, q8_0),
    simple(2, "Q4_0", 18, 4, false, q4_0),
    simple(3, "Q4_1", 20, 4, true, q4_1),
    simple(6, "Q5_0", 22, 5, false, q5_0),
    simple(7, "Q5_1", 24, 6, true, q5_1),
    nested(10, "Q2_K", 84, 2, (16, true), q2_k),
    nested(11, "Q3_K", 110, 3, (16, false), q3_k),
    nested(12, "Q4_K", 144, 4, (32, true), q4_k),
    nested(13, "Q5_K", 176, 6, (32, true), q5_k),
    nested(14, "Q6_K", 210, 6, (16, false), q6_k),
    simple(20, "IQ4_NL", 18, 8, false, iq4_nl),
    nested(23, "IQ4_XS", 136, 8, (32, false), iq4_xs),
];

/// The types that mila knows only by name.
const OTHERS: &str = "9=Q8_1 15=Q8_K 16=IQ2_XXS 17=IQ2_XS 18=IQ3_XXS 19=IQ1_S 21=IQ3_S 22=IQ2_S 24=I8 25=I16 26=I32 \
    27=I64 28=F64 29=IQ1_M 34=TQ1_0 35=TQ2_0 39=MXFP4 40=NVFP4 41=Q1_0 42=Q2_0 43=F8_E4M3";

impl Kind {
    pub fn numbered(number: u32) -> Result<Self> {
        if let Some(kind) = KINDS.into_iter().find(|kind| kind.number == number) {
            return Ok(kind);
        }
        let name = OTHERS.split_whitespace().find_map(|other| other.strip_prefix(&format!("{number}=")));
        bail!(
            "its type is {}, and mila reads {}; take another file of the model, such as Q4_K_M or Q8_0",
            name.map_or(format!("number {number}"), String::from),
            KINDS.map(|kind| kind.name).join(", ")
        )
    }

    /// How rows of `cols` values are held here, if they are quantized.
    pub fn layout(self, cols: usize) -> Option<Layout> {
        let Form::Codes { bits, blocks, .. } = self.form else { return None };
        Some(Layout { bits, cols, blocks: Some(blocks) })
    }
}

fn half(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

/// Calls `each` with every code and its field of `bits` bits. The fields are in runs of `run` bytes, which give their
/// lowest fields first.
#[inline(always)]
fn fields(bytes: &[u8], bits: usize, run: usize, codes: &mut [i8], each: impl Fn(&mut i8, i8)) {
    for (bytes, codes) in bytes.chunks_exact(run).zip(codes.chunks_exact_mut(run * 8 / bits)) {
        for (field, codes) in codes.chunks_exact_mut(run).enumerate() {
            for (code, byte) in codes.iter_mut().zip(bytes) {
                each(code, (byte >> (field * bits) & ((1 << bits) - 1)) as i8);
            }
        }
    }
}

fn q8_0(bytes: &[u8], codes: &mut [i8], floats: &mut [f32]) {
    floats[0] = half(bytes);
    codes.copy_from_slice(bytemuck::cast_slice(&bytes[2..]));
}

fn q4_0(bytes: &[u8], codes: &mut [i8], floats: &mut [f32]) {
    floats[0] = half(bytes);
    fields(&bytes[2..], 4, 16, codes, |code, low| *code = low - 8);
}

fn q4_1(bytes: &[u8], codes: &mut [i8], floats: &mut [f32]) {
    floats.copy_from_slice(&[half(bytes), half(&bytes[2..])]);
    fields(&bytes[4..], 4, 16, codes, |code, low| *code = low);
}

/// Four bytes of fifth bits, and then the nibbles.
fn five_bits(bytes: &[u8], codes: &mut [i8], least: i8) {
    fields(&bytes[4..], 4, 16, codes, |code, low| *code = low + least);
    fields(&bytes[..4], 1, 1, codes, |code, high| *code += high << 4);
}

fn q5_0(bytes: &[u8], codes: &mut [i8], floats: &mut [f32]) {
    floats[0] = half(bytes);
    five_bits(&bytes[2..], codes, -16);
}

fn q5_1(bytes: &[u8], codes: &mut [i8], floats: &mut [f32]) {
    floats.copy_from_slice(&[half(bytes), half(&bytes[2..])]);
    five_bits(&bytes[4..], codes, 0);
}

fn q2_k(bytes: &[u8], codes: &mut [i8], floats: &mut [f32]) {
    let [scale, least] = [half(&bytes[80..]), half(&bytes[82..])];
    for (floats, both) in floats.as_chunks_mut().0.iter_mut().zip(&bytes[..16]) {
        *floats = [scale * f32::from(both & 15), -least * f32::from(both >> 4)];
    }
    fields(&bytes[16..80], 2, 32, codes, |code, low| *code = low);
}

fn q3_k(bytes: &[u8], codes: &mut [i8], floats: &mut [f32]) {
    let mut scales = [0; 16];
    fields(&bytes[96..104], 4, 8, &mut scales, |scale, low| *scale = low - 32);
    fields(&bytes[104..108], 2, 4, &mut scales, |scale, high| *scale += high << 4);
    floats.copy_from_slice(&scales.map(|scale| half(&bytes[108..]) * f32::from(scale)));
    fields(&bytes[32..96], 2, 32, codes, |code, low| *code = low - 4);
    fields(&bytes[..32], 1, 32, codes, |code, high| *code += high << 2);
}

/// The first 16 bytes of Q4_K and Q5_K: two f16, and then six bits of scale and of offset for each of 8 blocks. The
/// last four blocks keep their top two bits in the bytes of the first four.
fn six_bit_floats(bytes: &[u8], floats: &mut [f32]) {
    let small = &bytes[4..16];
    for (index, factor) in [half(bytes), -half(&bytes[2..])].into_iter().enumerate() {
        for block in 0..4 {
            let first = small[4 * index + block];
            let last = (small[8 + block] >> (4 * index) & 15) | (first >> 6) << 4;
            floats[2 * block + index] = factor * f32::from(first & 63);
            floats[2 * (block + 4) + index] = factor * f32::from(last);
        }
    }
}

fn q4_k(bytes: &[u8], codes: &mut [i8], floats: &mut [f32]) {
    six_bit_floats(bytes, floats);
    fields(&bytes[16..], 4, 32, codes, |code, low| *code = low);
}

fn q5_k(bytes: &[u8], codes: &mut [i8], floats: &mut [f32]) {
    six_bit_floats(bytes, floats);
    fields(&bytes[48..], 4, 32, codes, |code, low| *code = low);
    fields(&bytes[16..48], 1, 32, codes, |code, high| *code += high << 4);
}

fn q6_k(bytes: &[u8], codes: &mut [i8], floats: &mut [f32]) {
    for (float, &scale) in floats.iter_mut().zip(&bytes[192..208]) {
        *float = half(&bytes[208..]) * f32::from(scale as i8);
    }
    fields(&bytes[..128], 4, 64, codes, |code, low| *code = low - 32);
    fields(&bytes[128..192], 2, 32, codes, |code, high| *code += high << 4);
}

/// The nibbles of the two IQ4 types choose among these, which are denser near zero.
fn uneven_levels(bytes: &[u8], codes: &mut [i8]) {
    const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
    fields(bytes, 4, 16, codes, |code, level| *code = LEVELS[level as usize]);
}

fn iq4_nl(bytes: &[u8], codes: &mut [i8], floats: &mut [f32]) {
    floats[0] = half(bytes);
    uneven_levels(&bytes[2..], codes);
}

fn iq4_xs(bytes: &[u8], codes: &mut [i8], floats: &mut [f32]) {
    let mut scales = [0; 8];
    fields(&bytes[4..8], 4, 1, &mut scales, |scale, low| *scale = low - 32);
    fields(&bytes[2..4], 2, 1, &mut scales, |scale, high| *scale += high << 4);
    floats.copy_from_slice(&scales.map(|scale| half(bytes) * f32::from(scale)));
    uneven_levels(&bytes[8..], codes);
}

//! Quantized weights, as files hold them.
//!
//! A weight is `code * multiplier * scale`: a code of a few bits, a signed byte for its group of columns, and an
//! f32 for its row. The first two multiply to at most 2^10, so a matmul can run on 16-bit integers throughout,
//! with no float until a row's sum is done.

use anyhow::{Result, ensure};

use crate::{DType, Device, Element, Shape, Tensor, with_element};

/// How rows of `cols` weights are held in `bits` bits each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The bits of a code, its sign included.
    pub bits: u32,
    /// The number of weights in a row.
    pub cols: usize,
}

impl Layout {
    /// The largest magnitude of `code * multiplier`.
    pub const LARGEST: i32 = 1024;

    /// Refuses more bits than a byte holds.
    pub fn new(bits: u32, cols: usize) -> Result<Self> {
        ensure!((2..=8).contains(&bits), "integer storage has from 2 to 8 bits, not {bits}");
        Ok(Self { bits, cols })
    }

    /// The bits that a code takes up: half a byte, or a whole one.
    pub const fn cell(self) -> usize {
        if self.bits <= 4 { 4 } else { 8 }
    }

    /// The columns that share a multiplier.
    pub const fn group(self) -> usize {
        4 * self.cell()
    }

    /// The groups of a row. The last is padded with zeros.
    pub const fn groups(self) -> usize {
        self.cols.div_ceil(self.group())
    }

    /// The bytes of a row's codes.
    pub const fn row_bytes(self) -> usize {
        self.groups() * self.group() * self.cell() / 8
    }

    /// The bytes of this many rows, with their multipliers and scales.
    pub const fn bytes(self, rows: usize) -> usize {
        rows.saturating_mul(self.row_bytes() + self.groups() + size_of::<f32>())
    }

    /// The largest magnitude of a multiplier.
    pub fn top(self) -> i32 {
        (Self::LARGEST >> (self.bits - 1)).min(127)
    }

    /// One of a row's codes, which are in two's complement, the low half of a byte first.
    #[inline(always)]
    pub fn code(self, row: &[u8], col: usize) -> i8 {
        if self.cell() == 8 { row[col] as i8 } else { ((row[col / 2] << (4 - col % 2 * 4)) as i8) >> 4 }
    }
}

/// A tensor, quantized along its last dimension, in the host's memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Codes {
    /// The shape of the dense tensor.
    pub shape: Shape,
    /// The dtype that it is dequantized to.
    pub dtype: DType,
    /// How each row is stored.
    pub layout: Layout,
    /// `[rows, row bytes]`
    pub codes: Vec<u8>,
    /// `[rows, groups]`
    pub multipliers: Vec<i8>,
    /// `[rows]`
    pub scales: Vec<f32>,
}

impl Codes {
    /// The codes of a tensor of zeros.
    pub fn new(shape: Shape, dtype: DType, bits: u32) -> Result<Self> {
        ensure!(dtype.is_float() && shape.elements() > 0, "{dtype} {shape} can't be quantized");
        let layout = Layout::new(bits, shape.width())?;
        let rows = shape.rows();
        let codes = vec![0; rows * layout.row_bytes()];
        let multipliers = vec![0; rows * layout.groups()];
        Ok(Self { shape, dtype, layout, codes, multipliers, scales: vec![0.0; rows] })
    }

    /// One row's codes and multipliers.
    #[inline(always)]
    pub fn row(&self, row: usize) -> (&[u8], &[i8]) {
        let bytes = self.layout.row_bytes();
        let groups = self.layout.groups();
        (&self.codes[row * bytes..][..bytes], &self.multipliers[row * groups..][..groups])
    }

    /// Refuses multipliers that the quantizer would never make, and that could overflow a matmul's sums.
    pub fn check(&self) -> Result<()> {
        let bits = self.layout.bits;
        let cell = self.layout.cell();
        let top = self.layout.top() as u8;
        ensure!(
            self.multipliers.iter().map(|m| m.unsigned_abs()).max() <= Some(top),
            "a multiplier is out of range"
        );
        let spare = |&code: &u8| ((code << (8 - bits)) as i8 >> (8 - bits)) as u8 != code;
        ensure!(cell == 4 || bits == 8 || !self.codes.iter().any(spare), "a code has more than {bits} bits");
        Ok(())
    }

    /// Dequantizes: the weights that the codes stand for.
    pub fn to_tensor(&self, device: &Device) -> Result<Tensor> {
        let mut tensor = Tensor::zeros(self.shape, self.dtype, device)?;
        let layout = self.layout;
        with_element!(self.dtype, T => tensor.write_with(|values: &mut [T]| {
            for (row, (values, &scale)) in values.chunks_exact_mut(layout.cols).zip(&self.scales).enumerate() {
                let (codes, multipliers) = self.row(row);
                for (col, value) in values.iter_mut().enumerate() {
                    let whole = i32::from(layout.code(codes, col)) * i32::from(multipliers[col / layout.group()]);
                    *value = T::from_f64((whole as f32 * scale).into());
                }
            }
            Ok(())
        }))?;
        Ok(tensor)
    }
}

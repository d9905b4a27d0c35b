//! Quantized weights, as files hold them.
//!
//! A weight that mila quantized is `code * multiplier * scale`: a code of a few bits, a signed byte for its group of
//! columns, and an f32 for its row. The first two multiply to at most 2^10, so a matmul can run on 16-bit integers
//! throughout, with no float until a row's sum is done.
//!
//! Weights that come from a GGUF file keep their [`Blocks`], and so their exact values.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{DType, Device, Element, Shape, Tensor, with_element};

/// Groups of columns that each have floats of their own: a weight is `code * scale + offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Blocks {
    /// The columns of a block: 16 or 32.
    pub size: usize,
    /// Whether a block has an offset. If so, codes of four bits or fewer are unsigned.
    pub has_offsets: bool,
    /// Whether f16 holds every scale and offset exactly.
    pub is_half: bool,
}

impl Blocks {
    /// The floats of one block: its scale, and then any offset.
    pub const fn floats(self) -> usize {
        1 + self.has_offsets as usize
    }

    /// The bytes of those floats, where they are held in the least room.
    pub const fn float_bytes(self) -> usize {
        self.floats() * if self.is_half { 2 } else { 4 }
    }
}

/// How rows of `cols` weights are held in `bits` bits each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The bits of a code, any sign included.
    pub bits: u32,
    /// The number of weights in a row.
    pub cols: usize,
    /// The blocks that take the place of the multipliers and of the row's scale.
    pub blocks: Option<Blocks>,
}

impl Layout {
    /// The largest magnitude of `code * multiplier`.
    pub const LARGEST: i32 = 1024;

    /// Refuses more bits than a byte holds.
    pub fn new(bits: u32, cols: usize) -> Result<Self> {
        ensure!((2..=8).contains(&bits), "integer storage has from 2 to 8 bits, not {bits}");
        Ok(Self { bits, cols, blocks: None })
    }

    /// The same codes in `blocks`. A row must be a multiple of 32 columns.
    pub fn in_blocks(self, blocks: Blocks) -> Result<Self> {
        let Self { cols, .. } = self;
        let size = blocks.size;
        ensure!(
            matches!(size, 16 | 32) && cols.is_multiple_of(32),
            "rows of {cols} have no blocks of {size}"
        );
        Ok(Self { blocks: Some(blocks), ..self })
    }

    /// The bits that a code takes up: half a byte, or a whole one.
    pub const fn cell(self) -> usize {
        if self.bits <= 4 { 4 } else { 8 }
    }

    /// Whether codes go from 0 to 15. All others are in two's complement.
    pub const fn is_unsigned(self) -> bool {
        self.cell() == 4 && matches!(self.blocks, Some(Blocks { has_offsets: true, .. }))
    }

    /// The columns that share a multiplier, or are one block.
    pub const fn group(self) -> usize {
        if let Some(blocks) = self.blocks { blocks.size } else { 4 * self.cell() }
    }

    /// The groups of a row. The last is padded with zeros.
    pub const fn groups(self) -> usize {
        self.cols.div_ceil(self.group())
    }

    /// The bytes of a row's codes.
    pub const fn row_bytes(self) -> usize {
        self.groups() * self.group() * self.cell() / 8
    }

    /// The multipliers of a row.
    pub const fn multipliers(self) -> usize {
        if self.blocks.is_some() { 0 } else { self.groups() }
    }

    /// The floats of a row: its scale, or the floats of each of its blocks.
    pub const fn floats(self) -> usize {
        if let Some(blocks) = self.blocks { self.groups() * blocks.floats() } else { 1 }
    }

    /// The bytes of this many rows, with their multipliers and scales.
    pub const fn bytes(self, rows: usize) -> usize {
        let factors = match self.blocks {
            Some(blocks) => self.groups() * blocks.float_bytes(),
            None => self.groups() + size_of::<f32>(),
        };
        rows.saturating_mul(self.row_bytes() + factors)
    }

    /// The largest magnitude of a multiplier.
    pub fn top(self) -> i32 {
        (Self::LARGEST >> (self.bits - 1)).min(127)
    }

    /// One of a row's codes. The low half of a byte is first.
    #[inline(always)]
    pub fn code(self, row: &[u8], col: usize) -> i8 {
        if self.cell() == 8 {
            return row[col] as i8;
        }
        let at_top = row[col / 2] << (4 - col % 2 * 4);
        if self.is_unsigned() { (at_top >> 4) as i8 } else { at_top as i8 >> 4 }
    }

    /// Writes `codes` as a row holds them.
    #[inline(always)]
    pub fn write_codes(self, codes: &[i8], to: &mut [u8]) {
        if self.cell() == 8 {
            return to.copy_from_slice(bytemuck::cast_slice(codes));
        }
        for (to, [low, high]) in to.iter_mut().zip(codes.as_chunks().0) {
            *to = (*low as u8 & 0xf) | (*high as u8) << 4;
        }
    }

    /// The least layout in blocks that holds the rows of both exactly, if both are in blocks.
    pub fn common(self, other: Self) -> Option<Self> {
        let (own, theirs) = self.blocks.zip(other.blocks).filter(|_| self.cols == other.cols)?;
        let has_offsets = own.has_offsets || theirs.has_offsets;
        let is_half = own.is_half && theirs.is_half;
        // Signed and unsigned codes of four bits take five together.
        let least = if self.is_unsigned() == other.is_unsigned() { 2 } else { 5 };
        let blocks = Blocks { size: own.size.min(theirs.size), has_offsets, is_half };
        let bits = self.bits.max(other.bits).max(least);
        Some(Self { bits, cols: self.cols, blocks: Some(blocks) })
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
    /// `[rows, multipliers]`
    pub multipliers: Vec<i8>,
    /// `[rows, floats]`
    pub scales: Vec<f32>,
}

/// What calibrated rounding gives.
pub struct Calibrated {
    /// The rounded weights.
    pub codes: Codes,
    /// `[rows]`: `error * hessian * error^T` for each row's error.
    pub losses: Vec<f32>,
}

impl Codes {
    /// The codes of a tensor of zeros.
    pub fn new(shape: Shape, dtype: DType, bits: u32) -> Result<Self> {
        Self::with_layout(shape, dtype, Layout::new(bits, shape.width())?)
    }

    /// The codes of a tensor of zeros, whose rows are as `layout` says.
    pub fn with_layout(shape: Shape, dtype: DType, layout: Layout) -> Result<Self> {
        ensure!(
            dtype.is_float() && shape.elements() > 0 && layout.cols == shape.width(),
            "{dtype} {shape} can't be quantized"
        );
        let rows = shape.rows();
        let codes = vec![0; rows * layout.row_bytes()];
        let multipliers = vec![0; rows * layout.multipliers()];
        Ok(Self { shape, dtype, layout, codes, multipliers, scales: vec![0.0; rows * layout.floats()] })
    }

    /// One row's codes and multipliers.
    #[inline(always)]
    pub fn row(&self, row: usize) -> (&[u8], &[i8]) {
        let bytes = self.layout.row_bytes();
        let groups = self.layout.multipliers();
        (&self.codes[row * bytes..][..bytes], &self.multipliers[row * groups..][..groups])
    }

    /// One row's scale, or the floats of its blocks.
    #[inline(always)]
    pub fn floats(&self, row: usize) -> &[f32] {
        &self.scales[row * self.layout.floats()..][..self.layout.floats()]
    }

    /// One row's codes and floats, to write.
    pub fn row_mut(&mut self, row: usize) -> (&mut [u8], &mut [f32]) {
        let bytes = self.layout.row_bytes();
        let floats = self.layout.floats();
        (&mut self.codes[row * bytes..][..bytes], &mut self.scales[row * floats..][..floats])
    }

    /// What a code of 1 stands for in one group of a row. The layout has no offsets.
    pub fn step(&self, row: usize, group: usize) -> f32 {
        match self.layout.blocks {
            Some(_) => self.floats(row)[group],
            None => f32::from(self.row(row).1[group]) * self.scales[row],
        }
    }

    /// Sets a group's [`step`](Self::step) to the nearest that the layout holds. The row's scale stays.
    pub fn set_step(&mut self, row: usize, group: usize, step: f32) {
        let at = row * self.layout.groups() + group;
        match self.layout.blocks {
            Some(Blocks { is_half: true, .. }) => self.scales[at] = half::f16::from_f32(step).to_f32(),
            Some(_) => self.scales[at] = step,
            None => {
                let top = self.layout.top() as f32;
                self.multipliers[at] = (step / self.scales[row]).round().clamp(-top, top) as i8;
            }
        }
    }

    /// The same values in a layout that [`Layout::common`] gave.
    pub fn widened(self, layout: Layout) -> Result<Self> {
        let own = self.layout;
        if own == layout {
            return Ok(self);
        }
        ensure!(own.common(layout) == Some(layout), "{layout:?} can't hold {own:?}");
        let mut wide = Self::with_layout(self.shape, self.dtype, layout)?;
        let own_floats = own.floats() / own.groups();
        let mut codes = Vec::new();
        for row in 0..self.shape.rows() {
            let (to, floats) = wide.row_mut(row);
            codes.clear();
            codes.extend((0..own.cols).map(|col| own.code(self.row(row).0, col)));
            layout.write_codes(&codes, to);
            for (block, to) in floats.chunks_exact_mut(layout.floats() / layout.groups()).enumerate() {
                let first = block * layout.group() / own.group() * own_floats;
                to[..own_floats].copy_from_slice(&self.floats(row)[first..][..own_floats]);
            }
        }
        Ok(wide)
    }

    /// Refuses what the quantizer would never make, and could overflow a matmul's sums or change in memory.
    pub fn check(&self) -> Result<()> {
        let Layout { bits, blocks, .. } = self.layout;
        if let Some(blocks) = blocks {
            let is_half = |&float: &f32| float.is_nan() || half::f16::from_f32(float).to_f32() == float;
            ensure!(!blocks.is_half || self.scales.iter().all(is_half), "a scale is no f16");
            return Ok(());
        }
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
        with_element!(self.dtype, T => tensor.write_with(|values: &mut [T]| {
            for (row, values) in values.chunks_exact_mut(self.layout.cols).enumerate() {
                self.dequantize_row(row, values);
            }
            Ok(())
        }))?;
        Ok(tensor)
    }

    fn dequantize_row<T: Element>(&self, row: usize, values: &mut [T]) {
        let layout = self.layout;
        let (codes, multipliers) = self.row(row);
        let floats = self.floats(row);
        for (group, values) in values.chunks_mut(layout.group()).enumerate() {
            let (multiplier, scale, offset) = match layout.blocks {
                None => (multipliers[group], floats[0], None),
                Some(Blocks { has_offsets: false, .. }) => (1, floats[group], None),
                Some(_) => (1, floats[2 * group], Some(floats[2 * group + 1])),
            };
            for (value, col) in values.iter_mut().zip(group * layout.group()..) {
                let scaled = (i32::from(layout.code(codes, col)) * i32::from(multiplier)) as f32 * scale;
                *value = T::from_f64(offset.map_or(scaled, |offset| scaled + offset).into());
            }
        }
    }
}

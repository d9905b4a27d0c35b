//! Quantized weights, prepacked as panels of B.

use std::ops::Range;

use anyhow::{Result, ensure};
use mila_core::quantize::{Codes, Layout};
use mila_core::{DType, Device, Element, Packed, Shape, Tensor};

use crate::gemm::MAX_NR_VECTORS;
use crate::gemm::prefetch::Region;
use crate::matrix::{MatrixMut, piece};
use crate::pool::Pool;
use crate::simd::{Simd, math};
use crate::slab::Piece;

/// The most weights in a row. A few rows of activations of this length fit in a thread's scratch.
const LONGEST_ROW: usize = 128 << 10;

/// A stack of quantized matrices, in which a weight is `code * multiplier * scale`.
///
/// A panel holds NR output rows. It starts with their f32 scales. Then, for each group of columns, come a multiplier
/// for each row and the group's codes as `[words, NR]`. A word holds consecutive codes, the even ones in its low half
/// and the odd ones in its high half, so that one shift unpacks a pair for the microkernel. Codes of four
/// bits are held unsigned, as `code + 8`. The last panel is padded
/// with zeros.
pub struct PackedCodes {
    /// i32 `[matrices * panels, panel + groups * words of a group]`
    words: Piece,
    device: Device,
    shape: Shape,
    dtype: DType,
    layout: Layout,
    outputs: usize,
    /// The NR that the weights were packed for.
    panel: usize,
}

/// The words of one row's group, when a code takes up `cell` bits.
pub const fn group_words(cell: usize) -> usize {
    4 * cell * cell / 32
}

/// The words of a panel's group, multipliers included.
pub const fn group_stride(cell: usize, panel: usize) -> usize {
    panel / 4 + group_words(cell) * panel
}

/// The bits in which a panel's word differs from its codes' two's complement.
pub const fn flipped_bits(cell: usize) -> i32 {
    if cell == 4 { 0x8888_8888_u32 as i32 } else { 0 }
}

/// The lowest bit of a word's code number `index`.
#[inline(always)]
const fn bit_offset(cell: usize, index: usize) -> usize {
    index % 2 * 16 + index / 2 * cell
}

/// Reorders 32 bits of consecutive codes, as files have them, into a panel's word.
#[inline(always)]
fn interleaved<const CELL: usize>(plain: u32) -> i32 {
    (0..32 / CELL).fold(0, |word, index| {
        word | (plain >> (CELL * index) & ((1 << CELL) - 1)) << bit_offset(CELL, index)
    }) as i32
        ^ flipped_bits(CELL)
}

impl PackedCodes {
    pub fn new(codes: &Codes, panel: usize, device: &Device, pool: &Pool) -> Result<Self> {
        let &Codes { shape, dtype, layout, .. } = codes;
        let cell = codes.layout.cell();
        ensure!(shape.len() >= 2, "only matrices can be packed, got {shape}");
        ensure!(
            layout.cols <= LONGEST_ROW,
            "rows of {} weights are too long to hold as integers",
            layout.cols
        );
        let outputs = shape[shape.len() - 2];
        let panels = outputs.div_ceil(panel);
        let stride = group_stride(cell, panel);
        let rows_of = |index: usize| {
            piece(index % panels, panel, outputs).map(move |row| index / panels * outputs + row)
        };
        let count = shape.rows() / outputs * panels;
        let len = panel + layout.groups() * stride;
        let mut words = Piece::new(count * len * size_of::<i32>())?;
        let to = MatrixMut::<i32>::new(words.as_mut_slice(), count, len);
        pool.run(to.rows(), &|index, _| {
            // SAFETY: each task has its own row.
            let to = unsafe { to.claim(index..index + 1, 0..to.cols()) }.into_row(0);
            let (scales, to) = to.split_at_mut(panel);
            for (to, row) in scales.iter_mut().zip(rows_of(index)) {
                *to = bytemuck::cast(codes.scales[row]);
            }
            for (lane, (codes, multipliers)) in rows_of(index).map(|row| codes.row(row)).enumerate() {
                let groups = codes.chunks_exact(4 * group_words(cell)).zip(multipliers);
                for (to, (codes, &multiplier)) in to.chunks_exact_mut(stride).zip(groups) {
                    let (multipliers, words) = to.split_at_mut(panel / 4);
                    bytemuck::cast_slice_mut(multipliers)[lane] = multiplier;
                    for (words, &four) in words.chunks_exact_mut(panel).zip(codes.as_chunks().0) {
                        words[lane] = if cell == 4 {
                            interleaved::<4>(u32::from_le_bytes(four))
                        } else {
                            interleaved::<8>(u32::from_le_bytes(four))
                        };
                    }
                }
            }
        });
        Ok(Self { words, device: device.clone(), shape, dtype, layout, outputs, panel })
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    pub fn panel_width(&self) -> usize {
        self.panel
    }

    /// The panels of `matrix`, from its first on.
    pub(in crate::gemm) fn panels(&self, matrix: usize) -> CodePanels<'_> {
        let len = self.panel + self.layout.groups() * group_stride(self.layout.cell(), self.panel);
        let index = matrix * self.outputs.div_ceil(self.panel);
        let words = self.words.as_slice();
        CodePanels { words: &words[index * len..], len, width: self.panel, cell: self.layout.cell() }
    }

    /// Each code of a row, counted through all matrices, with its multiplier; and the row's scale.
    fn cells(&self, row: usize) -> (impl Iterator<Item = (i8, i8)>, f32) {
        let output = row % self.outputs;
        let cell = self.layout.cell();
        let panel = self.panel;
        let panels = self.panels(row / self.outputs);
        let lane = output % panel;
        let words = panels.groups(output / panel);
        let cells = words.chunks_exact(group_stride(cell, panel)).flat_map(move |group| {
            let multiplier = bytemuck::cast_slice::<i32, i8>(group)[lane];
            let codes = move |word: i32| {
                let word = word ^ flipped_bits(cell);
                (0..32 / cell)
                    .map(move |index| (word << (32 - cell - bit_offset(cell, index)) >> (32 - cell)) as i8)
            };
            group[panel / 4 + lane..]
                .iter()
                .step_by(panel)
                .copied()
                .flat_map(codes)
                .map(move |code| (code, multiplier))
        });
        (cells, panels.stored_scales(output / panel)[lane])
    }

    /// One row of the dense form.
    pub fn row(&self, row: usize) -> impl Iterator<Item = f32> {
        let (cells, scale) = self.cells(row);
        cells
            .map(move |(code, multiplier)| f32::from(i16::from(code) * i16::from(multiplier)) * scale)
            .take(self.layout.cols)
    }

    fn to_codes(&self) -> Result<Codes> {
        let mut all = Codes::new(self.shape, self.dtype, self.layout.bits)?;
        let layout = self.layout;
        let rows = all
            .codes
            .chunks_exact_mut(layout.row_bytes())
            .zip(all.multipliers.chunks_exact_mut(layout.groups()));
        for (row, ((codes, multipliers), own_scale)) in rows.zip(&mut all.scales).enumerate() {
            let (cells, scale) = self.cells(row);
            for (col, (code, multiplier)) in cells.enumerate() {
                codes[col * layout.cell() / 8] |=
                    (code as u8 & (0xff >> (8 - layout.cell()))) << (col * layout.cell() % 8);
                multipliers[col / layout.group()] = multiplier;
            }
            *own_scale = scale;
        }
        Ok(all)
    }
}

/// The panels of one matrix of [`PackedCodes`], each of `len` words and `width` rows.
#[derive(Clone, Copy)]
pub struct CodePanels<'a> {
    words: &'a [i32],
    len: usize,
    width: usize,
    /// The bits that a code takes up: 4 or 8.
    pub cell: usize,
}

impl<'a> CodePanels<'a> {
    /// A panel's groups of multipliers and codes, which follow its scales.
    #[inline(always)]
    fn groups(self, panel: usize) -> &'a [i32] {
        &self.words[panel * self.len..][self.width..self.len]
    }

    /// Those of a panel's groups that cover `inputs`.
    #[inline(always)]
    pub fn groups_of(self, panel: usize, inputs: &Range<usize>) -> &'a [i32] {
        let stride = group_stride(self.cell, self.width);
        // A group is 16 or 32 codes, and a shift is quicker than a division.
        let shift = if self.cell == 4 { 4 } else { 5 };
        &self.groups(panel)[(inputs.start >> shift) * stride..(((inputs.end - 1) >> shift) + 1) * stride]
    }

    #[inline(always)]
    fn stored_scales(self, panel: usize) -> &'a [f32] {
        bytemuck::cast_slice(&self.words[panel * self.len..][..self.width])
    }

    /// A panel's scales.
    #[inline(always)]
    pub fn scales<S: Simd>(self, s: S, panel: usize) -> [S::V; MAX_NR_VECTORS] {
        let mut scales = [s.zero(); MAX_NR_VECTORS];
        for (to, from) in scales.iter_mut().zip(self.stored_scales(panel)[..S::NR].chunks_exact(S::LANES)) {
            // SAFETY: the chunk is a vector long.
            *to = unsafe { math::read_stored(s, from.as_ptr()) };
        }
        scales
    }

    /// Writes the scales of `outputs`, which start at a panel.
    pub fn write_scales<T: Element>(self, outputs: &Range<usize>, to: &mut [T]) {
        for (panel, to) in (outputs.start / self.width..).zip(to.chunks_mut(self.width)) {
            to.iter_mut()
                .zip(self.stored_scales(panel))
                .for_each(|(to, &scale)| *to = T::from_f64(scale.into()));
        }
    }

    /// The memory of a block of the matrix.
    pub fn region(self, outputs: &Range<usize>, inputs: &Range<usize>) -> Region {
        let first = self.groups_of(outputs.start / self.width, inputs);
        Region::new(first.as_ptr(), outputs.len().div_ceil(self.width), first.len(), self.len)
    }
}

impl Packed for PackedCodes {
    fn unpack(&self) -> Result<Tensor> {
        self.to_codes()?.to_tensor(&self.device)
    }

    fn bytes(&self) -> usize {
        self.words.bytes()
    }

    fn code_bits(&self) -> Option<u32> {
        Some(self.layout.bits)
    }

    fn read_codes(&self) -> Result<Codes> {
        self.to_codes()
    }
}

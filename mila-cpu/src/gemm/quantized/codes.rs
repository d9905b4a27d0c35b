//! Quantized weights, prepacked as panels of B.

use std::ops::Range;

use anyhow::{Result, ensure};
use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use mila_core::quantize::{Blocks, Codes, Layout};
use mila_core::{DType, Device, Element, Packed, Shape, Tensor};

use crate::gemm::MAX_NR_VECTORS;
use crate::gemm::prefetch::Region;
use crate::matrix::{MatrixMut, piece};
use crate::pool::Pool;
use crate::simd::{Simd, math};
use crate::slab::Piece;

/// The most weights in a row. A few rows of activations of this length fit in a thread's scratch.
const LONGEST_ROW: usize = 128 << 10;

/// A stack of quantized matrices.
///
/// A panel holds NR output rows. It starts with their f32 scales. Then, for each group of columns, come a multiplier
/// for each row and the group's codes as `[words, NR]`. A word holds consecutive codes, the even ones in its low half
/// and the odd ones in its high half, so that one shift unpacks a pair for the microkernel. Codes of four
/// bits are held unsigned: a signed one as `code + 8`. The last panel is padded with zeros.
///
/// Weights in blocks have no scales at the start. In place of its multipliers, a group has a scale for each row, and
/// then any offsets, all as f16 if that holds them.
pub struct PackedCodes {
    /// i32 `[matrices * panels, words of a panel]`
    words: Piece,
    device: Device,
    shape: Shape,
    dtype: DType,
    form: Form,
    outputs: usize,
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
}

/// The reverse of [`interleaved`].
#[inline(always)]
fn consecutive(cell: usize, word: i32) -> u32 {
    (0..32 / cell).fold(0, |plain, index| {
        plain | (word as u32 >> bit_offset(cell, index) & ((1 << cell) - 1)) << (cell * index)
    })
}

/// Where the parts of a panel are, in words.
#[derive(Clone, Copy)]
struct Form {
    layout: Layout,
    /// The NR that the weights were packed for.
    width: usize,
    /// The scales before the first group.
    header: usize,
    /// The multipliers, or the scales and offsets, before a group's codes.
    factors: usize,
    /// A whole group.
    stride: usize,
    /// A whole panel.
    len: usize,
}

impl Form {
    fn new(layout: Layout, width: usize) -> Self {
        let header = if layout.blocks.is_some() { 0 } else { width };
        let factors = layout.blocks.map_or(1, Blocks::float_bytes) * width / 4;
        let stride = factors + layout.group() * layout.cell() / 32 * width;
        Self { layout, width, header, factors, stride, len: header + layout.groups() * stride }
    }

    fn flipped_bits(self) -> i32 {
        if self.layout.is_unsigned() { 0 } else { flipped_bits(self.layout.cell()) }
    }

    /// Writes one row of `codes` to its `lane` of a panel.
    fn write_row(self, codes: &Codes, row: usize, lane: usize, panel: &mut [i32]) {
        let Self { layout, width, .. } = self;
        let (bytes, multipliers) = codes.row(row);
        let floats = codes.floats(row);
        let (header, groups) = panel.split_at_mut(self.header);
        if let Some(scale) = header.get_mut(lane) {
            *scale = bytemuck::cast(floats[0]);
        }
        let bytes = bytes.chunks_exact(layout.group() * layout.cell() / 8);
        for (group, (to, bytes)) in groups.chunks_exact_mut(self.stride).zip(bytes).enumerate() {
            let (factors, words) = to.split_at_mut(self.factors);
            match layout.blocks {
                None => cast_slice_mut(factors)[lane] = multipliers[group],
                Some(blocks) => {
                    for (index, &float) in
                        floats[group * blocks.floats()..][..blocks.floats()].iter().enumerate()
                    {
                        if blocks.is_half {
                            cast_slice_mut(factors)[index * width + lane] = f16::from_f32(float);
                        } else {
                            cast_slice_mut(factors)[index * width + lane] = float;
                        }
                    }
                }
            }
            for (words, &four) in words.chunks_exact_mut(width).zip(bytes.as_chunks().0) {
                let plain = u32::from_le_bytes(four);
                let word = if layout.cell() == 4 { interleaved::<4>(plain) } else { interleaved::<8>(plain) };
                words[lane] = word ^ self.flipped_bits();
            }
        }
    }

    /// Float `index` of the block that is `group`, in a `lane`.
    fn float(self, blocks: Blocks, group: &[i32], index: usize, lane: usize) -> f32 {
        let at = index * self.width + lane;
        if blocks.is_half { cast_slice::<i32, f16>(group)[at].to_f32() } else { bytemuck::cast(group[at]) }
    }

    /// The bytes of the codes in a `lane` of `group`, as files have them.
    fn bytes(self, group: &[i32], lane: usize) -> impl Iterator<Item = u8> {
        let words = group[self.factors + lane..].iter().step_by(self.width);
        words.flat_map(move |word| consecutive(self.layout.cell(), word ^ self.flipped_bits()).to_le_bytes())
    }
}

impl PackedCodes {
    pub fn new(codes: &Codes, panel: usize, device: &Device, pool: &Pool) -> Result<Self> {
        let &Codes { shape, dtype, layout, .. } = codes;
        ensure!(shape.len() >= 2, "only matrices can be packed, got {shape}");
        ensure!(
            layout.cols <= LONGEST_ROW,
            "rows of {} weights are too long to hold as integers",
            layout.cols
        );
        let outputs = shape[shape.len() - 2];
        let panels = outputs.div_ceil(panel);
        let form = Form::new(layout, panel);
        let count = shape.rows() / outputs * panels;
        let mut words = Piece::new(count * form.len * size_of::<i32>())?;
        let to = MatrixMut::<i32>::new(words.as_mut_slice(), count, form.len);
        pool.run(to.rows(), &|index, _| {
            // SAFETY: each task has its own row.
            let to = unsafe { to.claim(index..index + 1, 0..to.cols()) }.into_row(0);
            for (lane, row) in piece(index % panels, panel, outputs).enumerate() {
                form.write_row(codes, index / panels * outputs + row, lane, to);
            }
        });
        Ok(Self { words, device: device.clone(), shape, dtype, form, outputs })
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    pub fn panel_width(&self) -> usize {
        self.form.width
    }

    /// The panels of `matrix`, from its first on.
    pub(in crate::gemm) fn panels(&self, matrix: usize) -> CodePanels<'_> {
        let index = matrix * self.outputs.div_ceil(self.form.width);
        let words = &self.words.as_slice()[index * self.form.len..];
        CodePanels { words, form: &self.form, cell: self.form.layout.cell() }
    }

    /// Of a row, counted through all matrices: its lane, its scale if it has one, and the groups of its panel.
    fn groups(&self, row: usize) -> (usize, Option<f32>, impl Iterator<Item = &[i32]>) {
        let output = row % self.outputs;
        let panels = self.panels(row / self.outputs);
        let (panel, lane) = (output / self.form.width, output % self.form.width);
        (
            lane,
            panels.stored_scales(panel).get(lane).copied(),
            panels.groups(panel).chunks_exact(self.form.stride),
        )
    }

    /// One row of the dense form.
    pub fn row(&self, row: usize) -> impl Iterator<Item = f32> {
        let form = self.form;
        let layout = form.layout;
        let (lane, scale, groups) = self.groups(row);
        let weights = groups.flat_map(move |group| {
            let (multiplier, scale, offset) = match layout.blocks {
                None => (cast_slice::<i32, i8>(group)[lane], scale.unwrap_or_default(), None),
                Some(blocks) => {
                    let offset = blocks.has_offsets.then(|| form.float(blocks, group, 1, lane));
                    (1, form.float(blocks, group, 0, lane), offset)
                }
            };
            let codes = move |byte: u8| (0..8 / layout.cell()).map(move |col| layout.code(&[byte], col));
            form.bytes(group, lane).flat_map(codes).map(move |code| {
                let scaled = f32::from(i16::from(code) * i16::from(multiplier)) * scale;
                offset.map_or(scaled, |offset| scaled + offset)
            })
        });
        weights.take(layout.cols)
    }

    fn to_codes(&self) -> Result<Codes> {
        let form = self.form;
        let mut all = Codes::with_layout(self.shape, self.dtype, form.layout)?;
        all.codes.clear();
        all.multipliers.clear();
        all.scales.clear();
        for row in 0..self.shape.rows() {
            let (lane, scale, groups) = self.groups(row);
            all.scales.extend(scale);
            for group in groups {
                all.codes.extend(form.bytes(group, lane));
                match form.layout.blocks {
                    None => all.multipliers.push(cast_slice(group)[lane]),
                    Some(blocks) => {
                        all.scales
                            .extend((0..blocks.floats()).map(|index| form.float(blocks, group, index, lane)));
                    }
                }
            }
        }
        Ok(all)
    }
}

/// The panels of one matrix of [`PackedCodes`].
#[derive(Clone, Copy)]
pub struct CodePanels<'a> {
    words: &'a [i32],
    form: &'a Form,
    /// The bits that a code takes up: 4 or 8.
    pub cell: usize,
}

impl<'a> CodePanels<'a> {
    pub fn blocks(self) -> Option<Blocks> {
        self.form.layout.blocks
    }

    /// The words of a panel's group.
    #[inline(always)]
    pub fn stride(self) -> usize {
        self.form.stride
    }

    /// The words of a group that come before its codes.
    #[inline(always)]
    pub fn factor_words(self) -> usize {
        self.form.factors
    }

    /// A panel's groups, which follow its scales.
    #[inline(always)]
    fn groups(self, panel: usize) -> &'a [i32] {
        &self.words[panel * self.form.len..][self.form.header..self.form.len]
    }

    /// Those of a panel's groups that cover `inputs`.
    #[inline(always)]
    pub fn groups_of(self, panel: usize, inputs: &Range<usize>) -> &'a [i32] {
        let stride = self.form.stride;
        // A group is 16 or 32 codes, and a shift is quicker than a division.
        let shift = self.form.layout.group().trailing_zeros();
        &self.groups(panel)[(inputs.start >> shift) * stride..(((inputs.end - 1) >> shift) + 1) * stride]
    }

    #[inline(always)]
    fn stored_scales(self, panel: usize) -> &'a [f32] {
        cast_slice(&self.words[panel * self.form.len..][..self.form.header])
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
        let width = self.form.width;
        for (panel, to) in (outputs.start / width..).zip(to.chunks_mut(width)) {
            to.iter_mut()
                .zip(self.stored_scales(panel))
                .for_each(|(to, &scale)| *to = T::from_f64(scale.into()));
        }
    }

    /// The memory of a block of the matrix.
    pub fn region(self, outputs: &Range<usize>, inputs: &Range<usize>) -> Region {
        let Form { width, len, .. } = *self.form;
        let first = self.groups_of(outputs.start / width, inputs);
        Region::new(first.as_ptr(), outputs.len().div_ceil(width), first.len(), len)
    }
}

impl Packed for PackedCodes {
    fn unpack(&self) -> Result<Tensor> {
        self.to_codes()?.to_tensor(&self.device)
    }

    fn bytes(&self) -> usize {
        self.words.bytes()
    }

    fn code_layout(&self) -> Option<Layout> {
        Some(self.form.layout)
    }

    fn read_codes(&self) -> Result<Codes> {
        self.to_codes()
    }
}

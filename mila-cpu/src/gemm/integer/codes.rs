//! Quantized weights kept as panels, and the kernels that read them.

use std::ops::Range;

use anyhow::{Result, ensure};
use mila_core::quantize::{Codes, Layout};
use mila_core::{DType, Device, Element, Packed, Shape, Tensor};

use super::tile::{self, Left, MOST_VECTORS, Right, Target, with_best_dot};
use super::{CODES_SPAN, RESIDENT};
use crate::gemm::Addend;
use crate::matrix::{MatrixMut, piece};
use crate::pool::Pool;
use crate::simd::{MAX_LANES, Simd};

/// How far ahead of its reads a kernel asks for memory. The hardware's own prefetch stops at each page.
const AHEAD: usize = 2048;

/// Each panel of output rows is, for each group of columns: a multiplier for each row, and then the group's
/// codes as `[words, panel]`. A word holds consecutive pairs of codes, the even ones in its low half, so that
/// shifting it deals them out as the tile takes them. The last panel is padded with zeros.
pub struct PackedCodes {
    /// i32 `[matrices * panels, groups * words of a group]`
    words: Tensor,
    /// `[matrices * panels * panel]`
    scales: Vec<f32>,
    shape: Shape,
    dtype: DType,
    layout: Layout,
    outputs: usize,
    panel: usize,
}

/// The words of one row's group.
const fn group_words(cell: usize) -> usize {
    4 * cell * cell / 32
}

/// The words of a panel's group, multipliers included.
const fn group_stride(cell: usize, panel: usize) -> usize {
    panel / 4 + group_words(cell) * panel
}

/// The lowest bit of a word's code number `index`.
#[inline(always)]
const fn place(cell: usize, index: usize) -> usize {
    index % 2 * 16 + index / 2 * cell
}

/// Reorders 32 bits of a file's codes.
#[inline(always)]
fn dealt<const CELL: usize>(plain: u32) -> i32 {
    (0..32 / CELL)
        .fold(0, |word, index| word | (plain >> (CELL * index) & ((1 << CELL) - 1)) << place(CELL, index))
        as i32
}

impl PackedCodes {
    pub fn new(codes: &Codes, panel: usize, device: &Device, pool: &Pool) -> Result<Self> {
        let (&Codes { shape, dtype, layout, .. }, cell) = (codes, codes.layout.cell());
        ensure!(shape.len() >= 2, "only matrices can be packed, got {shape}");
        ensure!(
            layout.cols <= 2 * RESIDENT - CODES_SPAN,
            "rows of {} weights are too long to hold as integers",
            layout.cols
        );
        let outputs = shape[shape.len() - 2];
        let (panels, stride) = (outputs.div_ceil(panel), group_stride(cell, panel));
        let rows_of = |index: usize| {
            piece(index % panels, panel, outputs).map(move |row| index / panels * outputs + row)
        };
        let mut words =
            Tensor::zeros([shape.rows() / outputs * panels, layout.groups() * stride], DType::I32, device)?;
        let to = MatrixMut::<i32>::of(&mut words)?;
        pool.run(to.rows(), &|index, _| {
            // SAFETY: each task has its own row.
            let to = unsafe { to.claim(index..index + 1, 0..to.cols()) }.into_row(0);
            for (lane, (codes, multipliers)) in rows_of(index).map(|row| codes.row(row)).enumerate() {
                let groups = codes.chunks_exact(4 * group_words(cell)).zip(multipliers);
                for (to, (codes, &multiplier)) in to.chunks_exact_mut(stride).zip(groups) {
                    let (multipliers, words) = to.split_at_mut(panel / 4);
                    bytemuck::cast_slice_mut(multipliers)[lane] = multiplier;
                    for (words, &four) in words.chunks_exact_mut(panel).zip(codes.as_chunks().0) {
                        words[lane] = if cell == 4 {
                            dealt::<4>(u32::from_le_bytes(four))
                        } else {
                            dealt::<8>(u32::from_le_bytes(four))
                        };
                    }
                }
            }
        });
        let padded =
            |index| rows_of(index).map(|row| codes.scales[row]).chain(std::iter::repeat(0.0)).take(panel);
        Ok(Self {
            scales: (0..to.rows()).flat_map(padded).collect(),
            words,
            shape,
            dtype,
            layout,
            outputs,
            panel,
        })
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    pub fn panel_width(&self) -> usize {
        self.panel
    }

    /// The panel that holds `output` of `matrix`, and its scales.
    fn holding(&self, matrix: usize, output: usize) -> (&[i32], &[f32]) {
        let (index, len) =
            (matrix * self.outputs.div_ceil(self.panel) + output / self.panel, self.words.shape().width());
        let words = self.words.as_slice().expect("it is made of i32 on the host");
        (&words[index * len..][..len], &self.scales[index * self.panel..][..self.panel])
    }

    pub(super) fn panel<S: Simd>(
        &self,
        matrix: usize,
        output: usize,
    ) -> (Panel<'_>, [S::T; MOST_VECTORS * MAX_LANES]) {
        let ((words, scales), mut widened) =
            (self.holding(matrix, output), [bytemuck::Zeroable::zeroed(); MOST_VECTORS * MAX_LANES]);
        widened
            .iter_mut()
            .zip(&scales[..S::PANEL])
            .for_each(|(to, &scale)| *to = S::T::from_f64(scale.into()));
        (
            Panel { words, cell: self.layout.cell(), stride: group_stride(self.layout.cell(), S::PANEL) },
            widened,
        )
    }

    /// Each code of a row, counted through all matrices, with its multiplier; and the row's scale.
    fn cells(&self, row: usize) -> (impl Iterator<Item = (i8, i8)>, f32) {
        let (output, cell, panel) = (row % self.outputs, self.layout.cell(), self.panel);
        let ((words, scales), lane) = (self.holding(row / self.outputs, output), output % panel);
        let cells = words.chunks_exact(group_stride(cell, panel)).flat_map(move |group| {
            let multiplier = bytemuck::cast_slice::<i32, i8>(group)[lane];
            let codes = move |word: i32| {
                (0..32 / cell)
                    .map(move |index| (word << (32 - cell - place(cell, index)) >> (32 - cell)) as i8)
            };
            group[panel / 4 + lane..]
                .iter()
                .step_by(panel)
                .copied()
                .flat_map(codes)
                .map(move |code| (code, multiplier))
        });
        (cells, scales[lane])
    }

    /// One row of the dense form.
    pub fn row(&self, row: usize) -> impl Iterator<Item = f32> {
        let (cells, scale) = self.cells(row);
        cells
            .map(move |(code, multiplier)| f32::from(i16::from(code) * i16::from(multiplier)) * scale)
            .take(self.layout.cols)
    }

    fn to_codes(&self) -> Result<Codes> {
        let (mut all, layout) = (Codes::new(self.shape, self.dtype, self.layout.bits)?, self.layout);
        let rows = all
            .codes
            .chunks_exact_mut(layout.row_bytes())
            .zip(all.multipliers.chunks_exact_mut(layout.groups()));
        for (row, ((codes, multipliers), own_scale)) in rows.zip(&mut all.scales).enumerate() {
            let (cells, scale) = self.cells(row);
            cells.enumerate().for_each(|(col, (code, multiplier))| {
                codes[col * layout.cell() / 8] |=
                    (code as u8 & (0xff >> (8 - layout.cell()))) << (col * layout.cell() % 8);
                multipliers[col / layout.group()] = multiplier;
            });
            *own_scale = scale;
        }
        Ok(all)
    }
}

impl Packed for PackedCodes {
    fn unpack(&self) -> Result<Tensor> {
        self.to_codes()?.to_tensor(self.words.device())
    }

    fn bytes(&self) -> usize {
        self.words.bytes() + size_of_val(&self.scales[..])
    }

    fn code_bits(&self) -> Option<u32> {
        Some(self.layout.bits)
    }

    fn read_codes(&self) -> Result<Codes> {
        self.to_codes()
    }
}

/// Some groups of one panel.
#[derive(Clone, Copy)]
pub(super) struct Panel<'a> {
    words: &'a [i32],
    cell: usize,
    stride: usize,
}

impl Panel<'_> {
    /// `span` starts at a group.
    #[inline(always)]
    pub fn span(self, span: Range<usize>) -> Self {
        let groups = |cols: usize| if self.cell == 4 { cols.div_ceil(16) } else { cols.div_ceil(32) };
        Self { words: &self.words[groups(span.start) * self.stride..groups(span.end) * self.stride], ..self }
    }

    /// One row meets the codes as they are dealt out. For more, they are dealt into `expanded` first.
    pub fn multiply<S: Simd>(
        self,
        s: S,
        a: Left<'_, S::T>,
        scales: &[S::T],
        expanded: &mut [i32],
        c: MatrixMut<'_, S::T>,
        addend: Addend<'_, S::T>,
    ) {
        let pairs = self.words.len() / self.stride * 2 * self.cell;
        assert!(self.stride == group_stride(self.cell, S::PANEL) && pairs * S::PANEL <= expanded.len());
        assert!(a.step == 1 && pairs <= a.row && a.row <= a.words.len());
        // SAFETY: the panel is of this instruction set's width, and the other operands cover its pairs, as checked.
        unsafe {
            match (c.rows(), self.cell) {
                (1, 4) => return with_best_dot!(s, one_row::<4>(s, self.words, a, scales, c, addend)),
                (1, _) => return with_best_dot!(s, one_row::<8>(s, self.words, a, scales, c, addend)),
                (_, 4) => expand::<S, 4>(s, self.words, expanded),
                _ => expand::<S, 8>(s, self.words, expanded),
            }
        }
        tile::multiply(s, a, Right { words: expanded, pairs, scales }, c, addend);
    }
}

/// Gives `each` every pair's number, a vector's number within the panel, and its weights.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn deal<S: Simd, const CELL: usize>(s: S, words: &[i32], mut each: impl FnMut(usize, usize, S::W)) {
    for (index, group) in words.chunks_exact(group_stride(CELL, S::PANEL)).enumerate() {
        for line in (0..size_of_val(group)).step_by(64) {
            s.prefetch(group.as_ptr().wrapping_byte_add(AHEAD + line));
        }
        // SAFETY: a group is a panel's multipliers and then its words.
        unsafe {
            let (mut multipliers, codes) =
                ([s.splat_word(0); MOST_VECTORS], group.as_ptr().add(S::PANEL / 4));
            for v in 0..S::TILE_VECTORS {
                multipliers[v] = s.read_multipliers::<CELL>(group.as_ptr().cast::<i8>().add(v * S::LANES));
            }
            for word in 0..group_words(CELL) {
                for v in 0..S::TILE_VECTORS {
                    let codes = s.read_words(codes.add(word * S::PANEL + v * S::LANES));
                    for pair in 0..16 / CELL {
                        each(
                            index * 2 * CELL + word * 16 / CELL + pair,
                            v,
                            s.expand::<CELL>(codes, pair, multipliers[v]),
                        );
                    }
                }
            }
        }
    }
}

#[inline(never)]
unsafe fn expand<S: Simd, const CELL: usize>(s: S, words: &[i32], expanded: &mut [i32]) {
    let to = expanded.as_mut_ptr();
    s.run(
        // SAFETY: the caller has made room for every pair.
        #[inline(always)]
        || unsafe {
            deal::<S, CELL>(
                s,
                words,
                #[inline(always)]
                |pair, v, weights| s.write_words(to.add(pair * S::PANEL + v * S::LANES), weights),
            )
        },
    );
}

#[inline(always)]
unsafe fn one_row<S: Simd, const CELL: usize, const FUSED: bool>(
    s: S,
    words: &[i32],
    a: Left<'_, S::T>,
    scales: &[S::T],
    mut c: MatrixMut<'_, S::T>,
    addend: Addend<'_, S::T>,
) {
    let (mut sums, left) = ([s.splat_word(0); MOST_VECTORS], a.words.as_ptr());
    // SAFETY: the caller has seen that the row has every pair.
    unsafe {
        deal::<S, CELL>(
            s,
            words,
            #[inline(always)]
            |pair, v, weights| {
                sums[v] = s.dot_pairs::<FUSED>(sums[v], s.splat_word(*left.add(pair)), weights);
            },
        );
        Target::new(s, &scales[..c.cols()], c.raw(), addend.raw(&mut c)).put([sums], a.scales);
    }
}

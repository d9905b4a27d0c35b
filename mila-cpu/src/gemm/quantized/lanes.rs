//! The integer part of a GEMM with weights in blocks: the dot products of a group of 16 codes with rounded rows.

use mila_core::Element;

use super::KC;
use super::bytes::add_group;
use super::codes::flipped_bits;
use super::quads::{self, GROUP, QUADS};
use crate::gemm::integer::{self, Origin, Rounder};
use crate::gemm::{Gemm, MAX_NR_VECTORS, pack};
use crate::matrix::Matrix;
use crate::simd::{Floats, MAX_LANES, Simd, Words};

/// The integer sums of `HEIGHT` rows and a panel.
pub type Sums<S, const HEIGHT: usize> = [[<S as Words<<S as Floats>::V>>::W; MAX_NR_VECTORS]; HEIGHT];

/// A width of integer lanes, for codes of one size. Codes of four bits count from -8, whatever they stand for.
pub trait Lanes<S: Simd>: 'static {
    /// The bits that a stored code takes up.
    const CELL: usize;
    /// The vectors that a group of a panel's columns is unpacked to.
    const UNPACKED: usize;
    /// The words from one rounded row of a KC block to the next.
    const ROW_WORDS: usize;
    /// Whether few rows are hot enough to be compiled for tiles of more than one.
    const IS_HOT: bool;

    /// Rounds `values`, which is one KC block, to `[rows, ROW_WORDS]`, and gives each row its scale.
    fn round(s: S, gemm: &Gemm<'_, S::T>, values: Matrix<'_, S::T>, words: &mut [i32], scales: &mut [S::T]);

    /// Unpacks vector `index` of a group.
    ///
    /// # Safety
    /// `codes` must point at a vector's columns within the first words of a stored group.
    unsafe fn unpack(s: S, codes: *const i32, index: usize) -> S::W;

    /// Adds a group to `sums`. `codes` gives an unpacked vector by its index and its place in the panel.
    ///
    /// # Safety
    /// `rows` must point at `HEIGHT` rounded rows that have this group, and `FUSED` is as for `dot_pairs`.
    unsafe fn add_group<const HEIGHT: usize, const FUSED: bool>(
        s: S,
        rows: *const i32,
        group: usize,
        codes: impl Fn(usize, usize) -> S::W,
        sums: &mut Sums<S, HEIGHT>,
    );
}

/// 8-bit lanes, for codes of four bits.
pub struct Quads;

impl<S: Simd> Lanes<S> for Quads {
    const CELL: usize = 4;
    const UNPACKED: usize = QUADS;
    const ROW_WORDS: usize = quads::ROW_WORDS;
    const IS_HOT: bool = true;

    fn round(s: S, _: &Gemm<'_, S::T>, values: Matrix<'_, S::T>, words: &mut [i32], scales: &mut [S::T]) {
        quads::round_rows(s, values, words);
        for (scale, row) in scales[..values.rows()].iter_mut().zip(words.chunks(quads::ROW_WORDS)) {
            *scale = S::T::from_f64(bytemuck::cast::<i32, f32>(row[quads::SCALE]).into());
        }
    }

    #[inline(always)]
    unsafe fn unpack(s: S, codes: *const i32, index: usize) -> S::W {
        // SAFETY: the caller's promise.
        s.nibbles(unsafe { s.read_words(codes.add(index / 2 * S::NR)) }, index % 2 == 1)
    }

    #[inline(always)]
    unsafe fn add_group<const HEIGHT: usize, const FUSED: bool>(
        s: S,
        rows: *const i32,
        group: usize,
        codes: impl Fn(usize, usize) -> S::W,
        sums: &mut Sums<S, HEIGHT>,
    ) {
        // SAFETY: the caller's promise, and `ONES` is a vector long.
        unsafe {
            let ones = s.read_quad_weights::<FUSED>(ONES.as_ptr());
            add_group::<S, HEIGHT, FUSED>(
                s,
                rows.add(group),
                codes,
                #[inline(always)]
                |_| ones,
                sums,
            );
        }
    }
}

/// The multipliers that leave codes as they are.
const ONES: [i8; MAX_LANES] = [1; MAX_LANES];

/// 16-bit lanes, for codes that take up `CELL` bits.
pub struct Pairs<const CELL: usize>;

impl<S: Simd, const CELL: usize> Lanes<S> for Pairs<CELL> {
    const CELL: usize = CELL;
    const UNPACKED: usize = GROUP / 2;
    const ROW_WORDS: usize = pack::row_stride(KC / 2);
    const IS_HOT: bool = CELL == 8;

    /// A block's sum can't overflow, so activations keep 16 bits unless the math says otherwise.
    fn round(s: S, gemm: &Gemm<'_, S::T>, values: Matrix<'_, S::T>, words: &mut [i32], scales: &mut [S::T]) {
        let largest = gemm.math.map_or(i16::MAX as usize, integer::largest);
        let origin = Origin { line: 0, depth: 0 };
        Rounder::new(s, largest, None).round_lines(
            values,
            origin,
            words,
            <Self as Lanes<S>>::ROW_WORDS,
            scales,
        );
    }

    #[inline(always)]
    unsafe fn unpack(s: S, codes: *const i32, index: usize) -> S::W {
        let pairs = 16 / CELL;
        // SAFETY: the caller's promise, and `ONES` is a vector long.
        unsafe {
            let word =
                s.xor(s.read_words(codes.add(index / pairs * S::NR)), s.splat_word(flipped_bits(CELL)));
            s.expand::<CELL>(word, index % pairs, s.read_multipliers::<CELL>(ONES.as_ptr()))
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn add_group<const HEIGHT: usize, const FUSED: bool>(
        s: S,
        rows: *const i32,
        group: usize,
        codes: impl Fn(usize, usize) -> S::W,
        sums: &mut Sums<S, HEIGHT>,
    ) {
        for pair in 0..GROUP / 2 {
            let mut weights = [s.splat_word(0); MAX_NR_VECTORS];
            for v in 0..S::NR_VECTORS {
                weights[v] = codes(pair, v);
            }
            for row in 0..HEIGHT {
                // SAFETY: the caller's promise.
                unsafe {
                    let at = row * <Self as Lanes<S>>::ROW_WORDS + group * GROUP / 2 + pair;
                    let activations = s.splat_word(*rows.add(at));
                    for v in 0..S::NR_VECTORS {
                        sums[row][v] = s.dot_pairs::<FUSED>(sums[row][v], activations, weights[v]);
                    }
                }
            }
        }
    }
}

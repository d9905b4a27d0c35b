//! Rounding activations for 8-bit lanes.
//!
//! Eight bits are too few for a whole row, whose outliers would drown the rest. So a row has a scale for each KC block,
//! and each group of 16 has a *shift*: an activation is `(byte << shift) * scale`. All sums within a block are then
//! integers. Four neighbours in depth share a word, a *quad*. The instructions take the weights' codes unsigned, as
//! `code + 8`, so each dot product starts from a *correction* of -8 times the sum of the group.

use bytemuck::Zeroable;
use mila_core::Element;
use mila_core::quantize::Layout;

use super::KC;
use crate::gemm::integer::Rounder;
use crate::gemm::{pack, prefetch_row_ahead};
use crate::matrix::Matrix;
use crate::simd::{MAX_LANES, Simd, Vector};

pub const GROUP: usize = 16;
pub const QUADS: usize = GROUP / 4;
/// The elements of a group that make up each quad, as they lie in the nibbles of a panel's words.
const QUAD_ORDER: [[usize; 4]; QUADS] = [[0, 4, 1, 5], [2, 6, 3, 7], [8, 12, 9, 13], [10, 14, 11, 15]];

/// The largest shift, with which a block's sum still can't overflow.
const MOST_SHIFT: usize = 4;
const _: () = assert!(KC * Layout::LARGEST as usize * (127 << MOST_SHIFT) <= i32::MAX as usize);

/// A rounded row of one KC block is `[fields, GROUPS]`, with each group's four quads, its correction and its shift,
/// and then the row's scale.
pub const GROUPS: usize = (KC / GROUP).next_multiple_of(MAX_LANES);
pub const CORRECTION: usize = QUADS;
pub const SHIFT: usize = QUADS + 1;
const FIELDS: usize = SHIFT + 1;
pub const SCALE: usize = FIELDS * GROUPS;
pub const ROW_WORDS: usize = pack::row_stride(SCALE + 1);

/// Rounds `values`, which is `[rows, depth]` of one KC block, to `[rows, ROW_WORDS]`.
#[inline(never)]
#[allow(clippy::needless_range_loop)]
pub fn round_rows<S: Simd>(s: S, values: Matrix<'_, S::T>, words: &mut [i32]) {
    // With one group in each lane, nothing is summed across lanes. Transposes take eight groups at a time.
    let at_once = S::LANES.max(8);
    let mut padded = [S::T::zeroed(); MAX_LANES * GROUP];
    let mut transposed = [[S::T::zeroed(); MAX_LANES]; GROUP];
    let rounder = Rounder::new(s, 127 << MOST_SHIFT, None);
    assert!(values.cols() <= KC);
    s.run(
        #[inline(always)]
        || {
            for (row, to) in words[..values.rows() * ROW_WORDS].chunks_exact_mut(ROW_WORDS).enumerate() {
                prefetch_row_ahead(values, row);
                let (scale, inverse) = rounder.line_scales(values.row(row));
                to[SCALE] = bytemuck::cast(s.lanes(scale)[0].into_f64() as f32);
                for (index, mut groups) in values.row(row).chunks(at_once * GROUP).enumerate() {
                    if groups.len() < at_once * GROUP {
                        padded[..groups.len()].copy_from_slice(groups);
                        groups = &padded;
                    }
                    for first in (0..at_once).step_by(8) {
                        for element in [0, 8] {
                            let to =
                                transposed.as_flattened_mut()[element * MAX_LANES + first..].as_mut_ptr();
                            // SAFETY: `groups` has at least `at_once` groups, and `transposed` a lane for each.
                            unsafe {
                                s.transpose(groups[first * GROUP + element..].as_ptr(), GROUP, to, MAX_LANES)
                            };
                        }
                    }
                    for first in s.steps(at_once) {
                        for (field, words) in
                            round_groups(s, &transposed, first, inverse).into_iter().enumerate()
                        {
                            let to = &mut to[field * GROUPS + index * at_once + first..][..S::LANES];
                            // SAFETY: that slice is a vector long.
                            unsafe { s.write_words(to.as_mut_ptr(), words) };
                        }
                    }
                }
            }
        },
    );
}

/// The fields of the groups in the lanes from `first` of `elements`, whose row has a scale with this `inverse`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn round_groups<S: Simd>(
    s: S,
    elements: &[[S::T; MAX_LANES]; GROUP],
    first: usize,
    mut inverse: S::V,
) -> [S::W; FIELDS] {
    let mut peaks = [s.zero(); QUADS];
    for (index, values) in elements.iter().enumerate() {
        peaks[index % QUADS] = peaks[index % QUADS].at_least(s.load(values, first).abs());
    }
    let peak = peaks[0].at_least(peaks[1]).at_least(peaks[2].at_least(peaks[3])) * inverse;
    let mut shift = s.zero();
    for less in 0..MOST_SHIFT {
        let fits = s.constant((127 << less).into());
        inverse = fits.if_below(peak, inverse * s.constant(0.5), inverse);
        shift = fits.if_below(peak, s.constant(less as f64 + 1.0), shift);
    }
    let mut fields = [s.rounded(shift); FIELDS];
    let mut sums = [s.zero(); QUADS];
    for quad in 0..QUADS {
        let mut rounded = [s.splat_word(0); 4];
        for byte in 0..4 {
            rounded[byte] = s.rounded(s.load(&elements[QUAD_ORDER[quad][byte]], first) * inverse);
            sums[quad] = sums[quad] + s.to_floats(rounded[byte]);
        }
        fields[quad] = s.quad_lanes(rounded);
    }
    let correction = s.rounded(((sums[0] + sums[1]) + (sums[2] + sums[3])) * s.constant(-8.0));
    fields[CORRECTION] =
        if s.has_fused_dot() { correction } else { s.pair_lanes(correction, s.splat_word(0)) };
    fields
}

//! Rounding activations for 8-bit lanes.
//!
//! Eight bits are too few for a whole row, whose outliers would drown the rest. So each group of 16 has a scale of its
//! own. Four neighbours in depth share a word, a *quad*. The instructions take the weights' codes unsigned, as
//! `code + 8`, so each dot product starts from a *correction* of -8 times the sum of the group.

use bytemuck::Zeroable;

use super::KC;
use crate::gemm::{pack, prefetch_row_ahead};
use crate::matrix::Matrix;
use crate::simd::{MAX_LANES, Simd, Vector};

pub const GROUP: usize = 16;
pub const QUADS: usize = GROUP / 4;
/// The elements of a group that make up each quad, as they lie in the nibbles of a panel's words.
const QUAD_ORDER: [[usize; 4]; QUADS] = [[0, 4, 1, 5], [2, 6, 3, 7], [8, 12, 9, 13], [10, 14, 11, 15]];

/// A rounded row of one KC block is `[fields, GROUPS]`: each group's four quads, its correction, and its scale.
pub const GROUPS: usize = (KC / GROUP).next_multiple_of(MAX_LANES);
pub const CORRECTION: usize = QUADS;
pub const SCALE: usize = QUADS + 1;
pub const ROW_WORDS: usize = pack::row_stride((SCALE + 1) * GROUPS);

/// Rounds `values`, which is `[rows, depth]` of one KC block, to `[rows, ROW_WORDS]`.
#[inline(never)]
#[allow(clippy::needless_range_loop)]
pub fn round_rows<S: Simd>(s: S, values: Matrix<'_, S::T>, words: &mut [i32]) {
    // With one group in each lane, nothing is summed across lanes. Transposes take eight groups at a time.
    let at_once = S::LANES.max(8);
    let mut padded = [S::T::zeroed(); MAX_LANES * GROUP];
    let mut transposed = [[S::T::zeroed(); MAX_LANES]; GROUP];
    assert!(values.cols() <= KC);
    s.run(
        #[inline(always)]
        || {
            for (row, to) in words[..values.rows() * ROW_WORDS].chunks_exact_mut(ROW_WORDS).enumerate() {
                prefetch_row_ahead(values, row);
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
                        for (field, words) in round_groups(s, &transposed, first).into_iter().enumerate() {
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

/// The fields of the groups in the lanes from `first` of `elements`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn round_groups<S: Simd>(s: S, elements: &[[S::T; MAX_LANES]; GROUP], first: usize) -> [S::W; SCALE + 1] {
    let mut peaks = [s.constant(1e-30); QUADS];
    // Zero, or NaN where a value is not finite: no integer can carry that on, so the scale must.
    let mut poison = [s.zero(); QUADS];
    for (index, values) in elements.iter().enumerate() {
        let values = s.load(values, first);
        peaks[index % QUADS] = peaks[index % QUADS].at_least(values.abs());
        poison[index % QUADS] = values.mul_add(s.zero(), poison[index % QUADS]);
    }
    let peak = peaks[0].at_least(peaks[1]).at_least(peaks[2].at_least(peaks[3]));
    let inverse = s.constant(127.0) / peak;
    let mut fields = [s.splat_word(0); SCALE + 1];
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
    let poison = (poison[0] + poison[1]) + (poison[2] + poison[3]);
    fields[SCALE] = s.to_bits(peak.mul_add(s.constant(1.0 / 127.0), poison));
    fields
}

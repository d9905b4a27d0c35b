//! Integer vectors. A word is 32 bits: one sum, or a pair of 16-bit factors with the first in its low half.

/// The integer half of an instruction set, whose float vector is `F` and has as many lanes.
pub trait Words<F>: Copy {
    type W: Copy;

    /// Whether there is one instruction for [`dot_pairs`](Self::dot_pairs), as with VNNI.
    #[inline(always)]
    fn has_fused_dot(self) -> bool {
        false
    }

    /// Calls `kernel` with the fused dot product's instruction enabled.
    ///
    /// # Safety
    /// `has_fused_dot` must be true.
    #[inline(always)]
    unsafe fn run_fused<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    fn splat_word(self, word: i32) -> Self::W;

    /// # Safety
    /// `from` must be valid for a vector's reads.
    unsafe fn read_words(self, from: *const i32) -> Self::W;

    /// # Safety
    /// `to` must be valid for a vector's writes.
    unsafe fn write_words(self, to: *mut i32, words: Self::W);

    /// `sum + a.low * b.low + a.high * b.high`
    ///
    /// # Safety
    /// `FUSED` may be true only within `run_fused`.
    unsafe fn dot_pairs<const FUSED: bool>(self, sum: Self::W, a: Self::W, b: Self::W) -> Self::W;

    fn to_floats(self, words: Self::W) -> F;

    /// Rounds to the nearest integer, with ties to even.
    fn rounded(self, floats: F) -> Self::W;

    /// Each lane of `low` paired with that of `high`. Both must fit in 16 bits.
    fn pair_lanes(self, low: Self::W, high: Self::W) -> Self::W;

    /// The lanes of `first` and then of `second`, paired in order. All must fit in 16 bits.
    fn pair_neighbours(self, first: Self::W, second: Self::W) -> Self::W;

    /// A vector's worth of multipliers, in the form that `expand` takes.
    ///
    /// # Safety
    /// `from` must be valid for a vector's reads.
    unsafe fn read_multipliers<const CELL: usize>(self, from: *const i8) -> Self::W;

    /// Unpacks quantized weights. Each half of each word holds codes of `CELL` bits. This gives code number `index`,
    /// from the low bits up, times the lane's multiplier.
    fn expand<const CELL: usize>(self, codes: Self::W, index: usize, multipliers: Self::W) -> Self::W;

    /// Transposes an 8 x 8 block.
    ///
    /// # Safety
    /// Both blocks must be valid, with their rows that far apart, and must not overlap.
    #[inline(always)]
    unsafe fn transpose_words(self, from: *const i32, from_stride: usize, to: *mut i32, to_stride: usize) {
        for at in 0..64 {
            // SAFETY: within both blocks.
            unsafe { *to.add(at % 8 * to_stride + at / 8) = *from.add(at / 8 * from_stride + at % 8) };
        }
    }
}

//! Integer vectors. A word is 32 bits: one sum, a pair of 16-bit factors, or a quad of 8-bit ones, lowest first.

/// The integer half of an instruction set, whose float vector is `F` and has as many lanes.
pub trait Words<F>: Copy {
    type W: Copy;

    /// Whether any processor of this instruction set has a fused dot product.
    const MAY_FUSE: bool = true;

    /// Whether a dot product and its sum are one instruction, as with VNNI or Arm's `sdot`.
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

    /// Adds the products of each word's four `codes`, from 0 to 15, and four signed bytes to `dot`. If `FUSED`, that is
    /// an i32. Otherwise it is two i16, for the low and for the high half.
    ///
    /// # Safety
    /// As `dot_pairs`.
    unsafe fn dot_quads<const FUSED: bool>(self, dot: Self::W, codes: Self::W, bytes: Self::W) -> Self::W;

    /// A vector's worth of multipliers, in the form that `weigh_quads` takes.
    ///
    /// # Safety
    /// `from` must be valid for a vector's reads.
    unsafe fn read_quad_weights<const FUSED: bool>(self, from: *const i8) -> Self::W;

    /// `sum + dot * (multipliers << shift)`, for a result of `dot_quads`. Both factors must fit in 16 bits.
    ///
    /// # Safety
    /// As `dot_pairs`.
    unsafe fn weigh_quads<const FUSED: bool>(
        self,
        sum: Self::W,
        dot: Self::W,
        multipliers: Self::W,
        shift: i32,
    ) -> Self::W;

    /// The low or the `high` four bits of each byte.
    fn nibbles(self, words: Self::W, high: bool) -> Self::W;

    /// The lanes of four vectors as the bytes of one. All must fit in 8 bits.
    fn quad_lanes(self, bytes: [Self::W; 4]) -> Self::W;

    /// It wraps around.
    fn add_words(self, a: Self::W, b: Self::W) -> Self::W;

    /// Adds the halves of each word apart.
    fn add_pairs(self, a: Self::W, b: Self::W) -> Self::W;

    fn xor(self, a: Self::W, b: Self::W) -> Self::W;

    fn to_floats(self, words: Self::W) -> F;

    /// The low and the high half of each word, read as bf16.
    fn bf16_halves(self, words: Self::W) -> [F; 2];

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

/// Calls `$kernel`, whose last constant says whether to take the fused dot product, with that if the machine has it.
macro_rules! with_best_dot {
    ($s:expr, $kernel:ident $(::<$($generic:tt),*>)? ($($argument:expr),*)) => {
        'call: {
            if const { S::MAY_FUSE } && $s.has_fused_dot() {
                    break 'call $s.run_fused(#[inline(always)] || $kernel::<S, $($($generic,)*)? true>($($argument),*));
            }
            $s.run(#[inline(always)] || $kernel::<S, $($($generic,)*)? false>($($argument),*))
        }
    };
}
pub(crate) use with_best_dot;

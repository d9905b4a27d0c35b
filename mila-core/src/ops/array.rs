//! The operations of lazy tensors that are not maps. No output is empty.

use anyhow::{Result, ensure};

use super::{MatrixLayout, Strided, check_step_rows};
use crate::Tensor;

/// Picking along the middle axis of `[outer, length, inner]`, which gives `[outer, picks, inner]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Picks {
    pub outer: usize,
    pub length: usize,
    pub inner: usize,
    pub picks: usize,
    /// Whether the i32 indices are one list of `[picks]`, rather than `[outer, picks, inner]`.
    pub is_shared: bool,
}

impl Picks {
    /// The number of indices.
    pub fn indices(&self) -> usize {
        if self.is_shared { self.picks } else { self.outer * self.picks * self.inner }
    }
}

/// Windows that slide over volumes of three axes. A line or an image has outer axes of size 1.
///
/// Along an axis, tap `k` of window `w` is at `w * stride + k * dilation - padding`.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Windows {
    pub volumes: usize,
    pub size: [usize; 3],
    pub taps: [usize; 3],
    pub windows: [usize; 3],
    pub stride: [usize; 3],
    pub dilation: [usize; 3],
    pub padding: [isize; 3],
}

impl Windows {
    /// The elements of `[volumes, size..]`.
    pub fn folded(&self) -> usize {
        self.volumes * self.size.iter().product::<usize>()
    }

    /// The elements of `[volumes, windows..]`.
    pub fn positions(&self) -> usize {
        self.volumes * self.windows.iter().product::<usize>()
    }

    /// The elements of `[volumes, taps.., windows..]`.
    pub fn unfolded(&self) -> usize {
        self.volumes * self.taps.iter().chain(&self.windows).product::<usize>()
    }
}

/// An operation whose inputs lie in order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ArraySpec {
    /// i32 `0, 1, 2, ..`
    Range,
    /// Values of any type, and indices. An index out of range is an [`OutOfRange`].
    Gather(Picks),
    /// The gradient of `Gather`: adds floats to zeros, each at its index.
    Scatter(Picks),
    /// The first places at which i32 values are not zero, as many as the output holds, followed by -1.
    Nonzero,
    /// im2col: each tap of each window, with this value outside the volume.
    Unfold(Windows, f64),
    /// col2im: the sum of the taps that fall on each element.
    Fold(Windows),
    /// The i32 place in its volume of each window's first largest element, or of a NaN. No window is all padding.
    Argmax(Windows),
}

/// `[batch.., rows, depth]` times `[batch.., depth, cols]`. Each operand has a [`MatrixLayout`].
#[derive(Clone, Copy, Debug)]
pub struct Matmul {
    pub left: Strided,
    pub right: Strided,
    /// The size of the output's first batch axis. Each of its matrices sums an equal part of that axis's products.
    pub parts: usize,
}

impl Matmul {
    /// `[rows, depth, cols]`
    pub fn sizes(&self) -> [usize; 3] {
        let left = self.left.shape();
        [left[left.len() - 2], left.width(), self.right.shape().width()]
    }

    /// The size of the first batch axis, and the product of the others.
    fn batch(&self) -> (usize, usize) {
        let shape = self.left.shape();
        let batch = &shape[..shape.len() - 2];
        (batch.first().copied().unwrap_or(1), batch.iter().skip(1).product())
    }

    /// The matrices of the output.
    pub fn results(&self) -> usize {
        self.parts * self.batch().1
    }

    /// The most products that one result sums.
    pub fn rounds(&self) -> usize {
        self.batch().0.div_ceil(self.parts)
    }

    /// The operands of one of a result's products. Every result has one in round 0.
    pub fn term(&self, result: usize, round: usize) -> Option<[MatrixLayout; 2]> {
        let (first, inner) = self.batch();
        let part = result / inner;
        let index = part * first / self.parts + round;
        if index >= (part + 1) * first / self.parts {
            return None;
        }
        let index = index * inner + result % inner;
        Some([self.left.matrix(index)?, self.right.matrix(index)?])
    }

    /// Kernels trust their strides, so every call passes this first.
    pub fn check(&self, inputs: &[Tensor]) -> Result<()> {
        for (view, input) in [self.left, self.right].iter().zip(inputs) {
            let fits = view.matrix(0).is_some() && view.is_within(input.shape().elements());
            ensure!(fits, "{input:?} does not fit its matmul");
        }
        Ok(())
    }
}

/// An operation on `[rows, width]` in which a token sees those before it in its own document.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LookBack {
    /// `y[t, k] = x[t - k]` for this many taps, or 0 before the document. Its state is the last `taps - 1` rows.
    Window(usize),
    /// From the gradient of `y`, that of `x`.
    WindowBackward(usize),
    /// From `decay` and `x`, `h[t] = decay[t] * h[t - 1] + x[t]`. Its state is the last `h`.
    Scan,
    /// From `decay` and the gradient of `h`, that of `x`.
    ScanBackward,
}

/// Which rows of a [`LookBack`] belong together.
pub enum History<'a> {
    /// Whole sequences of `time` rows, and the i32 position at which each row's document starts.
    Whole { time: usize, starts: Option<&'a Tensor> },
    /// A decoding step: each row's i32 sequence, and a row of state for each sequence.
    Step { sequences: &'a Tensor, state: &'a mut Tensor },
}

impl LookBack {
    /// Fails unless `history` suits `rows` tokens of `width`.
    pub fn check(self, history: &History<'_>, rows: usize, width: usize) -> Result<()> {
        match history {
            History::Whole { time, starts } => {
                let listed = starts.map_or(rows, |starts| starts.shape().elements());
                ensure!(
                    listed == rows && rows.is_multiple_of(*time),
                    "the batch has {listed} tokens, but {rows} look back"
                );
            }
            History::Step { sequences, state } => {
                check_step_rows(sequences, rows)?;
                let kept = match self {
                    Self::Window(taps) => (taps - 1) * width,
                    Self::Scan => width,
                    _ => 0,
                };
                ensure!(state.shape().width() == kept, "the state was planned for another width");
            }
        }
        Ok(())
    }
}

/// Each method fills its output, which is fitted already. Floats are of the type that the operation was made for.
pub trait ArrayOp: Send {
    fn run(&mut self, spec: &ArraySpec, inputs: &[Tensor], output: &mut Tensor) -> Result<()>;

    fn multiply(&mut self, spec: &Matmul, inputs: &[Tensor], output: &mut Tensor) -> Result<()>;

    /// `shape` is `[rows, width]`.
    fn look_back(
        &mut self,
        spec: LookBack,
        shape: [usize; 2],
        history: History<'_>,
        inputs: &[Tensor],
        output: &mut Tensor,
    ) -> Result<()>;
}

/// The error of a gather.
#[derive(Clone, Copy, Debug)]
pub struct OutOfRange {
    pub index: i32,
    pub length: usize,
}

impl std::fmt::Display for OutOfRange {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { index, length } = self;
        write!(f, "gather: index {index} is out of range: the axis has {length} elements, from 0")
    }
}

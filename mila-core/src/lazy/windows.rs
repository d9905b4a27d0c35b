//! Sliding windows, as convolutions and pooling use them.

use anyhow::{Context, Result, ensure};

use super::{Kind, LazyTensor};
use crate::ops::{ArraySpec, Windows};
use crate::{DType, Shape};

/// The most that any setting of a window can be, so that sums of their products can't overflow.
const LARGEST: usize = 1 << 24;

/// A window that slides along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Window {
    /// The elements that it covers.
    pub size: usize,
    /// How far it moves at a time.
    pub stride: usize,
    /// How far apart its elements are.
    pub dilation: usize,
    /// The padding before and after the axis. A negative one leaves elements out.
    pub padding: [isize; 2],
}

impl Window {
    /// A window of adjacent elements that moves by one, without padding.
    pub fn new(size: usize) -> Self {
        Self { size, stride: 1, dilation: 1, padding: [0; 2] }
    }

    /// The distance from its first element to just past its last.
    pub fn span(&self) -> usize {
        self.size.saturating_sub(1).saturating_mul(self.dilation).saturating_add(1)
    }

    /// How many positions it has along an axis of `length`. It fails if it has none.
    pub fn positions(&self, length: usize) -> Result<usize> {
        for (name, value) in [("size", self.size), ("stride", self.stride), ("dilation", self.dilation)] {
            ensure!(
                (1..=LARGEST).contains(&value),
                "a window's {name} must be from 1 to {LARGEST}, got {value}"
            );
        }
        let [before, after] = self.padding;
        ensure!(
            before.unsigned_abs().max(after.unsigned_abs()) <= LARGEST,
            "a window's padding must be at most {LARGEST}"
        );
        let padded = length.saturating_add_signed(before + after);
        let span = self.span();
        let room = padded.checked_sub(span).filter(|_| length > 0).with_context(|| {
            format!(
                "a window that spans {span} does not fit in an axis of {length}, or {padded} with its padding"
            )
        })?;
        Ok(room / self.stride + 1)
    }

    /// Whether it covers some element of an axis of `length` at each of its `positions`.
    fn always_covers_some(&self, length: usize, positions: usize) -> bool {
        let start = |position: usize| (position * self.stride) as isize - self.padding[0];
        let mut early = (0..positions).map(start).take_while(|&start| start < 0);
        let reaches = |start: isize| {
            start + self.span() as isize > 0 && start.rem_euclid(self.dilation as isize) < length as isize
        };
        early.all(reaches) && start(positions - 1) < length as isize
    }
}

/// `windows` over volumes of `size`.
fn sliding(volumes: &[usize], size: &[usize], windows: &[Window]) -> Result<Windows> {
    let ones = [1; 3];
    let volumes = Shape::try_from(volumes)?.elements();
    let mut spec = Windows {
        volumes,
        size: ones,
        taps: ones,
        windows: ones,
        stride: ones,
        dilation: ones,
        padding: [0; 3],
    };
    for (axis, (window, &length)) in (3 - windows.len()..).zip(windows.iter().zip(size)) {
        spec.windows[axis] = window.positions(length)?;
        spec.size[axis] = length;
        spec.taps[axis] = window.size;
        spec.stride[axis] = window.stride;
        spec.dilation[axis] = window.dilation;
        spec.padding[axis] = window.padding[0];
    }
    Ok(spec)
}

/// The taps of a window, and the positions that it has.
fn counts(spec: &Windows) -> [usize; 2] {
    [spec.taps, spec.windows].map(|sizes| Shape::from(sizes).elements())
}

impl LazyTensor {
    /// im2col. With a window for each of the last one to three axes, those become `[taps, positions]`, both in row-major
    /// order. The padding is `fill`.
    ///
    /// ```
    /// use mila::lazy::Window;
    ///
    /// let x = mila::lazy::from_slice(&[1f32, 2.0, 3.0, 4.0], [4])?;
    /// let pairs = x.unfold(&[Window::new(2)], 0.0)?;
    /// assert_eq!(pairs.to_vec::<f32>()?, [1.0, 2.0, 3.0, 2.0, 3.0, 4.0]);
    /// assert_eq!(pairs.fold(&[Window::new(2)], &[4])?.to_vec::<f32>()?, [1.0, 4.0, 6.0, 4.0]);
    /// # Ok::<(), mila::Error>(())
    /// ```
    pub fn unfold(&self, windows: &[Window], fill: f64) -> Result<Self> {
        let (outer, spec) = self.slide(windows)?;
        let x = self.in_floats();
        let shape = Shape::joined(&[&outer, &counts(&spec)])?;
        Ok(x.derive(Kind::Array(ArraySpec::Unfold(spec, fill)), shape, x.dtype(), &[&x]))
    }

    /// With a window for each of the last one to three axes, those become `[positions]`: the i32 place in them of each
    /// window's first largest element, in row-major order. These are the indices of PyTorch's max pools.
    ///
    /// ```
    /// use mila::lazy::Window;
    ///
    /// let x = mila::lazy::from_slice(&[1f32, 5.0, 3.0, 3.0], [4])?;
    /// assert_eq!(x.argmax_windows(&[Window::new(2)])?.to_vec::<i32>()?, [1, 1, 2]);
    /// # Ok::<(), mila::Error>(())
    /// ```
    pub fn argmax_windows(&self, windows: &[Window]) -> Result<Self> {
        let own = self.shape();
        let (outer, spec) = self.slide(windows)?;
        ensure!(
            Shape::from(spec.size).elements() <= i32::MAX as usize,
            "the places in {own} don't fit i32; split it with `chunk`"
        );
        for (axis, window) in (3 - windows.len()..).zip(windows) {
            ensure!(
                window.always_covers_some(spec.size[axis], spec.windows[axis]),
                "a window over {own} has only padding, and so no largest element; use less padding or dilation"
            );
        }
        let [_, positions] = counts(&spec);
        let shape = Shape::joined(&[&outer, &[positions]])?;
        Ok(self.derive(Kind::Array(ArraySpec::Argmax(spec)), shape, DType::I32, &[&self.in_floats()]))
    }

    /// The axes before those that `windows` slide over, and the windows.
    fn slide(&self, windows: &[Window]) -> Result<(Shape, Windows)> {
        let own = self.shape();
        let count = windows.len();
        ensure!((1..=own.len().min(3)).contains(&count), "can't slide windows over {count} axes of {own}");
        let (outer, size) = own.split_at(own.len() - count);
        let spec = sliding(outer, size, windows).with_context(|| format!("can't slide over {own}"))?;
        Ok((outer.try_into()?, spec))
    }

    /// col2im, the gradient of [`unfold`](Self::unfold): the last two axes, `[taps, positions]`, become `size`. Taps
    /// that fall on one element are added.
    pub fn fold(&self, windows: &[Window], size: &[usize]) -> Result<Self> {
        let own = self.shape();
        ensure!(
            (1..=3).contains(&size.len()) && windows.len() == size.len() && own.len() >= 2,
            "can't fold {own} to {size:?} with {} windows; give one for each of one to three axes",
            windows.len()
        );
        let (outer, given) = own.split_at(own.len() - 2);
        let spec = sliding(outer, size, windows).with_context(|| format!("can't fold to {size:?}"))?;
        let [taps, positions] = counts(&spec);
        ensure!(
            given == [taps, positions],
            "can't fold {own} to {size:?}: the windows have {taps} taps and {positions} positions"
        );
        let x = self.in_floats();
        Ok(x.derive(Kind::Array(ArraySpec::Fold(spec)), Shape::joined(&[outer, size])?, x.dtype(), &[&x]))
    }
}

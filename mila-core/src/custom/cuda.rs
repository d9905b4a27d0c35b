//! A user's own CUDA kernels.

use anyhow::{Context, Result, ensure};

use crate::{DType, Device, Tensor};

/// One `extern "C" __global__` function of a `.cu` source.
///
/// It is compiled at its first launch, once for each GPU and dtype, and kept on disk. The source may
/// `#include "prelude.cuh"` for `T`, which is the type of the first float tensor that it is launched with.
///
/// ```
/// use mila::custom::{CudaKernel, Grid};
/// use mila::{Result, Tensor};
///
/// const SOURCE: &str = r#"
///     #include "prelude.cuh"
///     extern "C" __global__ void twice(const T* x, T* y, Index count) {
///         const Index at = thread_number();
///         if (at < count) put(y[at], 2.0f * widen(x[at]));
///     }"#;
///
/// /// For `Operation::compute` to call, if its context is `on_cuda`.
/// fn twice(x: &Tensor, y: &mut Tensor) -> Result<()> {
///     const KERNEL: CudaKernel = CudaKernel::new(SOURCE, "twice");
///     let count = x.shape().elements();
///     // SAFETY: the shape rule gives `y` the spec of `x`, and the kernel stays within `count` elements.
///     unsafe { KERNEL.launch(Grid::threads(count), [x.into(), y.into(), count.into()]) }
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct CudaKernel {
    source: &'static str,
    name: &'static str,
}

/// The threads of a warp.
pub const WARP: usize = 32;

/// The launch configuration: the grid of thread blocks, their size and their shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grid {
    /// The blocks along x, y and z.
    pub blocks: [usize; 3],
    /// The threads of each block, along x.
    pub threads: usize,
    /// The dynamic shared memory of each block, up to 48 KiB.
    pub shared_bytes: usize,
}

impl Grid {
    /// This many blocks along x, y and z, each of this many threads.
    pub fn new(blocks: [usize; 3], threads: usize) -> Self {
        Self { blocks, threads, shared_bytes: 0 }
    }

    /// This many blocks along x, each of this many threads.
    pub fn blocks(blocks: usize, threads: usize) -> Self {
        Self::new([blocks, 1, 1], threads)
    }

    /// At least this many threads, in blocks of 256.
    pub fn threads(count: usize) -> Self {
        Self::blocks(count.div_ceil(256), 256)
    }

    /// At least this many warps of 32 threads, in blocks of four.
    pub fn warps(count: usize) -> Self {
        Self::blocks(count.div_ceil(4), 4 * WARP)
    }

    /// Blocks that each work through `items`, with a thread for about every `share` of them.
    #[doc(hidden)]
    pub fn teams(blocks: usize, items: usize, share: usize) -> Self {
        Self::blocks(blocks, items.div_ceil(share).next_multiple_of(WARP).clamp(WARP, 1024))
    }

    /// Gives each block this much dynamic shared memory.
    pub fn with_shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }
}

/// One argument of a launch: `&Tensor` to read, `&mut Tensor` to write, `usize` for a `long long`, `i32` or `f32`.
#[derive(Debug)]
pub struct Argument<'a>(Passed<'a>);

#[derive(Debug)]
enum Passed<'a> {
    Read(&'a Tensor),
    Write(&'a mut Tensor),
    Value(Word),
}

/// An argument as the driver takes it.
#[derive(Clone, Copy, Debug)]
pub enum Word {
    /// The bits of an `i32` or an `f32`.
    Four(u32),
    /// An address, or a `usize`.
    Eight(u64),
}

macro_rules! arguments {
    ($($type:ty => $passed:expr;)*) => {$(
        impl<'a> From<$type> for Argument<'a> {
            fn from(value: $type) -> Self {
                Self($passed(value))
            }
        }
    )*};
}

arguments! {
    &'a Tensor => Passed::Read;
    &'a mut Tensor => Passed::Write;
    usize => |value| Passed::Value(Word::Eight(value as u64));
    i32 => |value| Passed::Value(Word::Four(value as u32));
    f32 => |value| Passed::Value(Word::Four(f32::to_bits(value)));
}

impl Argument<'_> {
    fn tensor(&self) -> Option<&Tensor> {
        match &self.0 {
            Passed::Read(tensor) => Some(tensor),
            Passed::Write(tensor) => Some(tensor),
            Passed::Value(_) => None,
        }
    }
}

impl CudaKernel {
    /// The function `name` in `source`, which is usually `include_str!` of a file.
    pub const fn new(source: &'static str, name: &'static str) -> Self {
        Self { source, name }
    }

    #[doc(hidden)]
    pub fn source(&self) -> &'static str {
        self.source
    }

    #[doc(hidden)]
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Starts the kernel on its tensors' GPU, in order with mila's own work. A compiler's error, or arguments
    /// that differ from the parameters in number or size, come back as an error.
    ///
    /// # Safety
    ///
    /// The kernel must stay within its tensors, and write only to those that are passed as `&mut`.
    pub unsafe fn launch<const N: usize>(&self, grid: Grid, mut arguments: [Argument<'_>; N]) -> Result<()> {
        let mut launch = || {
            let tensors = || arguments.iter().filter_map(Argument::tensor);
            let device: Device =
                tensors().next().context("it needs a tensor to take its GPU from")?.device().clone();
            ensure!(
                tensors().all(|tensor| *tensor.device() == device),
                "its tensors are not all on {device}"
            );
            let dtype = tensors().map(Tensor::dtype).find(|dtype| dtype.is_float()).unwrap_or(DType::F32);
            let mut words = [Word::Four(0); N];
            for (word, argument) in words.iter_mut().zip(&mut arguments) {
                *word = match &mut argument.0 {
                    Passed::Read(tensor) => {
                        tensor.expect_written()?;
                        Word::Eight(tensor.address())
                    }
                    Passed::Write(tensor) => Word::Eight(tensor.output_address()?),
                    Passed::Value(value) => *value,
                };
            }
            // SAFETY: the caller's promise, and the tensors are on this device.
            unsafe { device.backend().launch(self, dtype, grid, &words) }
        };
        launch().with_context(|| format!("can't launch `{}`", self.name))
    }
}

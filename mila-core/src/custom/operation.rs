//! The trait that a user implements.

use std::ffi::c_void;
use std::iter::Sum;

use anyhow::{Result, bail};
use num_traits::{Float, NumAssign};

use super::{Dim, TensorSpec};
use crate::lazy::LazyTensor;
use crate::{Device, Element, Tensor};

/// A type that an operation computes in: `f32`, or `f64` in a gradient check. No other can implement it.
///
/// It has the usual methods of floats, and [`from_f64`](Element::from_f64) for constants.
pub trait Real: Element + Float + NumAssign + Sum {}
impl Real for f32 {}
impl Real for f64 {}

/// An operation with `INPUTS` tensors in and `OUTPUTS` out. Run it with [`dispatch`](super::dispatch).
///
/// An error or a panic in any of these methods comes back as an error that names the operation.
///
/// ```
/// use mila::custom::{Context, Dim, Operation, Real, TensorSpec, dispatch, trace};
/// use mila::{DType, Result, Tensor};
///
/// /// `[rows, width]` gives each row's length.
/// struct Lengths;
///
/// impl Operation<1, 1> for Lengths {
///     fn output_shapes(&self, [x]: [TensorSpec; 1]) -> Result<[TensorSpec; 1]> {
///         let [rows, _] = x.unpack()?;
///         Ok([TensorSpec::new([rows], x.dtype())])
///     }
///
///     fn compute<T: Real>(&self, [x]: [&Tensor; 1], [y]: [&mut Tensor; 1], _: Context) -> Result<()> {
///         let rows = x.as_slice::<T>()?.chunks(x.shape().width());
///         for (row, length) in rows.zip(y.as_mut_slice::<T>()?) {
///             *length = row.iter().map(|&x| x * x).sum::<T>().sqrt();
///         }
///         Ok(())
///     }
/// }
///
/// let cpu = mila::CpuOptions::default().open()?;
/// let x = Tensor::from_slice(&[3f32, 4.0, 5.0, 12.0], [2, 2], &cpu)?;
/// let [lengths] = dispatch(&Lengths, [&x])?;
/// assert_eq!(lengths.tensor()?.to_vec::<f32>()?, [5.0, 13.0]);
///
/// // A trace runs only the rule, so it needs no values, and sizes can be names.
/// let x = TensorSpec::new([Dim::symbol("rows"), 64.into()], DType::F32);
/// let (_, calls) = trace(|| dispatch(&Lengths, [x]))?;
/// assert_eq!(calls[0].outputs[0].to_string(), "f32 [rows]");
/// # Ok::<(), mila::Error>(())
/// ```
pub trait Operation<const INPUTS: usize, const OUTPUTS: usize> {
    /// The shape rule: checks the inputs, and describes the outputs.
    fn output_shapes(&self, inputs: [TensorSpec; INPUTS]) -> Result<[TensorSpec; OUTPUTS]>;

    /// Writes the outputs, which have the shapes that the rule gave. A dimension that depends on data starts
    /// at its bound: [`fit`](Tensor::fit) the output to what was found.
    ///
    /// `T` is `f64` if an input is, and otherwise `f32`.
    fn compute<T: Real>(
        &self,
        inputs: [&Tensor; INPUTS],
        outputs: [&mut Tensor; OUTPUTS],
        context: Context<'_>,
    ) -> Result<()>;

    /// Its rule for autograd: from the gradients of its outputs, that of each input which has one. The rule may
    /// [`apply`](LazyTensor::apply) other operations. By default there is none, so taking a gradient is an error.
    fn gradients(
        &self,
        inputs: [&LazyTensor; INPUTS],
        output_grads: [&LazyTensor; OUTPUTS],
    ) -> Result<[Option<LazyTensor>; INPUTS]> {
        let _ = (inputs, output_grads);
        bail!("it has no rule for its gradient; implement `Operation::gradients`, or `detach` its inputs")
    }

    /// Whether, on tensors of `[batch, time, ..]`, a token's outputs depend on that token's inputs alone, and not on its
    /// position. A traced layer of a language model may give its tokens only to such an operation.
    fn treats_tokens_alone(&self) -> bool {
        false
    }

    /// What errors and traces call it. By default, the name of its type.
    fn name(&self) -> &str {
        let path = std::any::type_name::<Self>();
        path.split('<').next().and_then(|plain| plain.rsplit("::").next()).unwrap_or(path)
    }

    /// The elements of `T` that `compute` needs as scratch.
    fn scratch(&self, inputs: &[TensorSpec; INPUTS]) -> Dim {
        let _ = inputs;
        0.into()
    }

    /// The FLOPs of one call, for traces.
    fn flops(&self, inputs: &[TensorSpec; INPUTS]) -> Dim {
        let _ = inputs;
        0.into()
    }
}

/// What [`Operation::compute`] has beside its tensors.
#[derive(Debug)]
#[non_exhaustive]
pub struct Context<'a> {
    /// Where the tensors are.
    pub device: &'a Device,
    /// The elements that [`Operation::scratch`] asked for, if any. Write them before you read them.
    pub scratch: Option<&'a mut Tensor>,
}

impl Context<'_> {
    /// Whether the tensors are on a GPU, so that they need a [`CudaKernel`](super::CudaKernel) and have no slices.
    pub fn on_cuda(&self) -> bool {
        !self.device.backend().is_host()
    }

    /// On a GPU, its `CUstream`, for another library to work on. All that mila was asked to do so far is on it.
    pub fn stream(&self) -> Result<Option<*mut c_void>> {
        self.device.backend().stream()
    }
}

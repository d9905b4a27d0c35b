//! Operations of your own: a shape rule and a computation, to run, to trace or to use in a layer.
//!
//! | To | Use |
//! |---|---|
//! | write one | [`Operation`], whose rule works on [`TensorSpec`]s and [`Dim`]s |
//! | run it | [`dispatch`]; in a layer, [`dispatch_into`]; in a lazy graph, [`apply`](crate::lazy::LazyTensor::apply) |
//! | list its calls without running them | [`trace`] |
//! | give it a kernel for CUDA | [`CudaKernel`] |
//!
//! [`Layer`](crate::nn::Layer) shows how a layer is made.

pub use mila_core::custom::{
    Argument, Call, Context, CudaKernel, Dim, Grid, Operand, Operation, Real, TensorSpec, dispatch,
    dispatch_into, trace,
};

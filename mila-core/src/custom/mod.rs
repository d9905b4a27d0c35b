//! Operations that users write: a shape rule and a computation, which can be run, traced or put in a lazy graph.

mod cuda;
mod dim;
mod dispatch;
mod operation;
mod spec;
mod trace;

pub use api::*;
pub use cuda::{WARP, Word};
pub use dispatch::{catch, plan_outputs, plan_scratch};
pub(crate) use dispatch::{execute, shapes};
pub use trace::record;

/// What `mila::custom` exports.
pub mod api {
    pub use super::cuda::{Argument, CudaKernel, Grid};
    pub use super::dim::Dim;
    pub use super::dispatch::{Operand, dispatch, dispatch_into};
    pub use super::operation::{Context, Operation, Real};
    pub use super::spec::TensorSpec;
    pub use super::trace::{Call, trace};
}

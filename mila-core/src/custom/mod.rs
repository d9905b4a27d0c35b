//! Operations that users write: a shape rule and a computation, which can be run, traced or put in a lazy graph.

mod cuda;
mod dim;
mod dispatch;
mod operation;
mod spec;
mod trace;

pub use cuda::{Argument, CudaKernel, Grid};
#[doc(hidden)]
pub use cuda::{WARP, Word};
pub use dim::Dim;
pub use dispatch::{Operand, dispatch, dispatch_into};
#[doc(hidden)]
pub use dispatch::{catch, plan_outputs, plan_scratch};
pub(crate) use dispatch::{execute, execute_into, guard, shapes};
pub use operation::{Context, Operation, Real};
pub use spec::TensorSpec;
#[doc(hidden)]
pub use trace::record;
pub use trace::{Call, trace};

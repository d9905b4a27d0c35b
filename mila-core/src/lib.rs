//! Tensors, devices, operation traits, the workspace planner and the lazy graph of mila.
//!
//! Use these through the `mila` crate. Hidden items only join mila's own crates and may change.

mod buffer;
mod cache;
mod cache_folder;
mod device;
mod dtype;
mod link;
mod operation_info;
mod random;
mod shape;
mod tensor;
mod weights;
mod workspace;

#[doc(hidden)]
pub mod custom;
#[doc(hidden)]
pub mod lazy;
#[doc(hidden)]
pub mod ops;
#[doc(hidden)]
pub mod quantize;

pub use anyhow::{Error, Result};
pub use cache::{CacheLayout, KvCache, Position, SequenceState, StateView};
pub use device::Device;
pub use dtype::{DType, Element};
pub use half::{bf16, f16};
pub use operation_info::{OperationInfo, OperationKind};
pub use ops::Function;
pub use random::Random;
pub use shape::Shape;
pub use tensor::{Gradient, Tensor};
pub use weights::{Packed, Weights};
pub use workspace::{Mode, Slot};

/// What a back end implements and builds on.
#[doc(hidden)]
pub mod backend {
    pub use crate::buffer::{Allocation, HostMemory};
    pub use crate::cache::{CacheView, PAGE};
    pub use crate::cache_folder::cache_folder;
    pub use crate::device::Backend;
    pub use crate::link::{Link, Party};
    pub use crate::workspace::Workspace;
}

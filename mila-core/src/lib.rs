//! Tensors, devices, operation traits, the workspace planner and the lazy graph of mila.
//!
//! This crate is a part of [`mila`](https://docs.rs/mila), and is to be used through it. Only what `mila` exports and
//! documents is a promise: all else here joins mila's own crates, and may change in any release.

mod activation_function;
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

pub mod custom;
pub mod lazy;
#[doc(hidden)]
pub mod memory;
#[doc(hidden)]
pub mod ops;
pub mod quantize;

pub use activation_function::ActivationFunction;
pub use anyhow::{Error, Result};
#[doc(hidden)]
pub use cache::CacheLayout;
pub use cache::{KvCache, Position, SequenceState, StateView};
pub use device::Device;
pub use dtype::{DType, Element};
pub use half::{bf16, f16};
pub use operation_info::OperationInfo;
#[doc(inline)]
pub use ops::OperationKind;
pub use random::Random;
pub use shape::Shape;
pub use tensor::{Gradient, Tensor};
pub use weights::{Packed, Weights};
pub use workspace::{Mode, Slot};

/// What a back end implements and builds on.
#[doc(hidden)]
pub mod backend {
    pub use crate::buffer::{Allocation, HostMemory, Stamp};
    pub use crate::cache::{CacheView, PAGE};
    pub use crate::cache_folder::cache_folder;
    pub use crate::device::Backend;
    pub use crate::link::{Link, ProcessGroup};
    pub use crate::workspace::{Loan, Workspace};
}

//! The module tree: named parameters, buffers and children, and all that walks them.

mod cast;
mod containers;
pub(crate) mod debug;
mod ext;
mod filing;
mod init;
mod memory;
mod module;
mod parameter;
mod profile;
mod slices;
mod source;
mod state;
mod storage;
mod value;

pub use cast::CastTarget;
pub use containers::{ModuleDict, ModuleList};
pub(crate) use debug::debug_as_tree;
pub use ext::{Depth, ModuleExt};
pub(crate) use init::fresh_seed;
pub use init::{Init, InitSpec};
#[doc(hidden)]
pub use module::Instance;
pub(crate) use module::{Listing, Role};
pub use module::{Module, Visitor};
pub(crate) use parameter::Lent;
pub use parameter::{GradGuard, Parameter};
pub use profile::{Formats, QuantizationProfile};
pub use source::Source;
pub use state::{LoadOptions, Residency, StateDict};
pub use value::ParameterSpec;
pub(crate) use value::Usage;

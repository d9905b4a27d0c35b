//! The operations of lazy tensors. Memory bounds most of them, so most are plain loops, compiled once.

mod array;
mod functions;
mod map;

pub use array::{Arrays, Matmuls};
pub use map::Map;

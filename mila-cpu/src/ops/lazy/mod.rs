//! The operations of lazy tensors.
//!
//! A map is lowered once to instructions (`lower`). Each call lays out its axes (`space`), cuts it into tasks (`map`),
//! and runs the instructions on one tile at a time (`tile`), each as a SIMD loop (`loops`, `functions`).

mod array;
mod functions;
mod look_back;
mod loops;
mod lower;
mod map;
mod space;
mod tile;
mod windows;

pub use array::Arrays;
pub use map::Maps;

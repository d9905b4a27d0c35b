//! Speed, and its share of what the machine can do.

mod decode;

pub use decode::{DecodeRates, DecodeWorkload};

//! Speed, and its share of what the machine can do.

mod decode;
mod train;

pub use decode::{DecodeRates, DecodeWorkload};
pub use train::{OperationTime, TrainingSpeed};

//! Number formats, and the one quantizer that training and inference share.

mod codes;
mod format;
mod search;

pub use codes::{Codes, Layout};
pub use format::{Format, Integers, Rounding};
pub use search::{RowCodes, dither, quantize_row};

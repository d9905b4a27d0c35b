//! Number formats, and the one quantizer that training and inference share.

mod codes;
mod format;
mod search;

#[doc(hidden)]
pub use codes::{Blocks, Calibrated, Codes, Layout};
pub use format::{Format, Integers, Rounding};
#[doc(hidden)]
pub use search::{RowCodes, dither, quantize_row};

//! Speed, and its share of what the machine can do: `mila bench` as functions.
//!
//! ```
//! use mila::bench::{self, TrainWorkload};
//!
//! let config = mila::Config::load("bench/char", &["model.layers=1", "train.batch=1"])?;
//! let mut workload = TrainWorkload::default();
//! workload.steps = Some(2);
//! let rates = bench::train(&config, &workload, &mila::default_device()?, |_| {})?;
//! assert_eq!(rates.step_s.len(), 2);
//! println!("{:.0} tokens a second", rates.tokens_per_s);
//! # Ok::<(), mila::Error>(())
//! ```

mod decode;
mod train;

pub use decode::{DecodeRates, DecodeWorkload, decode};
pub use train::{OperationTime, TrainRates, TrainWorkload, train};

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

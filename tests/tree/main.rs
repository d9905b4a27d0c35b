//! The guarantees of the module tree, for built-in and user-written modules alike.

mod layers;

use mila::{Device, Result};

fn device() -> Device {
    mila::default_device().unwrap()
}

/// The whole message of a call that must fail.
#[track_caller]
fn refusal<T>(result: Result<T>) -> String {
    format!("{:#}", result.err().expect("it was not refused"))
}

//! Range checks on config values, which refuse them by name.

use std::fmt::Display;

use anyhow::{Result, anyhow};

fn expect<T: Copy + Display>(values: &[(&str, T)], rule: &str, allowed: impl Fn(T) -> bool) -> Result<()> {
    let refused = values.iter().find(|(_, value)| !allowed(*value));
    refused.map_or(Ok(()), |(name, value)| Err(anyhow!("`{name}` must be {rule}, got {value}")))
}

/// From 1 to 2^24, so that the product of two never overflows.
pub fn sizes(values: &[(&str, usize)]) -> Result<()> {
    expect(values, "from 1 to 16777216", |size| (1..=1 << 24).contains(&size))
}

/// Finite, and 0 or more.
pub fn non_negative(values: &[(&str, f64)]) -> Result<()> {
    expect(values, "0 or more", |number| number.is_finite() && number >= 0.0)
}

/// Finite, and above 0.
pub fn positive(values: &[(&str, f64)]) -> Result<()> {
    expect(values, "above 0", |number| number.is_finite() && number > 0.0)
}

/// In `[0, 1)`.
pub fn fractions(values: &[(&str, f64)]) -> Result<()> {
    expect(values, "at least 0 and below 1", |number| (0.0..1.0).contains(&number))
}

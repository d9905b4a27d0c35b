//! Range checks on config values, which refuse them by name.

use std::fmt::Display;

use anyhow::{Result, ensure};

fn expect<T: Copy + Display>(values: &[(&str, T)], rule: &str, allowed: impl Fn(T) -> bool) -> Result<()> {
    for &(name, value) in values {
        ensure!(allowed(value), "`{name}` must be {rule}, got {value}");
    }
    Ok(())
}

/// Checks that each is from 1 to 2^24, so that the product of two never overflows.
pub fn sizes(values: &[(&str, usize)]) -> Result<()> {
    expect(values, "from 1 to 16777216", |size| (1..=1 << 24).contains(&size))
}

/// Checks that each is finite, and 0 or more.
pub fn non_negative(values: &[(&str, f64)]) -> Result<()> {
    expect(values, "0 or more", |number| number.is_finite() && number >= 0.0)
}

/// Checks that each is finite, and above 0.
pub fn positive(values: &[(&str, f64)]) -> Result<()> {
    expect(values, "above 0", |number| number.is_finite() && number > 0.0)
}

/// Checks that each is in `[0, 1)`.
pub fn fractions(values: &[(&str, f64)]) -> Result<()> {
    expect(values, "at least 0 and below 1", |number| (0.0..1.0).contains(&number))
}

/// Checks that the first is below the second.
pub fn ordered([(low_name, low), (high_name, high)]: [(&str, f64); 2]) -> Result<()> {
    ensure!(low < high, "`{low_name}` must be below `{high_name}`, got {low} and {high}");
    Ok(())
}

//! The frequencies of rotary position embeddings (RoPE).

use std::f64::consts::TAU;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{config, limits};

/// Rotary position embeddings (RoPE). Element `i` of a head pairs with element `i + size / 2`, as in transformers.
#[config]
#[derive(JsonSchema)]
pub struct RopeConfig {
    /// Pair `i` rotates by `theta^(-2i / size)` radians for each position.
    #[config(default = 10_000.0)]
    pub theta: f64,
    /// How many values at the start of each head are rotated, which must be even. By default all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<usize>,
    /// How those frequencies are scaled for a longer context.
    pub scaling: Option<RopeScaling>,
}

/// A way to scale rotary frequencies.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum RopeScaling {
    /// Position interpolation: every frequency is divided by one factor.
    Linear {
        /// The divisor.
        factor: f64,
    },
    /// Llama 3's: slow pairs are divided, fast ones are kept, and those between are blended.
    Llama3 {
        /// The divisor of the slow pairs.
        factor: f64,
        /// A pair is slow if it makes fewer turns than this within the original context.
        low_freq_factor: f64,
        /// A pair is fast if it makes more turns than this.
        high_freq_factor: f64,
        /// The context before scaling.
        original_context: usize,
    },
    /// LongRoPE's: each pair's frequency is divided by a factor of its own.
    PerPair {
        /// The divisors, one for each pair.
        factors: Vec<f64>,
        /// What the rotated values are multiplied by.
        magnitude: f64,
    },
}

impl RopeConfig {
    /// Fits the settings to the heads of 4 values that a gradient check has.
    pub(crate) fn shrink(&mut self) {
        self.size = self.size.map(|_| 2);
        if let Some(RopeScaling::PerPair { factors, .. }) = &mut self.scaling {
            factors.resize(self.size.unwrap_or(4) / 2, 1.0);
        }
    }

    /// What the rotated values are multiplied by.
    pub(crate) fn magnitude(&self) -> f64 {
        if let Some(RopeScaling::PerPair { magnitude, .. }) = self.scaling { magnitude } else { 1.0 }
    }

    /// The angle, in radians for each position, of each of a head's pairs.
    #[doc(hidden)]
    pub fn frequencies(&self, head_size: usize) -> Result<Vec<f64>> {
        let size = self.size.unwrap_or(head_size);
        ensure!(
            self.size.is_none() || (size.is_multiple_of(2) && (2..=head_size).contains(&size)),
            "`rope.size` must be even, and from 2 to the head size of {head_size}, got {size}"
        );
        ensure!(size.is_multiple_of(2), "`rope` turns pairs, so the head size must be even, got {head_size}");
        // Each layer lists its frequencies when it is declared, before any check of memory.
        const LARGEST_HEAD: usize = 1 << 14;
        ensure!(
            head_size <= LARGEST_HEAD,
            "with `rope` the head size must be at most {LARGEST_HEAD}, got {head_size}; raise `heads`, or lower the width"
        );
        limits::positive(&[("rope.theta", self.theta)])?;
        let plain = (0..size / 2).map(|pair| self.theta.powf(-2.0 * pair as f64 / size as f64));
        match self.scaling {
            None => Ok(plain.collect()),
            Some(RopeScaling::Linear { factor }) => {
                limits::positive(&[("rope.scaling.factor", factor)])?;
                Ok(plain.map(|frequency| frequency / factor).collect())
            }
            Some(RopeScaling::Llama3 {
                factor,
                low_freq_factor: low,
                high_freq_factor: high,
                original_context,
            }) => {
                limits::positive(&[("rope.scaling.factor", factor), ("rope.scaling.low_freq_factor", low)])?;
                ensure!(high >= low, "`rope.scaling.high_freq_factor` must not be below `low_freq_factor`");
                let scale = |frequency: f64| {
                    let turns = original_context as f64 * frequency / TAU;
                    let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
                    frequency * (kept + (1.0 - kept) / factor)
                };
                Ok(plain.map(scale).collect())
            }
            Some(RopeScaling::PerPair { ref factors, magnitude }) => {
                ensure!(
                    factors.len() == size / 2,
                    "`rope.scaling.factors` must have a number for each of the {} pairs, but has {}",
                    size / 2,
                    factors.len()
                );
                limits::positive(&[("rope.scaling.magnitude", magnitude)])?;
                limits::positive(&Vec::from_iter(
                    factors.iter().map(|&factor| ("rope.scaling.factors", factor)),
                ))?;
                Ok(plain.zip(factors).map(|(frequency, factor)| frequency / factor).collect())
            }
        }
    }
}

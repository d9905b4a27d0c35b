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
}

impl RopeConfig {
    /// The angle, in radians for each position, of each of a head's `head_size / 2` pairs.
    #[doc(hidden)]
    pub fn frequencies(&self, head_size: usize) -> Result<Vec<f64>> {
        ensure!(
            head_size.is_multiple_of(2),
            "`rope` turns pairs, so the head size must be even, got {head_size}"
        );
        // Each layer lists its frequencies when it is declared, before any check of memory.
        const LARGEST_HEAD: usize = 1 << 14;
        ensure!(
            head_size <= LARGEST_HEAD,
            "with `rope` the head size must be at most {LARGEST_HEAD}, got {head_size}; raise `heads`, or lower the width"
        );
        limits::positive(&[("rope.theta", self.theta)])?;
        let plain = (0..head_size / 2).map(|pair| self.theta.powf(-2.0 * pair as f64 / head_size as f64));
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
        }
    }
}

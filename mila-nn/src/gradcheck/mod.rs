//! Checking backward passes against central differences, in f64.
//!
//! Every element of every input and parameter is checked. Gradients start out filled and the backward pass runs
//! twice, so one that is missing, or that overwrites where it should add, fails as a wrong one does.
//! Only the CPU has f64.
//!
//! ```
//! use mila::nn::{Mlp, MlpConfig, ModelConfig};
//! use mila::{gradcheck, prelude::*};
//!
//! let cpu = mila::CpuOptions::default().open()?;
//! let check = gradcheck::layer(Mlp::declare(MlpConfig::new(3, 5), &cpu)?, [2, 3], &cpu)?;
//! assert!(check.passed, "`{}` is off by {}", check.worst, check.max_error);
//!
//! let config = ModelConfig::from_json(r#"{"layers": 1, "block": {"norm": "rms_norm"}}"#)?;
//! assert!(gradcheck::model(&config, &cpu)?.iter().all(|check| check.passed));
//! # Ok::<(), mila::Error>(())
//! ```

mod branches;
mod catalogue;
mod differences;
mod harness;
mod models;
mod subjects;
mod suite;

use anyhow::Result;
#[doc(hidden)]
pub use catalogue::{CatalogueSample, catalogue_samples};
use mila_core::{Device, Shape};
use models::Through;
use serde::Serialize;
pub use suite::suite;
#[doc(hidden)]
pub use suite::{Sample, built_in_samples};

use crate::{Component, Layer, Model, ModelConfig, Named};

/// The largest error that passes, relative to the check's largest gradient.
pub const TOLERANCE: f64 = 1e-6;

/// The result of one check.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// What was checked.
    pub name: String,
    /// The largest error, relative to the largest gradient. It is infinite if a gradient is not finite, or if all
    /// are zero.
    pub max_error: f64,
    /// Whether `max_error` is within [`TOLERANCE`].
    pub passed: bool,
    /// The tensor with the largest error: a parameter's name, or `input`.
    pub worst: String,
    /// The number of elements that were checked.
    pub elements: usize,
}

/// What a layer is fed.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Input {
    /// Random numbers of this shape, whose gradient is checked too.
    Values(Shape),
    /// Random ids of this shape, below this bound.
    Ids(Shape, usize),
}

impl From<Shape> for Input {
    fn from(shape: Shape) -> Self {
        Self::Values(shape)
    }
}

impl<const RANK: usize> From<[usize; RANK]> for Input {
    fn from(shape: [usize; RANK]) -> Self {
        Self::Values(shape.into())
    }
}

/// Checks a layer, which runs as it does in a model: on buffers of the workspace, with a residual, and beside a
/// neighbour that overwrites its scratch between the passes.
///
/// Its parameters are cast to f64 and refilled at random, so give it one made for the purpose.
pub fn layer(layer: impl Layer, input: impl Into<Input>, device: &Device) -> Result<Check> {
    subjects::check_layer(layer.kind(), &mut Named::new(layer), input.into(), device)
}

/// Checks an architecture at a small size: each kind of component in it, and then the whole model with its loss.
pub fn model(config: &ModelConfig, device: &Device) -> Result<Vec<Check>> {
    // Shrinking could hide a mistake in the config.
    Model::declare(
        ModelConfig { vocab: config.vocab.max(1), context: config.context.max(1), ..config.clone() },
        device,
    )?;
    let small = config.shrunk()?;
    let site = small.site()?;
    let ids = Shape::from([2, 5]);
    let mut parts = vec![(small.embedding.clone(), Input::Ids(ids, small.vocab))];
    for block in small.blocks()? {
        for part in [Some(block.norm), block.attention, block.mlp].into_iter().flatten() {
            if parts.iter().all(|known| known.0 != part) {
                parts.push((part, [ids[0], ids[1], small.width].into()));
            }
        }
    }
    let mut checks = Vec::new();
    for (part, input) in parts {
        checks.push(subjects::check_layer(part.kind(), &mut *part.declare(&site, device)?, input, device)?);
    }
    checks.push(models::check_model("model", small, Through::NextTokenLoss, &[], device)?);
    Ok(checks)
}

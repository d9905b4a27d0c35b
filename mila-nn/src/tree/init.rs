//! Filling parameters with their first values.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use mila_core::{Random, Tensor};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Listing, ParameterSpec, memory};
use crate::limits;
use crate::pattern::{matches, suggestion};

/// How a parameter is filled.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Init {
    /// Every element the same.
    Constant {
        /// The value of every element.
        value: f64,
    },
    /// Normal, around zero.
    Normal {
        /// The standard deviation.
        std: f64,
    },
    /// Uniform, around zero.
    Uniform {
        /// The largest magnitude.
        bound: f64,
    },
    /// Uniform within `1 / sqrt(inputs)`, as PyTorch's `Linear`. The inputs are the last dimension.
    KaimingUniform,
}

impl Init {
    /// All zeros.
    pub const ZEROS: Self = Self::Constant { value: 0.0 };
    /// All ones.
    pub const ONES: Self = Self::Constant { value: 1.0 };

    fn check(self, spec: &ParameterSpec) -> Result<()> {
        let shape = spec.shape;
        let dtype = spec.dtype;
        ensure!(
            dtype.is_float() || matches!(self, Self::Constant { .. }),
            "a tensor of {dtype} takes only a constant"
        );
        match self {
            Self::Constant { value } => ensure!(value.is_finite(), "`value` must be finite, got {value}"),
            Self::Normal { std } => limits::non_negative(&[("std", std)])?,
            Self::Uniform { bound } => limits::non_negative(&[("bound", bound)])?,
            Self::KaimingUniform => ensure!(shape.len() >= 2, "Kaiming-uniform needs a matrix, got {shape}"),
        }
        Ok(())
    }

    fn make(self, spec: &ParameterSpec, random: Random) -> Result<Tensor> {
        let ParameterSpec { shape, dtype, device } = spec;
        let uniform = |bound: f64| {
            Tensor::from_fn(*shape, *dtype, device, |i| (2.0 * random.uniform(i as u64) - 1.0) * bound)
        };
        match self {
            Self::Constant { value } => Tensor::from_fn(*shape, *dtype, device, |_| value),
            Self::Normal { std } => {
                Tensor::from_fn(*shape, *dtype, device, |i| random.normal(i as u64) * std)
            }
            Self::Uniform { bound } => uniform(bound),
            Self::KaimingUniform => uniform((shape.width() as f64).sqrt().recip()),
        }
    }
}

/// What [`init_weights`](crate::ModuleExt::init_weights) does. A parameter's values depend on the seed and on
/// its name alone.
#[derive(Clone, Debug)]
pub struct InitSpec {
    seed: u64,
    overrides: Vec<(String, Init)>,
    refill: bool,
}

/// A different seed at each call, in the same order in every run.
pub(crate) fn fresh_seed() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl InitSpec {
    /// Fills each unbound parameter as its module declared.
    pub fn new(seed: u64) -> Self {
        Self { seed, overrides: Vec::new(), refill: false }
    }

    /// Uses `init` for the parameters whose name matches `pattern`, where `*` is any text. The last match wins.
    pub fn with(mut self, pattern: &str, init: Init) -> Self {
        self.overrides.push((pattern.into(), init));
        self
    }

    /// Fills bound parameters too.
    pub fn refill(self) -> Self {
        Self { refill: true, ..self }
    }

    pub(super) fn apply(&self, tree: &Listing<'_>) -> Result<()> {
        for (pattern, _) in &self.overrides {
            let used = tree.names().any(|name| matches(pattern, name));
            ensure!(used, "no parameter or buffer matches `{pattern}`{}", suggestion(pattern, tree.names()));
        }
        let mut work = Vec::new();
        for entry in tree.entries.iter().filter(|entry| self.refill || !entry.parameter.is_bound()) {
            let value = entry.parameter.stage();
            let chosen =
                self.overrides.iter().rfind(|(pattern, _)| entry.names().any(|name| matches(pattern, name)));
            let init = chosen.map_or(value.init, |chosen| chosen.1);
            init.check(&value.spec).with_context(|| format!("can't initialise `{}`", entry.name))?;
            work.push((entry, init));
        }
        memory::ensure_fit(
            work.iter().map(|(entry, _)| (entry.parameter, entry.parameter.spec().bytes())),
            false,
        )?;
        for (entry, init) in work {
            let mut value = entry.parameter.stage();
            let made = init.make(&value.spec, Random::new(self.seed).fork_named(&entry.name));
            value.bind(Arc::new(made.with_context(|| format!("can't initialise `{}`", entry.name))?))?;
            entry.parameter.commit(value);
        }
        Ok(())
    }
}

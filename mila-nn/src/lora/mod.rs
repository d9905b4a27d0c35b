//! Low-rank adapters (LoRA): their settings, and adding them to a module tree.
//!
//! See Hu et al., 2021, "LoRA: Low-Rank Adaptation of Large Language Models" (arXiv:2106.09685).

mod adapter;
mod merge;

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ops::Range;

pub(crate) use adapter::Adapter;
use anyhow::{Result, ensure};
pub(crate) use merge::merge;
pub use merge::{LowRank, low_ranks};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::pattern::{dotted, matches_suffix};
use crate::{Linear, Listing, Module, limits};

/// The settings of low-rank adapters. Each adds `alpha / rank * dropout(input) * a^T * b^T` to its layer's output.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LoraConfig {
    /// The width between an adapter's two factors.
    pub rank: usize,
    /// An adapter's output is multiplied by `alpha / rank`.
    pub alpha: f64,
    /// The dropout on an adapter's input.
    pub dropout: f64,
    /// The linear layers, or named slices of them, that get an adapter: dotted names or their last parts,
    /// where `*` is any text.
    pub targets: Vec<String>,
    /// Other ranks and alphas for some of the targets. Of several that match one, the last applies.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub overrides: Vec<LoraOverride>,
    /// The name of the model that is adapted, for PEFT. Training takes it from `--init`.
    pub base: Option<String>,
    /// Whether an earlier run trained weights beside the adapters, which then no longer fit `base`. Training sets it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub base_changed: bool,
    /// Whether the adapters came from PEFT, and so keep these settings whatever a run's config says. Opening sets it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub imported: bool,
}

/// Another rank and alpha for some of a [`LoraConfig`]'s adapters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct LoraOverride {
    /// The adapters to change, by patterns such as chose them.
    pub targets: Vec<String>,
    /// Their rank.
    pub rank: usize,
    /// Their output is multiplied by `alpha / rank`.
    pub alpha: f64,
}

impl LoraOverride {
    /// Gives the adapters that `targets` match this rank and this alpha.
    pub fn new(targets: Vec<String>, rank: usize, alpha: f64) -> Self {
        Self { targets, rank, alpha }
    }
}

impl LoraConfig {
    /// Adapters of this rank on every projection of attention and of MLPs, with `alpha` at 16.
    pub fn new(rank: usize) -> Self {
        Self {
            rank,
            alpha: 16.0,
            dropout: 0.0,
            targets: vec!["*_proj".into()],
            overrides: Vec::new(),
            base: None,
            base_changed: false,
            imported: false,
        }
    }

    /// Sets `targets`.
    pub fn with_targets(self, targets: &[&str]) -> Self {
        Self { targets: targets.iter().map(|&target| target.into()).collect(), ..self }
    }

    /// A small version for a gradient check. It targets every layer, as the check's model numbers its blocks anew.
    pub(crate) fn shrunk(&self) -> Self {
        Self { rank: 2, alpha: 2.0 * self.alpha / self.rank as f64, overrides: Vec::new(), ..self.clone() }
            .with_targets(&["*"])
    }
}

impl Default for LoraConfig {
    fn default() -> Self {
        Self::new(8)
    }
}

/// A named range of a `Linear`'s outputs, which can have an adapter. The adapter is in a `OnceCell` because
/// `add_adapters` reaches the layer through a shared reference.
#[derive(Clone)]
pub(crate) struct AdapterTarget {
    pub name: &'static str,
    columns: Range<usize>,
    pub adapter: OnceCell<Adapter>,
}

impl AdapterTarget {
    pub fn new(name: &'static str, columns: Range<usize>) -> Self {
        Self { name, columns, adapter: OnceCell::new() }
    }
}

/// The name and the outputs of each place for an adapter in a `Linear`: the whole, and then any slices of it.
pub type Slices = Vec<(&'static str, Range<usize>)>;

/// The places for adapters of each `Linear` in `module`, by its name.
pub fn linear_slices(module: &dyn Module) -> Vec<(String, Slices)> {
    let slices = |linear: &Linear| {
        linear.targets().iter().map(|target| (target.name, target.columns.clone())).collect()
    };
    Listing::of(module).linears.iter().map(|(name, linear)| (name.clone(), slices(linear))).collect()
}

/// The slices of `linear` that `pattern` matches. If it matches none but does match the layer, the whole layer.
fn matching_targets<'a>(pattern: &str, name: &str, linear: &'a Linear) -> Vec<&'a AdapterTarget> {
    let all = linear.targets();
    let whole = &all[0];
    let is_match = |target: &AdapterTarget| matches_suffix(pattern, &dotted(name, target.name));
    let slices: Vec<_> = all[1..].iter().filter(|slice| is_match(slice)).collect();
    if slices.is_empty() && (matches_suffix(pattern, name) || is_match(whole)) { vec![whole] } else { slices }
}

/// The last parts of the names that a target can match.
fn known_targets(tree: &Listing<'_>) -> String {
    let mut known = Vec::new();
    for (name, linear) in &tree.linears {
        let slices = linear.targets().iter().map(|target| target.name).filter(|&name| name != "whole");
        for name in name.rsplit('.').take(1).chain(slices).filter(|name| !name.is_empty()) {
            if !known.contains(&name) {
                known.push(name);
            }
        }
    }
    if known.is_empty() {
        "; `*` matches any".into()
    } else {
        format!("; their names end in {}", known.join(", "))
    }
}

/// Gives an adapter to each target, and freezes all else. A failure changes nothing.
pub(crate) fn add(tree: &Listing<'_>, config: &LoraConfig) -> Result<()> {
    limits::sizes(&[("rank", config.rank)])?;
    limits::positive(&[("alpha", config.alpha)])?;
    limits::fractions(&[("dropout", config.dropout)])?;
    ensure!(!config.targets.is_empty(), "`targets` is empty; name a layer, such as `q_proj`");
    let adapted = tree.linears.iter().any(|(_, linear)| linear.is_adapted());
    ensure!(!adapted, "the module has adapters already; merge them first");

    let mut chosen = Vec::new();
    for pattern in &config.targets {
        let before = chosen.len();
        for (name, linear) in &tree.linears {
            let own = matching_targets(pattern, name, linear).into_iter();
            chosen.extend(own.map(|target| (name, *linear, target, (config.rank, config.alpha))));
        }
        ensure!(
            chosen.len() > before,
            "no linear layer matches the target `{pattern}`{}",
            known_targets(tree)
        );
    }
    for LoraOverride { targets, rank, alpha } in &config.overrides {
        limits::sizes(&[("overrides.rank", *rank)])?;
        limits::positive(&[("overrides.alpha", *alpha)])?;
        for pattern in targets {
            let mut is_used = false;
            for (name, linear, target, size) in &mut chosen {
                if matching_targets(pattern, name, linear).iter().any(|own| own.name == target.name) {
                    *size = (*rank, *alpha);
                    is_used = true;
                }
            }
            ensure!(
                is_used,
                "no adapter matches `{pattern}` of `overrides`; add it to `targets`, or remove it"
            );
        }
    }
    // Layers that share a weight share its adapters too.
    let mut made = HashMap::new();
    let mut adapters = Vec::new();
    for (_, linear, target, size) in chosen {
        let adapter = Adapter::declare(size, config.dropout, linear.weight(), target.columns.clone())?;
        adapters.push((target, made.entry((linear.weight().id(), target.name)).or_insert(adapter).clone()));
    }
    for entry in tree.parameters() {
        entry.parameter.set_frozen(true);
    }
    for (target, adapter) in adapters {
        target.adapter.get_or_init(|| adapter);
    }
    Ok(())
}

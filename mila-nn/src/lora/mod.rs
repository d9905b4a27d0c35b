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
use crate::{Linear, Listing, limits};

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
    /// The name of the model that is adapted, for PEFT. Training takes it from `--init`.
    pub base: Option<String>,
    /// Whether an earlier run trained weights beside the adapters, which then no longer fit `base`. Training sets it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub base_changed: bool,
}

impl LoraConfig {
    /// Adapters of this rank on every projection of attention and of MLPs, with `alpha` at 16.
    pub fn new(rank: usize) -> Self {
        Self {
            rank,
            alpha: 16.0,
            dropout: 0.0,
            targets: vec!["*_proj".into()],
            base: None,
            base_changed: false,
        }
    }

    /// Sets `targets`.
    pub fn with_targets(self, targets: &[&str]) -> Self {
        Self { targets: targets.iter().map(|&target| target.into()).collect(), ..self }
    }

    /// A small version for a gradient check. It targets every layer, as the check's model numbers its blocks anew.
    pub(crate) fn shrunk(&self) -> Self {
        Self { rank: 2, alpha: 2.0 * self.alpha / self.rank as f64, ..self.clone() }.with_targets(&["*"])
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

    // Layers that share a weight share its adapters too.
    let mut made = HashMap::new();
    let mut chosen = Vec::new();
    for pattern in &config.targets {
        let before = chosen.len();
        for (name, linear) in &tree.linears {
            for target in matching_targets(pattern, name, linear) {
                let adapter = Adapter::declare(config, linear.weight(), target.columns.clone())?;
                let shared = made.entry((linear.weight().id(), target.name)).or_insert(adapter);
                chosen.push((target, shared.clone()));
            }
        }
        ensure!(
            chosen.len() > before,
            "no linear layer matches the target `{pattern}`{}",
            known_targets(tree)
        );
    }
    for entry in tree.parameters() {
        entry.parameter.set_frozen(true);
    }
    for (target, adapter) in chosen {
        target.adapter.get_or_init(|| adapter);
    }
    Ok(())
}

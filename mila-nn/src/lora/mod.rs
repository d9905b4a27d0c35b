//! Low-rank adapters (LoRA): their settings, and giving them to a tree.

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

use crate::pattern::{dotted, ends};
use crate::{Linear, Listing, limits};

/// The settings of low-rank adapters. Each adds `alpha / rank * dropout(input) * a^T * b^T` to its layer's output.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LoraConfig {
    /// The width between an adapter's two factors.
    pub rank: usize,
    /// Over the rank, what an adapter's output is multiplied by.
    pub alpha: f64,
    /// The dropout on an adapter's input.
    pub dropout: f64,
    /// The linear layers, or named slices of them, that get one: dotted names or their ends, where `*` is any text.
    pub targets: Vec<String>,
    /// The name of the model that is adapted, for PEFT. Training takes it from `--init`.
    pub base: Option<String>,
    /// Whether an earlier run trained weights beside the adapters, which then no longer fit `base`. Training sets it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub base_changed: bool,
}

impl LoraConfig {
    /// On every projection of attention and of MLPs, with `alpha` at 16.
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

    /// Adapts these in place of the default.
    pub fn with_targets(self, targets: &[&str]) -> Self {
        Self { targets: targets.iter().map(|&target| target.into()).collect(), ..self }
    }

    /// For a gradient check, whose blocks have other numbers.
    pub(crate) fn shrunk(&self) -> Self {
        Self { rank: 2, alpha: 2.0 * self.alpha / self.rank as f64, ..self.clone() }.with_targets(&["*"])
    }
}

impl Default for LoraConfig {
    fn default() -> Self {
        Self::new(8)
    }
}

/// Some of a Linear's outputs, which can have an adapter. It is set through a listing, which only lends the layer.
#[derive(Clone)]
pub(crate) struct Place {
    pub name: &'static str,
    columns: Range<usize>,
    pub adapter: OnceCell<Adapter>,
}

impl Place {
    pub fn new(name: &'static str, columns: Range<usize>) -> Self {
        Self { name, columns, adapter: OnceCell::new() }
    }
}

/// The slices that `target` matches; or with none, the whole layer if it matches that.
fn places<'a>(target: &str, name: &str, linear: &'a Linear) -> Vec<&'a Place> {
    let all = linear.places();
    let matching = |place: &&Place| ends(target, &dotted(name, place.name));
    let slices: Vec<_> = all[1..].iter().filter(matching).collect();
    if slices.is_empty() && (ends(target, name) || matching(&&all[0])) { vec![&all[0]] } else { slices }
}

/// The last parts of the names that a target can match.
fn known_targets(tree: &Listing<'_>) -> String {
    let mut known = Vec::new();
    for (name, linear) in &tree.linears {
        let slices = linear.places().iter().map(|place| place.name).filter(|&name| name != "whole");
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
    for target in &config.targets {
        let before = chosen.len();
        for (name, linear) in &tree.linears {
            for place in places(target, name, linear) {
                let adapter = Adapter::declare(config, linear.weight(), place.columns.clone())?;
                chosen
                    .push((place, made.entry((linear.weight().id(), place.name)).or_insert(adapter).clone()));
            }
        }
        ensure!(
            chosen.len() > before,
            "no linear layer matches the target `{target}`{}",
            known_targets(tree)
        );
    }
    tree.parameters().for_each(|entry| entry.slot.set_frozen(true));
    for (place, adapter) in chosen {
        place.adapter.get_or_init(|| adapter);
    }
    Ok(())
}

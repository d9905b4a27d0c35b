//! Which rule, rate and decay each parameter of a module gets.

use anyhow::{Result, ensure};
use mila_core::DType;
use mila_core::ops::{Matrices, MuonRule, OptimizerSpec, Rule};

use super::OptimizerConfig;
use super::config::Common;
use crate::pattern::{matches, suggestion};
use crate::{Listing, Module, Parameter};

/// A parameter that the optimizer updates, with its own settings.
pub(super) struct Member {
    pub name: String,
    pub parameter: Parameter,
    pub lr: f64,
    pub weight_decay: f64,
    /// The number of state tensors that it has: 2 under AdamW, 1 under Muon or SGD with momentum, else 0.
    pub moments: usize,
}

impl Member {
    pub fn moment_name(&self, index: usize) -> String {
        format!("{}.moment{}", self.name, index + 1)
    }
}

/// Patterns for the matrices that have a row for each id or expert. Rows that are seldom used would move as far
/// as the rest if their update were made orthogonal. A short convolution's weight is no linear map either.
fn tables(root: &dyn Module, tree: &Listing<'_>) -> Vec<String> {
    let children = tree.children.iter().map(|child| (format!("{}.", child.name), child.module));
    let within = |(path, module): (String, &dyn Module)| {
        let parts: &[&str] = match module.kind() {
            "embedding" | "lpe" | "causal_conv" => &["*"],
            "model" => &["embedding.*", "head.*"],
            "moe" => &["router.*"],
            _ => &[],
        };
        parts.iter().map(move |part| format!("{path}{part}"))
    };
    children.chain([(String::new(), root)]).flat_map(within).collect()
}

/// Each parameter that is not frozen, once, and the spec of the operation that updates them. There is at least one.
pub(super) fn list(
    config: &OptimizerConfig,
    module: &dyn Module,
    dtype: DType,
) -> Result<(Vec<Member>, OptimizerSpec)> {
    let rule = config.rule()?;
    let Common { lr, weight_decay, groups } = config.common();
    let tree = Listing::of(module);
    let muon = if let OptimizerConfig::Muon(muon) = config { Some(muon) } else { None };
    let names = || tree.parameters().flat_map(|entry| entry.names());
    let excluded = muon.map_or(&[][..], |muon| &muon.exclude);
    let patterns = groups.iter().map(|group| ("group", &group.pattern));
    for (role, pattern) in patterns.chain(excluded.iter().map(|pattern| ("exclusion", pattern))) {
        ensure!(
            names().any(|name| matches(pattern, name)),
            "no parameter matches the {role} `{pattern}`{}",
            suggestion(pattern, names())
        );
    }
    ensure!(names().next().is_some(), "the module has no parameters to optimize");
    ensure!(tree.trainable().next().is_some(), "every parameter is frozen, so there is nothing to train");

    let not_hidden = [&tables(module, &tree), excluded].concat();
    let mut members = Vec::new();
    let mut tensors = Vec::new();
    let mut sizes = Vec::new();
    for entry in tree.trainable() {
        let shape = entry.parameter.spec().shape;
        let is_named = |pattern: &String| entry.names().any(|name| matches(pattern, name));
        let matrices = match *shape {
            [ref stack @ .., rows, cols]
                if muon.is_some() && shape.elements() > 0 && !not_hidden.iter().any(is_named) =>
            {
                Some(Matrices { count: stack.iter().product(), rows, cols })
            }
            _ => None,
        };
        let lr = muon.filter(|_| matrices.is_none()).map_or(lr, |muon| muon.adamw_lr);
        let weight_decay = if shape.len() > 1 { weight_decay } else { 0.0 };
        let own = || groups.iter().rev().filter(|group| is_named(&group.pattern));
        members.push(Member {
            name: entry.name.clone(),
            parameter: entry.parameter.clone(),
            lr: own().find_map(|group| group.lr).unwrap_or(lr),
            weight_decay: own().find_map(|group| group.weight_decay).unwrap_or(weight_decay),
            moments: match rule {
                Rule::AdamW { .. } => 2 - usize::from(matrices.is_some()),
                Rule::Sgd { momentum } => usize::from(momentum != 0.0),
            },
        });
        tensors.push(matrices);
        sizes.push(shape.elements());
    }
    let muon =
        muon.map(|muon| MuonRule { momentum: muon.momentum, iterations: muon.iterations, dtype, tensors });
    Ok((members, OptimizerSpec { rule, muon, sizes }))
}

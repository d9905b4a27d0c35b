//! Reading adapters out of a tree, and adding them into its weights.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use mila_core::{DType, Shape, Tensor};

use crate::pattern::dotted;
use crate::{Listing, Module, Parameter, Source, StateDict, Usage};

/// What an adapter adds to some rows of a weight: `scale * b * a`.
#[derive(Clone)]
pub struct LowRank {
    /// The weight's name.
    pub weight: String,
    /// The rows of the weight that the adapter adds to.
    pub rows: Range<usize>,
    /// `[rank, inputs]`
    pub a: Tensor,
    /// `[rows, rank]`
    pub b: Tensor,
    /// `alpha / rank`
    pub scale: f64,
}

/// A copy of every adapter in `module`.
pub fn low_ranks(module: &dyn Module) -> Result<Vec<LowRank>> {
    listed(&Listing::of(module))
}

fn listed(tree: &Listing<'_>) -> Result<Vec<LowRank>> {
    let mut all = Vec::new();
    for (name, linear) in &tree.linears {
        for adapter in linear.adapters() {
            let read =
                |factor: &Parameter| factor.to_tensor().with_context(|| format!("an adapter of `{name}`"));
            all.push(LowRank {
                weight: dotted(name, "weight"),
                rows: adapter.columns(),
                a: read(&adapter.a)?,
                b: read(&adapter.b)?,
                scale: adapter.scale,
            });
        }
    }
    Ok(all)
}

/// A weight plus its adapters, summed in f64 when it is read.
struct Merged {
    weight: Arc<dyn Source>,
    adapters: Vec<LowRank>,
}

impl Source for Merged {
    fn shape(&self) -> Shape {
        self.weight.shape()
    }

    fn dtype(&self) -> DType {
        self.adapters[0].a.dtype()
    }

    fn read(&self) -> Result<Tensor> {
        let weight = self.weight.read()?;
        let inputs = self.shape().width();
        let mut sums = weight.to_vec::<f64>()?;
        for LowRank { rows, a, b, scale, .. } in &self.adapters {
            let rank = a.shape().rows();
            let a = a.to_vec::<f64>()?;
            let b = b.to_vec::<f64>()?;
            for (sums, b) in sums[rows.start * inputs..].chunks_exact_mut(inputs).zip(b.chunks_exact(rank)) {
                for (a, b) in a.chunks_exact(inputs).zip(b) {
                    for (sum, a) in sums.iter_mut().zip(a) {
                        *sum += scale * b * a;
                    }
                }
            }
        }
        Tensor::from_fn(self.shape(), self.dtype(), weight.device(), |at| sums[at])
    }

    fn is_on_disk(&self) -> bool {
        self.weight.is_on_disk()
    }
}

/// The tree's state dict `stored`, without its adapters and with each of them added into its weight.
pub(crate) fn merge(tree: &Listing<'_>, stored: StateDict) -> Result<StateDict> {
    let all = listed(tree)?;
    let mut merged = StateDict::new();
    let adapted: HashSet<&str> = all.iter().map(|adapter| &*adapter.weight).collect();
    for entry in tree.persistent().filter(|entry| entry.parameter.usage() != Usage::Adapter) {
        let weight = stored.source(&entry.name).context("a parameter is not in the state dict")?;
        let names = if entry.names().any(|name| adapted.contains(name)) { usize::MAX } else { 1 };
        for name in entry.names().take(names) {
            let adapters: Vec<_> = all.iter().filter(|adapter| adapter.weight == name).cloned().collect();
            let weight = weight.clone();
            merged.insert_source(
                name,
                if adapters.is_empty() { weight } else { Arc::new(Merged { weight, adapters }) },
            );
        }
    }
    Ok(merged)
}

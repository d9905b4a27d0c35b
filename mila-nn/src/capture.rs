//! Keeping copies of activations and their gradients, by dotted name.

use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use indexmap::{IndexMap, IndexSet};
use mila_core::Tensor;
use parking_lot::Mutex;

use crate::pattern::{matches, suggestion};

/// The latest copies of one activation.
#[derive(Default)]
struct Copies {
    value: Option<Tensor>,
    gradient: Option<Tensor>,
}

/// A place in a layer whose activation can be captured. Unless the build asked for it, recording does nothing.
///
/// [`Planner::tap`](crate::Planner::tap) gives one. The default, and any clone, is not captured.
#[derive(Default)]
pub struct Tap(Option<Arc<Mutex<Copies>>>);

/// A tensor with the shape of `like`: `held` if that is large enough, or else a new one.
fn reuse_or_allocate(like: &Tensor, held: Option<Tensor>) -> Result<Tensor> {
    if let Some(mut held) = held
        && held.fit(like.shape()).is_ok()
    {
        return Ok(held);
    }
    Tensor::zeros(like.shape(), like.dtype(), like.device())
}

fn keep(tensor: &Tensor, held: &mut Option<Tensor>) -> Result<()> {
    let copy = reuse_or_allocate(tensor, held.take())?;
    held.insert(copy).copy_from(tensor)
}

impl Tap {
    /// Copies the activation, in a forward pass.
    #[inline]
    pub fn record(&self, value: &Tensor) -> Result<()> {
        if let Some(copies) = &self.0 {
            keep(value, &mut copies.lock().value)?;
        }
        Ok(())
    }

    /// Copies the activation's gradient, in a backward pass.
    #[inline]
    pub fn record_gradient(&self, gradient: &Tensor) -> Result<()> {
        if let Some(copies) = &self.0 {
            keep(gradient, &mut copies.lock().gradient)?;
        }
        Ok(())
    }

    pub(crate) fn is_on(&self) -> bool {
        self.0.is_some()
    }

    /// Has `write` put the gradient of `value` straight into the copy.
    pub(crate) fn fill_gradient(
        &self,
        value: &Tensor,
        write: impl FnOnce(&mut Tensor) -> Result<()>,
    ) -> Result<()> {
        let copies = self.0.as_ref().context("the activation is not captured")?;
        let mut gradient = reuse_or_allocate(value, copies.lock().gradient.take())?;
        write(&mut gradient)?;
        // `write` may have swapped in a workspace buffer's tensor. Keeping only a clone gives that buffer back.
        copies.lock().gradient = Some(gradient.clone());
        Ok(())
    }
}

impl Clone for Tap {
    fn clone(&self) -> Self {
        Self::default()
    }
}

/// What one build captures.
#[derive(Default)]
pub(crate) struct Captures {
    patterns: Vec<String>,
    offered: IndexSet<String>,
    taken: IndexMap<String, Arc<Mutex<Copies>>>,
}

impl Captures {
    pub fn new(patterns: Vec<String>) -> Self {
        Self { patterns, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    /// Offers an activation for capture. If two have one name, only the first is captured.
    pub fn offer(&mut self, name: impl FnOnce() -> String) -> Tap {
        if self.is_empty() {
            return Tap::default();
        }
        let name = name();
        let wanted = self.patterns.iter().any(|pattern| matches(pattern, &name));
        let first = !name.is_empty() && self.offered.insert(name.clone());
        Tap((wanted && first).then(|| self.taken.entry(name).or_default().clone()))
    }

    /// Fails if a pattern matched nothing.
    pub fn check(&self) -> Result<()> {
        for pattern in &self.patterns {
            ensure!(
                self.names().any(|name| matches(pattern, name)),
                "there is no activation `{pattern}` to capture{}",
                suggestion(pattern, self.offered.iter().map(String::as_str))
            );
        }
        Ok(())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.taken.keys().map(String::as_str)
    }

    fn copies(&self, name: &str) -> Result<&Arc<Mutex<Copies>>> {
        self.taken.get(name).with_context(|| {
            format!("`{name}` is not captured; name it in `Build::capture`{}", suggestion(name, self.names()))
        })
    }

    pub fn activation(&self, name: &str) -> Result<Tensor> {
        let value = self.copies(name)?.lock().value.clone();
        value.with_context(|| format!("no pass has computed `{name}` yet; {FUSED}"))
    }

    pub fn gradient(&self, name: &str) -> Result<Tensor> {
        let gradient = self.copies(name)?.lock().gradient.clone();
        gradient.with_context(|| format!("no backward pass has computed the gradient of `{name}`; {FUSED}"))
    }
}

const FUSED: &str = "run one first, and for a model's head use `forward` and `backward`, not the fused loss";

impl fmt::Debug for Tap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tap").field("captured", &self.is_on()).finish()
    }
}

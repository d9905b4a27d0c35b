//! State dicts, and loading them all or nothing.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use mila_core::Tensor;

use super::module::Entry;
use super::value::Value;
use super::{Listing, Source, memory};
use crate::pattern::{matches, suggestion};

/// Tensors by dotted name, in order. An entry may be in memory, packed or on disk: it is made dense only
/// when it is asked for, so the dict itself costs next to nothing.
#[derive(Clone, Default)]
pub struct StateDict(IndexMap<String, Arc<dyn Source>>);

impl StateDict {
    /// An empty dict.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor. A name that is there already keeps its place.
    pub fn insert(&mut self, name: impl Into<String>, tensor: Tensor) {
        self.insert_source(name, Arc::new(tensor));
    }

    /// Adds a tensor that is produced on demand.
    pub fn insert_source(&mut self, name: impl Into<String>, source: Arc<dyn Source>) {
        self.0.insert(name.into(), source);
    }

    /// Takes an entry out.
    pub fn remove(&mut self, name: &str) -> Option<Arc<dyn Source>> {
        self.0.shift_remove(name)
    }

    /// Reads one tensor.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        let source = self
            .source(name)
            .with_context(|| format!("no tensor is named `{name}`{}", suggestion(name, self.names())))?;
        source.read().with_context(|| format!("can't read `{name}`"))
    }

    /// One entry, unread.
    pub fn source(&self, name: &str) -> Option<&Arc<dyn Source>> {
        self.0.get(name)
    }

    /// The names, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// The entries, unread and in order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Arc<dyn Source>)> {
        self.0.iter().map(|(name, source)| (name.as_str(), source))
    }

    /// The number of entries.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Debug for StateDict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map()
            .entries(self.iter().map(|(name, source)| (name, (source.dtype(), source.shape()))))
            .finish()
    }
}

/// The form in which loading leaves the weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Residency {
    /// In memory and dense, ready for training.
    #[default]
    Dense,
    /// In memory and packed, ready for inference.
    Packed,
    /// Left in their file until first used. Tensors that are not from a file are dense.
    OnDisk,
}

/// How [`load_state_dict`](crate::ModuleExt::load_state_dict) treats a dict. The default is strict.
#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    missing: Vec<String>,
    unexpected: Vec<String>,
    residency: Residency,
}

impl LoadOptions {
    /// Every name must match, both ways.
    pub fn strict() -> Self {
        Self::default()
    }

    /// Leaves parameters that match `pattern`, where `*` is any text, as they are if the dict lacks them.
    pub fn allow_missing(mut self, pattern: &str) -> Self {
        self.missing.push(pattern.into());
        self
    }

    /// Skips entries that match `pattern` and have no parameter.
    pub fn allow_unexpected(mut self, pattern: &str) -> Self {
        self.unexpected.push(pattern.into());
        self
    }

    /// Chooses the form in which weights are left.
    pub fn residency(self, residency: Residency) -> Self {
        Self { residency, ..self }
    }

    /// Fails with every name that is missing, unexpected or misshapen.
    fn check(&self, tree: &Listing<'_>, dict: &StateDict) -> Result<()> {
        let allowed = |patterns: &[String], name: &str| patterns.iter().any(|pattern| matches(pattern, name));
        let mut missing = Vec::new();
        let mut misshapen = Vec::new();
        let mut known = HashSet::new();
        for entry in tree.persistent() {
            known.extend(entry.names());
            if !entry.names().any(|name| dict.source(name).is_some() || allowed(&self.missing, name)) {
                missing.push(entry.name.clone());
            }
            let spec = entry.parameter.spec();
            let saved = entry.parameter.saved_shape();
            for (name, source) in entry.names().filter_map(|name| Some((name, dict.source(name)?))) {
                if ![spec.shape, saved].contains(&source.shape()) {
                    misshapen.push(format!("{name} is {}, not {saved}", source.shape()));
                } else if source.dtype().is_float() != spec.dtype.is_float() {
                    misshapen.push(format!("{name} is {}, not {}", source.dtype(), spec.dtype));
                }
            }
        }
        let unexpected =
            dict.names().filter(|name| !known.contains(name) && !allowed(&self.unexpected, name));
        let lists = [
            ("missing", missing),
            ("unexpected", unexpected.map(String::from).collect()),
            ("misshapen", misshapen),
        ];
        let report: String = (lists.iter().filter(|(_, names)| !names.is_empty()))
            .map(|(fault, names)| format!("\n  {fault}: {}", names.join("; ")))
            .collect();
        ensure!(report.is_empty(), "the weights do not fit the module, so none were loaded:{report}");
        Ok(())
    }

    /// The memory that a parameter takes once it has read its file.
    fn bytes_read(&self, entry: &Entry<'_>, dict: &StateDict) -> usize {
        let source = entry.names().find_map(|name| dict.source(name)).filter(|source| source.is_on_disk());
        match (source, self.residency) {
            (None, _) | (_, Residency::OnDisk) => 0,
            (Some(source), Residency::Dense) if source.code_layout().is_none() => {
                entry.parameter.spec().bytes()
            }
            (Some(source), _) => entry.parameter.stage().stored_bytes(source.code_layout()),
        }
    }

    /// Binds `value` to `source`, and leaves it in the form that the options ask for.
    fn load(&self, value: &mut Value, source: &Arc<dyn Source>, has_grad: bool) -> Result<()> {
        value.bind(source.clone())?;
        // Packing would quantize a master weight, and lose its precision.
        let is_master = has_grad && value.storage().is_some();
        if self.residency == Residency::Packed && !is_master {
            value.pack()?;
        } else if self.residency != Residency::OnDisk {
            value.restore()?;
        }
        Ok(())
    }

    pub(super) fn apply(&self, tree: &Listing<'_>, dict: &StateDict) -> Result<()> {
        self.check(tree, dict)?;
        let needs = tree.persistent().map(|entry| (entry.parameter, self.bytes_read(entry, dict)));
        memory::ensure_fit(needs, self.residency == Residency::Packed)?;
        let mut staged = Vec::new();
        for entry in tree.persistent() {
            let mut given = entry.names().filter_map(|name| Some((name, dict.source(name)?)));
            let Some((name, source)) = given.next() else { continue };
            for (alias, _) in given {
                if dict.get(name)?.to_vec::<f32>()? != dict.get(alias)?.to_vec::<f32>()? {
                    bail!(
                        "`{name}` and `{alias}` are one tensor here, but their values differ; untie them, or drop one"
                    );
                }
            }
            let mut value = entry.parameter.stage();
            self.load(&mut value, source, entry.parameter.grad().is_some())
                .with_context(|| format!("can't load `{name}`"))?;
            staged.push((entry.parameter, value));
        }
        for (parameter, value) in staged {
            parameter.commit(value);
        }
        Ok(())
    }
}

//! Modules that only hold others. Their owner plans and runs them, as `planner.child("heads.0", ..)`.

use std::ops::{Deref, DerefMut};

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;

use super::{Module, Visitor};
use crate::Layer;
use crate::pattern::suggestion;

/// Modules named `0`, `1` and so on, with the methods of a `Vec`. By default they are layers of any type.
#[derive(Clone)]
pub struct ModuleList<M = Box<dyn Layer>>(Vec<M>);

impl<M> ModuleList<M> {
    /// An empty list.
    pub fn new() -> Self {
        Self(Vec::new())
    }
}

impl<M> Default for ModuleList<M> {
    fn default() -> Self {
        Self::new()
    }
}

impl<M> FromIterator<M> for ModuleList<M> {
    fn from_iter<I: IntoIterator<Item = M>>(modules: I) -> Self {
        Self(modules.into_iter().collect())
    }
}

impl<M> Deref for ModuleList<M> {
    type Target = Vec<M>;

    fn deref(&self) -> &Vec<M> {
        &self.0
    }
}

impl<M> DerefMut for ModuleList<M> {
    fn deref_mut(&mut self) -> &mut Vec<M> {
        &mut self.0
    }
}

impl<M: Module> Module for ModuleList<M> {
    fn kind(&self) -> &'static str {
        "module_list"
    }

    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        for (index, module) in self.0.iter().enumerate() {
            visitor.child(&index.to_string(), module);
        }
    }
}

/// Modules by name, in the order in which they were added. By default they are layers of any type.
#[derive(Clone)]
pub struct ModuleDict<M = Box<dyn Layer>>(IndexMap<String, M>);

impl<M> ModuleDict<M> {
    /// An empty dictionary.
    pub fn new() -> Self {
        Self(IndexMap::new())
    }

    /// Adds a module. A name that is there already keeps its place, and its old module is given back.
    pub fn insert(&mut self, name: &str, module: M) -> Result<Option<M>> {
        ensure!(
            !name.is_empty() && !name.contains(['.', '*']),
            "`{name}` can't name a module: a name is not empty, and holds no `.` or `*`"
        );
        Ok(self.0.insert(name.into(), module))
    }

    /// Takes a module out. The others keep their order.
    pub fn remove(&mut self, name: &str) -> Option<M> {
        self.0.shift_remove(name)
    }

    fn index(&self, name: &str) -> Result<usize> {
        let names = self.0.keys().map(String::as_str);
        self.0
            .get_index_of(name)
            .with_context(|| format!("no module is named `{name}`{}", suggestion(name, names)))
    }

    /// A module by name.
    pub fn get(&self, name: &str) -> Result<&M> {
        self.index(name).map(|index| &self.0[index])
    }

    /// A module by name, to plan or run.
    pub fn get_mut(&mut self, name: &str) -> Result<&mut M> {
        self.index(name).map(|index| &mut self.0[index])
    }

    /// The names and the modules, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &M)> {
        self.0.iter().map(|(name, module)| (name.as_str(), module))
    }

    /// The names and the modules, in order, to plan or run.
    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = (&str, &mut M)> {
        self.0.iter_mut().map(|(name, module)| (name.as_str(), module))
    }
}

impl<M> Default for ModuleDict<M> {
    fn default() -> Self {
        Self::new()
    }
}

impl<M: Module> Module for ModuleDict<M> {
    fn kind(&self) -> &'static str {
        "module_dict"
    }

    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        for (name, module) in self.iter() {
            visitor.child(name, module);
        }
    }
}

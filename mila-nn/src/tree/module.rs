//! The trait that puts a type in the tree, and the one walk over it.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};
use mila_core::ops::{Op, Spec};
use mila_core::{DType, Device, OperationInfo, Shape};

use super::Parameter;
use crate::pattern::dotted;
use crate::{Linear, Planner};

/// A node of the module tree. [`ModuleExt`](crate::ModuleExt) has everything that can be done with one.
///
/// Two methods put a type in the tree. To run it, add [`plan`](Self::plan) and [`Layer`](crate::Layer).
/// [`#[derive(Module)]`](derive@crate::Module) writes the two from a struct's fields, and can write a simple `plan`:
///
/// ```
/// use mila::nn::{Linear, LinearConfig};
/// use mila::prelude::*;
///
/// #[derive(Module)]
/// #[module(chain(hidden, output))]
/// struct TwoLayers {
///     hidden: Linear,
///     output: Linear,
/// }
///
/// let device = mila::default_device()?;
/// let hidden = Linear::new(LinearConfig::new(4, 16), &device)?;
/// let output = Linear::new(LinearConfig::new(16, 3), &device)?;
/// let mut network = TwoLayers { hidden, output };
/// assert_eq!(network.kind(), "two_layers");
/// assert_eq!(*network.parameter_spec("output.weight")?.shape, [3, 16]);
/// assert_eq!(*network.build([32, 4])?.output, [32, 3]);
/// # Ok::<(), mila::Error>(())
/// ```
///
/// The layers of a `HashMap` have no order, so this is refused. A `ModuleDict` holds modules by name.
///
/// ```compile_fail,E0277
/// #[derive(mila::nn::Module)]
/// struct Heads {
///     heads: std::collections::HashMap<String, mila::nn::Linear>,
/// }
/// ```
///
/// Where the names are not those of fields, write the two methods by hand:
///
/// ```
/// use mila::nn::{Depth, Init, InitSpec, Linear, LinearConfig, Parameter, Visitor};
/// use mila::prelude::*;
///
/// struct Scaled {
///     gain: Parameter,
///     inner: Linear,
/// }
///
/// impl Module for Scaled {
///     fn kind(&self) -> &'static str {
///         "scaled"
///     }
///
///     fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
///         visitor.parameter("gain", &self.gain);
///         visitor.child("inner", &self.inner);
///     }
/// }
///
/// let device = mila::default_device()?;
/// let inner = Linear::declare(LinearConfig::new(4, 4), &device)?;
/// let scaled = Scaled { gain: Parameter::new([4], Init::ONES, &device), inner };
/// scaled.init_weights(&InitSpec::new(0))?;
///
/// let names = Vec::from_iter(scaled.named_parameters(Depth::All).into_iter().map(|(name, _)| name));
/// assert_eq!(names, ["gain", "inner.weight", "inner.bias"]);
/// # Ok::<(), mila::Error>(())
/// ```
pub trait Module: Send {
    /// The type's name, as a config spells it.
    fn kind(&self) -> &'static str;

    /// Lists the module's own parameters, buffers and children, always in the same order.
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>);

    /// The cold phase: checks the largest `input`, reserves memory, plans the children, and gives the
    /// output's shape. Users call [`build`](crate::ModuleExt::build), which calls this.
    fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        let _ = (input, planner);
        bail!("`{}` only holds other modules; implement `Module::plan` to build it", self.kind())
    }

    /// Says why the module can't move to `device` or become `dtype`, if it can't. `None` is no change.
    fn check_cast(&self, device: Option<&Device>, dtype: Option<DType>) -> Result<()> {
        let _ = (device, dtype);
        Ok(())
    }

    /// Which value this is. A wrapper gives that of its content.
    #[doc(hidden)]
    fn instance(&self) -> Instance {
        Instance { address: std::ptr::from_ref(self).addr(), type_name: std::any::type_name::<Self>() }
    }
}

/// Tells a module from the others. The address alone would not, as a struct shares it with a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instance {
    pub(crate) address: usize,
    pub(crate) type_name: &'static str,
}

impl Instance {
    /// Whether its type is one of mila's own, which a traced layer of any formula is too.
    pub(crate) fn is_built_in(&self) -> bool {
        self.type_name.starts_with(concat!(env!("CARGO_CRATE_NAME"), "::"))
    }
}

impl<M: Module + ?Sized> Module for Box<M> {
    fn kind(&self) -> &'static str {
        (**self).kind()
    }

    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        (**self).visit(visitor);
    }

    fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        (**self).plan(input, planner)
    }

    fn check_cast(&self, device: Option<&Device>, dtype: Option<DType>) -> Result<()> {
        (**self).check_cast(device, dtype)
    }

    fn instance(&self) -> Instance {
        (**self).instance()
    }
}

/// Whether a tensor of a module is trained.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Parameter,
    Buffer { persistent: bool },
}

pub(super) enum Member<'a> {
    /// A parameter or a buffer.
    Tensor(&'a Parameter, Role),
    Child(&'a dyn Module),
}

/// Collects what one module lists in [`Module::visit`].
pub struct Visitor<'a> {
    pub(super) members: Vec<(String, Member<'a>)>,
    pub(crate) operations: Vec<&'a OperationInfo>,
    device: Option<&'a Device>,
    /// The module itself, if it is a `Linear`, so that LoRA can find it.
    pub(crate) linear: Option<&'a Linear>,
}

impl<'a> Visitor<'a> {
    /// What `module` says that it holds.
    pub(super) fn of(module: &'a (impl Module + ?Sized)) -> Self {
        let mut visitor = Self { members: Vec::new(), operations: Vec::new(), device: None, linear: None };
        module.visit(&mut visitor);
        visitor
    }

    /// A tensor that training updates.
    pub fn parameter(&mut self, name: &str, parameter: &'a Parameter) {
        self.members.push((name.into(), Member::Tensor(parameter, Role::Parameter)));
    }

    /// A tensor that has no gradient. Only a `persistent` one is in the state dict.
    pub fn buffer(&mut self, name: &str, buffer: &'a Parameter, persistent: bool) {
        self.members.push((name.into(), Member::Tensor(buffer, Role::Buffer { persistent })));
    }

    /// A module within this one.
    pub fn child(&mut self, name: &str, child: &'a dyn Module) {
        self.members.push((name.into(), Member::Child(child)));
    }

    /// Where a module without tensors runs, unless the tree around it has some.
    pub fn default_device(&mut self, device: &'a Device) {
        self.device = Some(device);
    }

    pub(crate) fn optional_child(&mut self, name: &str, child: &'a Option<impl Module>) {
        if let Some(child) = child {
            self.child(name, child);
        }
    }

    pub(crate) fn operation<S: Spec>(&mut self, op: &'a Op<S>) {
        self.operations.extend(op.info());
    }
}

/// A parameter or a buffer, listed once under its first name.
pub(crate) struct Entry<'a> {
    pub name: String,
    /// The other names of a shared tensor.
    pub aliases: Vec<String>,
    pub parameter: &'a Parameter,
    pub role: Role,
}

impl Entry<'_> {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.name).chain(&self.aliases).map(String::as_str)
    }
}

pub(crate) struct Child<'a> {
    pub name: String,
    pub module: &'a dyn Module,
    pub depth: usize,
    /// Whether it is a clone of an earlier child, or within one.
    pub repeated: bool,
}

/// A whole tree, flat and in registration order.
#[derive(Default)]
pub(crate) struct Listing<'a> {
    pub entries: Vec<Entry<'a>>,
    pub children: Vec<Child<'a>>,
    pub operations: Vec<(String, &'a OperationInfo)>,
    /// Every `Linear` under its name, clones too.
    pub linears: Vec<(String, &'a Linear)>,
    pub default_device: Option<&'a Device>,
    /// The index in `entries` of each `Parameter::id`.
    index: HashMap<usize, usize>,
    /// The kind, the subtree's size and the parameter ids of each child so far, by which a clone is known.
    seen: HashSet<(&'static str, usize, Vec<usize>)>,
}

impl<'a> Listing<'a> {
    /// Everything down to `levels` below the root.
    pub fn down_to(root: &'a (impl Module + ?Sized), levels: usize) -> Self {
        let mut listing = Self::default();
        listing.add(Visitor::of(root), "", 0, levels);
        listing
    }

    pub fn of(root: &'a (impl Module + ?Sized)) -> Self {
        Self::down_to(root, usize::MAX)
    }

    /// Adds what `visitor` holds, under `path`. Gives the ids of all the parameters and buffers in that subtree.
    fn add(&mut self, visitor: Visitor<'a>, path: &str, depth: usize, levels: usize) -> Vec<usize> {
        self.operations.extend(visitor.operations.into_iter().map(|info| (path.to_owned(), info)));
        self.linears.extend(visitor.linear.map(|linear| (path.to_owned(), linear)));
        self.default_device = self.default_device.or(visitor.device);
        let mut ids = Vec::new();
        for (name, member) in visitor.members {
            let name = dotted(path, &name);
            match member {
                Member::Tensor(parameter, role) => {
                    ids.push(parameter.id());
                    let at = *self.index.entry(parameter.id()).or_insert(self.entries.len());
                    match self.entries.get_mut(at) {
                        Some(first) => first.aliases.push(name),
                        None => self.entries.push(Entry { name, aliases: Vec::new(), parameter, role }),
                    }
                }
                Member::Child(module) if depth < levels => {
                    let at = self.children.len();
                    self.children.push(Child { name: name.clone(), module, depth, repeated: false });
                    let own = self.add(Visitor::of(module), &name, depth + 1, levels);
                    ids.extend(&own);
                    // The size of its subtree tells a clone from a wrapper, which has the same parameters too.
                    if !own.is_empty() && !self.seen.insert((module.kind(), self.children.len() - at, own)) {
                        for child in &mut self.children[at..] {
                            child.repeated = true;
                        }
                    }
                }
                Member::Child(_) => {}
            }
        }
        ids
    }

    pub fn parameters(&self) -> impl Iterator<Item = &Entry<'a>> {
        self.entries.iter().filter(|entry| entry.role == Role::Parameter)
    }

    /// The parameters that are not frozen.
    pub fn trainable(&self) -> impl Iterator<Item = &Entry<'a>> {
        self.parameters().filter(|entry| !entry.parameter.is_frozen())
    }

    /// The parameters and buffers that a state dict holds.
    pub fn persistent(&self) -> impl Iterator<Item = &Entry<'a>> {
        self.entries.iter().filter(|entry| entry.role != Role::Buffer { persistent: false })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().flat_map(Entry::names)
    }
}

//! A module prints as its kind, with its parameters, buffers and children.

use std::fmt::{self, Debug, Formatter};

use super::module::Member;
use crate::{Block, Layer, Loss, Model, Module, ModuleDict, ModuleList, Named, Operator, Visitor};

fn describe(kind: &str, visitor: &Visitor<'_>, f: &mut Formatter<'_>) -> fmt::Result {
    let mut fields = f.debug_struct(kind);
    for (name, member) in &visitor.members {
        match member {
            Member::Tensor(parameter, _) => fields.field(name, parameter),
            Member::Child(child) => fields.field(name, child),
        };
    }
    fields.finish()
}

impl Debug for Visitor<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        describe("Visitor", self, f)
    }
}

pub(crate) fn fmt_tree(module: &(impl Module + ?Sized), f: &mut Formatter<'_>) -> fmt::Result {
    describe(module.kind(), &Visitor::of(module), f)
}

/// Implements `Debug` for each of these module types. A generic one starts with `impl[PARAMETERS]`.
macro_rules! debug_as_tree {
    (impl[$($generics:tt)*] $module:ty) => {
        impl<$($generics)*> std::fmt::Debug for $module {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                $crate::tree::debug::fmt_tree(self, f)
            }
        }
    };
    ($($module:ty),*) => {$(
        $crate::tree::debug_as_tree!(impl[] $module);
    )*};
}
pub(crate) use debug_as_tree;

debug_as_tree!(dyn Module + '_, dyn Layer + '_, dyn Loss + '_, dyn Operator + '_, Block, Model);
debug_as_tree!(impl[L: Layer + ?Sized] Named<L>);
debug_as_tree!(impl[M: Module] ModuleList<M>);
debug_as_tree!(impl[M: Module] ModuleDict<M>);

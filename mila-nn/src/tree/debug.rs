//! A module prints as its kind, with its slots and its children.

use std::fmt::{self, Debug, Formatter};

use super::module::Member;
use crate::*;

fn describe(kind: &str, visitor: &Visitor<'_>, f: &mut Formatter<'_>) -> fmt::Result {
    let mut fields = f.debug_struct(kind);
    for (name, member) in &visitor.members {
        match member {
            Member::Slot(slot, _) => fields.field(name, slot),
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

macro_rules! modules {
    ($($([$($generics:tt)*])? { $module:ty })*) => {$(
        impl<$($($generics)*)?> Debug for $module {
            fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
                describe(self.kind(), &Visitor::of(self), f)
            }
        }
    )*};
}

modules! {
    { dyn Module + '_ } { dyn Layer + '_ } { dyn Loss + '_ }
    [L: Layer + ?Sized] { Named<L> } [M: Module] { ModuleList<M> } [M: Module] { ModuleDict<M> }
    { Activation } { Attention } { Block } { CrossEntropyLoss } { Dropout } { Embedding } { Flatten } { Identity }
    { LayerNorm } { Linear } { LogSoftmax } { Lpe } { Mlp } { Model } { Moe } { MseLoss } { RmsNorm } { Sequential }
    { Sigmoid } { Softmax } { Tanh }
}

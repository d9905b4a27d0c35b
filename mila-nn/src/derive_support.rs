//! All that the code written by `mila-derive` names.

pub use anyhow::Result;
use mila_core::ops::{Op, Spec};
pub use mila_core::{DType, Device, Shape};
use mila_core::{SequenceState, Slot, Tensor};
pub use serde;

pub use crate::json::is_unset;
use crate::pass::Pass;
pub use crate::{Module, Planner, Site, Visitor};
use crate::{NoSettings, Parameter, Tap};

/// A type that a field of a derived [`Module`] can have.
#[diagnostic::on_unimplemented(
    message = "`#[derive(Module)]` can't tell what a field of type `{Self}` holds",
    label = "neither a `Parameter`, a `Module` nor a plain value",
    note = "if it holds no parameters, mark it `#[module(skip)]`; otherwise make its type a `Module`"
)]
pub trait Field {
    /// Whether it never holds anything to list, so that a long `Vec` of it need not be walked.
    const IS_PLAIN: bool = false;

    /// Lists what the field holds, under `name`.
    fn visit_field<'a>(&'a self, name: &str, visitor: &mut Visitor<'a>);
}

#[diagnostic::do_not_recommend]
impl<M: Module> Field for M {
    fn visit_field<'a>(&'a self, name: &str, visitor: &mut Visitor<'a>) {
        visitor.child(name, self);
    }
}

impl Field for Parameter {
    fn visit_field<'a>(&'a self, name: &str, visitor: &mut Visitor<'a>) {
        visitor.parameter(name, self);
    }
}

impl<S: Spec> Field for Op<S> {
    fn visit_field<'a>(&'a self, _: &str, visitor: &mut Visitor<'a>) {
        visitor.operation(self);
    }
}

impl Field for Device {
    fn visit_field<'a>(&'a self, _: &str, visitor: &mut Visitor<'a>) {
        visitor.default_device(self);
    }
}

impl<T: Field> Field for Option<T> {
    const IS_PLAIN: bool = T::IS_PLAIN;

    fn visit_field<'a>(&'a self, name: &str, visitor: &mut Visitor<'a>) {
        if let Some(content) = self {
            content.visit_field(name, visitor);
        }
    }
}

fn visit_numbered<'a, T: Field>(items: &'a [T], name: &str, visitor: &mut Visitor<'a>) {
    if T::IS_PLAIN {
        return;
    }
    for (index, item) in items.iter().enumerate() {
        item.visit_field(&format!("{name}.{index}"), visitor);
    }
}

impl<T: Field> Field for Vec<T> {
    const IS_PLAIN: bool = T::IS_PLAIN;

    fn visit_field<'a>(&'a self, name: &str, visitor: &mut Visitor<'a>) {
        visit_numbered(self, name, visitor);
    }
}

impl<T: Field, const N: usize> Field for [T; N] {
    const IS_PLAIN: bool = T::IS_PLAIN;

    fn visit_field<'a>(&'a self, name: &str, visitor: &mut Visitor<'a>) {
        visit_numbered(self, name, visitor);
    }
}

macro_rules! plain_fields {
    ($($plain:ty),*) => {$(
        impl Field for $plain {
            const IS_PLAIN: bool = true;

            fn visit_field<'a>(&'a self, _: &str, _: &mut Visitor<'a>) {}
        }
    )*};
}

plain_fields!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize, f32, f64, bool, String);
plain_fields!(Shape, DType, Tensor, Slot, Tap, SequenceState, Pass, NoSettings);

/// A type that a field marked `#[module(buffer)]` can have.
#[diagnostic::on_unimplemented(
    message = "a buffer is a `Parameter` or an `Option` of one, and not a `{Self}`"
)]
pub trait Buffer {
    /// Lists it under `name`, if it is there.
    fn visit_buffer<'a>(&'a self, name: &str, persistent: bool, visitor: &mut Visitor<'a>);
}

impl Buffer for Parameter {
    fn visit_buffer<'a>(&'a self, name: &str, persistent: bool, visitor: &mut Visitor<'a>) {
        visitor.buffer(name, self, persistent);
    }
}

impl Buffer for Option<Parameter> {
    fn visit_buffer<'a>(&'a self, name: &str, persistent: bool, visitor: &mut Visitor<'a>) {
        if let Some(buffer) = self {
            visitor.buffer(name, buffer, persistent);
        }
    }
}

/// A type that a field named in `#[module(chain(..))]` can have.
#[diagnostic::on_unimplemented(
    message = "a field of type `{Self}` can't be in a `chain`, as it is not a `Module`",
    note = "write the plan yourself, and name it with `#[module(plan = Self::make_plan)]`"
)]
pub trait Chained {
    /// Plans the field for `input`, and gives its output's shape.
    fn plan_field(&mut self, name: &str, input: Shape, planner: &mut Planner) -> Result<Shape>;
}

#[diagnostic::do_not_recommend]
impl<M: Module> Chained for M {
    fn plan_field(&mut self, name: &str, input: Shape, planner: &mut Planner) -> Result<Shape> {
        planner.child(name, self, input)
    }
}

impl<S: Spec> Chained for Op<S> {
    fn plan_field(&mut self, _: &str, input: Shape, planner: &mut Planner) -> Result<Shape> {
        planner.operation(self, input)
    }
}

/// What `#[config]` implements, for `#[component]` to call.
#[diagnostic::on_unimplemented(
    message = "`#[component]` and `Formula` need a config made with `#[config]`, and `{Self}` is not one",
    note = "put `#[config]` on the config's struct, or use `NoSettings`"
)]
pub trait DerivedConfig {
    /// The body of [`Component::inherit`](crate::Component::inherit).
    fn inherit(&mut self, site: &Site);

    /// The body of [`Component::shrink`](crate::Component::shrink).
    fn shrink(&mut self);
}

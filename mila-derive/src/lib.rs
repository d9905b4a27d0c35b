//! The macros of [`mila`](https://docs.rs/mila), which write the mechanical parts of a component.
//!
//! Use them through `mila::prelude`. Their code names the crate as `::mila`, so a crate that knows it by another name
//! needs `extern crate other_name as mila;` at its root.
#![forbid(unsafe_code)]

mod component;
mod config;
mod module;

use proc_macro::TokenStream;
use quote::quote;

/// Implements `Module` for a struct: `kind` is its name in snake case, and `visit` lists its fields in order.
///
/// | A field of type | Is |
/// |---|---|
/// | `Parameter` | a parameter, under the field's name |
/// | any `Module` | a child, under the field's name |
/// | `Device` | where the module runs if it has no tensors |
/// | a number, `bool`, `String`, `Shape`, `DType`, `Tensor`, `Slot`, `Tap`, `SequenceState` or `#[config]` struct | not in the tree |
/// | an `Option` of any of these | that, if it is there |
/// | a `Vec` or an array of any of these | those, as `name.0`, `name.1` and so on |
///
/// A field of another type does not compile, so that no parameter is left out of training by accident.
///
/// | `#[module(..)]` on a field | Does |
/// |---|---|
/// | `skip` | leaves it out |
/// | `rename = "name"` | gives it another name in the tree |
/// | `buffer` | makes a `Parameter`, or an `Option` of one, a buffer, which is saved but not trained |
/// | `buffer, persistent = false` | makes it a buffer that is not saved either |
///
/// | `#[module(..)]` on the struct | Does |
/// |---|---|
/// | `kind = "name"` | gives it another `kind` |
/// | `chain(a, b)` | writes a `plan` that passes the input's shape through these fields in turn; `chain()` keeps it |
/// | `plan = Self::make_plan` | has `plan` call this function, which has the same signature |
/// | `check_cast = Self::can_cast` | has `check_cast` call this function, which has the same signature |
///
/// With neither `chain` nor `plan`, the module only holds its fields, and each child is built on its own.
///
/// The page of the `Module` trait has examples.
#[proc_macro_derive(Module, attributes(module))]
pub fn derive_module(item: TokenStream) -> TokenStream {
    module::expand(item.into()).unwrap_or_else(syn::Error::into_compile_error).into()
}

/// Makes a struct the config of a component.
///
/// The struct gets `Clone`, `Debug`, `PartialEq`, `Default`, `#[non_exhaustive]`, and a `with_FIELD` setter for each
/// field. It is read from JSON in which any key may be left out, and an unknown key is an error. `#[serde(..)]`
/// attributes work as usual. `#[config(new(a, b))]` adds a constructor that takes those fields. For a field of
/// `Option<T>`, the constructor and the setter take a `T`.
///
/// | `#[config(..)]` on a field | Does |
/// |---|---|
/// | `default = VALUE` | gives it this default, in place of its type's |
/// | `inherit` | takes the `Site`'s field of the same name, if this is a `usize` left at 0 or an `Option` left at `None` |
/// | `inherit = name` | takes that field of the `Site` instead |
/// | `shrink = VALUE` | gives it this value in a gradient check; an inherited size is small there already |
/// | `into` | has the constructor and the setter take anything that converts to it |
///
/// `inherit` and `shrink` take effect in a `Formula`, and through [`#[component]`](macro@component). The page of the `Component` trait has an
/// example.
#[proc_macro_attribute]
pub fn config(options: TokenStream, item: TokenStream) -> TokenStream {
    config::expand(options.into(), item.into()).unwrap_or_else(syn::Error::into_compile_error).into()
}

/// Completes an `impl Component` whose config is a [`#[config]`](macro@config) struct: it adds `inherit` and `shrink`,
/// as that struct's fields describe them. One that the block has already is kept.
///
/// The page of the `Component` trait has an example.
#[proc_macro_attribute]
pub fn component(options: TokenStream, item: TokenStream) -> TokenStream {
    component::expand(options.into(), item.into()).unwrap_or_else(syn::Error::into_compile_error).into()
}

/// The path of the module through which generated code names all that it needs.
fn support() -> proc_macro2::TokenStream {
    quote!(::mila::nn::derive_support)
}

#[cfg(test)]
mod tests;

//! What a row of the table of built-in components expands to.

use serde_json::Value;

use crate::registry::Factory;

/// A component type that every config can name.
pub(crate) struct BuiltIn {
    /// Its `"type"` in JSON.
    pub kind: &'static str,
    pub factory: Factory,
    pub takes: Takes,
    /// The configs that it is checked with, each after what sets it apart from the others.
    pub samples: Vec<(&'static str, Value)>,
}

/// What a layer's input holds.
#[derive(Clone, Copy)]
pub(crate) enum Takes {
    /// Floats of `[batch, sequence, width]`.
    Values,
    /// Token ids of `[batch, sequence]`.
    Ids,
}

/// Exports each row's types, implements `Debug` for its component, and lists the rows in `fn built_in_types`.
macro_rules! built_in {
    ($(
        $kind:literal => $file:ident::{$component:ident $(, $companion:ident)*} on $takes:ident {
            $($detail:literal: {$($settings:tt)*}),+ $(,)?
        }
    )*) => {
        $(pub use $file::{$component $(, $companion)*};)*

        $crate::tree::debug_as_tree!($($component),*);

        /// The rows of the table, in order.
        pub(crate) fn built_in_types() -> Vec<$crate::layers::table::BuiltIn> {
            vec![$($crate::layers::table::BuiltIn {
                kind: $kind,
                factory: $crate::registry::Factory::with_schema::<$component>(),
                takes: $crate::layers::table::Takes::$takes,
                samples: vec![$(($detail, serde_json::json!({"type": $kind, $($settings)*}))),+],
            }),*]
        }
    };
}
pub(super) use built_in;

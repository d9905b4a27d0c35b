//! How an operation's spec reaches a back end: the traits between them, and the macro behind the table in `mod.rs`.

use anyhow::Result;

use super::OperationKind;
use crate::Shape;
use crate::device::Backend;
use crate::workspace::Workspace;

/// The settings of an operation, with its shape rule.
pub trait Spec: Dispatch + Clone {
    /// The output's shape for this input, or an error if the operation does not take it.
    fn output(&self, input: Shape) -> Result<Shape>;

    /// The FLOPs of the matmuls in a forward pass, on an input that `output` accepts.
    fn flops(&self, _input: Shape) -> f64 {
        0.0
    }
}

/// The mechanical part of a [`Spec`], which its row in `operations!` implements.
#[diagnostic::on_unimplemented(note = "add a row for `{Self}` to `operations!` in mila-core/src/ops/mod.rs")]
pub trait Dispatch: Sized {
    /// The trait that a back end's struct implements, such as `dyn SoftmaxOp`.
    type Op: ?Sized;

    /// What errors and profiles call the operation.
    fn kind(&self) -> OperationKind;

    /// Calls the back end's [`Factory`] for this spec.
    fn create(&self, backend: &dyn Backend, input: Shape, workspace: &mut Workspace)
    -> Result<Box<Self::Op>>;
}

/// A back end that implements the operation of spec `S`.
#[diagnostic::on_unimplemented(
    message = "the back end `{Self}` has no operation for `{S}`",
    note = "add a row to `factories!` in its src/ops/mod.rs"
)]
pub trait Factory<S: Dispatch> {
    /// Picks kernels for inputs up to `input`, and reserves their memory in `workspace`.
    fn create(&self, spec: &S, input: Shape, workspace: &mut Workspace) -> Result<Box<S::Op>>;
}

/// From the table of operations, writes the exports, `OperationKind`, `Factories` and each spec's [`Dispatch`].
macro_rules! operations {
    ($(
        $module:ident::$spec:ident => $op:ident { $($(#[$doc:meta])* $settings:pat => $kind:ident,)+ }
    )*) => {
        $(
            #[allow(unused_imports, reason = "a file with two operations is exported twice")]
            pub use $module::*;
        )*

        /// A family of operations.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
        #[serde(rename_all = "snake_case")]
        #[non_exhaustive]
        pub enum OperationKind {
            $($($(#[$doc])* $kind,)+)*
            /// An operation of your own.
            Custom,
            /// The fused kernels of a traced layer.
            Traced,
        }

        /// A [`Factory`] for every operation, so that a back end which lacks one does not compile.
        pub trait Factories: $(Factory<$spec> +)* {}

        $(impl Dispatch for $spec {
            type Op = dyn $op;

            fn kind(&self) -> OperationKind {
                match self {
                    $($settings => OperationKind::$kind,)+
                }
            }

            fn create(
                &self,
                backend: &dyn crate::device::Backend,
                input: crate::Shape,
                workspace: &mut crate::workspace::Workspace,
            ) -> anyhow::Result<Box<dyn $op>> {
                Factory::<$spec>::create(backend, self, input, workspace)
            }
        })*
    };
}
pub(super) use operations;

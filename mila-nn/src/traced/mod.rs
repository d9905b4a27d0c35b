//! Layers that are written as their formula, on lazy tensors.
//!
//! `layer`, `operator` and `loss` have the three kinds of formula, each with the module that runs one. All go through a
//! `runner`, which records the formula with a `trace`, and then serves the compiled program as its `host`. What the
//! formula uses is kept in `members`.

mod host;
mod layer;
mod loss;
mod members;
mod operator;
mod project;
mod runner;
mod trace;

pub use layer::{Formula, Traced};
pub use loss::{LossFormula, TracedLoss};
pub use operator::{OperatorFormula, TracedOperator};
pub use trace::Trace;

/// Implements what the three modules have in common. Each has the fields `formula`, `device` and `runner`, and a
/// method `make_plan`.
macro_rules! traced_module {
    (impl[$($generics:tt)*] $module:ty { $($field:ident),* }) => {
        impl<$($generics)*> $crate::Module for $module {
            fn kind(&self) -> &'static str {
                self.formula.kind()
            }

            fn visit<'a>(&'a self, visitor: &mut $crate::Visitor<'a>) {
                visitor.default_device(&self.device);
                self.formula.visit(visitor);
                self.runner.list_operations(visitor);
            }

            fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
                self.make_plan(input, planner)
            }

            fn check_cast(&self, device: Option<&Device>, dtype: Option<mila_core::DType>) -> Result<()> {
                self.formula.check_cast(device, dtype)
            }
        }

        impl<$($generics)*> $crate::Component for $module {
            type Config = F::Config;

            fn declare(config: F::Config, device: &Device) -> Result<Self> {
                let formula = F::declare(config, device)?;
                Ok(Self { formula, device: device.clone(), runner: Runner::default() $(, $field: Default::default())* })
            }

            fn inherit(config: &mut F::Config, site: &$crate::Site) {
                config.inherit(site);
            }

            fn shrink(config: &mut F::Config) {
                config.shrink();
            }
        }

        /// Its fields, and the formula itself, to be used within another.
        impl<$($generics)*> std::ops::Deref for $module {
            type Target = F;

            fn deref(&self) -> &F {
                &self.formula
            }
        }

        $crate::tree::debug_as_tree!(impl[$($generics)*] $module);
    };
}
use traced_module;

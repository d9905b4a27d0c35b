//! What the catalogue's table and its short formulas expand to.

/// Declares each row's module, and lists the rows in `fn factories`.
macro_rules! catalogue {
    (
        layers { $($layer_kind:literal => $layer:ident $(= $formula:ident<$axes:literal>)?,)* }
        operators { $($operator_kind:literal => $operator:ident of $inputs:literal,)* }
        losses { $($loss_kind:literal => $loss:ident,)* }
        fused_losses { $($fused_kind:literal => $fused:ident,)* }
    ) => {
        $(macros::catalogue!(@layer $layer_kind $layer $($formula $axes)?);)*
        $(
            #[doc = macros::catalogue!(@doc $operator_kind $operator)]
            pub type $operator = $crate::TracedOperator<formulas::$operator, $inputs>;
        )*
        $(
            #[doc = macros::catalogue!(@doc $loss_kind $loss)]
            pub type $loss = $crate::TracedLoss<formulas::$loss>;
        )*

        /// Each type's name in JSON, and how to make it.
        pub(crate) fn factories() -> Vec<(&'static str, $crate::registry::Factory)> {
            use $crate::registry::Factory;
            vec![
                $(($layer_kind, Factory::with_schema::<$layer>()),)*
                $(($operator_kind, Factory::of_operator::<$operator>()),)*
                $(($loss_kind, Factory::of_loss::<$loss>()),)*
                $(($fused_kind, Factory::of_loss::<$fused>()),)*
            ]
        }
    };
    (@layer $kind:literal $layer:ident) => {
        #[doc = macros::catalogue!(@doc $kind $layer)]
        pub type $layer = $crate::Traced<formulas::$layer>;
    };
    (@layer $kind:literal $layer:ident $formula:ident $axes:literal) => {
        #[doc = macros::catalogue!(@doc $kind $formula)]
        pub type $layer = $crate::Traced<formulas::$formula<$axes>>;
    };
    (@doc $kind:literal $formula:ident) => {
        concat!("[`formulas::", stringify!($formula), "`], as a module. Its type in JSON is `", $kind, "`.")
    };
}
pub(super) use catalogue;

/// Declares formulas that hold nothing but their config. Each gives a pattern for that config, a check of it if there
/// is one, and the forward pass: of `|x|` for a layer, `|[a, b]|` for an operator, or `|input, targets|` for a loss.
macro_rules! formulas {
    ($(
        $(#[$attribute:meta])*
        $name:ident $(<$axes:ident>)? ($config:ident $fields:tt) $(where $check:expr)?
            => |$($inputs:tt),+| $output:expr;
    )*) => {$(
        #[derive(Clone, Debug, $crate::Module)]
        $(#[$attribute])*
        pub struct $name $(<const $axes: usize>)? {
            config: $config,
        }

        $crate::catalogue::macros::formulas!(@impl [$($axes)?] $name $config $fields [$($inputs),+] $output, {
            type Config = $config;

            #[allow(unused_variables, reason = "a check may not need every field")]
            fn declare(config: $config, _: &mila_core::Device) -> anyhow::Result<Self> {
                let $config $fields = config;
                $($check?;)?
                Ok(Self { config })
            }
        });
    )*};
    (@impl [$($axes:ident)?] $name:ident $config:ident $fields:tt [$x:ident] $output:expr, {$($items:tt)*}) => {
        impl $(<const $axes: usize>)? $crate::Formula for $name $(<$axes>)? {
            $($items)*

            fn forward(&self, $x: &LazyTensor, _: &$crate::Trace) -> anyhow::Result<LazyTensor> {
                let $config $fields = self.config;
                $output
            }
        }
    };
    (@impl [] $name:ident $config:ident $fields:tt [[$a:ident, $b:ident]] $output:expr, {$($items:tt)*}) => {
        impl $crate::OperatorFormula<2> for $name {
            $($items)*

            fn forward(&self, [$a, $b]: [&LazyTensor; 2], _: &$crate::Trace) -> anyhow::Result<LazyTensor> {
                let $config $fields = self.config;
                $output
            }
        }
    };
    (@impl [] $name:ident $config:ident $fields:tt [$input:ident, $targets:ident] $output:expr, {$($items:tt)*}) => {
        impl $crate::LossFormula for $name {
            $($items)*

            fn forward(&self, $input: &LazyTensor, $targets: &LazyTensor, _: &$crate::Trace) -> anyhow::Result<LazyTensor> {
                let $config $fields = self.config;
                $output
            }
        }
    };
}
pub(super) use formulas;

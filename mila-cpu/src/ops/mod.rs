//! One struct for each family of operations, generic over the instruction set.

mod activation;
mod adapter;
mod attention;
mod delta_rule;
mod divergence;
mod dropout;
mod embedding;
mod experts;
mod gate;
mod gradients;
mod grouped_linear;
mod head;
mod lazy;
mod linear;
mod loss;
mod muon;
mod norm;
mod optimizer;
mod quantize;
mod rope;
mod router;
mod runs;
mod sampler;
mod short_conv;
mod soft_cap;
mod softmax;

use anyhow::{Result, bail, ensure};
pub use lazy::{Arrays, Maps};
use mila_core::backend::Workspace;
use mila_core::ops::*;
use mila_core::{DType, Element, Shape, Tensor};
pub use quantize::{quantize, round};

use crate::backend::{Cpu, with_engine};
use crate::engine::{Engine, Runs};
use crate::matrix::Matrix;
use crate::simd::{Simd, math};

/// For each `Spec => file::Struct`, has the CPU call `Struct::new` with the engine for the workspace's dtype.
macro_rules! factories {
    ($($spec:ident => $module:ident::$op:ident,)*) => {$(
        impl Factory<$spec> for Cpu {
            fn create(
                &self,
                spec: &$spec,
                input: Shape,
                workspace: &mut Workspace,
            ) -> Result<Box<<$spec as Dispatch>::Op>> {
                self.reserve_gemm_scratch(workspace)?;
                with_engine!(self, workspace.dtype(), engine => {
                    Ok(Box::new($module::$op::new(engine, spec, input, workspace)?))
                })
            }
        }
    )*};
}

factories! {
    ActivationSpec => activation::Activation,
    AdapterSpec => adapter::Adapter,
    AttentionSpec => attention::Attention,
    DeltaRuleSpec => delta_rule::DeltaRule,
    DropoutSpec => dropout::Dropout,
    EmbeddingSpec => embedding::Embedding,
    ExpertsSpec => experts::Experts,
    GateSpec => gate::Gate,
    GroupedLinearSpec => grouped_linear::GroupedLinear,
    HeadSpec => head::Head,
    LinearSpec => linear::Linear,
    LossSpec => loss::Loss,
    NormSpec => norm::Norm,
    OptimizerSpec => optimizer::Optimizer,
    RopeSpec => rope::Rope,
    RouterSpec => router::Router,
    SamplerSpec => sampler::Sampler,
    ShortConvSpec => short_conv::ShortConv,
    SoftCapSpec => soft_cap::SoftCap,
    SoftmaxSpec => softmax::Softmax,
}

impl Factories for Cpu {}

/// `target = keep * target + scale * source`
pub fn blend<S: Simd>(
    engine: &Engine<S>,
    target: &mut Tensor,
    keep: f64,
    source: Option<(&Tensor, f64)>,
) -> Result<()> {
    let s = engine.simd;
    let source = match source {
        Some((source, scale)) => Some((source.as_slice::<S::T>()?, scale)),
        None => None,
    };
    engine.split(
        &mut Runs::new(target.as_output_slice()?),
        #[inline(always)]
        |(range, run)| {
            if keep != 1.0 && (keep != 0.0 || source.is_none()) {
                math::scale(s, run, S::T::from_f64(keep));
            }
            if let Some((source, scale)) = source {
                math::put_scaled(s, run, &source[range], S::T::from_f64(scale), keep != 0.0);
            }
        },
    );
    Ok(())
}

/// A buffer in which a bias or a gain that is stored in 16 bits is converted to the arithmetic's type.
struct Widened<T>(Vec<T>);

impl<T: Element> Widened<T> {
    fn new(len: usize) -> Self {
        Self(Vec::with_capacity(len))
    }

    /// The `len` values of `stored` in the arithmetic's type.
    fn of<'a>(&'a mut self, stored: Option<&'a Tensor>, len: usize) -> Result<Option<&'a [T]>> {
        stored.map(|stored| self.of_shape(stored, [len].into())).transpose()
    }

    /// The values of `stored`, which must have this shape, in the arithmetic's type.
    fn of_shape<'a>(&'a mut self, stored: &'a Tensor, shape: Shape) -> Result<&'a [T]> {
        stored.expect_shape("a bias or a gain", shape)?;
        if stored.dtype().bytes() > 2 {
            return stored.as_slice();
        }
        self.0.clear();
        if stored.dtype() == DType::BF16 {
            // A shift vectorises, which the general conversion does not.
            let widen = |value: &half::bf16| f32::from_bits(u32::from(value.to_bits()) << 16);
            self.0.extend(stored.as_slice()?.iter().map(|value| T::from_f64(widen(value).into())));
        } else {
            self.0.extend(
                stored.as_slice::<half::f16>()?.iter().map(|value| T::from_f64(value.to_f32().into())),
            );
        }
        Ok(&self.0)
    }
}

/// [`Positions`], read on the host.
#[derive(Clone, Copy)]
enum RowPositions<'a> {
    From { start: usize, sequence: usize },
    Rows(&'a [i32]),
}

impl<'a> RowPositions<'a> {
    /// For an input of `[batch, sequence, ..]`.
    fn new(positions: Positions<'a>, input: &Tensor) -> Result<Self> {
        let [batch, sequence, ..] = *input.shape() else {
            bail!("expected [batch, sequence, ..], got {input:?}")
        };
        match positions {
            Positions::From(start) => {
                ensure!(start <= i32::MAX as usize, "position {start} is out of range");
                Ok(Self::From { start, sequence })
            }
            Positions::Rows(rows) => Ok(Self::Rows(step_rows(rows, batch * sequence)?)),
        }
    }

    #[inline(always)]
    fn of(self, row: usize) -> usize {
        match self {
            Self::From { start, sequence } => start + row % sequence,
            Self::Rows(rows) => rows[row] as usize,
        }
    }
}

/// Reads the KV cache's positions or sequence ids, which must have an entry for each row of the input.
fn step_rows(list: &Tensor, rows: usize) -> Result<&[i32]> {
    check_step_rows(list, rows)?;
    Ok(Matrix::sized(list, 1, rows)?.row(0))
}

//! One LoRA adapter, which is a child of its `Linear`.

use std::ops::Range;

use anyhow::Result;
use mila_core::ops::{AdapterGrads, AdapterSpec, Epilogue, LinearGrads, LinearSpec, Math, Op};
use mila_core::{DType, Gradient, Shape, Slot, Tensor, Weights};

use crate::{Dropout, Init, Layer, Module, Named, Parameter, ParameterSpec, Planner, Tap, Usage};

/// Adds `scale * dropout(input) * a^T * b^T` to some columns of an output.
#[derive(Clone, Module)]
#[module(kind = "lora", plan = Self::make_plan)]
pub(crate) struct Adapter {
    /// `[rank, inputs]`
    #[module(rename = "lora_a")]
    pub a: Parameter,
    /// `[columns, rank]`. It starts at zero, so that the layer starts as it was.
    #[module(rename = "lora_b")]
    pub b: Parameter,
    pub scale: f64,
    dropout: Option<Named<Dropout>>,
    /// The matmul with `a`.
    narrow: Op<LinearSpec>,
    /// The matmul with `b`, which adds to the output.
    widen: Op<AdapterSpec>,
    /// `[.., inputs]`: the input after dropout.
    dropped: Slot,
    dropped_grad: Slot,
    /// `[.., rank]`: the result of `narrow`.
    narrowed: Slot,
    narrowed_grad: Slot,
    tap: Tap,
}

impl Adapter {
    pub fn declare(
        (rank, alpha): (usize, f64),
        dropout: f64,
        weight: &Parameter,
        columns: Range<usize>,
    ) -> Result<Self> {
        let ParameterSpec { shape, dtype, device } = weight.spec();
        let dtype = if dtype == DType::F64 { dtype } else { DType::F32 };
        let factor = |shape: [usize; 2], init| {
            Parameter::of_dtype(shape, dtype, init, &device).used_as(Usage::Adapter)
        };
        Ok(Self {
            a: factor([rank, shape.width()], Init::KaimingUniform),
            b: factor([columns.len(), rank], Init::ZEROS),
            scale: alpha / rank as f64,
            dropout: Dropout::if_any(dropout, &device)?.map(Named::new),
            narrow: Op::new(LinearSpec { inputs: shape.width(), outputs: rank, math: Math::default() }),
            widen: Op::new(AdapterSpec { rank, outputs: shape.rows(), columns }),
            dropped: Slot::default(),
            dropped_grad: Slot::default(),
            narrowed: Slot::default(),
            narrowed_grad: Slot::default(),
            tap: Tap::default(),
        })
    }

    pub fn rank(&self) -> usize {
        self.widen.spec.rank
    }

    pub fn columns(&self) -> Range<usize> {
        self.widen.spec.columns.clone()
    }

    /// The first half: `scale * dropout(input) * a^T`.
    pub fn narrow(&mut self, input: &Tensor, narrowed: &mut Tensor) -> Result<()> {
        let mut dropped = None;
        if let Some(dropout) = self.dropout.as_mut().filter(|dropout| dropout.is_active()) {
            dropout.forward(input, dropped.insert(self.dropped.fresh(input.shape())?))?;
        }
        let input = dropped.as_ref().unwrap_or(input);
        let a = Weights::Dense(self.a.dense()?);
        self.narrow.forward(input, narrowed)?.forward(input, &a, None, Epilogue::None, narrowed)?;
        narrowed.scale(self.scale)?;
        self.tap.record(narrowed)
    }

    /// The backward pass of `narrow`, which adds to `input_grad`.
    pub fn narrow_backward(
        &mut self,
        input: &Tensor,
        mut grad: Tensor,
        input_grad: &mut Tensor,
    ) -> Result<()> {
        self.tap.record_gradient(&grad)?;
        grad.scale(self.scale)?;
        let a = Weights::Dense(self.a.dense()?);
        let mut a_grad = self.a.grad_unless_frozen()?;
        let mut backward = |seen: &Tensor, target: Gradient<'_>| {
            let grads =
                LinearGrads { weight: a_grad.as_deref_mut(), bias: None, input: target, through: None };
            self.narrow.backward(seen, &grad)?.backward(seen, &a, &grad, grads)
        };
        let Some(dropout) = &mut self.dropout else { return backward(input, Gradient::Add(input_grad)) };
        let mut dropped_grad = self.dropped_grad.fresh(input.shape())?;
        backward(&self.dropped.kept()?, Gradient::Overwrite(&mut dropped_grad))?;
        dropout.backward(input, &dropped_grad, Gradient::Add(input_grad))
    }

    /// Adds the adapter's term to its columns of `output`, which is `[.., outputs]`. `input` is `[.., inputs]`.
    pub fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
        let mut narrowed = self.narrowed.fresh(input.shape().with_width(self.rank()))?;
        self.narrow(input, &mut narrowed)?;
        self.widen.forward(&narrowed, output)?.forward(&narrowed, &self.b.dense()?, output)
    }

    /// Adds to the gradients of `a` and `b`, and to `input_grad`.
    pub fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: &mut Tensor) -> Result<()> {
        let narrowed = self.narrowed.kept()?;
        let b = self.b.dense()?;
        let mut grad = self.narrowed_grad.fresh(narrowed.shape())?;
        let mut b_grad = self.b.grad_unless_frozen()?;
        let grads = AdapterGrads { weight: b_grad.as_deref_mut(), input: &mut grad };
        self.widen.backward(&narrowed, output_grad)?.backward(&narrowed, &b, output_grad, grads)?;
        drop(b_grad);
        self.narrow_backward(input, grad, input_grad)
    }

    fn make_plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        if let Some(dropout) = &mut self.dropout {
            planner.child("dropout", dropout, input)?;
            if dropout.is_active() {
                self.dropped = planner.saved(input);
                self.dropped_grad = planner.backward_scratch(input);
            }
        }
        let narrowed = planner.operation(&mut self.narrow, input)?;
        self.narrowed = planner.saved(narrowed);
        self.narrowed_grad = planner.backward_scratch(narrowed);
        self.tap = planner.tap("narrowed");
        planner.operation(&mut self.widen, narrowed)
    }
}

//! A layer that copies its input, and lets a test into the backward pass.

use std::cell::RefCell;
use std::sync::Once;

use mila::nn::{Planner, Visitor, register};
use mila::prelude::*;
use mila::{Position, Result};
use serde::{Deserialize, Serialize};

/// Returns the factor that the gradient is multiplied by.
type Hook = Box<dyn FnMut() -> Result<f64>>;

thread_local!(static HOOK: RefCell<Option<Hook>> = const { RefCell::new(None) });

/// Has each backward pass of a `probe` on this thread call `hook`.
pub fn in_backward(hook: impl FnMut() -> Result<f64> + 'static) {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| register::<Probe>("probe").unwrap());
    HOOK.set(Some(Box::new(hook)));
}

#[derive(Clone, Serialize, Deserialize)]
struct Probe {}

impl Component for Probe {
    type Config = Self;

    fn declare(config: Self, _: &Device) -> Result<Self> {
        Ok(config)
    }
}

impl Module for Probe {
    fn kind(&self) -> &'static str {
        "probe"
    }

    fn visit<'a>(&'a self, _: &mut Visitor<'a>) {}

    fn plan(&mut self, input: Shape, _: &mut Planner) -> Result<Shape> {
        Ok(input)
    }
}

impl Layer for Probe {
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
        output.copy_from(input)
    }

    fn backward(&mut self, _: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        input_grad.put_scaled(output_grad, HOOK.with_borrow_mut(|hook| hook.as_mut().unwrap()())?)
    }

    fn decode_at(&mut self, input: &Tensor, output: &mut Tensor, _: &mut Position<'_>) -> Result<()> {
        self.forward(input, output)
    }
}

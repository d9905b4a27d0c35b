//! Stepping a module's parameters.

use std::fmt;

use anyhow::{Context, Result, ensure};
use mila_core::backend::Workspace;
use mila_core::ops::{Op, OptimizerSpec, Step, Trainable, Trainables};
use mila_core::{DType, Device, Mode, Tensor};

use super::OptimizerConfig;
use super::members::{self, Member};
use crate::{GradGuard, Lent, Module, ModuleExt, StateDict, limits};

/// Updates the parameters of a module, a shared one once, and clears their gradients.
///
/// For a rate that changes, give [`step_scaled`](Self::step_scaled) the factor of a [`Schedule`](crate::Schedule).
///
/// ```
/// use mila::nn::{Linear, LinearConfig, Optimizer, OptimizerConfig};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let mut linear = Linear::new(LinearConfig::new(1, 1).with_bias(false), &device)?;
/// linear.set_weights(&[&[5f32]])?;
/// let mut optimizer = Optimizer::new(&OptimizerConfig::sgd(0.5), &linear)?;
///
/// let mut y = linear.build([1, 1])?.new_output()?;
/// let x = Tensor::from_slice(&[2f32], [1, 1], &device)?;
/// let mut x_grad = x.clone();
/// linear.forward(&x, &mut y)?;
/// linear.backward(&x, &y, Gradient::Overwrite(&mut x_grad))?; // of the loss y^2 / 2
/// optimizer.step()?;
///
/// assert_eq!(optimizer.grad_norm()?, 20.0);
/// assert_eq!(linear.get_parameter("weight")?.to_tensor()?.to_vec::<f32>()?, [5.0 - 0.5 * 20.0]);
/// # Ok::<(), mila::Error>(())
/// ```
pub struct Optimizer {
    members: Vec<Member>,
    /// The state tensors of each member, in its parameter's shape.
    moments: Vec<Vec<Tensor>>,
    op: Op<OptimizerSpec>,
    clip: f64,
    steps: u64,
    /// f64 `[1]`: the gradient norm of the last step.
    norm: Tensor,
}

/// Builds the operation for weights of `dtype`, and gives the bytes of its scratch.
fn build(op: &mut Op<OptimizerSpec>, device: &Device, dtype: DType, storage: bool) -> Result<usize> {
    let mut workspace = Workspace::new(device, dtype, Mode::Training, storage);
    let elements = op.spec.sizes.iter().fold(0, |sum, size| size.saturating_add(sum));
    op.build([elements].into(), &mut workspace)?;
    workspace.finish(false)
}

impl Optimizer {
    /// An optimizer for those of `module`'s parameters that are not frozen, with zeroed state and no clipping.
    ///
    /// If the module is built to train in bf16 on a GPU, Muon's iterations are in bf16 too.
    pub fn new(config: &OptimizerConfig, module: &dyn Module) -> Result<Self> {
        let operations = module.operations();
        let is_mixed = operations.iter().any(|(_, op)| (op.mode, op.dtype) == (Mode::Training, DType::BF16));
        Self::for_precision(config, module, if is_mixed { DType::BF16 } else { DType::F32 })
    }

    /// Like [`new`](Self::new), for a module that trains in `dtype`, however it is built now.
    #[doc(hidden)]
    pub fn for_precision(config: &OptimizerConfig, module: &dyn Module, dtype: DType) -> Result<Self> {
        let (members, spec) = members::list(config, module, dtype)?;
        let mut op = Op::new(spec);
        let first = members[0].parameter.spec();
        let zeros = |member: &Member| {
            let spec = member.parameter.spec();
            (0..member.moments).map(|_| Tensor::zeros(spec.shape, spec.dtype, &spec.device)).collect()
        };
        let moments = members.iter().map(zeros).collect::<Result<_>>()?;
        build(&mut op, &first.device, first.dtype, true)?;
        let norm = Tensor::zeros([1], DType::F64, &first.device)?;
        Ok(Self { members, moments, op, clip: 0.0, steps: 0, norm })
    }

    /// The bytes of state and scratch that it would take for `module` in f32, whose parameters may be unbound.
    pub fn estimate(config: &OptimizerConfig, module: &dyn Module) -> Result<usize> {
        let (members, spec) = members::list(config, module, DType::F32)?;
        let each =
            |(member, size): (&Member, &usize)| size.saturating_mul(member.moments * DType::F32.bytes());
        let state = members.iter().zip(&spec.sizes).map(each).fold(0, usize::saturating_add);
        let scratch = build(&mut Op::new(spec), &members[0].parameter.spec().device, DType::F32, false)?;
        Ok(state.saturating_add(scratch))
    }

    /// Scales the gradients down together whenever their norm is above `clip`. 0 turns that off.
    pub fn with_clip(self, clip: f64) -> Result<Self> {
        limits::non_negative(&[("clip", clip)])?;
        Ok(Self { clip, ..self })
    }

    /// One update at the configured rates.
    pub fn step(&mut self) -> Result<()> {
        self.step_scaled(1.0)
    }

    /// One update with every rate multiplied by `factor`. It does not wait for the device. If the gradients
    /// are not finite, it leaves weights, gradients and moments as they are, and `grad_norm` says so.
    pub fn step_scaled(&mut self, factor: f64) -> Result<()> {
        let step = Step { number: self.steps + 1, clip: self.clip };
        let mut lender = Lender { members: &self.members, moments: &mut self.moments, factor, lent: None };
        self.op.get()?.step(&mut lender, step, &mut self.norm)?;
        self.steps += 1;
        Ok(())
    }

    /// The norm of all gradients at the last step, before clipping. It waits for the device.
    pub fn grad_norm(&self) -> Result<f64> {
        let mut norm = [0.0];
        self.norm.read(&mut norm)?;
        Ok(norm[0])
    }

    /// A snapshot of `steps` and of the moments, as `NAME.moment1` and `NAME.moment2`.
    pub fn state_dict(&self) -> Result<StateDict> {
        let mut dict = StateDict::new();
        dict.insert("steps", Tensor::from_slice(&[self.steps as f64], [1], self.norm.device())?);
        for (member, moments) in self.members.iter().zip(&self.moments) {
            for (index, moment) in moments.iter().enumerate() {
                dict.insert(member.moment_name(index), moment.clone());
            }
        }
        Ok(dict)
    }

    /// Restores the state that [`state_dict`](Self::state_dict) gave. A failure changes nothing.
    pub fn load_state_dict(&mut self, dict: &StateDict) -> Result<()> {
        let mut loaded = self.moments.clone();
        for (member, moments) in self.members.iter().zip(&mut loaded) {
            for (index, moment) in moments.iter_mut().enumerate() {
                let name = member.moment_name(index);
                let stored = dict.get(&name)?;
                stored.expect_shape(&format!("`{name}`"), moment.shape())?;
                *moment = stored.to(moment.device(), moment.dtype())?;
            }
        }
        let expected = 1 + loaded.iter().map(Vec::len).sum::<usize>();
        ensure!(
            dict.len() == expected,
            "the state is another optimizer's: it has {} tensors, not {expected}",
            dict.len()
        );
        self.steps = *dict.get("steps")?.to_vec::<f64>()?.first().context("`steps` is empty")? as u64;
        self.moments = loaded;
        Ok(())
    }
}

/// Locks one parameter at a time for the device.
struct Lender<'a> {
    members: &'a [Member],
    moments: &'a mut [Vec<Tensor>],
    factor: f64,
    lent: Option<(Lent<'a>, GradGuard<'a>)>,
}

impl Trainables for Lender<'_> {
    fn get(&mut self, index: usize) -> Result<Trainable<'_>> {
        let Member { name, parameter, lr, weight_decay, .. } = &self.members[index];
        self.lent = None;
        let locks = parameter.grad_mut().and_then(|grad| Ok((parameter.lend()?, grad)));
        let (value, grad) = self.lent.insert(locks.with_context(|| format!("can't update `{name}`"))?);
        Ok(Trainable {
            value,
            grad,
            moments: &mut self.moments[index],
            lr: lr * self.factor,
            weight_decay: *weight_decay,
        })
    }
}

impl fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Optimizer")
            .field("parameters", &self.members.len())
            .field("steps", &self.steps)
            .finish_non_exhaustive()
    }
}

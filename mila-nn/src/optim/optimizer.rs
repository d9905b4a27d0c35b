//! Stepping a module's parameters.

use anyhow::{Context, Result, ensure};
use mila_core::backend::Workspace;
use mila_core::ops::{Op, OptimizerSpec, Step, Trainable, Trainables};
use mila_core::{DType, Mode, Tensor};

use super::OptimizerConfig;
use crate::pattern::{matches, suggestion};
use crate::{GradGuard, Lent, Listing, Module, Parameter, StateDict, limits};

/// Updates the parameters of a module, a shared one once, and clears their gradients.
pub struct Optimizer {
    members: Vec<Member>,
    /// Those of each member.
    moments: Vec<Vec<Tensor>>,
    op: Op<OptimizerSpec>,
    clip: f64,
    steps: u64,
    norm: Tensor,
}

struct Member {
    name: String,
    parameter: Parameter,
    lr: f64,
    weight_decay: f64,
}

impl Optimizer {
    /// An optimizer for all of `module`'s parameters, with zeroed state and no clipping.
    pub fn new(config: &OptimizerConfig, module: &dyn Module) -> Result<Self> {
        let (rule, (lr, weight_decay, groups), tree) = (config.rule()?, config.common(), Listing::of(module));
        let names = || tree.parameters().flat_map(|entry| entry.names());
        for pattern in groups.iter().map(|group| &group.pattern) {
            ensure!(
                names().any(|name| matches(pattern, name)),
                "no parameter matches the group `{pattern}`{}",
                suggestion(pattern, names())
            );
        }
        let first = tree.parameters().next().context("the module has no parameters to optimize")?.slot.spec();
        let (mut members, mut moments, mut sizes) = (Vec::new(), Vec::new(), Vec::new());
        for entry in tree.parameters() {
            let spec = entry.slot.spec();
            let own = || {
                groups.iter().rev().filter(|group| entry.names().any(|name| matches(&group.pattern, name)))
            };
            members.push(Member {
                name: entry.name.clone(),
                parameter: entry.slot.clone(),
                lr: own().find_map(|group| group.lr).unwrap_or(lr),
                weight_decay: own().find_map(|group| group.weight_decay).unwrap_or(if spec.shape.len() > 1 {
                    weight_decay
                } else {
                    0.0
                }),
            });
            moments.push(
                (0..config.moments())
                    .map(|_| Tensor::zeros(spec.shape, spec.dtype, &spec.device))
                    .collect::<Result<_>>()?,
            );
            sizes.push(spec.shape.elements());
        }
        let (elements, mut op) = (sizes.iter().sum::<usize>(), Op::new(OptimizerSpec { rule, sizes }));
        let mut workspace = Workspace::new(&first.device, first.dtype, Mode::Training, true);
        op.build([elements].into(), &mut workspace)?;
        workspace.finish(false)?;
        Ok(Self {
            members,
            moments,
            op,
            clip: 0.0,
            steps: 0,
            norm: Tensor::zeros([1], DType::F64, &first.device)?,
        })
    }

    /// Scales the gradients down together whenever their norm is above `clip`. 0 turns that off.
    pub fn with_clip(self, clip: f64) -> Result<Self> {
        limits::non_negative(&[("clip", clip)]).map(|()| Self { clip, ..self })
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
        self.norm.read(&mut norm).map(|()| norm[0])
    }

    /// A snapshot of `steps` and of the moments, as `NAME.moment1` and `NAME.moment2`.
    pub fn state_dict(&self) -> Result<StateDict> {
        let mut dict = StateDict::new();
        dict.insert("steps", Tensor::from_slice(&[self.steps as f64], [1], self.norm.device())?);
        for (member, moments) in self.members.iter().zip(&self.moments) {
            moments
                .iter()
                .enumerate()
                .for_each(|(index, moment)| dict.insert(member.moment_name(index), moment.clone()));
        }
        Ok(dict)
    }

    /// Takes up the state that [`state_dict`](Self::state_dict) gave. A failure changes nothing.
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

impl Member {
    fn moment_name(&self, index: usize) -> String {
        format!("{}.moment{}", self.name, index + 1)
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
        let Member { name, parameter, lr, weight_decay } = &self.members[index];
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

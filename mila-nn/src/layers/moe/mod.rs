//! A mixture of experts.

mod config;
mod stats;

use anyhow::{Context, Result, ensure};
pub use config::MoeConfig;
use mila_core::ops::{AuxLoss, ExpertGrads, ExpertsSpec, Op, RouterSpec, Routing};
use mila_core::{DType, Device, Gradient, Mode, Position, Shape, Slot, Tensor};
pub use stats::RouterStats;

use super::linear::{trained_form, weights_for};
use super::{Linear, LinearConfig, Mlp, MlpConfig};
use crate::layer::add_residual;
use crate::pass::{Pass, StepContext};
use crate::{Component, Init, Layer, Module, Named, Parameter, Planner, Tap, Usage, component};

/// A sparse mixture of experts (MoE). Each token goes to its `top_k` best experts, and none is dropped.
///
/// `backward` adds the gradients of the load-balancing loss and the z-loss by itself. Each is taken for one layer and one
/// sequence at a time and then averaged, so that splitting a batch into micro-batches changes nothing.
///
/// See Shazeer et al., 2017, "Outrageously Large Neural Networks" (arXiv:1701.06538); for the load-balancing loss,
/// Fedus et al., 2021, "Switch Transformers" (arXiv:2101.03961); and for the z-loss, Zoph et al., 2022, "ST-MoE"
/// (arXiv:2202.08906).
///
/// # Shapes
///
/// - input: `[batch, sequence, width]`
/// - output: `[batch, sequence, width]`
///
/// # Example
///
/// ```
/// use mila::nn::{Moe, MoeConfig};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let mut moe = Moe::new(MoeConfig::new(8, 16, 4, 2), &device)?; // width, hidden, experts, top_k
/// let mut out = moe.build([2, 5, 8])?.new_output()?;
/// moe.forward(&Tensor::from_fn([2, 5, 8], DType::F32, &device, |i| (i as f64).sin())?, &mut out)?;
///
/// let load = moe.take_stats()?.load;
/// assert!(load.len() == 4 && (load.iter().sum::<f64>() - 1.0).abs() < 1e-9);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone, Module)]
#[module(plan = Self::make_plan)]
pub struct Moe {
    router: Named<Linear>,
    /// Picks each token's `top_k` experts, and their gates, from the router's logits.
    choose: Op<RouterSpec>,
    experts: Experts,
    shared: Option<Named<Mlp>>,
    #[module(skip)]
    loss_weights: LossWeights,
    pass: Pass,
    /// The index of this router's running totals in `StepContext::tallies`.
    tally: usize,
    #[module(skip)]
    buffers: Buffers,
    #[module(skip)]
    taps: Taps,
}

/// What the router's two auxiliary losses are multiplied by.
#[derive(Clone, Copy)]
struct LossWeights {
    balance: f64,
    z: f64,
}

#[derive(Clone, Default)]
struct Taps {
    choices: Tap,
    gates: Tap,
    experts: Tap,
}

/// The stacked weights of all experts.
#[derive(Clone, Module)]
#[module(plan = Self::make_plan)]
struct Experts {
    /// `[experts, hidden, width]`, or if gated `[experts, 2 * hidden, width]` with the gates' rows first.
    up: Parameter,
    /// `[experts, width, hidden]`
    down: Parameter,
    op: Op<ExpertsSpec>,
}

#[derive(Clone, Default)]
struct Buffers {
    /// `[.., experts]`
    logits: Slot,
    logits_grad: Slot,
    /// `[.., top_k]`
    choices: Slot,
    gates: Slot,
    gates_grad: Slot,
    /// `[.., width]`: the shared expert's output.
    shared: Slot,
}

/// The auxiliary losses of one router, weighted so that their sum is a mean over all sequences and all routers.
fn aux_loss<'a>(
    weights: LossWeights,
    context: &StepContext,
    lengths: Option<&'a Tensor>,
    batch: usize,
) -> AuxLoss<'a> {
    let share = 1.0 / (context.sequences.unwrap_or(batch).max(1) * context.tallies.len()) as f64;
    AuxLoss { lengths, balance: weights.balance * share, z: weights.z * share }
}

impl Moe {
    /// The losses and the load of the training passes since the last call. It waits for the device.
    pub fn take_stats(&mut self) -> Result<RouterStats> {
        let mut stats = RouterStats::default();
        stats.take(
            self.pass.context().tallies.get_mut(self.tally).context("Moe: not built; call `build` first")?,
        )?;
        Ok(stats)
    }

    fn make_plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        let logits = planner.child("router", &mut self.router, input)?;
        let chosen = planner.operation(&mut self.choose, logits)?;
        self.taps.choices = planner.tap("choices");
        self.taps.gates = planner.tap("gates");
        let shared = self.shared.as_mut().map(|shared| planner.child("shared", shared, input)).transpose()?;
        self.buffers = Buffers {
            logits: planner.saved(logits),
            logits_grad: planner.backward_scratch(logits),
            choices: planner.workspace.saved(DType::I32, chosen),
            gates: planner.saved(chosen),
            gates_grad: planner.backward_scratch(chosen),
            shared: shared.map(|shape| planner.scratch(shape)).unwrap_or_default(),
        };
        self.pass = planner.pass.share();
        let tally =
            Tensor::zeros([RouterSpec::TALLY_HEAD + self.choose.spec.experts], DType::F64, planner.device())?;
        self.tally = self.pass.context().tallies.len();
        self.pass.context().tallies.push(tally);
        self.taps.experts = planner.tap("experts");
        planner.child("experts", &mut self.experts, input)
    }
}

#[component]
impl Component for Moe {
    type Config = MoeConfig;

    fn declare(config: MoeConfig, device: &Device) -> Result<Self> {
        let (router, spec) = config.specs()?;
        let ExpertsSpec { experts, width, hidden, activation, .. } = spec;
        let stack = |rows, cols, init: Option<Init>| {
            Parameter::new([experts, rows, cols], init.unwrap_or(Init::KaimingUniform), device)
                .for_matmuls()
                .used_as(Usage::Weight)
        };
        let shared = config
            .shared_hidden
            .map(|hidden| Mlp::declare(MlpConfig { hidden: Some(hidden), ..config.expert() }, device));
        let scores = LinearConfig { inputs: width, outputs: experts, bias: Some(false), init: config.init };
        Ok(Self {
            router: Named::new(Linear::declare(scores, device)?.used_as(Usage::Router)),
            choose: Op::new(router),
            experts: Experts {
                up: stack(activation.fan() * hidden, width, config.init),
                down: stack(width, hidden, config.output_init),
                op: Op::new(spec),
            },
            shared: shared.transpose().context("`shared_hidden`")?.map(Named::new),
            loss_weights: LossWeights { balance: config.balance_loss, z: config.z_loss },
            pass: Pass::default(),
            tally: 0,
            buffers: Buffers::default(),
            taps: Taps::default(),
        })
    }

    fn shrink(config: &mut MoeConfig) {
        config.experts = config.experts.min(4);
        config.top_k = config.top_k.min(2);
        config.width = 0;
        config.hidden = Some(5);
        config.shared_hidden = config.shared_hidden.map(|_| 3);
    }
}

impl Experts {
    fn make_plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        let rows_per_expert = input.rows().saturating_mul(self.op.spec.top_k) / self.op.spec.experts;
        // The two stacks share one math, so the build's default must suit both or neither.
        let [of_up, of_down] =
            [&self.up, &self.down].map(|stack| (stack.formats().forward_math, stack.formats().backward_math));
        let shortest_side = if of_up == of_down { rows_per_expert.min(self.op.spec.hidden) } else { 0 };
        let up = planner.math(&self.up, shortest_side)?;
        let down = planner.math(&self.down, shortest_side)?;
        self.op.spec.math = if up.unpacks { up } else { down };
        let alike = up.forward == down.forward && up.backward == down.backward;
        ensure!(
            alike,
            "`up` and `down` must have the same `forward_math` and `backward_math`; match `experts` as a whole"
        );
        planner.operation(&mut self.op, input)
    }
}

impl Layer for Moe {
    super::through_run!();

    fn run(
        &mut self,
        input: &Tensor,
        residual: Option<&Tensor>,
        output: &mut Tensor,
        position: Option<&mut Position<'_>>,
    ) -> Result<()> {
        let RouterSpec { experts, top_k, .. } = self.choose.spec;
        let shape = input.shape();
        let training =
            position.is_none() && self.choose.info().is_some_and(|info| info.mode == Mode::Training);
        if training {
            self.choose.expect_sequences(input)?;
        }
        let mut logits = self.buffers.logits.fresh(shape.with_width(experts))?;
        let chosen = shape.with_width(top_k);
        let mut choices = self.buffers.choices.fresh(chosen)?;
        let mut gates = self.buffers.gates.fresh(chosen)?;
        self.router.forward(input, &mut logits)?;
        let (choose, _) = self.choose.ready(&logits)?;
        choose.forward(&logits, Routing { choices: &mut choices, gates: &mut gates })?;
        self.taps.choices.record(&choices)?;
        self.taps.gates.record(&gates)?;
        if training && !self.pass.context().repeating {
            let context = &mut *self.pass.context();
            let aux = aux_loss(self.loss_weights, context, context.lengths.as_ref(), shape[0]);
            choose.tally(&logits, &choices, aux, &mut context.tallies[self.tally])?;
        }

        let mut with_shared = None;
        if let Some(shared) = &mut self.shared {
            shared.run(input, residual, with_shared.insert(self.buffers.shared.fresh(shape)?), None)?;
        }
        let Experts { up, down, op } = &mut self.experts;
        let up = weights_for(op, up)?;
        let down = weights_for(op, down)?;
        let routing = Routing { choices: &choices, gates: &gates };
        let op = op.forward(input, output)?;
        let addend = with_shared.as_ref().or(residual);
        if !self.taps.experts.is_on() {
            return op.forward(input, routing, [&up, &down], addend, output);
        }
        op.forward(input, routing, [&up, &down], None, output)?;
        self.taps.experts.record(output)?;
        add_residual(output, addend)
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, mut input_grad: Gradient<'_>) -> Result<()> {
        let Experts { up, down, op } = &mut self.experts;
        let op = op.backward(input, output_grad)?;
        let logits = self.buffers.logits.kept()?;
        let choices = self.buffers.choices.kept()?;
        let gates = self.buffers.gates.kept()?;
        let mut gates_grad = self.buffers.gates_grad.fresh(gates.shape())?;
        let mut up_grad = up.grad_unless_frozen()?;
        let mut down_grad = down.grad_unless_frozen()?;
        let grads = ExpertGrads {
            up: up_grad.as_deref_mut(),
            down: down_grad.as_deref_mut(),
            gates: &mut gates_grad,
            input: input_grad.reborrow(),
        };
        op.backward(&gates, [&trained_form(up)?, &trained_form(down)?], output_grad, grads)?;
        self.taps.experts.record_gradient(output_grad)?;
        self.taps.gates.record_gradient(&gates_grad)?;

        let mut logits_grad = self.buffers.logits_grad.fresh(logits.shape())?;
        let context = self.pass.context();
        let aux = aux_loss(self.loss_weights, &context, context.lengths.as_ref(), logits.shape()[0]);
        let routing = Routing { choices: &choices, gates: &gates };
        self.choose.backward(&logits, &gates_grad)?.backward(
            &logits,
            routing,
            &gates_grad,
            aux,
            &mut logits_grad,
        )?;

        let input_grad = input_grad.into_tensor();
        self.router.backward(input, &logits_grad, Gradient::Add(input_grad))?;
        if let Some(shared) = &mut self.shared {
            shared.backward(input, output_grad, Gradient::Add(input_grad))?;
        }
        Ok(())
    }
}

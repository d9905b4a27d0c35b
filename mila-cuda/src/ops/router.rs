//! The MoE router: top-k routing, with the load-balancing loss and the router z-loss.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use mila_core::backend::Workspace;
use mila_core::ops::{AuxLoss, RouterOp, RouterSpec, Routing};
use mila_core::{DType, Shape, Slot, Tensor};

use crate::compile::Variant;
use crate::gpu::{Gpu, fresh};
use crate::kernel::{Grid, In, Out, WARP, kernels};

kernels! {
    struct Kernels in "router.cu" {
        route(In, Out, Out, RouterShape);
        router_log_sums(In, Out, RouterShape);
        router_usage(In, In, In, Aux, Out, RouterShape);
        router_tally(In, Aux, Out, RouterShape);
        router_backward(In, In, In, In, In, In, Aux, Out, RouterShape);
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RouterShape {
    batch: usize,
    sequence: usize,
    experts: usize,
    top_k: usize,
    normalize: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Aux {
    lengths: In,
    balance: f64,
    z: f64,
}

pub struct Router {
    gpu: Gpu,
    spec: RouterSpec,
    kernels: Kernels,
    /// `[rows]`: the log-sum-exp of each token's logits.
    log_sums: Slot,
    /// `[batch, experts, 3]`: choices, summed probability and summed z.
    usage: Slot,
}

/// The statistics that the auxiliary losses and their gradient both need.
struct Statistics {
    logits: In,
    choices: In,
    log_sums: In,
    usage: In,
    aux: Aux,
}

impl Router {
    pub fn new(gpu: Gpu, spec: &RouterSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        Ok(Self {
            kernels: Kernels::load(&gpu, Variant::Plain)?,
            log_sums: workspace.backward_scratch(DType::F32, [input.rows()]),
            usage: workspace.backward_scratch(DType::F32, [input[0], spec.experts, 3]),
            spec: *spec,
            gpu,
        })
    }

    fn shape(&self, logits: &Tensor) -> (RouterShape, usize) {
        let RouterSpec { experts, top_k, normalize } = self.spec;
        let shape = logits.shape();
        (
            RouterShape { batch: shape[0], sequence: shape[1], experts, top_k, normalize: normalize.into() },
            shape.rows(),
        )
    }

    fn statistics(&self, logits: &Tensor, choices: &Tensor, aux: AuxLoss<'_>) -> Result<Statistics> {
        let AuxLoss { lengths, balance, z } = aux;
        let gpu = &self.gpu;
        let (shape, rows) = self.shape(logits);
        let turn = self.gpu.turn()?;
        let logits = gpu.read(logits, rows * shape.experts)?;
        let choices = gpu.read_as(DType::I32, choices, rows * shape.top_k)?;
        let lengths = match lengths {
            Some(lengths) => gpu.read_as(DType::I32, lengths, shape.batch)?,
            None => In::default(),
        };
        let aux = Aux { lengths, balance, z };
        let pairs = shape.batch * shape.experts;
        let log_sums = fresh(&self.log_sums, rows)?;
        let usage = fresh(&self.usage, 3 * pairs)?;
        self.kernels.router_log_sums.launch(&turn, Grid::warps(rows), (logits, log_sums, shape))?;
        self.kernels.router_usage.launch(
            &turn,
            Grid::warps(pairs),
            (logits, log_sums.into(), choices, aux, usage, shape),
        )?;
        Ok(Statistics { logits, choices, log_sums: log_sums.into(), usage: usage.into(), aux })
    }
}

impl RouterOp for Router {
    fn forward(&mut self, logits: &Tensor, routing: Routing<&mut Tensor>) -> Result<()> {
        let gpu = &self.gpu;
        let (shape, rows) = self.shape(logits);
        let logits = gpu.read(logits, rows * shape.experts)?;
        let picks = rows * shape.top_k;
        let choices = gpu.write_as(DType::I32, routing.choices, picks)?;
        let gates = gpu.write(routing.gates, picks)?;
        self.kernels.route.launch(&gpu.turn()?, Grid::warps(rows), (logits, choices, gates, shape))
    }

    fn tally(
        &mut self,
        logits: &Tensor,
        choices: &Tensor,
        aux: AuxLoss<'_>,
        totals: &mut Tensor,
    ) -> Result<()> {
        let (shape, _) = self.shape(logits);
        let Statistics { usage, aux, .. } = self.statistics(logits, choices, aux)?;
        let totals = self.gpu.write_as(DType::F64, totals, RouterSpec::TALLY_HEAD + shape.experts)?;
        self.kernels.router_tally.launch(
            &self.gpu.turn()?,
            Grid::blocks(1, WARP),
            (usage, aux, totals, shape),
        )
    }

    fn backward(
        &mut self,
        logits: &Tensor,
        routing: Routing<&Tensor>,
        gates_grad: &Tensor,
        aux: AuxLoss<'_>,
        logits_grad: &mut Tensor,
    ) -> Result<()> {
        let gpu = &self.gpu;
        let (shape, rows) = self.shape(logits);
        let Statistics { logits, choices, log_sums, usage, aux } =
            self.statistics(logits, routing.choices, aux)?;
        let gates = gpu.read(routing.gates, rows * shape.top_k)?;
        let gates_grad = gpu.read(gates_grad, rows * shape.top_k)?;
        let logits_grad = gpu.write(logits_grad, rows * shape.experts)?;
        let arguments = (logits, log_sums, choices, gates, gates_grad, usage, aux, logits_grad, shape);
        self.kernels.router_backward.launch(&gpu.turn()?, Grid::warps(rows), arguments)
    }
}

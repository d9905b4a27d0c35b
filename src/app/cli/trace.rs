//! `mila inspect --trace`

use anyhow::{Context, Result};
use mila_core::Device;
use mila_core::custom::{Call, TensorSpec, trace};
use mila_nn::{Model, ModuleExt};
use serde::Serialize;

use super::output::grouped;
use crate::train::TrainConfig;

/// The operations of one forward pass.
#[derive(Serialize)]
pub(super) struct Trace {
    trace: Vec<Line>,
    flops: usize,
}

#[derive(Serialize)]
struct Line {
    module: String,
    operation: String,
    inputs: Vec<Vec<usize>>,
    outputs: Vec<Vec<usize>>,
    flops: usize,
}

impl Line {
    fn of(call: Call) -> Result<Self> {
        let Call { module, operation, inputs, outputs, flops, .. } = call;
        // A dimension that depends on data shows as its bound.
        let shapes = |specs: Vec<TensorSpec>| {
            specs.iter().map(|spec| Ok(spec.largest()?.to_vec())).collect::<Result<Vec<_>>>()
        };
        let flops =
            flops.known().with_context(|| format!("can't count the {flops} FLOPs of `{operation}`"))?;
        Ok(Self { module, operation, inputs: shapes(inputs)?, outputs: shapes(outputs)?, flops })
    }

    fn cells(&self) -> [String; 5] {
        let shapes =
            |shapes: &[Vec<usize>]| Vec::from_iter(shapes.iter().map(|dims| format!("{dims:?}"))).join(" ");
        let Self { module, operation, inputs, outputs, flops } = self;
        [module.clone(), operation.clone(), shapes(inputs), shapes(outputs), grouped(*flops)]
    }
}

impl Trace {
    /// Traces from the shape rules alone, so the model's parameters may be unbound.
    pub fn of(model: &Model, train: &TrainConfig, device: &Device) -> Result<Self> {
        let (_, calls) = trace(|| model.clone().estimate(train.build(device)?))?;
        let trace = calls.into_iter().map(Line::of).collect::<Result<Vec<_>>>()?;
        Ok(Self { flops: trace.iter().fold(0, |sum, line| line.flops.saturating_add(sum)), trace })
    }

    pub fn table(&self) -> String {
        let mut rows = vec![["module", "operation", "input", "output", "FLOPs"].map(String::from)];
        rows.extend(self.trace.iter().map(Line::cells));
        rows.push(["total", "", "", "", &grouped(self.flops)].map(String::from));
        let [a, b, c, d, e] =
            std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
        let line = |[module, operation, input, output, flops]: &[String; 5]| {
            format!("{module:a$}  {operation:b$}  {input:c$}  {output:d$}  {flops:>e$}")
        };
        Vec::from_iter(rows.iter().map(line)).join("\n")
    }
}

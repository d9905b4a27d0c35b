//! How fast a config trains, and where the time goes.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use mila_core::ops::time_operations;
use mila_core::{Device, OperationKind, Random};
use mila_nn::{Batch, Component, Depth, InitSpec, Model, Module, ModuleExt, Optimizer};
use serde::Serialize;

use super::median;
use crate::app::config::Config;
use crate::app::event::{Event, relay};
use crate::app::tuning::architecture;
use crate::train::Footprint;

/// Steps that fill the caches and touch the memory, and are not timed.
const WARM_UP: usize = 3;
/// Roughly how long to time for, if no number of steps is given.
const SECONDS: f64 = 5.0;

/// What [`train`] runs, beside what the config says.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TrainWorkload {
    /// The steps to time, after three of warm-up. By default, as many as take a few seconds.
    pub steps: Option<usize>,
    /// The model that is fine-tuned, as in [`TrainOptions::init`](crate::TrainOptions::init).
    pub init: Option<PathBuf>,
}

/// The speed of training steps on random tokens: forward, backward, clipping and the update.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TrainRates {
    /// The elements of the model's parameters.
    pub parameters: usize,
    /// The elements of those that train.
    pub trainable: usize,
    /// The tokens of a step.
    pub step_tokens: usize,
    /// The seconds of each timed step.
    pub step_s: Vec<f64>,
    /// The tokens a second, at the median step.
    pub tokens_per_s: f64,
    /// The FLOP/s of the model's matmuls, taking backward as twice forward.
    pub flops_per_s: f64,
    /// The CPU's peak f32 FLOP/s, measured in the same call. Integer math can exceed it.
    pub ceiling_flops_per_s: Option<f64>,
    /// The model FLOPs utilization (MFU): `flops_per_s` as a share of that peak.
    pub ceiling_share: Option<f64>,
    /// The most resident memory that this process has had, on Linux.
    pub peak_bytes: Option<usize>,
    /// Where the time goes, with the slowest family first.
    pub operations: Vec<OperationTime>,
}

/// What one family of operations takes of a step.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OperationTime {
    /// The family. An activation or a residual that is fused into a matmul counts as that matmul.
    pub kind: OperationKind,
    /// Its seconds in the forward pass. All the time of the fused head and of the optimizer is counted here.
    pub forward_s: f64,
    /// Its seconds in the backward pass.
    pub backward_s: f64,
    /// Its own FLOP/s.
    pub flops_per_s: f64,
}

fn peak_bytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kilobytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?;
    Some(1024 * kilobytes.parse::<usize>().ok()?)
}

/// The FLOPs that a step spends in an operation of the module `name`, as a multiple of its forward pass.
///
/// Backward costs two forward passes, or one if the weight is frozen. It does not run below the first trainable block.
fn passes(model: &Model, name: &str, kind: OperationKind) -> f64 {
    let children = model.named_children(Depth::All);
    let learns = |module: &dyn Module| module.trainable_count() > 0;
    let parts = children.iter().filter(|(part, _)| {
        part == "embedding" || part.strip_prefix("blocks.").is_some_and(|number| !number.contains('.'))
    });
    if parts.take_while(|part| !learns(part.1)).any(|(part, _)| name.starts_with(&format!("{part}."))) {
        return 1.0;
    }
    let owner = if kind == OperationKind::HeadLoss { "head" } else { name };
    let own =
        children.iter().find(|child| child.0 == owner).map(|child| child.1.named_parameters(Depth::Own));
    if own.is_some_and(|own| own.first().is_some_and(|(_, weight)| weight.is_frozen())) { 2.0 } else { 3.0 }
}

/// Times training steps of `config` on random tokens, and writes nothing. The vocabulary is that of
/// [`Config::declare_model`].
pub fn train(
    config: &Config,
    workload: &TrainWorkload,
    device: &Device,
    observe: impl FnMut(Event<'_>),
) -> Result<TrainRates> {
    config.check()?;
    let observe = &mut relay(observe);
    let steps = workload.steps;
    ensure!(steps != Some(0), "there must be at least one step to time");
    let has_own_model = architecture(&config.model) != Config::default().model;
    ensure!(
        workload.init.is_some() || config.model.lora.is_none() || has_own_model,
        "the config has adapters and no model of its own; name one with `--init`"
    );
    let mut model = match workload.init.as_deref() {
        Some(init) => config.open_for_training(init, Some(init), device, observe)?.model,
        None => Model::declare(config.sized_model(config.expected_vocab(observe)?), device)?,
    };
    let vocab = model.config().vocab;
    let train = &config.train.without_data(model.config().context);
    train.freeze(&model)?;
    Footprint::of(&model, train)?.expect_room(1, device)?;
    model.init_weights(&InitSpec::new(train.seed))?;
    model.prefetch_weights()?;
    model.build(train.build(device)?)?;
    let mut optimizer = Optimizer::new(&train.optimizer, &model)?.with_clip(train.clip)?;
    // The head's own matmul runs only where logits are asked for.
    let built: Vec<_> = model.operations().into_iter().filter(|(name, _)| name != "head").collect();
    let built: Vec<_> =
        built.iter().map(|(name, info)| (info.kind, info.flops * passes(&model, name, info.kind))).collect();
    let work = |kind: Option<OperationKind>| {
        let chosen = built.iter().filter(|op| kind.is_none_or(|kind| kind == op.0));
        chosen.map(|op| op.1).sum::<f64>() * train.accumulate as f64
    };

    let parameters = model.parameter_count();
    let trainable = model.trainable_count();
    let tokens = train.batch * train.sequence;
    let batch = |_| Batch::with_capacity(train.batch, train.sequence, device);
    let mut batches = (0..train.accumulate).map(batch).collect::<Result<Vec<_>>>()?;
    let mut ids = vec![0; tokens + 1];
    let mut drawn = 0..;
    let mut step = || -> Result<f64> {
        let start = Instant::now();
        let random = Random::new(train.seed);
        for batch in &mut batches {
            for (id, index) in ids.iter_mut().zip(&mut drawn) {
                *id = random.below(index, vocab as u64) as i32;
            }
            batch.fill(&ids[..tokens], &ids[1..], train.sequence)?;
        }
        model.backpropagate(&batches)?;
        optimizer.step()?;
        ensure!(model.take_metrics()?.loss.is_finite(), "the loss is non-finite; lower `train.optimizer.lr`");
        Ok(start.elapsed().as_secs_f64())
    };

    let mut last = 0.0;
    for _ in 0..WARM_UP {
        last = step()?;
    }
    let steps = steps.unwrap_or(((SECONDS / last) as usize).clamp(3, 1000));
    let step_s = (0..steps).map(|_| step()).collect::<Result<Vec<_>>>()?;
    // Profiling takes steps of its own, as it synchronizes the GPU after each operation.
    let profiled = steps.div_ceil(4);
    let spent = time_operations(device, || {
        for _ in 0..profiled {
            step()?;
        }
        Ok(())
    })?;
    let each = |(kind, seconds): (OperationKind, [f64; 2])| {
        let [forward_s, backward_s] = seconds.map(|seconds| seconds / profiled as f64);
        OperationTime {
            kind,
            forward_s,
            backward_s,
            flops_per_s: work(Some(kind)) / (forward_s + backward_s),
        }
    };
    let mut operations: Vec<_> = spent.into_iter().map(each).collect();
    operations.sort_by(|a, b| (b.forward_s + b.backward_s).total_cmp(&(a.forward_s + a.backward_s)));

    let median = median(step_s.clone());
    let step_tokens = tokens * train.accumulate;
    let ceiling_flops_per_s = device.backend().measure_flops();
    let flops_per_s = work(None) / median;
    Ok(TrainRates {
        parameters,
        trainable,
        step_tokens,
        step_s,
        tokens_per_s: step_tokens as f64 / median,
        flops_per_s,
        ceiling_flops_per_s,
        ceiling_share: ceiling_flops_per_s.map(|ceiling| flops_per_s / ceiling),
        peak_bytes: peak_bytes(),
        operations,
    })
}

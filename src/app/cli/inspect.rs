//! `mila inspect`

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use mila_core::Device;
use mila_nn::{Depth, Model, Module, ModuleExt};
use serde::Serialize;

use super::output::{Output, grouped, note};
use super::progress::Progress;
use super::trace::Trace;
use super::{Changes, Weights};
use crate::app::config::is_recipe;
use crate::app::declare::DeclareOptions;
use crate::app::event::relay;
use crate::formats::{gguf, hf};
use crate::io::show::show_bytes;
use crate::model::LanguageModel;
use crate::train::{Footprint, TrainConfig};

#[derive(Args)]
pub(super) struct Inspect {
    /// A model, a JSON config or a recipe
    #[arg(value_name = "MODEL|CONFIG")]
    target: PathBuf,
    #[command(flatten)]
    changes: Changes,
    /// Show what fine-tuning this model with the config would take
    #[arg(long, value_name = "MODEL")]
    init: Option<PathBuf>,
    #[command(flatten)]
    weights: Weights,
    /// List the operations of a forward pass on a training batch, with their shapes and FLOPs
    #[arg(long)]
    trace: bool,
}

#[derive(Serialize)]
struct Findings {
    #[serde(flatten)]
    footprint: Footprint,
    #[serde(flatten)]
    trace: Option<Trace>,
}

impl Inspect {
    pub fn run(self, device: &Device, output: Output) -> Result<()> {
        let (model, train) = self.subject(device)?;
        let footprint = Footprint::of(&model, &train)?;
        let trace = self.trace.then(|| Trace::of(&model, &train, device)).transpose()?;
        let findings = Findings { footprint, trace };
        let footprint = &findings.footprint;
        output.result(&findings, || {
            if let Some(trace) = &findings.trace {
                return trace.table();
            }
            let mut lines = Vec::new();
            draw(&model, "model", 0, &mut lines);
            let width = lines.iter().map(|line| line.0.chars().count()).max().unwrap_or(0);
            let tree: String = lines
                .iter()
                .map(|(text, count)| format!("{text:width$}  {:>14}\n", grouped(*count)))
                .collect();
            let trained = if footprint.trainable == footprint.parameters {
                String::new()
            } else {
                format!(", of which {} train", grouped(footprint.trainable))
            };
            format!(
                "{tree}\nparameters  {}{trained}\nweights     {}\n\
                 training    {} at {} x {} tokens, {} of it for activations",
                grouped(footprint.parameters),
                show_bytes(footprint.weight_bytes),
                show_bytes(footprint.train_bytes.saturating_add(footprint.batch_bytes)),
                train.batch,
                train.sequence,
                show_bytes(footprint.workspace_bytes)
            )
        })
    }

    fn subject(&self, device: &Device) -> Result<(Model, TrainConfig)> {
        let path = &self.target;
        let named_json = self.target.extension().is_some_and(|end| end.eq_ignore_ascii_case("json"));
        let is_file = !path.is_dir() && (path.exists() || named_json || is_recipe(&path.to_string_lossy()));
        if is_file && !gguf::is_gguf(path) && !hf::is_config(path) {
            let mut config = self.changes.load(path)?;
            let mut progress = Progress::default();
            config.measure_sequence(
                self.init.as_deref(),
                device,
                &mut relay(|event| progress.observe(event)),
            )?;
            let options = DeclareOptions { init: self.init.clone(), weights: self.weights.weights };
            let model = config.declare_model(&options, device, |event| progress.observe(event))?;
            let train = config.train.without_data(model.config().context);
            return Ok((model, train));
        }
        ensure!(
            self.changes.set.is_empty() && self.changes.data.is_empty(),
            "`--set` and `--data` change a config, not a model"
        );
        ensure!(self.init.is_none(), "`--init` goes with a config, not with a model");
        let opened = LanguageModel::inspect(path, self.weights.weights, device)?;
        opened.notes().iter().for_each(|text| note(text));
        let unknown = TrainConfig { batch: 1, sequence: opened.default_sequence(), ..TrainConfig::default() };
        let saved = opened.run.and_then(|run| run.get("train")?.as_object().cloned());
        let Some(mut train) = saved else { return Ok((opened.model, unknown)) };
        // This program may not have the objective, which changes no size.
        train.shift_remove("objective");
        Ok((opened.model, mila_nn::json::parse(&train.into())?))
    }
}

/// Adds a line with its parameter count for each module. A run of numbered children that are alike shows once.
fn draw(module: &dyn Module, name: &str, depth: usize, lines: &mut Vec<(String, usize)>) {
    let shapes: Vec<_> = module
        .named_parameters(Depth::Own)
        .iter()
        .map(|(name, parameter)| format!("{name} {}", parameter.spec().shape))
        .collect();
    lines.push((
        format!("{}{name}: {}  {}", "  ".repeat(depth), module.kind(), shapes.join(", ")),
        module.parameter_count(),
    ));
    let body = |child: &dyn Module| {
        let mut lines = Vec::new();
        draw(child, "", 0, &mut lines);
        lines
    };
    let children = module.named_children(Depth::Own);
    for run in children.chunk_by(|a, b| a.0.parse::<usize>().is_ok() && body(a.1) == body(b.1)) {
        let first = &run[0];
        let last = &run[run.len() - 1];
        let name = if run.len() > 1 { format!("{} to {}, each", first.0, last.0) } else { first.0.clone() };
        draw(first.1, &name, depth + 1, lines);
    }
}

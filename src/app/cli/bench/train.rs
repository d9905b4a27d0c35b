//! `mila bench train`

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use mila_core::Device;

use crate::app::bench::{self, OperationTime, TrainWorkload};
use crate::app::cli::Changes;
use crate::app::cli::output::{Output, grouped};
use crate::app::cli::progress::Progress;
use crate::io::show::show_bytes;

#[derive(Args)]
pub(in crate::app::cli) struct Train {
    /// A JSON file or a recipe, such as bench/llama
    config: PathBuf,
    #[command(flatten)]
    changes: Changes,
    /// Time fine-tuning this model: a run or checkpoint folder, a Hugging Face or PEFT folder, a GGUF file or a hub name
    #[arg(long, value_name = "MODEL")]
    init: Option<PathBuf>,
    /// The steps to time, after three of warm-up [default: five seconds' worth]
    #[arg(long, value_name = "N")]
    steps: Option<usize>,
}

impl Train {
    pub fn run(self, device: &Device, output: Output) -> Result<()> {
        let config = self.changes.load(&self.config)?;
        let mut progress = Progress::default();
        let workload = TrainWorkload { steps: self.steps, init: self.init };
        let speed = bench::train(&config, &workload, device, |event| progress.observe(event))?;
        output.result(&speed, || {
            let ceiling = speed.ceiling_flops_per_s.map_or(String::new(), |ceiling| {
                format!(
                    ", {:.0}% of the {:.0} that this machine's f32 units reach",
                    100.0 * speed.flops_per_s / ceiling,
                    ceiling / 1e9
                )
            });
            let mut lines = vec![
                format!("tokens/s     {}", grouped(speed.tokens_per_s.round() as usize)),
                format!("GFLOP/s      {:.1}{ceiling}", speed.flops_per_s / 1e9),
            ];
            lines.extend(speed.peak_bytes.map(|bytes| format!("peak memory  {}", show_bytes(bytes))));
            lines.push(format!(
                "\n{:12} {:>11} {:>12} {:>6} {:>8}",
                "operation", "forward, ms", "backward, ms", "share", "GFLOP/s"
            ));
            let all: f64 = speed.operations.iter().map(|time| time.forward_s + time.backward_s).sum();
            for &OperationTime { kind, forward_s, backward_s, flops_per_s: flops } in &speed.operations {
                let kind = format!("{kind:?}");
                let share = 100.0 * (forward_s + backward_s) / all;
                let rate = if flops > 0.0 { format!(" {:8.1}", flops / 1e9) } else { String::new() };
                lines.push(format!(
                    "{kind:12} {:11.2} {:12.2} {share:5.1}%{rate}",
                    1e3 * forward_s,
                    1e3 * backward_s
                ));
            }
            lines.join("\n")
        })
    }
}

//! `mila report`

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::output::{Output, duration, grouped, note, print};
use crate::train::report::{PAGE, RunSummary, write_report, write_tensorboard};

#[derive(Args)]
pub(super) struct Report {
    /// Run folders, which may still be training
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    /// The page to write [default: report.html, in the run's folder if there is only one]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Also write each run's log as TensorBoard events, in its folder
    #[arg(long)]
    tensorboard: bool,
}

fn row(run: &RunSummary) -> [String; 7] {
    let loss = |loss: Option<f64>| loss.map_or("-".into(), |loss| format!("{loss:.4}"));
    [
        run.run.clone(),
        format!("{}/{}", run.steps, run.planned_steps),
        loss(run.loss),
        loss(run.val_loss),
        loss(run.best_val_loss),
        run.tokens_per_s.map_or("-".into(), |rate| grouped(rate as usize)),
        duration(run.elapsed_s),
    ]
}

fn table(runs: &[RunSummary]) -> String {
    let heading = ["run", "steps", "loss", "val_loss", "best", "tokens/s", "time"].map(String::from);
    let rows: Vec<_> = [heading].into_iter().chain(runs.iter().map(row)).collect();
    let cell = |(column, text): (usize, &String)| {
        let width = rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        if column == 0 { format!("{text:width$}") } else { format!("  {text:>width$}") }
    };
    rows.iter().map(|row| row.iter().enumerate().map(cell).collect::<String>() + "\n").collect()
}

impl Report {
    pub fn run(self, output: Output) -> Result<()> {
        let out =
            self.out.unwrap_or_else(|| if let [run] = &self.runs[..] { run.join(PAGE) } else { PAGE.into() });
        let summaries = write_report(&self.runs, &out)?;
        if self.tensorboard {
            for run in &self.runs {
                write_tensorboard(run)?;
            }
        }
        note(&format!("wrote {}", out.display()));
        if !output.json {
            return print(&table(&summaries));
        }
        for summary in &summaries {
            output.result(summary, String::new)?;
        }
        Ok(())
    }
}

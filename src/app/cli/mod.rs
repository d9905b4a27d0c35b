//! The `mila` command. A program that has registered its own components can offer it too.

mod bench;
#[doc(hidden)]
pub mod bindings;
mod chat;
mod completions;
mod doctor;
mod eval;
mod export;
mod generate;
mod gradcheck;
mod heartbeat;
mod hints;
mod inspect;
mod meter;
mod output;
mod prepare;
mod progress;
mod quantize;
mod reading;
mod report;
mod sampling;
#[cfg(feature = "serve")]
mod serve;
mod trace;
mod train;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use clap_complete::Shell;
use mila_core::Device;
use mila_core::quantize::Format;
use mila_nn::Residency;
use output::{Output, note};

use crate::app::config::Config;
use crate::app::event::Event;
use crate::data::DataSource;
use crate::device::open_device;
use crate::model::{LanguageModel, OpenOptions};
use mila_cpu::CpuOptions;

/// Train and run small language models.
#[derive(Parser)]
#[command(name = "mila", version, after_help = "Start with: mila train quickstart --data YOUR_TEXT")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// cpu, cuda or cuda:N [default: the DEV variable, else cuda if a GPU opens, else cpu]
    #[arg(long, global = true, help_heading = "Common options")]
    device: Option<String>,
    /// CPU threads, up to 1024; results do not depend on it [default: one for each core]
    #[arg(long, global = true, value_name = "N", help_heading = "Common options")]
    threads: Option<usize>,
    /// Print results as JSON objects, one a line
    #[arg(long, global = true, help_heading = "Common options")]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Train a model from a config
    Train(train::Train),
    /// Tokenize a config's data ahead of training, and show what the model will see
    Prepare(prepare::Prepare),
    /// Continue prompts with a model
    Generate(generate::Generate),
    /// Talk with a model that has a chat template
    Chat(chat::Chat),
    /// Serve a model over HTTP, with an OpenAI-compatible API
    #[cfg(feature = "serve")]
    Serve(serve::Serve),
    /// Score a model: its loss, its accuracy, or its KL from another
    Eval(eval::Eval),
    /// Show a model's tree, size and training memory, without loading it
    Inspect(inspect::Inspect),
    /// Compare runs, in a table and on a page of charts
    Report(report::Report),
    /// Shrink a model to a few bits a weight, with calibrated rounding
    Quantize(quantize::Quantize),
    /// Write a model for another program to load
    Export(export::Export),
    /// Measure speed, and its share of what the machine can do
    #[command(subcommand)]
    Bench(bench::Bench),
    /// Check gradients against central differences in f64
    Gradcheck(gradcheck::Gradcheck),
    /// Show the devices and libraries found, and check each GPU's fast kernels
    Doctor,
    /// Print the JSON Schema of configs, for editors
    Schema,
    /// Print a script that completes mila's commands and options in a shell
    Completions {
        /// The shell to write it for
        shell: Shell,
    },
}

/// Changes to a config.
#[derive(Args)]
struct Changes {
    /// Training data in place of the config's: text, CSV, JSON, Parquet or .bin files, folders or globs
    #[arg(long, value_name = "PATH", num_args = 1)]
    data: Vec<PathBuf>,
    /// Change one key, as in train.steps=100; the value is JSON, or a bare word
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl Changes {
    fn load(&self, name: &Path) -> Result<Config> {
        let mut config = Config::load(name, &self.set.iter().map(String::as_str).collect::<Vec<_>>())?;
        if !self.data.is_empty() {
            config.data.train = self.data.iter().cloned().map(DataSource::Path).collect();
            config.data.resolve_paths(|_| Path::new(""));
        }
        Ok(config)
    }
}

/// How weights are held.
#[derive(Args)]
struct Weights {
    /// Hold the weights as f32, bf16, f16, int8 or int4 [default: the checkpoint's own]
    #[arg(long, value_name = "W", value_parser = hints::weights)]
    weights: Option<Format>,
}

impl Weights {
    fn open(&self, model: &Path, residency: Residency, device: &Device) -> Result<LanguageModel> {
        let mut meter = meter::Meter::default();
        let folder = LanguageModel::locate_with(model, |event| match event {
            Event::Download(download) => meter.download(download),
            Event::Note(text) => note(text),
            _ => {}
        })?;
        let model =
            LanguageModel::open_with(folder, &OpenOptions { weights: self.weights, residency }, device)?;
        model.notes().iter().for_each(|text| note(text));
        Ok(model)
    }
}

impl Command {
    fn writes_files(&self) -> bool {
        matches!(
            self,
            Self::Train(_)
                | Self::Prepare(_)
                | Self::Eval(_)
                | Self::Report(_)
                | Self::Export(_)
                | Self::Quantize(_)
        )
    }
}

fn run(cli: Cli) -> Result<()> {
    let cpu = cli.threads.map_or(CpuOptions::default(), |threads| CpuOptions::default().threads(threads));
    let device = || open_device(cli.device.as_deref(), cpu);
    let output = Output { json: cli.json };
    // For work that gains nothing from a GPU, or that needs f64: the CPU, unless another device is named.
    let host = || open_device(cli.device.as_deref().or(Some("cpu")), cpu);
    crate::device::start_tokenizer_threads(cli.threads)?;
    if cli.command.writes_files() {
        crate::io::signals::leave_no_drafts()?;
    }
    match cli.command {
        Command::Train(command) => command.run(cli.device.as_deref(), cli.threads, output),
        Command::Prepare(command) => command.run(output),
        Command::Generate(command) => command.run(&device()?, output),
        Command::Chat(command) => command.run(&device()?, output),
        #[cfg(feature = "serve")]
        Command::Serve(command) => command.run(&device()?, output),
        Command::Eval(command) => command.run(&device()?, output),
        Command::Inspect(command) => command.run(&device()?, output),
        Command::Report(command) => command.run(output),
        Command::Quantize(command) => command.run(&device()?, output),
        Command::Export(command) => command.run(&host()?, output),
        Command::Bench(command) => command.run(&device()?, output),
        Command::Gradcheck(command) => command.run(&host()?, output),
        Command::Schema => output.result(&Config::schema(), || format!("{:#}", Config::schema())),
        Command::Completions { shell } => completions::run(shell, output),
        Command::Doctor => doctor::run(cli.device.as_deref(), cpu, output),
    }
}

/// Runs the command in the process's arguments. The status is 2 for bad usage and 1 for any other failure.
pub fn main() -> ExitCode {
    main_or(&[])
}

/// Like [`main`], but a process that has no arguments runs the command `default`, such as `["train", "mine.json"]`.
pub fn main_or(default: &[&str]) -> ExitCode {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    if arguments.len() == 1 {
        arguments.extend(default.iter().map(Into::into));
    }
    status_of(arguments).into()
}

/// Runs the command in `arguments`, the first of which is the program's name, and gives its status.
fn status_of(arguments: Vec<OsString>) -> u8 {
    let cli = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        // The error quotes the arguments, so it goes through `note`, which escapes control characters.
        Err(error) if error.use_stderr() => {
            note(hints::explain(error).render().to_string().trim_end());
            return 2;
        }
        Err(help) => help.exit(),
    };
    match run(cli) {
        Ok(()) => 0,
        // The reader, such as `head`, has all that it wants.
        Err(error) if error.is::<output::Closed>() => 0,
        Err(error) => match error.downcast::<train::Interrupted>() {
            Ok(interrupted) => interrupted.status,
            Err(error) => {
                note(&format!("error: {error:#}"));
                1
            }
        },
    }
}

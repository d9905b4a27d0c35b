//! Train and run small language models.
//!
//! The whole job, from a JSON config to text:
//!
//! ```
//! use mila::{Config, DataSource, Sampling, TrainOptions};
//!
//! let folder = tempfile::tempdir()?;
//! let text = folder.path().join("notes.txt");
//! std::fs::write(&text, "Once upon a time, the cat sat on the mat. ".repeat(20))?;
//!
//! let mut config = Config::load("quickstart", &["train.steps=2", "train.sequence=16"])?;
//! config.data.train = vec![DataSource::Path(text)];
//! let mut options = TrainOptions::default();
//! options.out = Some(folder.path().join("run"));
//!
//! let mut trained = mila::train(&config, &options, &mila::default_device()?, |_| {})?;
//! println!("{}", trained.model.complete("Once upon", &Sampling::greedy(8))?);
//! # Ok::<(), mila::Error>(())
//! ```
//!
//! A pretrained model's text, as it comes. An [`Engine`] runs many sequences at once:
//!
//! ```no_run
//! let mut model = mila::LanguageModel::open("HuggingFaceTB/SmolLM2-135M", &mila::default_device()?)?;
//! for text in model.stream("Once upon a time", &mila::Sampling::default())? {
//!     print!("{}", text?);
//! }
//! # Ok::<(), mila::Error>(())
//! ```
//!
//! One component alone. `build` is the cold phase; the calls after it allocate nothing:
//!
//! ```
//! use mila::prelude::*;
//! use mila::nn::{Lpe, LpeConfig};
//!
//! let device = mila::default_device()?;
//! let mut lpe = Lpe::new(LpeConfig::new(50, 16, 8), &device)?; // vocab, context, width
//! let mut out = lpe.build([2, 3])?.new_output()?; // the largest [batch, sequence]
//!
//! let tokens = Tensor::from_slice(&[4, 8, 15, 16, 23, 42], [2, 3], &device)?;
//! lpe.forward(&tokens, &mut out)?; // wte[token] + wpe[t]
//! lpe.backward(&tokens, &out)?; // adds into the two gradients
//!
//! let next = Tensor::from_slice(&[7], [1, 1], &device)?;
//! lpe.decode(&next, &mut out, 3)?; // wte[token] + wpe[3]
//! assert_eq!(*out.shape(), [1, 1, 8]);
//! # Ok::<(), mila::Error>(())
//! ```
//!
//! # Where to look
//!
//! | To | Use |
//! |---|---|
//! | train, fine-tune and resume | [`Config`], [`train`], [`prepare`], [`Ranks`] |
//! | train with a loss or a module of your own | [`Objective`], [`register_objective`], [`Trainer`] |
//! | open, run, score, quantize and export a model | [`LanguageModel`], [`Engine`], [`Chat`], [`Constraint`], [`Tokenizer`] |
//! | size, compare and time runs | [`Footprint`], [`write_report`], [`mod@bench`], [`doctor`] |
//! | build a network, or a layer of your own | [`nn`], [`prelude`], [`custom`], [`gradcheck`] |
//! | compute on tensors | [`Tensor`], [`lazy`] |
//!
//! Options and configs gain fields over time, so start from their `default()` and set the fields that you need. What
//! is documented here keeps working in later releases, unless users gain by a change; CHANGELOG.md then has the upgrade
//! step. Hidden items and the `mila-*` crates may change freely.
//!
//! # Features
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `cli` | on | the `mila` command, and `cli::main` to offer it from your own program |
//! | `download` | on | data given by URL |
//! | `hub` | on | models given by their name on the Hugging Face hub |
//! | `serve` | on | `Server`, which offers a model with OpenAI's API |
//! | `tables` | on | data in CSV, TSV, Parquet and Zstandard |
//! | `mpi` | off | training as several ranks; building it needs an MPI library and libclang |

#![warn(unnameable_types)]
#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod app;
pub mod custom;
mod data;
mod device;
mod formats;
mod infer;
mod io;
pub mod lazy;
mod model;
pub mod nn;
mod quantize;
mod tokenizer;
mod train;

#[cfg(feature = "cli")]
pub use app::cli;
pub use app::config::Config;
pub use app::declare::DeclareOptions;
pub use app::event::Event;
pub use app::prepare::{PrepareOptions, Prepared, prepare};
pub use app::run::{Trained, train};
#[cfg(feature = "serve")]
pub use app::serve::{ServeOptions, Server};
pub use app::{bench, doctor};
pub use data::{DataConfig, DataSource, Span, Tokens, Validation};
pub use device::{default_device, open_device};
pub use formats::export::{ExportFormat, Exported};
pub use formats::trained_on::TooLong;
pub use formats::{read_safetensors, write_safetensors};
pub use infer::accuracy::{Accuracy, LabelAccuracy};
pub use infer::answers::AnswerOptions;
pub use infer::eval::{EvalOptions, Evaluation};
pub use infer::scores::{ScoreOptions, Scores};
pub use infer::table::{Answered, TableOptions};
pub use infer::{
    Chat, Completion, Constraint, Engine, EngineOptions, Finish, Generation, Reply, Sampling, SequenceId,
    Token, Update,
};
pub use io::progress::Download;
pub use mila_core::quantize::{Format, Integers, Rounding};
pub use mila_core::{
    DType, Device, Element, Error, Gradient, KvCache, Mode, OperationInfo, OperationKind, Position, Random,
    Result, Shape, Tensor, bf16, f16,
};
pub use mila_cpu::{CpuOptions, Isa};
pub use mila_cuda::CudaOptions;
pub use mila_nn::gradcheck;
pub use model::{LanguageModel, OpenOptions};
/// The version that tensors convert to and from.
#[doc(no_inline)]
pub use ndarray;
pub use quantize::{QuantizeOptions, Quantized};
pub use tokenizer::{Message, TextStream, Tokenizer, TokenizerConfig};
pub use train::ranks::{Collective, Ranks};
pub use train::report::{ReportConfig, RunSummary, write_report, write_tensorboard};
pub use train::{
    AsModule, BestBy, Footprint, LanguageTask, MicroBatch, NamedMetrics, NextToken, Objective,
    ObjectiveConfig, Outcome, Precision, Preparation, ScoreConfig, ScoreKind, Step, StepReport, TrainConfig,
    TrainOptions, Trainer, TrainingBuild, ValidationPass, register_objective,
};

/// The traits whose methods components have, the macros that help to implement them, and the types that nearly every
/// use needs.
pub mod prelude {
    pub use mila_core::{DType, Device, Gradient, Shape, Tensor};
    pub use mila_nn::{Build, Component, Formula, Layer, Loss, Module, ModuleExt, component, config};
}

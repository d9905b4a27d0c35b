//! Train and run small language models.
//!
//! The whole job, from a JSON config to text:
//!
//! ```no_run
//! use mila::{Config, Sampling, TrainOptions};
//!
//! let device = mila::default_device()?;
//! let config = Config::load("quickstart", &["data.train=notes.txt"])?;
//! let mut trained = mila::train(&config, &TrainOptions::default(), &device, |_| {})?;
//! println!("{}", trained.model.complete("Once upon", &Sampling::default())?);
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

mod bench;
#[cfg(feature = "cli")]
pub mod cli;
mod config;
mod data;
mod device;
mod doctor;
mod eval;
mod files;
mod generate;
mod hf;
#[cfg(feature = "download")]
mod http;
mod inspect;
mod language_model;
pub mod lazy;
mod locate;
mod ranks;
mod report;
mod store;
mod text;
mod train;
mod tuning;

pub use bench::{DecodeRates, DecodeWorkload, OperationTime, TrainingSpeed};
pub use config::{Config, Precision, TrainConfig};
pub use data::{DataConfig, PrepareOptions, Prepared, Source as DataSource, Tokens, Validation, prepare};
pub use device::{default_device, open_device};
pub use doctor::{Diagnosis, diagnose};
pub use eval::Evaluation;
pub use generate::{
    Chat, Completion, Engine, EngineOptions, Finish, Generation, Reply, Sampling, SequenceId, Token, Update,
};
pub use hf::Exported;
pub use inspect::Footprint;
pub use language_model::{LanguageModel, OpenOptions};
pub use locate::Download;
pub use mila_core::quantize::{Format, Integers, Rounding};
pub use mila_core::{
    DType, Device, Element, Error, Gradient, KvCache, Mode, OperationInfo, OperationKind, Position, Random,
    Result, Shape, Tensor, bf16, f16,
};
pub use mila_cpu::{CpuOptions, Isa};
pub use mila_cuda::{CardReport, CudaOptions, CudaReport, KernelCheck};
pub use mila_nn::gradcheck;
pub use ranks::{Collective, Ranks};
pub use report::{ReportConfig, RunSummary, write_report, write_tensorboard};
pub use store::{read_safetensors, write_safetensors};
pub use text::{Message, TextStream, Tokenizer, TokenizerConfig};
pub use train::{Event, StepReport, TrainOptions, Trained, train};

/// Operations of your own: a shape rule and a computation, to run, to trace or to use in a layer.
pub mod custom {
    pub use mila_core::custom::api::*;
}

/// Components, the module tree, the model and the optimizers.
pub mod nn {
    pub use mila_core::{Function, Packed, SequenceState, Slot, StateView, Weights};
    pub use mila_nn::api::*;
}

/// The traits whose methods components have, and the types that nearly every use needs.
pub mod prelude {
    pub use mila_core::{DType, Device, Gradient, Shape, Tensor};
    pub use mila_nn::{Build, Component, Layer, Loss, Module, ModuleExt};
}

//! Training data: from files and URLs to tokens, and the order in which they are read.
//!
//! Plain text and ids are a stream, which is cut into windows, as for pretraining. Records are examples, as for
//! supervised fine-tuning (SFT): they are held out, shuffled and packed as units. Beside its id, each token has two
//! flags: the loss mask and the document boundary.

mod bare_ids;
mod cache;
mod chat;
mod config;
mod corpus;
mod dataset;
mod download;
mod encode;
mod encode_worker;
mod end_tokens;
mod examples;
mod exclusions;
mod find;
mod flags_file;
mod holdout;
mod host_batch;
mod id_file;
mod input;
mod left_out;
mod listing;
mod order;
mod packing;
mod pairs;
mod parts;
mod preview;
mod questions;
mod reading;
mod record;
mod scan;
mod settings;
mod shards;
mod shuffle;
mod splits;
mod table;
#[cfg(test)]
mod tests;
mod tokenizer_choice;
mod tokens;
mod wildcards;
mod windows;

#[cfg(feature = "serve")]
pub(crate) use chat::ChatRenderer;
pub use config::{DataConfig, DataSource, Validation};
pub(crate) use config::{one_or_many, one_or_many_schema};
pub(crate) use corpus::{Corpus, Keep};
pub(crate) use dataset::Dataset;
pub(crate) use examples::{Fit, Lengths};
pub(crate) use host_batch::HostBatch;
pub(crate) use order::Order;
pub(crate) use packing::Packing;
pub(crate) use pairs::Pairs;
pub use preview::Span;
pub(crate) use preview::preview;
pub(crate) use questions::{Fields, MultipleChoice, Origin, Question, Source};
#[cfg(feature = "serve")]
pub(crate) use record::{Chat, Turn};
pub(crate) use settings::{Settings, Task};
pub(crate) use shuffle::permute;
pub(crate) use tokenizer_choice::TokenizerChoice;
use tokens::FlaggedTokens;
pub use tokens::Tokens;
pub(crate) use windows::Windows;

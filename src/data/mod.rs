//! Training data: from files and URLs to tokens, and the order in which they are read.
//!
//! Plain text and ids are a stream, which is cut into windows. Records are examples, which are held out, shuffled and
//! packed as units.

mod bare_ids;
mod cache;
mod chat;
mod choice;
mod config;
mod corpus;
mod download;
mod encode;
mod endings;
mod examples;
mod find;
mod holdout;
mod host_batch;
mod id_file;
mod input;
mod left_out;
mod listing;
mod marker;
mod marks;
mod order;
mod packing;
mod preview;
mod reading;
mod record;
mod roles;
mod settings;
mod shards;
mod shuffle;
mod survey;
mod table;
#[cfg(test)]
mod tests;
mod tokens;
mod unmeant;
mod wildcards;
mod windows;

pub(crate) use choice::TokenizerChoice;
pub use config::{DataConfig, DataSource, Validation};
pub(crate) use corpus::{Corpus, Keep};
pub(crate) use examples::{Fit, Lengths};
pub(crate) use host_batch::HostBatch;
pub(crate) use order::Order;
pub(crate) use packing::Packing;
pub use preview::Span;
pub(crate) use preview::preview;
pub(crate) use settings::Settings;
pub(crate) use shuffle::permute;
use tokens::Marked;
pub use tokens::Tokens;
pub(crate) use windows::Windows;

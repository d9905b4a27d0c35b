//! Training data: from files and URLs to streams of token ids, and the order in which they are read.

mod cache;
mod chat;
mod choice;
mod config;
mod corpus;
mod download;
mod encode;
mod find;
mod id_file;
mod input;
mod lines;
mod marks;
mod packer;
mod prepare;
mod reading;
mod record;
mod sequences;
mod shards;
mod survey;
#[cfg(test)]
mod tests;
mod tokens;
mod windows;

pub(crate) use choice::TokenizerChoice;
pub use config::{DataConfig, DataSource, Validation};
pub(crate) use corpus::Corpus;
pub use prepare::{PrepareOptions, Prepared, prepare};
pub(crate) use sequences::{Order, Sequences};
use tokens::Marked;
pub use tokens::Tokens;
use windows::Windows;

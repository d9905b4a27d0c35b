//! Training data: from files and URLs to streams of token ids, and the order in which they are read.

mod config;
mod corpus;
mod documents;
mod download;
mod find;
mod id_file;
#[cfg(test)]
mod tests;
mod tokens;
mod windows;

pub use config::{DataConfig, Source, Validation};
pub(crate) use corpus::{Corpus, TokenizerChoice};
pub use tokens::Tokens;
pub(crate) use windows::Windows;

//! Text to token ids and back.

mod config;
mod cuts;
mod direct;
mod make;
mod spelling;
mod stream;
#[cfg(test)]
mod tests;
mod tokenizer;

pub use config::TokenizerConfig;
pub use stream::TextStream;
pub use tokenizer::Tokenizer;

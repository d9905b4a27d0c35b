//! Text to token ids and back.

mod config;
mod cuts;
mod direct;
mod make;
mod spelling;
mod stream;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;

pub use config::TokenizerConfig;
pub use stream::TextStream;
pub(crate) use template::ChatTemplate;
pub use template::Message;
pub use tokenizer::Tokenizer;

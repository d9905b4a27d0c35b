//! Text to token ids and back.

mod config;
pub(crate) mod cuts;
mod direct;
mod encoder;
mod make;
mod spelling;
mod stream;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;

pub use config::TokenizerConfig;
pub(crate) use encoder::Encoder;
pub(crate) use spelling::byte_symbol;
pub use stream::TextStream;
pub(crate) use template::ChatTemplate;
pub use template::Message;
pub use tokenizer::Tokenizer;

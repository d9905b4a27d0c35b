//! Tokenizers and chat templates: text to token ids and back.

mod added_tokens;
mod bpe;
mod budget;
mod calls;
mod codec;
mod config;
pub(crate) mod cuts;
mod direct;
mod encoder;
pub(crate) mod files;
mod jinja;
mod literal;
mod make;
mod metered;
mod spelling;
mod stream;
mod template;
#[cfg(test)]
mod tests;
mod trie;
mod vocab_files;

pub(crate) use added_tokens::token_text;
#[cfg(feature = "serve")]
pub(crate) use calls::ArgumentStyle;
pub(crate) use calls::CallFormat;
pub use codec::Tokenizer;
pub use config::TokenizerConfig;
pub(crate) use encoder::Encoder;
pub(crate) use jinja::Dumps;
pub(crate) use literal::BREAK;
pub(crate) use spelling::byte_symbol;
pub use stream::TextStream;
pub use template::Message;
pub(crate) use template::{ChatTemplate, PLACEHOLDER, SHORT_CHAT, TurnEnd};
pub(crate) use vocab_files::{QWEN2_PATTERN, TokenizerClass};

/// The end token of the tokenizers that mila makes, as GPT-2 spells it.
const END_OF_TEXT: &str = "<|endoftext|>";

//! Decoding one token at a time.

use super::Tokenizer;

/// Turns ids into text as they are generated, holding back only the first bytes of a split character.
///
/// Bytes that can't be UTF-8 give U+FFFD, special tokens give their text, and ids that the tokenizer
/// lacks give nothing.
#[derive(Clone, Debug)]
pub struct TextStream {
    tokenizer: Tokenizer,
    drop_space: bool,
    pending: Vec<u8>,
    text: String,
}

impl TextStream {
    /// A stream of the text that follows a prompt, which may be empty.
    pub fn new(tokenizer: &Tokenizer, prompt_ids: &[u32]) -> Self {
        let mut stream = Self {
            tokenizer: tokenizer.clone(),
            drop_space: tokenizer.spellings().pads_first_word,
            pending: Vec::with_capacity(256),
            text: String::with_capacity(256),
        };
        for &id in prompt_ids {
            stream.push(id);
        }
        stream
    }

    /// Takes the next token and gives the text that it completes, which may be empty.
    pub fn push(&mut self, id: u32) -> &str {
        let mut bytes = self.tokenizer.bytes(id);
        if !bytes.is_empty() && std::mem::take(&mut self.drop_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.pending.extend_from_slice(bytes);

        self.text.clear();
        let mut used = 0;
        for chunk in self.pending.utf8_chunks() {
            self.text.push_str(chunk.valid());
            used += chunk.valid().len();
            let unfinished = used + chunk.invalid().len() == self.pending.len()
                && str::from_utf8(chunk.invalid()).is_err_and(|error| error.error_len().is_none());
            if !chunk.invalid().is_empty() && !unfinished {
                self.text.push(char::REPLACEMENT_CHARACTER);
                used += chunk.invalid().len();
            }
        }
        self.pending.drain(..used);
        &self.text
    }

    /// Ends the text. It gives U+FFFD if the last character is unfinished, and otherwise nothing.
    pub fn finish(&mut self) -> &str {
        let rest = if self.pending.is_empty() { "" } else { "\u{FFFD}" };
        self.pending.clear();
        rest
    }
}

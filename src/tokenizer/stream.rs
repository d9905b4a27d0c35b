//! Decoding one token at a time.

use tokenizers::tokenizer::step_decode_stream;

use super::Tokenizer;
use crate::io::files;

/// Each step decodes all that is held back. Where this many tokens in a row end within a character, what is certain of
/// them is released, so that a step's work is bounded.
const MOST_HELD: usize = 16;
/// The most bytes of an unfinished character.
const MOST_UNFINISHED: usize = 3;

/// Turns ids into text as they are generated, holding back the tokens that end within a character.
///
/// Bytes that can't be UTF-8 give U+FFFD, special tokens give their text, and ids that the tokenizer
/// lacks give nothing.
#[derive(Clone, Debug)]
pub struct TextStream {
    tokenizer: Tokenizer,
    /// `ids`, `prefix` and `prefix_index` are the state of a `DecodeStream`, which would borrow the tokenizer.
    ids: Vec<u32>,
    /// The part of the text of `ids` that has been given out.
    prefix: String,
    prefix_index: usize,
    /// How many of `ids` came after text was last given out.
    held: usize,
    text: String,
}

impl TextStream {
    /// A stream of the text that follows a prompt, which may be empty.
    pub fn new(tokenizer: &Tokenizer, prompt_ids: &[u32]) -> Self {
        // Only the prompt's last character bears on what follows.
        let starts_character =
            |id: u32| tokenizer.token_bytes(id).first().is_some_and(|byte| byte & 0xC0 != 0x80);
        let earliest = prompt_ids.len().saturating_sub(MOST_HELD);
        let start = (earliest..prompt_ids.len()).rfind(|&at| starts_character(prompt_ids[at]));
        let mut stream = Self {
            tokenizer: tokenizer.clone(),
            ids: prompt_ids[start.unwrap_or(earliest)..].into(),
            prefix: String::new(),
            prefix_index: 0,
            held: 0,
            text: String::new(),
        };
        let is_unfinished = stream.ends_within_character();
        stream.release(is_unfinished);
        stream.held = if is_unfinished { stream.ids.len() } else { 0 };
        stream
    }

    /// Takes the next token and gives the text that it completes, which may be empty.
    pub fn push(&mut self, id: u32) -> &str {
        if self.tokenizer.token_name(id).is_none() {
            return "";
        }
        self.held += 1;
        let Self { tokenizer, ids, prefix, prefix_index, .. } = self;
        let step = files::parse_guarded(|| {
            step_decode_stream(tokenizer.standard(), vec![id], false, ids, prefix, prefix_index)
                .map_err(anyhow::Error::from_boxed)
        });
        match step {
            Ok(Some(text)) => {
                self.text = text;
                self.held = 0;
            }
            // `tokenizers` waits after any U+FFFD, even one that no later byte can mend.
            Ok(None) if !self.ends_within_character() => self.release(false),
            Ok(None) if self.held < MOST_HELD => self.text.clear(),
            Ok(None) => self.release(true),
            Err(_) => self.release(false),
        }
        &self.text
    }

    /// Ends the text, and gives what was held back. An unfinished character is U+FFFD.
    pub fn finish(&mut self) -> &str {
        self.release(false);
        &self.text
    }

    /// Gives out the text that is held, less the U+FFFD of its last character if that `may_be_finished`.
    fn release(&mut self, may_be_finished: bool) {
        let certain = |ids: &[u32]| {
            let mut text = self.tokenizer.decode(ids);
            if may_be_finished && text.ends_with(char::REPLACEMENT_CHARACTER) {
                text.pop();
            }
            text
        };
        let first_held = self.ids.len().saturating_sub(self.held);
        self.text = match certain(&self.ids).strip_prefix(&self.prefix) {
            Some(text) => text.into(),
            // One bad byte makes SentencePiece's decoder take back its whole run of bytes, but those have been shown.
            None => certain(&self.ids[first_held..]),
        };
        if std::mem::take(&mut self.held) > 0 {
            self.ids.drain(..first_held);
        }
        self.prefix = certain(&self.ids);
        self.prefix_index = 0;
    }

    fn ends_within_character(&self) -> bool {
        let last = &self.ids[self.ids.len().saturating_sub(MOST_UNFINISHED)..];
        let bytes = Vec::from_iter(last.iter().flat_map(|&id| self.tokenizer.token_bytes(id)));
        let rest = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        str::from_utf8(rest).is_err_and(|error| error.error_len().is_none())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tokenizer::TokenizerConfig;

    #[test]
    fn a_step_decodes_a_bounded_number_of_tokens() {
        let tokenizer = Tokenizer::make(&TokenizerConfig::byte(), &[], &[]).unwrap();
        for unit in [&b"a"[..], b"\xFF", b"\xF0", b"\xF0\x9F\x98", "\u{FFFD}".as_bytes(), "猫".as_bytes()] {
            let bytes = unit.repeat(200);
            let mut text = String::new();
            let mut stream = TextStream::new(&tokenizer, &[0x61; 500]);
            for &byte in &bytes {
                text += stream.push(byte.into());
                assert!(stream.ids.len() <= 2 * MOST_HELD, "{unit:x?}");
            }
            assert_eq!(text + stream.finish(), String::from_utf8_lossy(&bytes));
        }
    }
}

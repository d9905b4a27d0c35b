//! The bytes that each token stands for.

use std::collections::HashMap;

use tokenizers::{Decoder, DecoderWrapper};

/// GPT-2's printable stand-in for a byte: the byte itself where that is visible in Latin-1, and
/// otherwise the next free code point from 256 on.
pub(crate) fn byte_symbol(byte: u8) -> char {
    let rank = match byte {
        0x00..=0x20 => byte,
        0x7F..=0xA0 => byte - 0x7F + 33,
        0xAD => 67,
        _ => return char::from(byte),
    };
    char::from_u32(256 + u32::from(rank)).unwrap_or(char::REPLACEMENT_CHARACTER)
}

pub(super) struct Spellings {
    /// Each token as it appears in the middle of a text.
    bytes: HashMap<u32, Box<[u8]>>,
    /// Whether the first word is spelled with a space that is not part of the text, as in SentencePiece.
    pub(super) pads_first_word: bool,
}

impl Spellings {
    pub(super) fn new(tokenizer: &tokenizers::Tokenizer, ids: &HashMap<String, u32>) -> Self {
        let decoder = tokenizer.get_decoder();
        let steps = match decoder {
            Some(DecoderWrapper::Sequence(steps)) => steps.get_decoders(),
            step => step.map_or(&[][..], std::slice::from_ref),
        };
        let byte_level = steps.iter().any(|step| matches!(step, DecoderWrapper::ByteLevel(_)));
        let byte_fallback = steps.iter().any(|step| matches!(step, DecoderWrapper::ByteFallback(_)));
        let symbols: HashMap<char, u8> = (0..=u8::MAX).map(|byte| (byte_symbol(byte), byte)).collect();
        let added = tokenizer.get_added_vocabulary();
        let probe = Probe::new(decoder);

        let spell = |name: &str| -> Option<Vec<u8>> {
            if added.is_special_token(name) || (byte_level && added.get_vocab().contains_key(name)) {
                None
            } else if byte_level {
                name.chars().map(|symbol| symbols.get(&symbol).copied()).collect()
            } else if byte_fallback && let Some(byte) = fallback_byte(name) {
                Some(vec![byte])
            } else {
                probe.mid_text(name).map(String::into_bytes)
            }
        };
        let spelled = |name: &String| spell(name).unwrap_or_else(|| name.as_bytes().to_vec()).into();
        Self {
            bytes: ids.iter().map(|(name, &id)| (id, spelled(name))).collect(),
            pads_first_word: ["▁a", "a"].iter().any(|word| probe.pads(word)),
        }
    }

    /// The bytes of a token, or none for an id that the tokenizer lacks.
    pub(super) fn get(&self, id: u32) -> &[u8] {
        self.bytes.get(&id).map_or(&[], |bytes| bytes)
    }
}

/// The byte that a name such as `<0x0A>` stands for.
fn fallback_byte(name: &str) -> Option<u8> {
    let digits = name.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// Learns a token's text by decoding it between two others, since decoders treat both ends specially.
struct Probe<'a> {
    decoder: Option<&'a DecoderWrapper>,
    before: String,
    after: String,
}

impl<'a> Probe<'a> {
    fn new(decoder: Option<&'a DecoderWrapper>) -> Self {
        let before = decode(decoder, &["x"]);
        let after = decode(decoder, &["x", "y"]).strip_prefix(&before).unwrap_or_default().to_owned();
        Self { decoder, before, after }
    }

    fn mid_text(&self, name: &str) -> Option<String> {
        let text = decode(self.decoder, &["x", name, "y"]);
        Some(text.strip_prefix(&self.before)?.strip_suffix(&self.after)?.to_owned())
    }

    fn pads(&self, word: &str) -> bool {
        self.mid_text(word) == Some(format!(" {}", decode(self.decoder, &[word])))
    }
}

fn decode(decoder: Option<&DecoderWrapper>, names: &[&str]) -> String {
    match decoder {
        Some(decoder) => decoder.decode(names.iter().map(|&name| name.into()).collect()).unwrap_or_default(),
        None => names.join(" "),
    }
}

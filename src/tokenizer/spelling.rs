//! The bytes that a token stands for, where they are only part of a character and so can't be decoded.

/// GPT-2's printable symbol for a byte (`bytes_to_unicode`): the byte itself where that is visible in Latin-1, and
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

/// The bytes that a token's name spells, as SentencePiece's `<0xC3>` or in GPT-2's symbols.
pub(super) fn named_bytes(name: &str) -> Option<Vec<u8>> {
    if let Some(digits) = name.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')) {
        return Some(vec![u8::from_str_radix(digits, 16).ok()?]);
    }
    name.chars().map(|symbol| (0..=u8::MAX).find(|&byte| byte_symbol(byte) == symbol)).collect()
}

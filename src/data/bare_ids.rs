//! Checks that a `.bin` file with no header really holds 16-bit token ids, as nanoGPT writes them.

use anyhow::{Result, bail, ensure};

/// Fewer ids than this may look 8 bits wide by chance.
const LEAST_EVIDENCE: usize = 256;

const REMEDY: &str = "save them as uint16, as `ids.astype('<u2').tofile(path)` does, or if any is over 65,535, as \
                      uint32 behind llm.c's header: 256 int32, which are 20240801, 7, the count of ids, and zeros";

/// Refuses a file whose first bytes show another format. `head` is its first 1,024 bytes, or all of a shorter file.
pub(super) fn expect_no_header(head: &[u8]) -> Result<()> {
    let signatures: [(&[u8], &str); 5] = [
        (b"\x93NUMPY", "NumPy's .npy format"),
        (b"PK\x03\x04", "a zip archive, as `torch.save` writes"),
        (b"GGUF", "a GGUF model"),
        (b"MMIDIDX", "an index of Megatron's"),
        (b"\x1f\x8b\x08", "gzip"),
    ];
    if let Some((_, format)) = signatures.iter().find(|(signature, _)| head.starts_with(signature)) {
        bail!("it is {format}, not bare ids; if it holds ids, {REMEDY}");
    }
    // The magic numbers of llm.c are dates, and its headers end in zeros.
    let magic = head.first_chunk().map_or(0, |word| u32::from_le_bytes(*word));
    let ends_in_zeros = head.get(512..1024).is_some_and(|end| end.iter().all(|&byte| byte == 0));
    ensure!(
        !ends_in_zeros || !(20_200_101..20_400_101).contains(&magic),
        "it has a header of llm.c's with the number {magic}, as its models, tokenizers and evaluations do; give a file \
         of training tokens, whose number is 20240520 or 20240801"
    );
    Ok(())
}

/// Refuses ids that look wider or narrower than 16 bits. `sample` is made of whole groups of 4 bytes of the file.
pub(super) fn expect_16_bits(sample: &[u8]) -> Result<()> {
    // Read as 16 bits, 32-bit ids are pairs of which one half is 0, or in a large vocabulary nearly 0.
    let largest = |half: usize| {
        let halves =
            sample.chunks_exact(4).map(|word| u16::from_le_bytes([word[2 * half], word[2 * half + 1]]));
        // A negative id, such as -100, marks padding.
        halves.filter(|&value| value != u16::MAX).max().unwrap_or(0)
    };
    let small = largest(0).min(largest(1));
    let large = largest(0).max(largest(1));
    let is_wide = (small == 0 && large > 0) || (small < 16 && large >= 4096);
    ensure!(!is_wide || sample.len() < 16, "its ids look 32 or 64 bits wide, but bare ids have 16; {REMEDY}");

    // Where ids pass 255, about half of their low bytes are over 127.
    let has_large_ids = sample.chunks_exact(2).any(|id| id[1] > 0);
    let is_text =
        !sample.contains(&0) && sample.utf8_chunks().filter(|chunk| !chunk.invalid().is_empty()).count() <= 8;
    let varies = sample.chunks_exact(2).any(|id| id != &sample[..2]);
    ensure!(
        sample.len() < 2 * LEAST_EVIDENCE || !has_large_ids || !varies || !(sample.is_ascii() || is_text),
        "it looks like text, or like ids that are 8 bits wide; end the name of a text in .txt, and for ids, {REMEDY}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use mila_core::Random;

    use super::*;

    /// Ids of which the small ones are the commonest, as in real text.
    fn ids(random: Random, vocab: u64) -> Vec<u64> {
        let count = 300 + 4 * random.below(0, 500);
        Vec::from_iter((1..=count).map(|index| (random.uniform(index).powi(3) * vocab as f64) as u64))
    }

    fn bytes(ids: &[u64], width: usize) -> Vec<u8> {
        ids.iter().flat_map(|id| id.to_le_bytes()[..width].to_vec()).collect()
    }

    fn refusal(bytes: &[u8]) -> String {
        expect_no_header(bytes)
            .and_then(|()| expect_16_bits(bytes))
            .err()
            .map(|error| error.to_string())
            .unwrap_or_default()
    }

    #[test]
    fn ids_pass_only_at_16_bits() {
        for random in (0..100).map(Random::new) {
            for vocab in [2, 4, 65, 256, 300, 1000, 50_257, 65_536] {
                assert_eq!(refusal(&bytes(&ids(random, vocab), 2)), "", "{vocab}");
            }
            for (vocab, width) in
                [2, 65, 50_257, 128_256, 262_144].into_iter().flat_map(|vocab| [(vocab, 4), (vocab, 8)])
            {
                let mut wide = bytes(&ids(random, vocab), width);
                assert!(refusal(&wide).contains("32"), "{vocab} at {width} bytes");
                wide.extend((-100i32).to_le_bytes());
                assert!(refusal(&wide).contains("32"), "{vocab} with padding");
            }
            assert!(refusal(&bytes(&ids(random, 65).repeat(2), 1)).contains("8 bits"));
        }
    }

    #[test]
    fn other_formats_are_named() {
        let llm_c = |magic: u32| [&magic.to_le_bytes()[..], &[3, 0, 0, 0], &[0; 1016], &[200; 64]].concat();
        let table = [
            (llm_c(20240326), "20240326"),
            (llm_c(20240328), "20240328"),
            (llm_c(20240522), "20240522"),
            (llm_c(20240803), "20240803"),
            (b"\x93NUMPY\x01\x00v\x00".to_vec(), ".npy"),
            (b"PK\x03\x04\x00\x00".to_vec(), "torch.save"),
            ("Größe, 大小. ".repeat(40).into_bytes(), "like text"),
            ((1..200u32).flat_map(u32::to_be_bytes).collect(), "32"),
        ];
        for (bytes, cause) in table {
            assert!(refusal(&bytes).contains(cause), "{cause}");
        }
    }
}

//! A file that is cut, damaged or beyond mila gets a clear error. `MILA_FUZZ_CASES` makes the fuzzing longer.

use mila::{Random, Sampling};

use super::reading::{converted, converted_families};
use super::*;

fn open_bytes(bytes: &[u8]) -> Result<LanguageModel> {
    let file = tempfile::Builder::new().suffix(".gguf").tempfile()?;
    fs::write(&file, bytes)?;
    LanguageModel::open(&file, &device())
}

fn find(bytes: &[u8], text: &str) -> usize {
    bytes.windows(text.len()).position(|window| window == text.as_bytes()).expect(text)
}

/// `bytes` with `new` written `skip` bytes after the first `text`.
fn patched(bytes: &[u8], text: &str, skip: usize, new: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    let at = find(&bytes, text) + text.len() + skip;
    bytes[at..][..new.len()].copy_from_slice(new);
    bytes
}

/// `bytes` with one more key. A second key pads the two to whole alignments, so that no offset moves.
fn with_key(bytes: &[u8], key: &str, kind: u32, value: &[u8]) -> Vec<u8> {
    let entry = |key: &str, kind: u32, value: &[u8]| [&text(key), &kind.to_le_bytes()[..], value].concat();
    let mut added = entry(key, kind, value);
    added.extend(entry(&"x".repeat(32 - (added.len() + 13) % 32), 0, &[0]));
    let count = u64::from_le_bytes(bytes[16..24].try_into().unwrap()) + 2;
    [&bytes[..16], &count.to_le_bytes(), &added, &bytes[24..]].concat()
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

#[test]
fn each_fault_is_named() -> Result<()> {
    let good = &fs::read(converted("blocks"))?;
    let huge = &(1u64 << 60).to_le_bytes();
    let list = |kind: u32, count: u64| [&kind.to_le_bytes()[..], &count.to_le_bytes()].concat();
    let mut long_list = with_key(good, "list", 9, &list(0, 5 << 20));
    long_list.resize(6 << 20, 0);
    let mut bad_scale = good.clone();
    let embedding = &File::header_bytes(good);
    bad_scale[embedding + 208..][..2].copy_from_slice(&0x7e00u16.to_le_bytes());
    let table: [(Vec<u8>, &[&str]); 22] = [
        (Vec::new(), &["runs past its 0 bytes", "again"]),
        (b"<!DOCTYPE html>".into(), &["does not start as a GGUF file"]),
        (b"version https://git-lfs.github.com/spec/v1".into(), &["git lfs pull"]),
        (good[..good.len() - 40].into(), &["end within `blk.2.ffn_norm.weight`", "cut download"]),
        (patched(good, "GGUF", 0, &[1]), &["version 1"]),
        (patched(good, "GGUF", 0, &[0, 0, 0, 3]), &["big-endian"]),
        (patched(good, "GGUF", 4, huge), &["tensors, over the limit"]),
        (patched(good, "GGUF", 12, huge), &["runs past"]),
        (patched(good, "general.architecture", 4, huge), &["`general.architecture`", "runs past"]),
        (patched(good, "general.architecture", 12, b"mamba"), &["is \"mamba\"", "mila reads gemma3, gpt2"]),
        (long_list, &["`list`", "over the limit of 4194304 values"]),
        (with_key(good, "list", 9, &list(9, 1)), &["list of lists"]),
        (with_key(good, "general.alignment", 4, &[0; 4]), &["no power of two"]),
        (with_key(good, "split.count", 2, &[3, 0]), &["one of 3 parts", "llama-gguf-split"]),
        (
            with_key(good, "llama.rope.scaling.type", 8, &text("yarn")),
            &["`llama.rope.scaling.type` is \"yarn\""],
        ),
        (with_key(good, "llama.attention.causal", 7, &[0]), &["`llama.attention.causal` is false"]),
        (with_key(good, "tokenizer.ggml.model", 8, &text("gpt2")), &["`tokenizer.ggml.tokens` is missing"]),
        (patched(good, "llama.block_count", 4, &[4]), &["do not fit its metadata", "missing: blk.3."]),
        (patched(good, "token_embd.weight", 12, huge), &["`token_embd.weight`", "no Q6_K tensor is"]),
        (
            patched(good, "token_embd.weight", 20, &[16]),
            &["`token_embd.weight`", "IQ2_XXS", "such as Q4_K_M"],
        ),
        (patched(good, "output_norm.weight", 16, &[0; 8]), &["`output_norm.weight` does not follow"]),
        (bad_scale, &["`token_embd.weight` has a scale that is not finite"]),
    ];
    for (bytes, parts) in table {
        assert_refused(open_bytes(&bytes), parts);
    }
    let as_ollama = patched(&fs::read(converted("gemma3_text"))?, "gemma3.rope.freq_", 0, b"case");
    assert_refused(open_bytes(&as_ollama), &["`gemma3.rope.freq_base` is missing", "Ollama"]);
    open_bytes(&with_key(good, "some.new.key", 8, &text("harmless")))?;
    Ok(())
}

#[test]
fn a_file_that_is_cut_anywhere_says_so() -> Result<()> {
    let good = fs::read(converted("blocks"))?;
    let header = File::header_bytes(&good);
    for len in (0..header).chain((header..good.len() - 32).step_by(97)) {
        assert_refused(open_bytes(&good[..len]), &["cut", "again"]);
    }
    Ok(())
}

/// Whatever a header holds, it is refused, or gives a model that runs.
#[test]
fn no_damage_makes_it_panic() -> Result<()> {
    let cases: u64 = std::env::var("MILA_FUZZ_CASES").map_or(Ok(3000), |cases| cases.parse())?;
    let mut seeds = Vec::new();
    for name in converted_families().chain(["blocks"]) {
        seeds.push(fs::read(converted(name))?);
    }
    seeds.extend(vocabulary::files_with_tokenizers()?);
    let headers = Vec::from_iter(seeds.iter().map(|bytes| File::header_bytes(bytes)));
    let edges = [
        0,
        1,
        2,
        3,
        8,
        9,
        31,
        32,
        255,
        256,
        4096,
        1 << 24,
        1 << 31,
        u32::MAX.into(),
        1 << 47,
        1 << 63,
        u64::MAX,
    ];
    let mut opened = 0;
    for case in 0..cases {
        let random = Random::new(case);
        let seed = random.below(0, seeds.len() as u64) as usize;
        let mut bytes = seeds[seed].clone();
        for change in (0..=random.below(1, 3)).map(|change| random.fork(change)) {
            // Half of the changes go to the first quarter, which has the settings.
            let reach = headers[seed] as u64 >> (2 * change.below(0, 2));
            let [at, from] = [1, 2].map(|index| change.below(index, reach) as usize);
            let edge = edges[change.below(3, edges.len() as u64) as usize].to_le_bytes();
            match change.below(4, 5) {
                0 => bytes[at] ^= 1 << change.below(5, 8),
                1 => bytes[at] = change.bits(5) as u8,
                2 => bytes[at..][..4].copy_from_slice(&edge[..4]),
                3 => bytes[at..][..8].copy_from_slice(&edge),
                _ => bytes.copy_within(from..from + change.below(5, 24) as usize, at),
            }
        }
        let outcome = std::panic::catch_unwind(|| {
            let mut model = open_bytes(&bytes)?;
            let text = model.tokenizer().map(|tokenizer| tokenizer.encode("abc ab <s>"));
            model.generate(&[vec![1, 2]], &Sampling::greedy(2), |_, _| Ok(())).and(text.transpose())
        });
        opened += u64::from(outcome.unwrap_or_else(|_| panic!("case {case} panicked")).is_ok());
    }
    assert!((cases / 50..cases / 2).contains(&opened), "{opened} of {cases} files opened");
    Ok(())
}

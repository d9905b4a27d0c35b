use std::path::Path;

use mila_core::Random;
use serde_json::{Value, json};

use super::spelling::byte_symbol;
use super::*;

const CHAR: TokenizerConfig = TokenizerConfig::Char {};
const BYTE: TokenizerConfig = TokenizerConfig::Byte {};
const BPE: TokenizerConfig = TokenizerConfig::Bpe { vocab: 400 };

/// Text that is dense in what pre-tokenizers treat specially.
fn awkward_text(seed: u64) -> String {
    let parts: Vec<&str> = "the,cat,é,\u{301},да,猫,。,😸,'s,',7,42,., , , , ,  ,\t,\n,\n,\r\n,<|endoftext|>"
        .split(',')
        .collect();
    (0..4000).map(|i| parts[Random::new(seed).below(i, parts.len() as u64) as usize]).collect()
}

fn make(config: &TokenizerConfig, text: &str) -> Tokenizer {
    Tokenizer::make(config, &[text], &[]).unwrap()
}

fn saved(tokenizer: &Tokenizer) -> Value {
    let folder = tempfile::tempdir().unwrap();
    tokenizer.save(folder.path().join("tokenizer.json")).unwrap();
    serde_json::from_slice(&std::fs::read(folder.path().join("tokenizer.json")).unwrap()).unwrap()
}

fn reloaded(file: &Value) -> Tokenizer {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("tokenizer.json"), file.to_string()).unwrap();
    Tokenizer::load(folder.path()).unwrap()
}

fn special(id: u32, content: &str) -> Value {
    json!({"id": id, "content": content, "special": true, "normalized": false,
        "single_word": false, "lstrip": false, "rstrip": false})
}

/// A tokenizer in the manner of Llama 2's, with a gap in its ids.
fn sentence_piece(decoder: Value) -> Tokenizer {
    let (start, text) = (json!({"id": "<s>", "type_id": 0}), json!({"id": "A", "type_id": 0}));
    reloaded(&json!({
        "added_tokens": [special(0, "<s>"), special(1, "</s>")],
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
        "post_processor": {"type": "TemplateProcessing", "pair": [],
            "single": [{"SpecialToken": start}, {"Sequence": text}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}}},
        "decoder": decoder,
        "model": {"type": "BPE", "byte_fallback": true, "merges": [["▁", "a"]],
            "vocab": {"<s>": 0, "</s>": 1, "▁": 2, "a": 3, "▁a": 4, "<0xC3>": 5, "<0xA9>": 9}},
    }))
}

fn streamed(tokenizer: &Tokenizer, prompt: &[u32], ids: &[u32]) -> String {
    let mut stream = TextStream::new(tokenizer, prompt);
    ids.iter().map(|&id| format!("{}|", stream.push(id))).collect::<String>() + stream.finish()
}

#[test]
fn configs_have_defaults_and_refuse_unknown_keys() {
    let parse = serde_json::from_value::<TokenizerConfig>;
    assert_eq!(parse(json!({"type": "char"})).unwrap(), TokenizerConfig::default());
    assert_eq!(parse(json!({"type": "bpe"})).unwrap(), TokenizerConfig::Bpe { vocab: 2048 });
    for kind in ["char", "byte", "bpe", "file"] {
        let error = parse(json!({"type": kind, "size": 1})).unwrap_err().to_string();
        assert!(error.contains("unknown field `size`"), "{error}");
    }
    let mut config = TokenizerConfig::File { path: "t.json".into() };
    config.resolve_paths(Path::new("runs"));
    assert_eq!(config, TokenizerConfig::File { path: std::env::current_dir().unwrap().join("runs/t.json") });
}

#[test]
fn every_kind_matches_its_saved_file_and_round_trips() {
    let text = awkward_text(1);
    for (config, end) in [(CHAR, None), (BYTE, None), (BPE, Some(0))] {
        let made = make(&config, &text);
        let ids = made.encode(&text).unwrap();
        let loaded = reloaded(&saved(&made));
        assert_eq!(loaded.encode(&text).unwrap(), ids);
        assert_eq!(loaded.encode_whole(&text, true).unwrap(), ids);
        assert_eq!(loaded.decode(&ids), text);
        assert_eq!((loaded.vocab(), loaded.end_token()), (made.vocab(), end));
    }
}

#[test]
fn characters_are_sorted_and_unknown_ones_are_named() {
    let made = Tokenizer::make(&CHAR, &["ba a"], &["\né"]).unwrap();
    for tokenizer in [reloaded(&saved(&made)), made] {
        assert_eq!((tokenizer.vocab(), tokenizer.encode("\n abé").unwrap()), (5, vec![0, 1, 2, 3, 4]));
        for (text, name) in [("aZ", "'Z' (U+005A)"), ("😸", "'😸' (U+1F638)")] {
            assert!(tokenizer.encode_prompt(text).unwrap_err().to_string().contains(name));
            assert!(tokenizer.encode_whole(text, false).is_err());
        }
    }
}

#[test]
fn byte_ids_are_byte_values() {
    let tokenizer = make(&BYTE, "");
    let text: String = ('\0'..='\u{FF}').collect();
    let bytes: Vec<u32> = text.bytes().map(u32::from).collect();
    assert_eq!(tokenizer.encode(&text).unwrap(), bytes);
    assert_eq!(tokenizer.encode_whole(&text, false).unwrap(), bytes);
    assert_eq!((tokenizer.vocab(), tokenizer.token_name(32).as_deref()), (256, Some("Ġ")));
    assert_eq!(tokenizer.token_name(10).unwrap(), "Ċ");
}

#[test]
fn bpe_is_repeatable_and_learns_from_the_training_text_alone() {
    let text = awkward_text(2);
    let first = make(&BPE, &text);
    assert_eq!(first.vocab(), 400);
    assert_eq!(saved(&first), saved(&Tokenizer::make(&BPE, &[&text], &[&"zq".repeat(999)]).unwrap()));
    assert_eq!(make(&BPE, "ab<|endoftext|>").vocab(), 258);
    for vocab in [0, 256, usize::MAX] {
        let error = Tokenizer::make(&TokenizerConfig::Bpe { vocab }, &["ab"], &[]).unwrap_err();
        assert!(error.to_string().contains("at least 257"));
    }
}

#[test]
fn cuts_change_no_id() {
    const LLAMA_3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let bytes = |prefix, words| json!({"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": true, "use_regex": words});
    let both = |first, second| json!({"type": "Sequence", "pretokenizers": [first, second]});
    let words =
        json!({"type": "Split", "pattern": {"Regex": LLAMA_3}, "behavior": "Isolated", "invert": false});
    let digits = json!({"type": "Digits", "individual_digits": true});
    let cases = [
        ("pre_tokenizer", bytes(false, true), true),
        ("pre_tokenizer", both(words, bytes(false, false)), true),
        ("pre_tokenizer", both(digits, bytes(false, true)), true),
        ("normalizer", json!({"type": "NFC"}), true),
        ("pre_tokenizer", bytes(true, true), false),
        ("pre_tokenizer", bytes(false, false), false),
        ("normalizer", json!({"type": "Prepend", "prepend": "a"}), false),
        ("added_tokens", json!([special(400, "the cat")]), false),
    ];
    let base = saved(&make(&BPE, &awkward_text(3)));
    for (seed, (key, value, cuttable)) in (0..).zip(cases) {
        let mut file = base.clone();
        file[key] = value;
        assert_eq!(cuts::keep_ids(&file.to_string().parse().unwrap()), cuttable, "{}", file[key]);
        let (tokenizer, text) = (reloaded(&file), awkward_text(seed));
        let ids = if cuttable { tokenizer.encode_pieces(&text, 1) } else { tokenizer.encode(&text) };
        let (whole, mut remembered) = (tokenizer.encode_whole(&text, false).unwrap(), Vec::new());
        Encoder::new(&tokenizer).append("", &text, &mut remembered).unwrap();
        assert!(ids.unwrap() == whole && remembered == whole, "{}", file[key]);
    }
    let pieces: Vec<_> = cuts::pieces("a b  c 1。\n猫\n\nd", 1).collect();
    assert_eq!(pieces, ["a", " b", "  c", " 1。\n", "猫\n\nd"]);
}

#[test]
fn a_character_cut_anywhere_streams_once() {
    let name = |bytes: &[u8]| bytes.iter().copied().map(byte_symbol).collect::<String>();
    for cut in 1..4 {
        let (head, tail) = "😸".as_bytes().split_at(cut);
        let mut file = saved(&make(&BYTE, ""));
        file["model"]["vocab"] = json!({name(head): 0, name(tail): 1});
        assert_eq!(streamed(&reloaded(&file), &[], &[0, 1]), "|😸|");
        assert_eq!(streamed(&reloaded(&file), &[0], &[1]), "😸|");
    }
}

#[test]
fn bad_bytes_and_ids_stall_nothing() {
    let tokenizer = make(&BYTE, "");
    let cases: [(&[u32], &str); 4] = [
        (&[0xF0, 0x9F, 0x98, 0xB8], "|||😸|"),
        (&[0xFF, 0x61], "\u{FFFD}|a|"),
        (&[0xF0, 0x9F, 0x61, 0xC3], "||\u{FFFD}a||\u{FFFD}"),
        (&[256, u32::MAX, 0x20], "|| |"),
    ];
    for (ids, expected) in cases {
        assert_eq!(streamed(&tokenizer, &[], ids), expected);
    }
    for random in (0..2000).map(Random::new) {
        let bytes: Vec<u8> = (0..12).map(|i| random.bits(i) as u8).collect();
        let ids: Vec<u32> = bytes.iter().map(|&byte| byte.into()).collect();
        assert_eq!(tokenizer.decode(&ids), String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn sentence_pieces_keep_their_spaces_after_a_prompt() {
    let metaspace = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"});
    let llama = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
        {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]});
    assert_eq!(streamed(&sentence_piece(llama.clone()), &[4], &[2, 5, 7, 9]), " |||é|");
    for tokenizer in [metaspace, llama].map(sentence_piece) {
        assert_eq!((tokenizer.vocab(), tokenizer.end_token()), (10, Some(1)));
        assert_eq!(tokenizer.encode("a aé").unwrap(), [4, 4, 5, 9]);
        assert_eq!(tokenizer.encode_prompt("a a").unwrap(), [0, 4, 4]);
        // Neither a completion nor a later piece of a long text gains a space.
        let (long, mut ids) = ("aaa ".repeat(40_000), tokenizer.opening());
        Encoder::new(&tokenizer).append("a", "a a", &mut ids).unwrap();
        assert_eq!(std::mem::take(&mut ids), [0, 3, 4]);
        Encoder::new(&tokenizer).append("", &long, &mut ids).unwrap();
        assert!(ids == tokenizer.encode(&long).unwrap());
        assert_eq!(tokenizer.decode(&[4, 3, 4]), "aa a");
        assert_eq!(streamed(&tokenizer, &[0, 4], &[4, 3, 1]), " a|a|</s>|");
    }
}

#[test]
fn damaged_files_are_errors() {
    let bpe = |vocab, merges| json!({"model": {"type": "BPE", "vocab": vocab, "merges": merges}});
    for file in [json!({}), json!([1]), bpe(json!({}), json!([])), bpe(json!({"a": 0}), json!([["a", "a"]]))]
    {
        assert!(Tokenizer::from_json(&file.to_string()).is_err(), "{file}");
    }
}

use std::path::Path;

use mila_core::Random;
use serde_json::{Value, json};
use tokenizers::models::TrainerWrapper;
use tokenizers::models::bpe::BpeTrainer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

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
    let start = json!({"id": "<s>", "type_id": 0});
    let text = json!({"id": "A", "type_id": 0});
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
fn bpe_is_what_tokenizers_learns_from_ordinary_text() {
    let text = [awkward_text(4), "-".repeat(1000), awkward_text(5).repeat(30)].concat();
    let mut trainer: TrainerWrapper = BpeTrainer::builder()
        .vocab_size(400)
        .initial_alphabet(ByteLevel::alphabet().into_iter().collect())
        .special_tokens(vec![tokenizers::AddedToken::from("<|endoftext|>", true)])
        .show_progress(false)
        .build()
        .into();
    let mut theirs = bpe::byte_level(Default::default());
    theirs.train(&mut trainer, text.split("<|endoftext|>")).unwrap();
    assert_eq!(saved(&make(&BPE, &text)), serde_json::to_value(theirs).unwrap());
}

#[test]
fn bpe_learns_from_short_words_of_bounded_size_from_all_over_the_text() {
    let letters = |first: char, count: u64| -> String {
        (0..count).filter_map(|i| char::from_u32(first as u32 + Random::new(6).below(i, 20) as u32)).collect()
    };
    let text = [letters('a', 600_000), letters('一', 300_000)].concat();
    let counts = bpe::count_words(&[&text], 1_000_000).unwrap();
    let lengths = Vec::from_iter(counts.keys().map(|word| word.chars().count()));
    assert_eq!(lengths.iter().max(), Some(&1024));
    assert!((500_000..501_024).contains(&lengths.iter().sum::<usize>()));
    assert!(counts.keys().any(|word| word.is_ascii()) && counts.keys().any(|word| !word.is_ascii()));

    let text = letters('a', 100_000);
    let tokenizer = make(&BPE, &text);
    let ids = tokenizer.encode(&text).unwrap();
    assert!(tokenizer.vocab() == 400 && ids.len() < 80_000 && tokenizer.decode(&ids) == text);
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
        let tokenizer = reloaded(&file);
        let text = awkward_text(seed);
        let ids = if cuttable { tokenizer.encode_pieces(&text, 1) } else { tokenizer.encode(&text) };
        let whole = tokenizer.encode_whole(&text, false).unwrap();
        let mut remembered = Vec::new();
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
fn any_tokens_after_any_prompt_stream_as_their_bytes_read() {
    // The last but one goes on from the middle of a character to the middle of the next.
    let pieces: [&[u8]; 8] =
        [b"a", b"\xFF", b"\xE2", b"\x94", b"\x81", "\u{FFFD}".as_bytes(), b"\x94\x81\xE2", b" b\xE2\x94"];
    let mut file = saved(&make(&BYTE, ""));
    let name = |bytes: &[u8]| bytes.iter().copied().map(byte_symbol).collect::<String>();
    file["model"]["vocab"] = pieces.into_iter().map(name).zip(0..).collect();
    let tokenizer = reloaded(&file);
    assert!((0..).zip(pieces).all(|(id, piece)| tokenizer.bytes(id) == piece));
    for random in (0..500).map(Random::new) {
        let run = |i: u64| vec![random.below(i, 8) as u32; [1, 1, 1, 40][random.below(99 + i, 4) as usize]];
        let ids = Vec::from_iter((0..8).flat_map(run));
        let (prompt, new) = ids.split_at(random.below(200, ids.len() as u64) as usize);
        let bytes = |ids: &[u32]| Vec::from_iter(ids.iter().flat_map(|&id| pieces[id as usize]).copied());
        // A character that the prompt leaves unfinished belongs to what follows.
        let mut before = bytes(prompt);
        let unfinished =
            [&b"\xE2"[..], b"\xE2\x94", b"\xE2\x81"].into_iter().find(|end| before.ends_with(end));
        let carried = before.split_off(before.len() - unfinished.map_or(0, <[u8]>::len));
        let expected = String::from_utf8_lossy(&[carried, bytes(new)].concat()).into_owned();
        assert_eq!(streamed(&tokenizer, prompt, new).replace('|', ""), expected, "{prompt:?} {new:?}");
    }
}

#[test]
fn every_decoder_streams_what_it_decodes() {
    let strip = json!({"type": "Strip", "content": "▁", "start": 0, "stop": 1});
    let decoders = [
        Value::Null,
        json!({"type": "Fuse"}),
        json!({"type": "ByteFallback"}),
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}),
        json!({"type": "WordPiece", "prefix": "▁", "cleanup": true}),
        json!({"type": "BPEDecoder", "suffix": "a"}),
        json!({"type": "Sequence", "decoders": [{"type": "Fuse"}, strip]}),
    ];
    for decoder in decoders {
        let tokenizer = sentence_piece(decoder.clone());
        assert_eq!(tokenizer.decode(&[]), "");
        for random in (0..100).map(Random::new) {
            let words: [&[u32]; 5] = [&[1], &[2], &[3], &[4], &[5, 9]];
            let ids = Vec::from_iter((0..9).flat_map(|i| words[random.below(i, 5) as usize]).copied());
            let theirs = tokenizer.standard().decode(&ids, false).unwrap();
            assert_eq!(streamed(&tokenizer, &[], &ids).replace('|', ""), theirs, "{decoder} {ids:?}");
        }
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
    let tokenizer = sentence_piece(llama.clone());
    assert_eq!(streamed(&tokenizer, &[4, 5], &[9, 5, 9, 5, 4, 5, 9, 5]), "é||é||\u{FFFD} a||é||\u{FFFD}");
    assert_eq!([1, 2, 4, 5, 7].map(|id| tokenizer.bytes(id)), [&b"</s>"[..], b" ", b" a", b"\xC3", b""]);
    for tokenizer in [metaspace, llama].map(sentence_piece) {
        assert_eq!((tokenizer.vocab(), tokenizer.end_token()), (10, Some(1)));
        assert_eq!(tokenizer.encode("a aé").unwrap(), [4, 4, 5, 9]);
        assert_eq!(tokenizer.encode_prompt("a a").unwrap(), [0, 4, 4]);
        // Neither a completion nor a later piece of a long text gains a space.
        let long = "aaa ".repeat(40_000);
        let mut ids = tokenizer.bos_ids();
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

mod folders;
mod order;
mod prepared;
mod records;
mod tables;

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::TokenizerChoice::{Given, Make};
use super::*;
use crate::io::progress::Progress;
use crate::tokenizer::files::TextFiles;
use crate::tokenizer::{Tokenizer, TokenizerConfig};

const CHAR: &TokenizerConfig = &TokenizerConfig::Char {};
const BYTE: &TokenizerConfig = &TokenizerConfig::Byte {};
const BPE: &TokenizerConfig = &TokenizerConfig::Bpe { vocab: 260 };

/// A folder of data, with glob characters in its own name.
fn folder() -> TempDir {
    let files: [(&str, &[u8]); 13] = [
        ("text/b.txt", b"B"),
        ("text/a/z.md", b"Z"),
        ("text/c[1].txt", b"C"),
        ("text/empty.txt", b""),
        ("text/image.png", b"\x89PNG\0"),
        ("text/.extra", b"E"),
        ("text/.git/x.txt", b"X"),
        ("hidden/.only", b"H"),
        ("ten.txt", "0123456é89".as_bytes()),
        ("hundred.txt", &[b'a'; 100]),
        ("ids/0.bin", &[1, 0, 2, 0, 3, 0]),
        ("ids/1.BIN", &[4, 0]),
        ("odd/cut.bin", &[1]),
    ];
    let folder = tempfile::Builder::new().prefix("data [v1] ").tempdir().unwrap();
    for (name, bytes) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    folder
}

fn load(folder: &TempDir, data: Value, tokenizer: TokenizerChoice) -> Result<(Corpus, Vec<String>)> {
    let mut data: DataConfig = serde_json::from_value(data)?;
    data.resolve_paths(|_| folder.path());
    let mut notes = Vec::new();
    let observe = &mut |event: Progress<'_>| {
        notes.extend(if let Progress::Note(note) = event { Some(note.into()) } else { None })
    };
    Ok((Corpus::load(&data, &Settings::of(&data, 1)?, tokenizer, observe)?, notes))
}

fn texts(corpus: &Corpus) -> [String; 2] {
    let ids = |tokens: &Tokens| tokens.to_vec().into_iter().map(i32::cast_unsigned).collect::<Vec<_>>();
    [&corpus.train, &corpus.validation]
        .map(|tokens| corpus.text.tokenizer.as_ref().unwrap().decode(&ids(tokens)))
}

#[test]
fn folders_and_globs_give_their_text_in_order() {
    let folder = folder();
    #[cfg(unix)]
    for (target, link) in [("nowhere", "text/broken"), ("..", "text/a/circle")] {
        std::os::unix::fs::symlink(target, folder.path().join(link)).unwrap();
    }
    let cases = [
        ("text", "ZBC", 1),
        ("text/*.txt", "BC", 0),
        ("text/**/*.md", "Z", 0),
        ("text/**", "ZBC", 1),
        ("t?xt/c[1].txt", "C", 0),
        ("text/c[1].txt", "C", 0),
        ("text/[bc]*", "BC", 0),
        ("text/.e*", "E", 0),
        ("text/.git", "X", 0),
    ];
    for (path, text, skipped) in cases {
        let (corpus, notes) = load(&folder, json!({"train": path, "validation": 0}), Make(CHAR)).unwrap();
        assert_eq!((texts(&corpus), notes.len()), ([text.into(), String::new()], skipped), "{path}");
        assert!(notes.iter().all(|note| note.contains("image.png")));
    }
}

#[test]
fn a_file_of_a_folder_that_stops_being_text_leaves_no_trace() {
    let folder = folder();
    fs::write(folder.path().join("text/a/late.txt"), [&[b'B', b'L'].repeat(40_000)[..], b"\xE9"].concat())
        .unwrap();
    let (corpus, notes) = load(&folder, json!({"train": "text", "validation": 0.3}), Make(CHAR)).unwrap();
    assert_eq!((texts(&corpus), corpus.vocab().unwrap()), (["ZB".into(), "C".into()], 3));
    assert!(notes[1].contains("late.txt: line 1 holds invalid UTF-8"), "{notes:?}");
}

#[test]
fn bare_ids_have_document_boundaries_only_where_a_tokenizer_names_their_end() {
    let folder = folder();
    let bare = load(&folder, json!({"train": "ids"}), Make(CHAR)).unwrap().0;
    assert!(!bare.train.has_document_boundaries());
    let given = load(&folder, json!({"train": "ten.txt"}), Make(BPE)).unwrap().0.text;
    fs::write(folder.path().join("ids/1.BIN"), [0, 0, 4, 0]).unwrap();
    let corpus = load(&folder, json!({"train": "ids", "validation": 0}), Given(&given)).unwrap().0;
    assert_eq!(records::shown(&corpus.train, &corpus), "!\"#$|$");
}

#[test]
fn validation_comes_from_the_end_or_from_its_own_files() {
    let folder = folder();
    let cases = [
        (json!({"train": "ten.txt"}), CHAR, ["0123456é8", "9"]),
        (json!({"train": "ten.txt", "validation": 0.25}), BYTE, ["0123456", "é89"]),
        (json!({"train": "ten.txt", "validation": 0.9}), BPE, ["0", "123456é89"]),
        (json!({"train": "text/b.txt", "validation": ["ten.txt"]}), CHAR, ["B", "0123456é89"]),
        (json!({"train": "text"}), BPE, ["Z<|endoftext|>B", "C"]),
        (json!({"train": ["ten.txt", "text/b.txt"]}), BPE, ["0123456é8", "9<|endoftext|>B"]),
        (json!({"train": ["text/b.txt", "ids"]}), BYTE, ["B\x01\x02\x03", "\x04"]),
    ];
    for (data, config, expected) in cases {
        assert_eq!(texts(&load(&folder, data, Make(config)).unwrap().0), expected);
    }
    let (corpus, _) = load(&folder, json!({"train": "hundred.txt", "validation": 0.07}), Make(CHAR)).unwrap();
    assert_eq!((corpus.train.len(), corpus.validation.len()), (93, 7));
}

#[test]
fn ids_need_no_tokenizer() {
    let folder = folder();
    for (choice, vocab) in
        [(Make(CHAR), None), (Make(BPE), None), (Make(BYTE), Some(256)), (Given(&TextFiles::default()), None)]
    {
        let (corpus, _) = load(&folder, json!({"train": "ids", "validation": 0.5}), choice).unwrap();
        assert_eq!([corpus.train.to_vec(), corpus.validation.to_vec()], [[1, 2], [3, 4]]);
        assert_eq!(corpus.text.tokenizer.map(|tokenizer| tokenizer.vocab()), vocab);
    }
    let data =
        DataConfig { train: vec![DataSource::Path(folder.path().join("ids"))], ..DataConfig::default() };
    assert_eq!(read_whole(&data, &TextFiles::default()).unwrap().to_vec(), [1, 2, 3, 4]);
}

#[test]
fn errors_name_the_cause() {
    let folder = folder();
    let digits = load(&folder, json!({"train": "ten.txt"}), Make(CHAR)).unwrap().0.text;
    let none = TextFiles::default();
    let cases = [
        (json!([]), Make(CHAR), "pass --data PATH, or set data.train"),
        (json!("missing/x.txt"), Make(CHAR), "no file matches"),
        (json!("text/*.rs"), Make(CHAR), "no file matches"),
        (json!("text/[a"), Make(CHAR), "neither exists nor is a valid glob"),
        (json!("hidden"), Make(CHAR), "there are no files in"),
        (json!("text/*.png"), Make(CHAR), "found no text in"),
        (json!("text/image.png"), Make(CHAR), "image.png: line 1 holds invalid UTF-8"),
        (json!("text/empty.txt"), Make(CHAR), "empty.txt is empty"),
        (json!("odd"), Make(CHAR), "cut.bin: its 1 bytes"),
        (json!(["ids", "ten.txt"]), Make(BPE), "ten.txt is text and"),
        (json!("ten.txt"), Given(&none), "ten.txt is text, but the model has no tokenizer"),
        (json!("hundred.txt"), Given(&digits), "hundred.txt: the character 'a'"),
    ];
    for (train, choice, cause) in cases {
        let message = format!("{:#}", load(&folder, json!({"train": train}), choice).unwrap_err());
        assert!(message.contains(cause), "{message}");
    }
}

fn read_whole(data: &DataConfig, text: &TextFiles) -> anyhow::Result<super::Tokens> {
    super::Dataset::open(data, false, text, None, &mut |_| {})?.into_tokens(&mut |_| {})
}

//! JSON Lines records, with their loss masks and document boundaries.

use std::io::Write;

use flate2::write::GzEncoder;

use super::*;

pub(super) const RECORDS: &str = r#"{"text": "añ"}
{"prompt": "1+1=", "completion": "2"}
{"text": "b\nc"}
{"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]}
{"text": "d<|endoftext|>e"}
"#;

/// A character at a time: prompts in brackets, `$` for the end token, and `|` after each document.
pub(super) fn shown(tokens: &Tokens, corpus: &Corpus) -> String {
    let mut text = String::new();
    let mut stream = crate::tokenizer::TextStream::new(corpus.text.tokenizer.as_ref().unwrap(), &[]);
    tokens
        .for_each_block(u8::MAX, |ids, flags| {
            for (&id, &flag) in ids.iter().zip(flags) {
                let token = stream.push(id.cast_unsigned());
                text += &if flag & tokens::LOSS_MASKED != 0 { format!("[{token}]") } else { token.into() };
                text += if flag & tokens::DOCUMENT_END != 0 { "|" } else { "" };
            }
        })
        .unwrap();
    text.replace("][", "").replace("<|endoftext|>", "$")
}

pub(super) fn load_file(
    name: &str,
    bytes: &[u8],
    mut data: Value,
    config: &TokenizerConfig,
) -> Result<[String; 2]> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join(name), bytes)?;
    data["train"] = data.get("train").map_or(name.into(), Value::clone);
    let corpus = load(&folder, data, Make(config))?.0;
    Ok([&corpus.train, &corpus.validation].map(|tokens| shown(tokens, &corpus)))
}

#[test]
fn every_record_ends_and_only_answers_are_scored() {
    let expected = "añ$|[1+1=]2$|b\nc$|[user:\nq\nassistant:\n]a$[\n]|d$e$|";
    for config in [BPE, BYTE, CHAR] {
        assert_eq!(
            load_file("a.jsonl", RECORDS.as_bytes(), json!({"validation": 0}), config).unwrap(),
            [expected, ""]
        );
    }
    let chosen = json!({"validation": 0, "field": "body"});
    assert_eq!(
        load_file("a", br#"{"body": "b<|endoftext|>", "text": "t"}"#, chosen, CHAR).unwrap()[0],
        "b$|"
    );
}

#[test]
fn text_files_among_records_are_documents_and_give_their_end_to_validation() {
    let folder = folder();
    fs::write(folder.path().join("a.jsonl"), "{\"text\": \"r\"}\n".repeat(5)).unwrap();
    let corpus =
        load(&folder, json!({"train": ["ten.txt", "a.jsonl"], "validation": 0.2}), Make(BYTE)).unwrap().0;
    let splits = [&corpus.train, &corpus.validation].map(|tokens| shown(tokens, &corpus));
    assert_eq!(splits, ["r$|r$|r$|r$|0123456é$|", "r$|89$|"]);
}

#[test]
fn however_it_is_saved_or_named_a_file_gives_the_same_records() {
    let utf16 = |text: &str| format!("\u{FEFF}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let mut gzip = GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(RECORDS.as_bytes()).unwrap();
    let gzip = gzip.finish().unwrap();
    let windows = RECORDS.replace('\n', "\r\n");
    let copies: [(&str, Vec<u8>); 11] = [
        ("a.jsonl", format!("\u{FEFF}{windows}").into()),
        ("a.jsonl", RECORDS.replace('\n', "\r").into()),
        ("a.jsonl", RECORDS.replace('\n', " \n\n\t\n\u{FEFF}").into()),
        ("A.JSONL", RECORDS.trim_end().into()),
        ("a.ndjson", utf16(&windows)),
        ("a.json", RECORDS.into()),
        ("my data.jsonl.txt", format!("\n{RECORDS}").into()),
        ("données", RECORDS.into()),
        ("a.Jsonl.GZ", gzip.clone()),
        ("a.json.gz", gzip.clone()),
        ("a", gzip),
    ];
    let clean = load_file("a.jsonl", RECORDS.as_bytes(), json!({}), BYTE).unwrap();
    for (name, bytes) in copies {
        for data in [json!({}), json!({"train": "."})] {
            assert_eq!(load_file(name, &bytes, data, BYTE).unwrap(), clean, "{name}");
        }
    }
    let text = load_file("a.txt", b"{\"a\": 1}\r\n", json!({"validation": 0}), BYTE);
    assert_eq!(text.unwrap()[0], "{\"a\": 1}\r\n");
}

#[test]
fn a_broken_file_gives_its_name_line_and_cause() {
    // Blocks of 64 KiB end between a CR and its LF.
    let late = format!("{}{}{{", " ".repeat(15), "{\"text\": \"ab\"}\r\n".repeat(9000)).replacen(' ', "", 14);
    let long = format!("{{\"text\": \"a\"}}\n{}", " ".repeat((64 << 20) + 1));
    let cases: [(&[u8], &str); 7] = [
        (late.as_bytes(), "a.jsonl: line 9001: it ends within"),
        (b"\n\n{\"txt\": 1}", "a.jsonl: line 3: it has `txt`"),
        (b"[\n\"a\"\n]", "a.jsonl: line 2: it is not a JSON object"),
        (b"{\"text\": \"a\"}\n{\"text\": \"caf\xE9\"}", "a.jsonl: line 2 holds invalid UTF-8"),
        (long.as_bytes(), "a.jsonl: line 2 is over the limit of 64 MiB"),
        (br#"{"prompt": "a", "completion": ""}"#, "a.jsonl has nothing to learn"),
        (br#"{"messages": [{"role": "user", "content": "a"}]}"#, "a.jsonl has nothing to learn"),
    ];
    for (bytes, cause) in cases {
        // In a folder too, where a file that is not text would be passed over.
        let message = format!("{:#}", load_file("a.jsonl", bytes, json!({"train": "."}), BYTE).unwrap_err());
        assert!(message.contains(cause), "{message}");
    }
}

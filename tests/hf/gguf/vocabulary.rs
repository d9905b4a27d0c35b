//! Which of llama.cpp's tokenizers each `tokenizer.json` becomes, and the roles of its tokens.

use mila_nn::json::merge;

use super::*;

const VOCAB: usize = 272;

fn tokenizer(names: impl Iterator<Item = String>, merges: &[&str]) -> Value {
    let vocab: Value = names.zip(0..).collect();
    json!({ "added_tokens": [], "model": { "type": "BPE", "vocab": vocab, "merges": merges } })
}

fn with(mut value: Value, changes: Value) -> Value {
    for (key, change) in changes.as_object().unwrap() {
        if key == "model" { merge(&mut value[key], change) } else { value[key] = change.clone() }
    }
    value
}

fn added(id: usize, content: &str, special: bool) -> Value {
    json!({
        "id": id, "content": content, "special": special,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    })
}

fn bytes(use_regex: bool) -> Value {
    json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex })
}

fn sequence(first: Value, use_regex: bool) -> Value {
    json!({ "pre_tokenizer": { "type": "Sequence", "pretokenizers": [first, bytes(use_regex)] } })
}

/// The pre-tokenizer of Llama 3 or of Qwen2, which differ in how they cut numbers.
fn split(numbers: &str) -> Value {
    let pattern = [r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+", numbers].join("|")
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    sequence(
        json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false }),
        false,
    )
}

/// GPT-2's 256 symbols in its order, two merges, and added tokens from 258 on.
fn byte_level() -> Value {
    let symbols = ('!'..='~').chain('¡'..='¬').chain('®'..='Ń').map(String::from);
    let tokens = [added(258, "<s>", true), added(259, "<stop>", true), added(260, "<think>", false)];
    let plain = tokenizer(symbols.chain(["ab", "Ġab"].map(String::from)), &["a b", "Ġ ab"]);
    with(plain, json!({ "pre_tokenizer": bytes(true), "added_tokens": tokens }))
}

/// Llama 2's form: `<unk>`, 256 bytes, and from 257 on `▁ a b c ab bc abc`.
fn sentence_piece(merges: &[&str]) -> Value {
    let bytes = (0..256).map(|byte| format!("<0x{byte:02X}>"));
    let names =
        ["<unk>".into()].into_iter().chain(bytes).chain("▁ a b c ab bc abc".split(' ').map(String::from));
    let normalizers = json!([
        { "type": "Prepend", "prepend": "▁" }, { "type": "Replace", "pattern": { "String": " " }, "content": "▁" },
    ]);
    let rest = json!({
        "normalizer": { "type": "Sequence", "normalizers": normalizers }, "added_tokens": [added(0, "<unk>", true)],
        "model": { "byte_fallback": true, "unk_token": "<unk>" },
    });
    with(tokenizer(names, merges), rest)
}

const MERGES: [&str; 4] = ["b c", "a b", "ab c", "a bc"];

fn metaspace(prepend_scheme: &str, split: bool) -> Value {
    let step =
        json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": split });
    with(sentence_piece(&MERGES), json!({ "normalizer": null, "pre_tokenizer": step }))
}

fn characters(alphabet: &str) -> Value {
    tokenizer(alphabet.chars().map(String::from), &[])
}

/// A post-processor that puts the tokens of these ids around the text, which is `None`.
fn framing(parts: &[Option<usize>]) -> Value {
    let mut single = Vec::new();
    let mut tokens = json!({});
    for part in parts {
        single.push(match part.map(|id| (id, id.to_string())) {
            None => json!({ "Sequence": { "id": "A", "type_id": 0 } }),
            Some((id, name)) => {
                tokens[&name] = json!({ "id": name, "ids": [id], "tokens": [name] });
                json!({ "SpecialToken": { "id": name, "type_id": 0 } })
            }
        });
    }
    json!({ "post_processor": { "type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": tokens } })
}

fn with_tokenizer(tokenizer: &Value, files: &Value) -> Result<LanguageModel> {
    let folder = tempfile::tempdir()?;
    ours(true, &json!({ "vocab": VOCAB, "layers": 1 }))?.export_hf(&folder)?;
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string())?;
    for (name, contents) in files.as_object().into_iter().flatten() {
        fs::write(folder.path().join(name), contents.as_str().map_or(contents.to_string(), String::from))?;
    }
    LanguageModel::open(&folder, &device())
}

/// The bytes of an export, and the model that they open as.
fn round_trip(model: &LanguageModel) -> Result<(Vec<u8>, LanguageModel)> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.gguf");
    model.export_gguf(&path, None)?;
    Ok((fs::read(&path)?, LanguageModel::open(&path, &device())?))
}

/// A file with each kind of tokenizer.
pub fn files_with_tokenizers() -> Result<Vec<Vec<u8>>> {
    let file = |tokenizer: &Value| Ok(round_trip(&with_tokenizer(tokenizer, &json!({}))?)?.0);
    [byte_level(), sentence_piece(&MERGES), characters("abc \n")].iter().map(file).collect()
}

/// The metadata under `tokenizer.`, less that and `ggml.`, and the export's notes as `notes`. The file must open with
/// the same ids, the same text and the same metadata.
fn described(tokenizer: &Value, files: &Value) -> Result<Value> {
    let model = with_tokenizer(tokenizer, files)?;
    let (file, exported) = export(&model, None)?;
    let back = round_trip(&model)?.1;
    for text in ["", "a", "abc ab  bc 1234 é\n", "a<s>b <think> c<stop>", "<unk> abc"] {
        let ids = model.encode(text).ok();
        assert_eq!(back.encode(text).ok(), ids, "{text:?}");
        let bytes =
            |model: &LanguageModel| model.tokenizer().unwrap().decode(ids.as_deref().unwrap_or_default());
        if !tokenizer["decoder"].is_null() {
            assert_eq!(bytes(&back), bytes(&model));
        }
    }
    for (key, value) in export(&back, None)?.0.metadata.as_object().unwrap() {
        assert!(key.ends_with("scores") || file.metadata[key] == *value, "{key} became {value}");
    }
    let own = file.metadata.as_object().unwrap().iter().filter_map(|(key, value)| {
        Some((key.strip_prefix("tokenizer.")?.trim_start_matches("ggml."), value.clone()))
    });
    Ok(own.chain([("notes", exported.notes.join("\n").into())]).collect())
}

/// The keys of `want` are JSON pointers less their first slash. Of `notes`, a part is enough.
#[track_caller]
fn assert_has(got: &Value, want: &Value) {
    assert_eq!(got["notes"] == "", want["notes"].is_null(), "{}", got["notes"]);
    assert_says(got["notes"].as_str().unwrap(), want["notes"].as_str().as_slice());
    for (key, value) in want.as_object().unwrap().iter().filter(|entry| entry.0 != "notes") {
        assert_eq!(got.pointer(&format!("/{key}")).unwrap_or(&Value::Null), value, "{key} of {want}");
    }
}

#[test]
fn each_tokenizer_finds_the_one_that_gives_its_ids() -> Result<()> {
    let digits = sequence(json!({ "type": "Digits", "individual_digits": true }), true);
    let llama3 = with(byte_level(), split(r"\p{N}{1,3}"));
    let table = [
        (
            byte_level(),
            json!({
                "model": "gpt2", "pre": "gpt-2", "merges": ["a b", "Ġ ab"], "tokens/257": "Ġab", "token_type/257": 1,
                "token_type/259": 3, "token_type/260": 4, "tokens/271": "[PAD271]", "token_type/271": 5, "tokens/272": null,
            }),
        ),
        (with(byte_level(), digits), json!({ "pre": "smollm" })),
        (llama3.clone(), json!({ "pre": "dbrx" })),
        (with(llama3, json!({ "model": { "ignore_merges": true } })), json!({ "pre": "llama-bpe" })),
        (
            with(with(byte_level(), split(r"\p{N}")), json!({ "normalizer": { "type": "NFC" } })),
            json!({ "pre": "qwen2", "notes": "NFC" }),
        ),
        (
            sentence_piece(&MERGES),
            json!({
                "model": "llama", "add_space_prefix": true, "unknown_token_id": 0, "token_type/0": 2, "token_type/1": 6,
                "token_type/257": 1, "eos_token_id": 256, "scores/261": -1.0, "scores/262": 0.0,
                // `bc` comes first, so `ab c` never applies.
                "scores/263": -3.0,
            }),
        ),
        (metaspace("never", false), json!({ "add_space_prefix": false })),
        // No text gives this token, which llama.cpp would match whole by its name.
        (
            with(byte_level(), json!({ "added_tokens": [], "model": { "vocab": { "</s>": 258 } } })),
            json!({ "tokens/258": "[PAD258]", "token_type/258": 5 }),
        ),
        (
            characters("\n a\\"),
            json!({
                "model": "rwkv", "tokens/0": r"\x0a", "tokens/1": " ", "tokens/3": r"\x5c", "tokens/4": r"\xff[PAD4]",
                "bos_token_id": null, "eos_token_id": null, "notes": "a character that the tokenizer lacks",
            }),
        ),
    ];
    for (tokenizer, want) in table {
        assert_has(&described(&tokenizer, &Value::Null)?, &want);
    }
    Ok(())
}

#[test]
fn tokens_keep_their_roles_and_the_template_comes_along() -> Result<()> {
    let ends = |ids: Value| json!({ "generation_config.json": { "eos_token_id": ids } });
    let settings = json!({
        "bos_token": { "content": "<s>" }, "eos_token": "<stop>", "pad_token": "<think>",
        "chat_template": [{ "name": "tools", "template": "other" }, { "name": "default", "template": "{{ messages }}" }],
    });
    let table = [
        // The byte 0xFF serves as the end token.
        (
            json!({}),
            json!({}),
            json!({ "eos_token_id": 187, "tokens/187": "ÿ", "add_bos_token": false, "chat_template": null }),
        ),
        (
            json!({}),
            ends(json!([259, 999])),
            json!({ "bos_token_id": 259, "eos_token_id": 259, "eot_token_id": null }),
        ),
        (
            json!({ "added_tokens": [added(258, "<|im_end|>", true), added(259, "<stop>", true)] }),
            ends(json!([259, 258, 5, 5, 6])),
            json!({ "eos_token_id": 259, "eot_token_id": 5, "eom_token_id": 6 }),
        ),
        (
            framing(&[Some(258), None]),
            ends(json!(259)),
            json!({ "bos_token_id": 258, "add_bos_token": true, "add_eos_token": false }),
        ),
        (
            framing(&[None, Some(259)]),
            ends(json!(259)),
            json!({ "add_bos_token": false, "add_eos_token": true }),
        ),
        (
            json!({}),
            with(ends(json!(5)), json!({ "tokenizer_config.json": settings })),
            json!({
                "bos_token_id": 258, "add_bos_token": false, "eos_token_id": 259, "eot_token_id": 5,
                "padding_token_id": 260, "chat_template": "{{ messages }}",
            }),
        ),
        (
            json!({}),
            json!({ "chat_template.jinja": "{% odd %}\r\n" }),
            json!({ "chat_template": "{% odd %}\r\n" }),
        ),
    ];
    for (changes, files, want) in table {
        assert_has(&described(&with(byte_level(), changes), &files)?, &want);
    }
    Ok(())
}

#[test]
fn a_tokenizer_that_llama_cpp_would_not_follow_is_refused() {
    let changed = |changes: Value| with(byte_level(), changes);
    let one_added = |base: Value, token: Value| with(base, json!({ "added_tokens": [token] }));
    let flagged = |id: usize, name: &str, flag: &str| with(added(id, name, true), json!({ flag: true }));
    let words = json!({ "model": { "type": "WordLevel", "vocab": { "a": 0 }, "unk_token": "a" } });
    let spelled = [&MERGES[..], &["< /", "s >", "</ s>"]].concat();
    let pieces: Value = ["<", "/", "s", ">", "</", "s>", "</s>"].into_iter().zip(264..).collect();
    let table = [
        (words, r#"its model is "WordLevel""#),
        (changed(json!({ "normalizer": { "type": "Lowercase" } })), "Lowercase"),
        (
            changed(json!({ "pre_tokenizer": with(bytes(true), json!({ "add_prefix_space": true })) })),
            "none of",
        ),
        (changed(split(r"\p{N}{1,2}")), "none of llama.cpp's rules"),
        (changed(json!({ "model": { "ignore_merges": true } })), "`ignore_merges` is true"),
        (changed(json!({ "model": { "dropout": 0.1 } })), "`dropout`"),
        (changed(json!({ "model": { "vocab": { "far": 500 } } })), "ids, but the model only 272"),
        (changed(framing(&[Some(258), Some(259), None])), "[258, 259] before"),
        (changed(framing(&[None, Some(258)])), "[258] after"),
        (one_added(byte_level(), flagged(258, "<s>", "rstrip")), "`<s>` sets `rstrip`"),
        (one_added(byte_level(), added(258, "[PAD270]", true)), "distinct names"),
        (with(characters("ab"), json!({ "pre_tokenizer": bytes(true) })), "needs an end token"),
        (
            with(characters("ab"), json!({ "pre_tokenizer": bytes(true), "model": { "unk_token": "a" } })),
            "byte 0",
        ),
        (sentence_piece(&MERGES[..3]), "join `a` and `bc`"),
        (one_added(sentence_piece(&MERGES), flagged(0, "<unk>", "normalized")), "`normalized`"),
        (metaspace("always", true), r#""split":true"#),
        (metaspace("always", false), "other ids; to have mila give those too"),
        (metaspace("first", false), r#"`normalizer` to {"type":"Sequence""#),
        (with(sentence_piece(&spelled), json!({ "model": { "vocab": pieces } })), "ordinary token `</s>`"),
        (tokenizer(["a", "aa"].map(String::from).into_iter(), &["a a"]), "does neither"),
        (characters("aß"), "`ß` is among them"),
    ];
    for (tokenizer, message) in table {
        assert_refused(described(&tokenizer, &Value::Null), &["GGUF can't express the tokenizer", message]);
    }
    let ends = json!({ "generation_config.json": { "eos_token_id": [259, 5, 6, 7] } });
    assert_refused(described(&byte_level(), &ends), &["three end tokens", "`eos_token_id`"]);
}

#[test]
fn gemmas_tokenizer_is_written_less_the_token_that_the_model_has_no_room_for() -> Result<()> {
    let mut tokenizer = sentence_piece(&["b c", "a b", "ab c", "a bc", "▁ ▁"]);
    for (name, id) in ["▁▁", "<eos>", "d", "e", "f", "g", "h", "i"].into_iter().zip(264..) {
        tokenizer["model"]["vocab"][name] = id.into();
    }
    let changes = json!({
        "normalizer": { "type": "Replace", "pattern": { "String": " " }, "content": "▁" },
        "pre_tokenizer": { "type": "Split", "pattern": { "String": " " }, "behavior": "MergedWithPrevious", "invert": false },
        "added_tokens": [added(0, "<unk>", true), added(264, "▁▁", false), added(265, "<eos>", true), added(VOCAB, "<image>", true)],
    });
    let want = json!({ "add_space_prefix": false, "token_type/264": 1, "tokens/272": null, "notes": "from `<image>` on" });
    assert_has(&described(&with(tokenizer, changes), &json!({}))?, &want);
    Ok(())
}

//! An export has transformers give our ids, whatever files the tokenizer came in, or is refused.

use serde_json::json;

use crate::export::ours;
use crate::*;

const MERGES: &str = "#version: 0.2\n1 2\nĠ a\n";

/// A model with `changes` to a Llama, whose folder has these text files and no `tokenizer.json`.
fn with_vocab_files(changes: Value, settings: Value) -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    ours(true, &changes)?.export_hf(&folder)?;
    let vocab =
        json!({ "1": 0, "2": 1, "12": 2, "Ġ": 3, "a": 4, "Ġa": 5, "<|endoftext|>": 6, "<": 7, ">": 8 });
    let files = [
        ("vocab.json", vocab.to_string()),
        ("merges.txt", MERGES.into()),
        ("added_tokens.json", json!({ "<b>": 10, "<a>": 9 }).to_string()),
        ("tokenizer_config.json", settings.to_string()),
    ];
    for (name, contents) in files {
        fs::write(folder.path().join(name), contents)?;
    }
    Ok(folder)
}

fn exported(source: &Path) -> Result<(&'static str, TempDir)> {
    let out = tempfile::tempdir()?;
    let exported = LanguageModel::open(source, &device())?.export_hf(&out);
    assert_eq!(fs::read_dir(&out)?.count() > 0, exported.is_ok());
    let exported = exported?;
    assert!(exported.notes.is_empty(), "{:?}", exported.notes);
    Ok((exported.model_type, out))
}

/// The ids are those of `AutoTokenizer` in transformers 5.17.
#[test]
fn vocab_and_merges_are_read_by_their_class_and_kept() -> Result<()> {
    let table: [(Value, Option<&[u32]>); 4] = [
        (json!({ "tokenizer_class": "GPT2Tokenizer" }), Some(&[2, 5, 6, 9])),
        (json!({ "tokenizer_class": "GPT2Tokenizer", "add_prefix_space": true }), Some(&[3, 2, 5, 6, 9])),
        (json!({ "tokenizer_class": "Qwen2TokenizerFast" }), Some(&[0, 1, 5, 6, 9])),
        (json!({ "tokenizer_class": "OtherTokenizer" }), None),
    ];
    for (settings, ids) in table {
        let source = with_vocab_files(json!({}), settings.clone())?;
        let saved = tempfile::tempdir()?;
        LanguageModel::open(&source, &device())?.save(&saved)?;
        for out in [exported(source.path())?.1, exported(saved.path())?.1] {
            for name in ["vocab.json", "merges.txt", "added_tokens.json"] {
                assert_eq!(fs::read(out.path().join(name))?, fs::read(source.path().join(name))?, "{name}");
            }
            let got = LanguageModel::open(&out, &device())?.encode("12 a<|endoftext|><a>").ok();
            assert_eq!(got.as_deref(), ids, "{settings}");
            assert!(ids.is_some() || read_json(&out.path().join("tokenizer_config.json")) == settings);
        }
    }
    let damaged = with_vocab_files(json!({}), json!({ "tokenizer_class": "GPT2Tokenizer" }))?;
    fs::write(damaged.path().join("merges.txt"), "x y z")?;
    assert_refused(LanguageModel::open(&damaged, &device()), &["vocab.json and merges.txt"]);
    Ok(())
}

#[test]
fn a_model_is_qwen2_only_with_qwens_tokenizer() -> Result<()> {
    let window = json!({ "overrides": [{ "layers": [1], "attention": { "window": 4 } }] });
    let [gpt2, qwen2] = ["GPT2Tokenizer", "Qwen2Tokenizer"].map(|class| json!({ "tokenizer_class": class }));
    let as_qwen2 = |settings: Value| -> Result<TempDir> {
        let source = with_vocab_files(window.clone(), settings)?;
        let mut config = read_json(&source.path().join("config.json"));
        config["model_type"] = "qwen2".into();
        fs::write(source.path().join("config.json"), config.to_string())?;
        let mut weights = read_safetensors(source.path().join("model.safetensors"), &device())?;
        for (name, source) in weights
            .clone()
            .iter()
            .filter(|entry| entry.0.contains("self_attn") && !entry.0.contains("o_proj"))
        {
            let bias = Tensor::from_fn([source.shape()[0]], DType::F32, &device(), |at| at as f64 / 50.0)?;
            weights.insert(name.replace("weight", "bias"), bias);
        }
        write_safetensors(source.path().join("model.safetensors"), &weights)?;
        Ok(source)
    };
    assert_eq!(exported(as_qwen2(qwen2)?.path())?.0, "qwen2");

    // Another family computes the same, and leaves the tokenizer alone.
    let source = as_qwen2(gpt2)?;
    let (family, out) = exported(source.path())?;
    assert_eq!(family, "smollm3");
    assert_close(&logits(out.path(), "gpt2")?, &logits(source.path(), "gpt2")?, family);
    Ok(())
}

#[test]
fn no_setting_gives_transformers_other_ids_or_text() -> Result<()> {
    let settings = json!({
        "tokenizer_class": "GPT2Tokenizer", "clean_up_tokenization_spaces": true, "split_special_tokens": true,
        "auto_map": { "AutoTokenizer": ["own.Own", null] }, "add_prefix_space": true,
        "unk_token": "<|endoftext|>", "pad_token": "<aa>", "additional_special_tokens": ["<a>", "<aaa>"],
    });
    let source = with_vocab_files(json!({ "vocab": 11 }), settings)?;
    fs::write(source.path().join("special_tokens_map.json"), r#"{"pad_token": {"content": "<aa>"}}"#)?;
    fs::write(source.path().join("generation_config.json"), r#"{"eos_token_id": 0}"#)?;
    let out = exported(source.path())?.1;
    let expected = json!({
        "tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": false, "add_prefix_space": true,
        "unk_token": "<|endoftext|>", "additional_special_tokens": ["<a>"],
        "model_input_names": ["input_ids", "attention_mask"], "model_max_length": 40,
    });
    assert_eq!(read_json(&out.path().join("tokenizer_config.json")), expected);
    assert_eq!(read_json(&out.path().join("special_tokens_map.json")), json!({}));
    Ok(())
}

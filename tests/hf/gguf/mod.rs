//! A GGUF file, read as llama.cpp reads it, computes what our model does.

mod damage;
#[path = "../../common/gguf.rs"]
mod file;
mod reading;
mod reference;
mod vocabulary;
mod weights;

use mila::{Exported, Format};
use serde_json::json;

use self::file::File;
use crate::export::ours;
use crate::*;

fn export(model: &LanguageModel, weights: Option<Format>) -> Result<(File, Exported)> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.gguf");
    let exported = model.export_gguf(&path, weights);
    assert_eq!(fs::read_dir(&folder)?.count(), usize::from(exported.is_ok()));
    let exported = exported?;
    let file = File::parse(&fs::read(path)?);
    assert_eq!(exported.weight_bytes, file.tensors.values().map(|stored| stored.bytes.len()).sum::<usize>());
    Ok((file, exported))
}

#[track_caller]
fn assert_computes_the_same(mut model: LanguageModel, architecture: &str, what: &str) -> Result<()> {
    let (file, exported) = export(&model, None)?;
    assert_eq!(
        [exported.model_type, file.metadata["general.architecture"].as_str().unwrap()],
        [architecture; 2]
    );
    let theirs = reference::logits(&file, &ids_and_targets("gpt2")[0][..32]);
    assert_close(&theirs, &logits_of(&mut model, "gpt2")?[..32 * 37], what);

    let folder = tempfile::tempdir()?;
    model.export_gguf(folder.path().join("model.gguf"), None)?;
    assert_close(&logits(folder.path(), "gpt2")?[..32 * 37], &theirs, what);
    Ok(())
}

/// The fixture with a width that its heads fill, as llama.cpp's Qwen2 needs, and no window.
fn even_qwen2() -> Checkpoint {
    Checkpoint::of("qwen2").with(json!({ "hidden_size": 24, "sliding_window": 64 })).map(|name, tensor| {
        let sizes = Vec::from_iter(tensor.shape().iter().map(|&size| if size == 25 { 24 } else { size }));
        let shape = Shape::try_from(&sizes[..]).ok()?;
        let values = tensor.to_vec::<f32>().ok()?;
        Some((name.into(), Tensor::from_slice(&values[..shape.elements()], shape, &device()).ok()?))
    })
}

fn llama3_rope() -> Value {
    json!({ "rope_parameters": Checkpoint::of("llama").config["rope_parameters"] })
}

#[test]
fn every_family_computes_our_logits() -> Result<()> {
    let linear_rope = json!({ "rope_parameters": { "rope_type": "linear", "factor": 3.0 } });
    let table = [
        (Checkpoint::of("gpt2"), "gpt2"),
        (Checkpoint::of("llama"), "llama"),
        (Checkpoint::of("mistral").with(json!({ "sliding_window": null })), "llama"),
        (Checkpoint::of("mixtral"), "llama"),
        (even_qwen2(), "qwen2"),
        (even_qwen2().with(llama3_rope()), "llama"),
        (Checkpoint::of("qwen2").with(json!({ "sliding_window": 64 })), "llama"),
        (Checkpoint::of("qwen3"), "qwen3"),
        (Checkpoint::of("qwen3").with(linear_rope), "qwen3"),
        (Checkpoint::of("granitemoe"), "granitemoe"),
        (Checkpoint::of("granitemoe").with(llama3_rope()), "granitemoe"),
    ];
    for family in families().filter(|&family| table.iter().all(|row| row.0.family != family)) {
        assert!(
            reading::converted(family).exists(),
            "add `{family}` to scripts/make_gguf_fixtures.py, and run that"
        );
    }
    for (checkpoint, architecture) in table {
        assert_computes_the_same(checkpoint.open()?, architecture, &checkpoint.config.to_string())?;
    }
    Ok(())
}

#[test]
fn models_made_here_and_adapters_compute_our_logits() -> Result<()> {
    let block = |settings: Value| json!({ "block": settings });
    let bare = json!({ "norm": { "gain": false }, "mlp": { "activation": "gelu_tanh" } });
    let table = [
        (false, json!({ "bias": false, "head": { "tied": false }, "block": bare }), "gpt2"),
        (true, json!({}), "llama"),
        (true, block(json!({ "attention": { "bias": true, "output_bias": false } })), "llama"),
        (true, block(json!({ "attention": { "qk_norm": true } })), "qwen3"),
        (true, block(json!({ "mlp": { "type": "moe", "experts": 3 } })), "llama"),
        (true, json!({ "head": { "scale": 0.3 }, "block": { "mlp": "moe" } }), "granitemoe"),
    ];
    for (llama, changes, architecture) in table {
        assert_computes_the_same(ours(llama, &changes)?, architecture, &changes.to_string())?;
    }
    for family in ["gpt2", "llama"] {
        assert_computes_the_same(peft_out::adapted(family, &["*_proj"])?, family, "adapters")?;
    }
    Ok(())
}

#[test]
fn what_llama_cpp_would_compute_differently_is_refused() -> Result<()> {
    let made = |llama: bool, block: Value| ours(llama, &json!({ "block": block }));
    let fixture = |family: &'static str, changes: Value| Checkpoint::of(family).with(changes).open();
    let table: [(_, &[&str]); 14] = [
        (fixture("qwen3_5_text", json!({})), &["`model.block.norm.epsilon` is 0.001, not 1e-6"]),
        (fixture("gpt_neox", json!({})), &["heads of an odd size", "is 9"]),
        (fixture("mistral", json!({})), &["`model.block.attention.window` is 7", "lower the context"]),
        (fixture("qwen2", json!({})), &["`model.block.attention.window` is 5 in layer 1"]),
        (fixture("qwen3", llama3_rope()), &["`model.block.attention.rope`", "llama3"]),
        (fixture("gpt2", json!({ "scale_attn_weights": false })), &["`model.block.attention.scale` is 1.0"]),
        (fixture("gpt2", json!({ "scale_attn_by_inverse_layer_idx": true })), &["scale` is 0.25 in layer 1"]),
        (fixture("mixtral", json!({ "hidden_act": "relu" })), &[r#"activation` is "relu", not "silu""#]),
        (made(false, json!({})), &[r#"activation` is "gelu", not "gelu_tanh""#, "within 0.0005"]),
        (
            made(true, json!({ "attention": { "qk_norm": true, "bias": true } })),
            &["`model.block.attention.qk_norm`"],
        ),
        (made(true, json!({ "mlp": { "type": "moe", "normalize": false } })), &["normalize` is false"]),
        (made(true, json!({ "mlp": { "type": "moe", "experts": 513, "hidden": 1 } })), &["is 513, not 512"]),
        (ours(true, &json!({ "head": { "soft_cap": 30 } })), &["`model.head.soft_cap` is 30.0"]),
        (ours(true, &json!({ "layers": 0 })), &["`model.layers` is 0"]),
    ];
    for (model, parts) in table {
        assert_refused(export(&model?, None), &[&["llama.cpp has no"], parts].concat());
    }
    Ok(())
}

#[test]
#[cfg(feature = "cli")]
fn the_command_writes_one_new_file() -> Result<()> {
    let folder = Checkpoint::of("mixtral").write();
    let run = |line: &str| command::mila(folder.path(), &format!("export . {line}"), &[]);
    let ran = run("--format gguf --out new/model.gguf --weights int8");
    assert_eq!([&ran.json()["model_type"], &ran.json()["out"]], ["llama", "new/model.gguf"]);
    assert_says(&ran.stderr, &["so F16 holds 16 of the tensors", "no tokenizer"]);

    let path = folder.path().join("new/model.gguf");
    let written = fs::read(&path)?;
    assert_eq!(File::parse(&written).metadata["tokenizer.ggml.model"], "none");
    run("--format gguf --out new/model.gguf").assert_refused(&["overwrites nothing"]);
    run("--format gguf --out new").assert_refused(&["is a folder", "model.gguf"]);
    run("--format gguf --out other/").assert_refused(&["is a folder"]);
    run("--format gguf --out six.gguf --weights int6").assert_refused(&["int6", "int8 or int4"]);
    assert_eq!(fs::read(&path)?, written);

    assert_says(&run("--format hf --out hf --weights int4").stderr, &["`--format mila` or `--format gguf`"]);
    Ok(())
}

//! What is exported is what transformers wrote, or computes what our model does.

use mila::nn::{Init, InitSpec, Model, ModelConfig};
use serde_json::json;

use crate::*;

#[test]
fn a_fixture_comes_back_as_transformers_wrote_it() -> Result<()> {
    for (family, dtype) in families().flat_map(|family| [(family, DType::F32), (family, DType::BF16)]) {
        let source = Checkpoint::of(family)
            .map(|name, tensor| Some((name.into(), tensor.to(&device(), dtype).unwrap())));
        let out = tempfile::tempdir()?;
        assert_eq!(source.open()?.export_hf(out.path())?.model_type, family);

        let file = out.path().join("model.safetensors");
        let mut weights = source.weights.clone();
        for (name, written) in read_safetensors(&file, &device())?.iter() {
            let got = written.read()?;
            let want = weights.remove(name).expect(name).read()?;
            assert_eq!(
                (got.shape(), got.dtype(), got.to_vec::<f32>()?),
                (want.shape(), dtype, want.to_vec()?),
                "{name}"
            );
        }
        assert!(weights.is_empty(), "{weights:?}");
        assert_says(
            &String::from_utf8_lossy(&fs::read(file)?[..100]),
            &[r#""__metadata__":{"format":"pt"}"#],
        );

        let config = read_json(&out.path().join("config.json"));
        for (key, value) in config.as_object().unwrap().iter().filter(|(key, _)| *key != "dtype") {
            assert!(
                source.config.get(key).is_none_or(|theirs| theirs == value),
                "{family}: {key} is {value}"
            );
        }
        assert_eq!(config["dtype"], if dtype == DType::F32 { "float32" } else { "bfloat16" });
        assert_eq!(logits(out.path(), family)?, source.logits()?);
    }
    Ok(())
}

/// A model with `changes` to a GPT-2 or a Llama, and with no tensor at its neutral value.
pub fn ours(llama: bool, changes: &Value) -> Result<LanguageModel> {
    let mut config = json!({ "vocab": 37, "context": 40, "width": 24, "layers": 2 });
    let block = json!({ "norm": "rms_norm", "attention": { "heads": 6, "kv_heads": 2, "rope": true }, "mlp": { "gated": true } });
    if llama {
        mila_nn::json::merge(
            &mut config,
            &json!({ "bias": false, "embedding": "embedding", "block": block }),
        );
    }
    mila_nn::json::merge(&mut config, changes);
    let model = Model::declare(ModelConfig::from_json(&config.to_string())?, &device())?;
    model.init_weights(&InitSpec::new(1).with("*", Init::Normal { std: 0.4 }))?;
    Ok(LanguageModel::new(model, None))
}

#[test]
fn models_made_here_find_their_family() -> Result<()> {
    let attention = |settings: Value| json!({ "block": { "attention": settings } });
    let window = json!([{ "layers": [1], "attention": { "window": 4 } }]);
    let table = [
        (false, json!({}), "gpt2"),
        (false, json!({ "bias": false, "dropout": 0.1, "head": { "tied": false } }), "gpt2"),
        (
            false,
            json!({ "block": { "norm": { "gain": false }, "attention": { "scale": 1.0 }, "mlp": { "activation": "relu" } } }),
            "gpt2",
        ),
        (true, json!({}), "llama"),
        (true, json!({ "bias": true }), "llama"),
        (true, attention(json!({ "bias": true, "output_bias": false })), "llama"),
        (
            true,
            attention(
                json!({ "window": 40, "rope": { "theta": 9, "scaling": { "type": "linear", "factor": 3 } } }),
            ),
            "llama",
        ),
        (true, json!({ "width": 25, "block": { "attention": { "head_size": 4 } } }), "mistral"),
        (true, attention(json!({ "window": 5 })), "mistral"),
        (true, json!({ "overrides": window }), "smollm3"),
        (true, attention(json!({ "rope": false })), "smollm3"),
        (true, json!({ "block": { "residual_scale": 0.5 } }), "granite"),
        (true, attention(json!({ "rope": { "size": 2 } })), "phi3"),
        (
            false,
            json!({ "embedding": "embedding", "block": { "parallel": true, "attention": { "rope": true } } }),
            "gpt_neox",
        ),
        (
            true,
            json!({ "block": { "attention": { "qk_norm": true }, "mlp": { "type": "moe", "top_k": 1 } } }),
            "qwen3_moe",
        ),
        (true, json!({ "block": { "attention": "short_conv" } }), "lfm2"),
        (true, json!({ "block": { "attention": "gated_delta_net" } }), "qwen3_5_text"),
        (true, json!({ "overrides": window, "block": { "attention": { "qk_norm": true } } }), "qwen3"),
        (true, json!({ "block": { "mlp": { "type": "moe", "experts": 3, "z_loss": 0.1 } } }), "mixtral"),
        (true, json!({ "head": { "scale": 0.3 }, "block": { "mlp": "moe" } }), "granitemoe"),
    ];
    for (llama, changes, family) in table {
        let mut model = ours(llama, &changes)?;
        let out = tempfile::tempdir()?;
        assert_eq!(model.export_hf(out.path())?.model_type, family, "{changes}");
        assert_close(&logits(out.path(), "gpt2")?, &logits_of(&mut model, "gpt2")?, &changes.to_string());
        let config = read_json(&out.path().join("config.json"));
        assert_eq!([config.get("bos_token_id"), config.get("eos_token_id")], [Some(&Value::Null); 2]);
    }
    Ok(())
}

#[test]
fn what_transformers_lacks_is_refused_by_name_and_nothing_is_written() -> Result<()> {
    let block = |settings: Value| json!({ "block": settings });
    let table = [
        (false, block(json!({ "norm": "rms_norm" })), "gpt2, but `model.block.norm.type` is \"rms_norm\""),
        (
            false,
            block(json!({ "attention": { "kv_heads": 2 } })),
            "`model.block.attention.kv_heads` is 2, not 4",
        ),
        (false, block(json!({ "attention": { "window": 3 } })), "`model.block.attention.window` is 3"),
        (false, block(json!({ "mlp": { "gated": true } })), "`model.block.mlp.gated` is true"),
        (false, block(json!({ "mlp": "moe" })), "`model.block.mlp.type` is \"moe\""),
        (false, block(json!({ "attention": null })), "`model.block.attention.type` is null"),
        (false, json!({ "embedding_scale": 2.0 }), "`model.embedding_scale` is 2.0"),
        (false, json!({ "embedding": { "context": 50 } }), "`embedding.wpe` is [50, 24]"),
        (false, json!({ "layers": 0 }), "`model.layers` is 0"),
        (false, json!({ "head": { "soft_cap": 30 } }), "`model.head.soft_cap` is 30.0, not null"),
        (true, json!({ "head": { "soft_cap": 30 } }), "`model.head.soft_cap` is 30.0, not null"),
        (true, json!({ "embedding": "lpe" }), "llama, but `model.embedding.type` is \"lpe\""),
        (
            true,
            block(json!({ "attention": { "output_gate": true } })),
            "`model.block.attention.output_gate` is true",
        ),
        (
            true,
            block(json!({ "attention": { "qk_norm": { "epsilon": 0.1 } } })),
            "`model.block.attention.qk_norm`",
        ),
        (true, block(json!({ "parallel": true })), "`model.block.parallel` is true"),
        (true, block(json!({ "norm_placement": "both" })), "`model.block.norm_placement` is \"both\""),
        (
            true,
            block(json!({ "mlp": { "type": "moe", "shared_hidden": 8 } })),
            "`model.block.mlp.shared_hidden` is 8",
        ),
        (
            true,
            block(json!({ "mlp": { "type": "moe", "top_k": 1 } })),
            "qwen3_moe, but `model.block.attention.qk_norm` is null",
        ),
        (
            true,
            block(json!({ "mlp": { "type": "moe", "normalize": false } })),
            "`model.block.mlp.normalize` is false",
        ),
        (
            true,
            json!({ "overrides": [{ "layers": [1], "mlp": { "type": "moe" } }] }),
            "qwen3_moe, but `model.block.attention.qk_norm` is null",
        ),
        (
            true,
            json!({ "overrides": [{ "layers": [1], "mlp": { "hidden": 5 } }] }),
            "`model.block.mlp.hidden` is 5 in layer 1",
        ),
    ];
    let folder = tempfile::tempdir()?;
    for (llama, changes, message) in table {
        assert_refused(ours(llama, &changes)?.export_hf(folder.path().join("out")), &[message]);
        assert_eq!(fs::read_dir(&folder)?.count(), 0);
    }
    fs::write(folder.path().join("notes.txt"), "mine")?;
    assert_refused(ours(true, &json!({}))?.export_hf(&folder), &["not empty"]);
    Ok(())
}

//! Adapters that PEFT wrote give PEFT's logits.

use serde_json::json;

use crate::*;

fn written(case: &str) -> PathBuf {
    fixture("").with_file_name("peft").join(case)
}

/// A copy of a case, with changes to its config and to the names of its tensors.
fn changed(case: &str, changes: Value, rename: impl Fn(&str) -> String) -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    let mut config = read_json(&written(case).join("adapter_config.json"));
    config["base_model_name_or_path"] =
        json!(fixture("").with_file_name(config["base_model_name_or_path"].as_str().unwrap()));
    mila_nn::json::merge(&mut config, &changes);
    fs::write(folder.path().join("adapter_config.json"), config.to_string())?;
    let mut weights = StateDict::new();
    for (name, source) in read_safetensors(written(case).join("adapter_model.safetensors"), &device())?.iter()
    {
        weights.insert_source(rename(name), source.clone());
    }
    write_safetensors(folder.path().join("adapter_model.safetensors"), &weights)?;
    Ok(folder)
}

#[track_caller]
fn assert_gives_pefts_logits(model: &Path, case: &str) -> Result<()> {
    let want = values(&read_safetensors(written(case).join("expected.safetensors"), &device())?, "logits");
    assert_close(&logits(model, "gpt2")?[..want.len()], &want, case);
    Ok(())
}

#[test]
fn every_adapter_gives_pefts_logits_and_keeps_them_through_each_export() -> Result<()> {
    let cases = Vec::from_iter(
        fs::read_dir(written(""))?.flatten().flat_map(|entry| entry.file_name().into_string()),
    );
    assert!(cases.len() > 10);
    for case in cases {
        assert_gives_pefts_logits(&written(&case), &case)?;
        let model = LanguageModel::open(written(&case), &device())?;
        let [whole, own, peft] = [(); 3].map(|()| tempfile::tempdir().unwrap());
        model.export_hf(&whole)?;
        model.save(&own)?;
        assert_gives_pefts_logits(whole.path(), &case)?;
        assert_gives_pefts_logits(own.path(), &case)?;
        if case.starts_with("saved") || ["grown", "some-of-fused"].contains(&&*case) {
            assert_refused(model.export_peft(&peft), &["saved modules", "--format hf"]);
        } else {
            model.export_peft(&peft)?;
            assert_gives_pefts_logits(peft.path(), &case)?;
        }
    }
    Ok(())
}

#[test]
fn an_adapter_for_a_wrapper_gives_its_text_models_logits() -> Result<()> {
    for prefix in ["model.language_model.", "language_model.model."] {
        let rename =
            |name: &str| name.replace("base_model.model.model.", &format!("base_model.model.{prefix}"));
        assert_gives_pefts_logits(
            changed("saved-norms", json!({ "unsloth_training_method": "lora" }), rename)?.path(),
            "saved-norms",
        )?;
    }
    Ok(())
}

#[test]
fn what_mila_lacks_is_refused_by_name() -> Result<()> {
    let table: [(Value, &[&str]); 12] = [
        (json!({ "peft_type": "IA3" }), &["`peft_type` is \"IA3\""]),
        (json!({ "task_type": "SEQ_CLS" }), &["`task_type` is \"SEQ_CLS\""]),
        (json!({ "use_dora": true }), &["`use_dora` is true", "merge_and_unload"]),
        (json!({ "lora_bias": true }), &["`lora_bias` is true"]),
        (json!({ "target_parameters": ["experts.down_proj"] }), &["`target_parameters`"]),
        (json!({ "init_lora_weights": "pissa" }), &["`init_lora_weights` is \"pissa\""]),
        (json!({ "some_later_variant": { "on": 1 } }), &["`some_later_variant`"]),
        (json!({ "alpha_pattern": { "(": 2 } }), &["`alpha_pattern.(`", "regular expression"]),
        (json!({ "r": 3 }), &["the factors of `model.layers.0.self_attn.qkv_proj`", "a rank of 3"]),
        (json!({ "base_model_name_or_path": null }), &["names no base model"]),
        (
            json!({ "base_model_name_or_path": "/nowhere/at/all" }),
            &["no folder /nowhere/at/all", "set `base_model_name_or_path`"],
        ),
        (
            json!({ "base_model_name_or_path": fixture("llama") }),
            &["`model.layers.0.self_attn.o_proj`", "this base model"],
        ),
    ];
    for (changes, parts) in table {
        assert_refused(LanguageModel::open(changed("fused", changes, str::to_owned)?, &device()), parts);
    }
    let both = Checkpoint::of("phi3").write();
    fs::copy(written("fused").join("adapter_config.json"), both.path().join("adapter_config.json"))?;
    assert_refused(
        LanguageModel::open(&both, &device()),
        &["beside a whole model's weights", "folder of their own"],
    );
    let on_embedding =
        |name: &str| name.replace("layers.1.mlp.down_proj.lora_", "embed_tokens.lora_embedding_");
    let folder = changed("fused", json!({}), on_embedding)?;
    assert_refused(
        LanguageModel::open(&folder, &device()),
        &["none on embeddings", "embed_tokens.lora_embedding_A"],
    );
    fs::rename(folder.path().join("adapter_model.safetensors"), folder.path().join("adapter_model.bin"))?;
    assert_refused(LanguageModel::open(&folder, &device()), &["pickle", "save_pretrained"]);
    Ok(())
}

#[cfg(feature = "cli")]
#[test]
fn training_goes_on_with_the_adapter_itself() -> Result<()> {
    let folder = changed("by-layer", json!({}), str::to_owned)?;
    let mila = |line: &str| command::mila(folder.path(), line, &[]);
    fs::write(
        folder.path().join("ids.bin"),
        Vec::from_iter((0..400u16).flat_map(|at| (at % 7).to_le_bytes())),
    )?;
    let train = "train smollm2-lora --init . --data ids.bin --set train.sequence=16 --set train.steps=12 \
                 --set train.optimizer.lr=0.02 --out run";
    assert_says(&mila(&format!("{train} --stop-after 6")).stderr, &["the adapter's own ranks"]);
    mila(&format!("{train} --resume")).json();
    assert_eq!(mila("inspect run").json()["trainable"], mila("inspect .").json()["trainable"]);
    mila("export run --format hf --out tuned").json();
    let [before, after, tuned] = [".", "run", "tuned"].map(|model| {
        mila(&format!("eval {model} --data ids.bin --sequence 16")).json()["loss"].as_f64().unwrap() as f32
    });
    assert!(after < 0.9 * before, "from {before} to {after}");
    assert_close(&[tuned], &[after], "loss");
    Ok(())
}

#[cfg(all(feature = "cli", feature = "hub"))]
#[test]
fn an_adapter_and_a_base_model_are_found_on_the_hub() -> Result<()> {
    let adapter = || changed("some-of-fused", json!({}), str::to_owned);
    let scene = hub::Scene::new(adapter()?);
    let want = scene.assert_loads("acme/tiny", &[]).json()["logprobs"].take();
    scene.assert_loads("acme/tiny", &[("HF_HUB_OFFLINE", "1")]);

    let scene = hub::Scene::llama();
    let folder = changed("some-of-fused", json!({ "base_model_name_or_path": "acme/tiny" }), str::to_owned)?;
    assert_eq!(scene.generate(folder.path().to_str().unwrap(), &[]).json()["logprobs"], want);
    Ok(())
}

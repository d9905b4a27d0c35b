//! Every setting of a `config.json` is honoured or refused by name.

use mila::Random;
use mila::nn::{AttentionConfig, Batch, EmbeddingConfig, MoeConfig};
use serde_json::json;

use crate::*;

#[test]
fn old_and_new_spellings_agree() {
    let llama3 =
        json!({ "rope_type": "llama3", "factor": 4, "low_freq_factor": 0.75, "high_freq_factor": 3 });
    let mut whole = llama3.clone();
    whole["original_max_position_embeddings"] = 24.into();
    let table = [
        ("qwen3", json!({ "rope_parameters": "absent", "rope_theta": 50, "rope_scaling": null })),
        ("qwen3", json!({ "rope_theta": 7, "rope_scaling": {}, "partial_rotary_factor": 1.0 })),
        ("qwen3", json!({ "rope_parameters": { "rope_type": "default" }, "rope_theta": 50 })),
        ("qwen3", json!({ "sliding_window": 3, "layer_types": "absent", "max_window_layers": 0 })),
        ("qwen3", json!({ "dtype": "absent", "torch_dtype": "bfloat16", "hidden_act": "swish" })),
        (
            "mistral",
            json!({ "rope_parameters": "absent", "rope_theta": 50, "rope_scaling": { "type": "linear", "factor": 2.5 } }),
        ),
        (
            "mistral",
            json!({ "rope_parameters": { "rope_theta": 7 }, "rope_theta": 50, "rope_scaling": { "type": "linear", "factor": 2.5 } }),
        ),
        ("llama", json!({ "rope_parameters": "absent", "rope_theta": 100, "rope_scaling": whole })),
        (
            "llama",
            json!({ "rope_theta": 100, "rope_scaling": llama3, "original_max_position_embeddings": 24 }),
        ),
        (
            "llama",
            json!({ "pretraining_tp": 2, "is_llama_config": true, "rope_interleaved": false, "sliding_window": 64 }),
        ),
        (
            "llama",
            json!({ "tie_word_embeddings": "absent", "hidden_act": "absent", "attention_dropout": 0.3 }),
        ),
        ("qwen2", json!({ "layer_types": "absent" })),
        ("smollm3", json!({ "layer_types": "absent", "no_rope_layers": "absent" })),
        ("smollm3", json!({ "no_rope_layer_interval": 3 })),
        (
            "qwen3_moe",
            json!({ "mlp_only_layers": "absent", "decoder_sparse_step": 2, "norm_topk_prob": "absent" }),
        ),
        (
            "phi3",
            json!({
                "rope_parameters": "absent", "rope_theta": 50, "partial_rotary_factor": 0.6,
                "rope_scaling": { "type": "su", "short_factor": [1, 1.5, 2.25] },
            }),
        ),
        ("gpt_neox", json!({ "rope_parameters": "absent", "rotary_pct": 0.5, "rotary_emb_base": 50 })),
        (
            "gemma3_text",
            json!({
                "rope_parameters": "absent", "rope_theta": 300, "rope_local_base_freq": 20, "layer_types": "absent",
                "rope_scaling": { "rope_type": "linear", "factor": 2 }, "sliding_window_pattern": 2,
            }),
        ),
        ("lfm2", json!({ "layer_types": "absent", "full_attn_idxs": [1], "tie_word_embeddings": "absent" })),
        (
            "lfm2",
            json!({ "intermediate_size": 5, "block_ff_dim": 40, "block_auto_adjust_ff_dim": true, "block_multiple_of": 29 }),
        ),
        ("qwen3_5_text", json!({ "layer_types": "absent", "full_attention_interval": 2 })),
        ("qwen2", json!({ "max_window_layers": 0 })),
        (
            "mixtral",
            json!({ "num_local_experts": "absent", "num_experts": 5, "num_experts_per_tok": "absent" }),
        ),
        (
            "gpt2",
            json!({ "n_embd": "absent", "hidden_size": 24, "n_layer": "absent", "num_hidden_layers": 2, "n_ctx": 5 }),
        ),
        ("gpt2", json!({ "activation_function": "gelu_pytorch_tanh", "reorder_and_upcast_attn": true })),
        (
            "gpt2",
            json!({ "tie_word_embeddings": "absent", "scale_attn_weights": "absent", "resid_pdrop": "absent" }),
        ),
    ];
    for (family, changes) in table {
        Checkpoint::of(family).with(changes).assert_unchanged();
    }
}

#[test]
fn an_absent_key_has_its_familys_default() -> Result<()> {
    let theta = |theta: f64| json!({ "rope_theta": theta });
    for (family, key, default) in [
        ("qwen3", "rope_parameters", theta(1e4)),
        ("mixtral", "rope_parameters", theta(1e6)),
        ("llama", "rms_norm_eps", json!(1e-6)),
        ("mixtral", "rms_norm_eps", json!(1e-5)),
        ("gpt2", "layer_norm_epsilon", json!(1e-5)),
        ("granitemoe", "attention_multiplier", json!(1)),
        ("granitemoe", "logits_scaling", json!(1)),
    ] {
        let with = |value: Value| Checkpoint::of(family).with(json!({ key: value })).logits();
        assert_eq!(with(json!("absent"))?, with(default)?, "{family} {key}");
        assert_ne!(with(json!("absent"))?, Checkpoint::of(family).logits()?, "{family} {key}");
    }
    Ok(())
}

fn attention(checkpoint: Checkpoint) -> Result<Vec<AttentionConfig>> {
    checkpoint
        .open()?
        .model()
        .config()
        .blocks()?
        .iter()
        .map(|block| block.attention.as_ref().unwrap().settings())
        .collect()
}

#[test]
fn windows_and_scales_reach_the_right_layers() -> Result<()> {
    for (family, changes, want) in [
        ("mistral", json!({ "sliding_window": "absent", "max_position_embeddings": 9000 }), [Some(4096); 2]),
        ("mistral", json!({ "sliding_window": null }), [None; 2]),
        ("mixtral", json!({ "sliding_window": 3 }), [Some(3); 2]),
        ("qwen2", json!({ "layer_types": ["sliding_attention", "full_attention"] }), [Some(5), None]),
        ("qwen2", json!({ "layer_types": "absent", "max_window_layers": "absent" }), [None; 2]),
    ] {
        let layers = attention(Checkpoint::of(family).with(changes))?;
        assert_eq!([layers[0].window, layers[1].window], want);
    }
    for (scaled, by_layer, want) in
        [(false, false, [1.0, 1.0]), (true, true, [0.5, 0.25]), (false, true, [1.0, 0.5])]
    {
        let changes = json!({ "scale_attn_weights": scaled, "scale_attn_by_inverse_layer_idx": by_layer });
        let layers = attention(Checkpoint::of("gpt2").with(changes))?;
        assert_eq!([layers[0].scale, layers[1].scale], want.map(Some));
    }
    Ok(())
}

#[test]
fn settings_for_training_are_kept() -> Result<()> {
    for (on, want) in [(false, 0.0), (true, 0.03)] {
        let model = Checkpoint::of("mixtral")
            .with(json!({ "router_aux_loss_coef": 0.03, "output_router_logits": on }))
            .open()?;
        let moe: MoeConfig = model.model().config().block.mlp.as_ref().unwrap().settings()?;
        assert_eq!((moe.balance_loss, moe.z_loss), (want, 0.0));
    }
    let gpt2 = Checkpoint::of("gpt2").with(json!({ "embd_pdrop": 0.2, "resid_pdrop": "absent" })).open()?;
    assert_eq!((gpt2.model().config().dropout, gpt2.model().config().block.dropout), (0.2, Some(0.1)));

    let [ids, targets] = ids_and_targets("llama");
    let mut model =
        Checkpoint::of("llama").with(json!({ "pad_token_id": ids[0] - 37 })).open()?.model().clone();
    assert_eq!(model.config().embedding.settings::<EmbeddingConfig>()?.padding, Some(ids[0] as usize));
    model.build([2, 32])?;
    model.backpropagate(&[Batch::new(&ids, &targets, 32, &device())?])?;
    let mut want = values(&expected("llama"), "grad.model.embed_tokens.weight");
    want[18 * ids[0] as usize..][..18].fill(0.0);
    assert_close(
        &model.get_parameter("embedding.weight")?.grad().unwrap().to_vec()?,
        &want,
        "the table's gradient",
    );
    Ok(())
}

#[test]
fn what_mila_lacks_is_refused_by_name() {
    let table = [
        ("llama", "model_type", json!("gemma"), "mila reads gpt2, llama"),
        ("llama", "model_type", json!("absent"), "missing"),
        (
            "llama",
            "rope_scaling",
            json!({ "rope_type": "yarn", "factor": 4 }),
            "`rope_scaling.rope_type` is \"yarn\"",
        ),
        (
            "llama",
            "rope_scaling",
            json!({ "type": "dynamic", "factor": 4 }),
            "`rope_scaling.type` is \"dynamic\"",
        ),
        ("llama", "rope_scaling", json!({ "type": "linear" }), "`rope_scaling.factor` is missing"),
        (
            "llama",
            "rope_parameters",
            json!({ "full_attention": { "rope_theta": 9 } }),
            "one RoPE for all layers",
        ),
        ("llama", "rope_parameters", json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        ("llama", "partial_rotary_factor", json!(0.25), "whole of each head"),
        ("llama", "rope_interleaved", json!(true), "pairs"),
        ("llama", "quantization_config", json!({ "quant_method": "gptq" }), "quantized from"),
        ("llama", "per_layer_config", json!({ "0": { "intermediate_size": 3 } }), "single layers"),
        ("llama", "is_causal", json!(false), "causal"),
        ("llama", "sliding_window", json!(7), "remove the key"),
        ("llama", "hidden_act", json!("mish"), "mila has gelu"),
        ("llama", "hidden_size", json!("18"), "a whole number"),
        ("llama", "num_key_value_heads", json!(4), "must divide"),
        ("llama", "head_dim", json!(7), "RoPE"),
        ("llama", "pad_token_id", json!(37), "to 36"),
        ("llama", "mlp_bias", json!("false"), "true or false"),
        ("mistral", "layer_types", json!(["full_attention", "sliding_attention"]), "one kind of attention"),
        ("smollm3", "no_rope_layers", json!([1, 0]), "3 layers"),
        ("phi3", "rope_scaling", json!({ "type": "linear", "factor": 2 }), "default and longrope"),
        ("phi3", "rope_scaling", json!({ "type": "longrope", "short_factor": [1] }), "expected 5 numbers"),
        ("gpt_neox", "rope_parameters", json!({ "partial_rotary_factor": 0.4 }), "3 of a head's 9"),
        ("gemma3_text", "attn_logit_softcapping", json!(50), "no soft cap"),
        ("gemma3_text", "use_bidirectional_attention", json!(true), "causal"),
        ("lfm2", "layer_types", json!(["conv", "sliding_attention"]), "full_attention or conv"),
        ("qwen3_5_text", "hidden_act", json!("relu"), "SiLU"),
        ("qwen3_5_text", "linear_num_key_heads", json!(4), "must divide"),
        ("qwen2", "layer_types", json!(["full_attention"]), "each of the 2 layers"),
        ("qwen2", "use_sliding_window", json!(false), "`layer_types`"),
        ("mixtral", "num_experts_per_tok", json!(1), "2 or more"),
        ("mixtral", "num_experts_per_tok", json!(6), "to 5"),
        ("gpt2", "add_cross_attention", json!(true), "cross-attention"),
        ("gpt2", "hidden_size", json!(30), "`n_embd` is 24"),
        ("gpt2", "n_head", json!(5), "must divide"),
    ];
    for (family, key, value, reason) in table {
        assert_refused(
            Checkpoint::of(family).with(json!({ key: value })).open(),
            &["config.json", key, reason],
        );
    }
}

#[test]
fn a_checkpoint_with_a_vision_tower_gives_its_text_model_and_says_so() -> Result<()> {
    for (family, wrapper, prefix, head) in [
        ("gemma3_text", "gemma3", "language_model.model.", ""),
        ("qwen3_5_text", "qwen3_5", "model.language_model.", "lm_head."),
        ("lfm2", "lfm2_vl", "model.language_model.", ""),
        ("llama", "llava", "language_model.model.", "language_model.lm_head."),
    ] {
        let mut checkpoint = Checkpoint::of(family)
            .map(|name, tensor| Some((name.replacen("model.", prefix, 1).replace("lm_head.", head), tensor)));
        for name in ["vision_tower.patch.weight", "model.visual.blocks.0.norm.weight", "mtp.fc.weight"] {
            checkpoint.weights.insert(name, Tensor::zeros([2, 2], DType::F32, &device())?);
        }
        checkpoint.config =
            json!({ "model_type": wrapper, "text_config": checkpoint.config, "vision_config": {} });
        checkpoint.assert_unchanged();
        let model = checkpoint.open()?;
        assert_says(&model.notes().join("\n"), &[family, wrapper, "without its vision tower"]);
        let out = tempfile::tempdir()?;
        assert_eq!(model.export_hf(&out)?.model_type, family);
        assert_eq!(read_json(&out.path().join("config.json"))["eos_token_id"], 2);
    }
    Ok(())
}

#[test]
fn long_rope_ends_the_context_where_it_would_change_and_an_export_has_it_all() -> Result<()> {
    let model = Checkpoint::of("phi3").open()?;
    assert_eq!(model.model().config().context, 40);
    assert_says(&model.notes().join("\n"), &["40 tokens, not 64"]);
    let out = tempfile::tempdir()?;
    model.export_hf(&out)?;
    let config = read_json(&out.path().join("config.json"));
    assert_eq!([&config["max_position_embeddings"], &config["rope_scaling"]["long_factor"][2]], [64.0, 9.0]);
    Ok(())
}

/// Whatever a config holds, it is refused in its own terms, or gives a model that survives an export.
#[test]
fn any_config_is_refused_by_name_or_exports_to_the_same_model() -> Result<()> {
    let pool = json!([
        "absent", "absent", null, true, false, 0, 1, 2, 3, 6, 40, -1, 0.25, 1.5, 1e-320, 1e300, 4097, 16777217, u64::MAX,
        "", "relu", "gelu", "qwen2", [], [1], ["full_attention", "sliding_attention"], {}, { "type": "linear", "factor": 2 },
        { "rope_type": "llama3" }, { "rope_theta": [] },
    ]);
    let extra = [
        "rope_scaling",
        "rope_theta",
        "sliding_window",
        "layer_types",
        "head_dim",
        "num_experts",
        "hidden_size",
    ];
    let pool = pool.as_array().unwrap();
    let mut opened = 0;
    for family in families() {
        let folder = Checkpoint::of(family).write();
        for random in (0..150).map(|case| Random::new(case).fork_named(family)) {
            let mut checkpoint = Checkpoint::of(family);
            let keys: Vec<String> = checkpoint
                .config
                .as_object()
                .unwrap()
                .keys()
                .cloned()
                .chain(extra.map(String::from))
                .collect();
            for change in 0..=random.below(9, 2) {
                let key = &keys[random.below(2 * change, keys.len() as u64) as usize];
                checkpoint = checkpoint
                    .with(json!({ key: pool[random.below(2 * change + 1, pool.len() as u64) as usize] }));
            }
            fs::write(folder.path().join("config.json"), checkpoint.config.to_string())?;
            match LanguageModel::open(folder.path(), &device()) {
                Err(error) => {
                    let message = format!("{error:#}");
                    let named = keys.iter().any(|key| message.contains(&format!("`{key}")));
                    assert!(
                        named || message.contains("do not fit config.json"),
                        "{message}\n{}",
                        checkpoint.config
                    );
                }
                Ok(mut model) if model.model().config().context >= 32 => {
                    let out = tempfile::tempdir()?;
                    model
                        .export_hf(out.path())
                        .unwrap_or_else(|error| panic!("{error:#}\n{}", checkpoint.config));
                    let bits = |logits: Vec<f32>| logits.into_iter().map(f32::to_bits).collect::<Vec<_>>();
                    assert!(
                        bits(logits(out.path(), family)?) == bits(logits_of(&mut model, family)?),
                        "{}",
                        checkpoint.config
                    );
                    opened += 1;
                }
                Ok(_) => {}
            }
        }
    }
    assert!(opened > 100, "only {opened} configs were accepted");
    Ok(())
}

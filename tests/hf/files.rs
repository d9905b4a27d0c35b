//! The forms in which checkpoints arrive, whole and damaged.

use mila::OpenOptions;
use mila::nn::Depth;
use serde_json::json;

use crate::*;

fn renamed(family: &'static str, pairs: &[(&str, &str)]) -> Checkpoint {
    let rename = |name: &str| pairs.iter().fold(name.to_owned(), |name, (from, to)| name.replace(from, to));
    Checkpoint::of(family).map(|name, tensor| Some((rename(name), tensor)))
}

#[test]
fn shards_give_the_same_logits() -> Result<()> {
    for family in families() {
        let folder = Checkpoint::of(family).write_sharded();
        assert_eq!(logits(folder.path(), family)?, logits(&fixture(family), family)?, "{family}");
    }
    Ok(())
}

#[test]
fn sixteen_bits_stay_sixteen_and_compute_as_their_values_do_in_f32() -> Result<()> {
    for (family, dtype) in families().flat_map(|family| [(family, DType::BF16), (family, DType::F16)]) {
        let cast = |checkpoint: Checkpoint, dtype| {
            checkpoint.map(|name, tensor| Some((name.into(), tensor.to(&device(), dtype).unwrap())))
        };
        let narrow = cast(Checkpoint::of(family), dtype);
        let folder = narrow.write();
        let mut options = OpenOptions::default();
        let mut model = narrow.open()?;
        let want = cast(narrow, DType::F32).logits()?;
        for (name, parameter) in model.model().named_parameters(Depth::All) {
            // These hold a gain less 1, and 16 bits can't hold the sum.
            let is_sum = ["gemma3_text", "qwen3_5_text"].contains(&family)
                && name.ends_with("norm.weight")
                && !name.ends_with(".norm.weight");
            assert_eq!(parameter.spec().dtype, if is_sum { DType::F32 } else { dtype }, "{family} {name}");
        }
        assert_close(&logits_of(&mut model, family)?, &want, family);

        options.weights = Some(DType::F32.into());
        assert_eq!(
            logits_of(&mut LanguageModel::open_with(folder.path(), &options, &device())?, family)?,
            want
        );
    }
    Ok(())
}

#[test]
fn mixed_dtypes_lose_nothing() -> Result<()> {
    let narrow =
        |name: &str| name.contains("k_proj") || name.contains("embed_tokens") || name.contains("lm_head");
    let cast = |checkpoint: Checkpoint, dtype| {
        checkpoint.map(|name, tensor| {
            Some((name.into(), if narrow(name) { tensor.to(&device(), dtype).unwrap() } else { tensor }))
        })
    };
    let mixed = cast(Checkpoint::of("llama"), DType::BF16);
    assert_eq!(mixed.logits()?, cast(mixed, DType::F32).logits()?);
    Ok(())
}

#[test]
fn other_spellings_of_names_load() -> Result<()> {
    renamed("gpt2", &[("transformer.", "")]).assert_unchanged();
    renamed("qwen2", &[("model.", "")]).assert_unchanged();
    let granite = [
        ("router.layer", "router"),
        ("input_linear.weight", "experts.gate_up_proj"),
        ("output_linear.weight", "experts.down_proj"),
    ];
    renamed("granitemoe", &granite).assert_unchanged();

    let mut mixtral = renamed("mixtral", &[("block_sparse_moe", "mlp")]);
    for layer in 0..2 {
        for (fused, parts, shape) in
            [("gate_up_proj", &["w1", "w3"][..], [5, 22, 19]), ("down_proj", &["w2"], [5, 19, 11])]
        {
            let owner = format!("model.layers.{layer}.mlp.experts");
            let mut all = Vec::<f32>::new();
            for (expert, part) in (0..5).flat_map(|expert| parts.iter().map(move |part| (expert, part))) {
                all.extend(
                    mixtral
                        .weights
                        .remove(&format!("{owner}.{expert}.{part}.weight"))
                        .unwrap()
                        .read()?
                        .to_vec::<f32>()?,
                );
            }
            mixtral.weights.insert(format!("{owner}.{fused}"), Tensor::from_slice(&all, shape, &device())?);
        }
    }
    mixtral.assert_unchanged();
    Ok(())
}

#[test]
fn buffers_that_old_versions_saved_are_skipped() -> Result<()> {
    for (family, name) in [
        ("gpt2", "transformer.h.0.attn.bias"),
        ("gpt2", "transformer.h.1.attn.masked_bias"),
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
    ] {
        let mut checkpoint = Checkpoint::of(family);
        checkpoint.weights.insert(name, Tensor::zeros([1, 1, 3, 3], DType::I32, &device())?);
        checkpoint.assert_unchanged();
    }
    Ok(())
}

#[test]
fn a_tied_head_may_be_absent_stored_twice_or_stored_alone() -> Result<()> {
    for (family, table) in [("gpt2", "transformer.wte.weight"), ("qwen2", "model.embed_tokens.weight")] {
        let mut twice = Checkpoint::of(family);
        assert!(twice.weights.source("lm_head.weight").is_none());
        twice.weights.insert("lm_head.weight", twice.weights.get(table)?);
        for checkpoint in [Checkpoint::of(family), twice, renamed(family, &[(table, "lm_head.weight")])] {
            checkpoint.assert_unchanged();
            assert!(checkpoint.open()?.model().config().head.tied);
        }
    }
    // A head that differs from the token embedding wins over the config, as in transformers.
    Checkpoint::of("llama").with(json!({ "tie_word_embeddings": true })).assert_unchanged();
    Ok(())
}

#[test]
fn every_missing_tensor_is_named() {
    for family in families() {
        for name in Checkpoint::of(family).weights.names() {
            let mut checkpoint = Checkpoint::of(family);
            checkpoint.weights.remove(name);
            assert_refused(checkpoint.open(), &[&format!("missing: {name}")]);
        }
    }
}

#[test]
fn all_faults_are_reported_at_once_under_the_files_names() -> Result<()> {
    let mut checkpoint = Checkpoint::of("mistral").with(json!({ "num_key_value_heads": 3 }));
    checkpoint.weights.remove("model.norm.weight");
    checkpoint.weights.insert("score.weight", Tensor::zeros([2, 19], DType::F32, &device())?);
    checkpoint.weights.insert("lm_head.weight", Tensor::zeros([37, 19], DType::I32, &device())?);
    let faults = [
        "missing: model.norm.weight",
        "unexpected: score.weight",
        "model.layers.1.self_attn.k_proj.weight is [12, 19], not [18, 19]",
        "lm_head.weight is i32",
    ];
    assert_refused(checkpoint.open(), &faults);
    Ok(())
}

#[test]
fn damaged_folders_say_what_to_do() -> Result<()> {
    const WEIGHTS: &str = "model.safetensors";
    const INDEX: &str = "model.safetensors.index.json";
    const SHARD: &str = "model-00002-of-00003.safetensors";
    let whole = fs::read(fixture("llama").join(WEIGHTS))?;
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:80521b\nsize 269060552\n";
    let outside = br#"{"weight_map": {"lm_head.weight": "../model.safetensors"}}"#;
    // Whether it is sharded, the file that goes, the file that comes with its bytes, and what the message holds.
    type Damage<'a> = (bool, &'a str, &'a str, &'a [u8], &'a [&'a str]);
    let table: [Damage; 12] = [
        (false, WEIGHTS, WEIGHTS, &whole[..whole.len() - 1], &[WEIGHTS, "cut download", "again"]),
        (false, WEIGHTS, WEIGHTS, &whole[..100], &["cut download"]),
        (false, WEIGHTS, WEIGHTS, b"", &["cut download"]),
        (
            false,
            WEIGHTS,
            WEIGHTS,
            b"<!DOCTYPE html><title>Sign in</title>",
            &["not a safetensors file", "again"],
        ),
        (false, WEIGHTS, WEIGHTS, pointer, &["Git LFS pointer", "git lfs pull"]),
        (false, WEIGHTS, "pytorch_model.bin", b"PK", &["only in pytorch_model.bin", "save_pretrained"]),
        (false, WEIGHTS, "pytorch_model.bin.index.json", b"{}", &["save_pretrained"]),
        (false, WEIGHTS, "README.md", b"", &["no model.safetensors"]),
        (false, WEIGHTS, INDEX, outside, &["`../model.safetensors`", "not the name of a file beside it"]),
        (true, SHARD, "README.md", b"", &["shards that are not there", SHARD]),
        (true, SHARD, SHARD, pointer, &[SHARD, "git lfs pull"]),
        (true, SHARD, SHARD, &whole, &[SHARD, "in another shard"]),
    ];
    for (sharded, goes, comes, bytes, message) in table {
        let folder =
            if sharded { Checkpoint::of("llama").write_sharded() } else { Checkpoint::of("llama").write() };
        fs::remove_file(folder.path().join(goes))?;
        fs::write(folder.path().join(comes), bytes)?;
        assert_refused(LanguageModel::open(folder.path(), &device()), message);
    }
    Ok(())
}

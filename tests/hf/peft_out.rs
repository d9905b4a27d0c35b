//! Adapters in PEFT's format. Applied to transformers' own tensors as PEFT defines it, they give our logits.

use mila::nn::{Init, InitSpec, LoraConfig};
use serde_json::json;

use crate::*;

pub fn adapted(family: &str, targets: &[&str]) -> Result<LanguageModel> {
    let model = LanguageModel::open(fixture(family), &device())?;
    let mut lora = LoraConfig::new(2).with_targets(targets);
    lora.alpha = 3.0;
    model.model().add_adapters(&lora)?;
    model.model().init_weights(&InitSpec::new(1).with("*.lora_b", Init::Normal { std: 0.1 }))?;
    Ok(model)
}

/// The family's fixture with `lora_alpha / r * B * A` added to each module that `target_modules` names.
fn applied(family: &'static str, folder: &Path) -> Checkpoint {
    let config = read_json(&folder.join("adapter_config.json"));
    let factors = read_safetensors(folder.join("adapter_model.safetensors"), &device()).unwrap();
    let rank = config["r"].as_u64().unwrap() as usize;
    let used = std::cell::Cell::new(0);
    let scale = config["lora_alpha"].as_f64().unwrap() / rank as f64;
    let checkpoint = Checkpoint::of(family).map(|name, weight| {
        let module = name.strip_suffix(".weight").unwrap_or_default();
        let mut targets =
            config["target_modules"].as_array().unwrap().iter().map(|target| target.as_str().unwrap());
        if !targets.any(|target| module == target || module.ends_with(&format!(".{target}"))) {
            return Some((name.into(), weight));
        }
        let [a, b] = ["A", "B"]
            .map(|letter| values(&factors, &format!("base_model.model.{module}.lora_{letter}.weight")));
        let old = weight.to_vec::<f64>().unwrap();
        let width = weight.shape().width();
        let inputs = a.len() / rank;
        let sum = |at: usize| {
            let row = at / width;
            let col = at % width;
            let (output, input) = if config["fan_in_fan_out"] == true { (col, row) } else { (row, col) };
            old[at]
                + scale
                    * (0..rank).map(|k| f64::from(b[output * rank + k] * a[k * inputs + input])).sum::<f64>()
        };
        used.set(used.get() + 2);
        Some((name.into(), Tensor::from_fn(weight.shape(), DType::F32, &device(), sum).unwrap()))
    });
    assert_eq!(used.get(), factors.len(), "{family}");
    checkpoint
}

#[test]
fn every_family_gets_our_logits_from_the_adapter_and_from_the_merge() -> Result<()> {
    let cases: [&[&str]; 3] = [&["*_proj"], &["q_proj", "1.attention.out"], &["qkv", "1.*.v_proj"]];
    for (family, targets) in families().flat_map(|family| cases.map(|targets| (family, targets))) {
        let mut model = adapted(family, targets)?;
        let [peft, whole] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let ours = logits_of(&mut model, family)?;
        let what = format!("{family}, {targets:?}");
        let plain = values(&expected(family), "logits");
        assert!(
            ours.iter().zip(plain).any(|(ours, plain)| (ours - plain).abs() > 20.0 * TOLERANCE),
            "{what}"
        );
        model.export_peft(peft.path())?;
        assert_close(&applied(family, peft.path()).logits()?, &ours, &what);
        model.export_hf(whole.path())?;
        assert_close(&logits(whole.path(), family)?, &ours, &what);
    }
    Ok(())
}

#[test]
fn targets_have_their_short_names_where_those_mean_the_same() -> Result<()> {
    let folder = tempfile::tempdir()?;
    adapted("llama", &["q_proj", "1.attention.out", "head"])?.export_peft(folder.path())?;
    let config = read_json(&folder.path().join("adapter_config.json"));
    assert_eq!(config["target_modules"], json!(["lm_head", "model.layers.1.self_attn.o_proj", "q_proj"]));
    assert_eq!([&config["r"], &config["lora_alpha"]], [2, 3]);
    Ok(())
}

#[test]
fn what_peft_cannot_hold_is_refused() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let out = folder.path().join("out");
    assert_refused(LanguageModel::open(fixture("llama"), &device())?.export_peft(&out), &["has no adapters"]);
    assert_refused(adapted("mixtral", &["router"])?.export_peft(&out), &["no adapter for a router"]);
    assert_refused(adapted("llama", &["q_proj"])?.save(&out), &["does not describe its adapters"]);
    assert!(!out.exists());
    Ok(())
}

#[cfg(feature = "cli")]
#[test]
fn the_recipe_is_inspected_trained_and_exported() -> Result<()> {
    let folder = Checkpoint::of("llama").write();
    let mila = |line: &str| command::mila(folder.path(), line, &[]);
    fs::write(
        folder.path().join("ids.bin"),
        (0..400u16).flat_map(|at| (at % 7).to_le_bytes()).collect::<Vec<_>>(),
    )?;
    let recipe =
        "smollm2-lora --init . --set train.sequence=16 --set train.steps=12 --set train.optimizer.lr=0.02";
    let planned = mila(&format!("inspect {recipe}")).json();
    let trained = mila(&format!("train {recipe} --data ids.bin --out run")).json();
    assert_eq!(planned["train_bytes"], mila("inspect run").json()["train_bytes"]);

    let adapter = mila("export run --format peft --out adapter");
    assert_says(&adapter.stderr, &["trained over bf16 weights", "float32"]);
    let adapter = adapter.json();
    assert_eq!(adapter["weight_bytes"], 4 * planned["trainable"].as_u64().unwrap());
    let base =
        read_json(&folder.path().join("adapter/adapter_config.json"))["base_model_name_or_path"].clone();
    assert_eq!(fs::canonicalize(base.as_str().unwrap())?, fs::canonicalize(folder.path())?);

    mila("export run --format mila --out merged").json();
    mila("export run --format hf --out hf").json();
    let [before, run, merged, hf] = [".", "run", "merged", "hf"].map(|model| {
        mila(&format!("eval {model} --data ids.bin --sequence 16")).json()["loss"].as_f64().unwrap()
    });
    assert!(run < 0.9 * before && trained["steps"] == 12, "from {before} to {run}");
    assert_close(&[merged as f32, hf as f32], &[run as f32; 2], "loss");
    mila("export run --format peft --weights bf16 --out no").assert_refused(&["always f32"]);
    Ok(())
}

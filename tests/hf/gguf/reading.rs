//! Files that llama.cpp's tools wrote open as the models that they were made from, and are written back the same.

use mila::OpenOptions;
use mila::nn::{Depth, Residency};

use super::*;

pub fn converted(name: &str) -> PathBuf {
    fixture("").with_file_name("gguf").join(format!("{name}.gguf"))
}

/// The families that have a file from llama.cpp's converter.
pub fn converted_families() -> impl Iterator<Item = &'static str> {
    families().filter(|family| converted(family).exists())
}

fn open_as(path: &Path, weights: Option<Format>) -> Result<LanguageModel> {
    let mut options = OpenOptions::default();
    options.weights = weights;
    LanguageModel::open_with(path, &options, &device())
}

fn weights_of(model: &LanguageModel) -> Result<Vec<Vec<f32>>> {
    let parameters = model.model().named_parameters(Depth::All);
    parameters.iter().map(|(_, parameter)| parameter.to_tensor()?.to_vec()).collect()
}

/// The logits for a few ids that any model has.
fn few_logits(model: &mut LanguageModel, tokens: usize) -> Result<Vec<f32>> {
    let mut logits = model.model_mut().build(Build::evaluation([1, tokens]))?.new_output()?;
    let ids = Vec::from_iter((0..tokens as i32).map(|at| at * at % 7));
    model.model_mut().forward(&Tensor::from_slice(&ids, [1, tokens], &device())?, &mut logits)?;
    logits.to_vec()
}

#[test]
fn the_converters_files_give_transformers_logits() -> Result<()> {
    let want = read_safetensors(converted("").with_file_name("logits.safetensors"), &device())?;
    assert_eq!(converted_families().count(), want.len());
    for family in converted_families() {
        let mut model = LanguageModel::open(converted(family), &device())?;
        assert_close(&logits_of(&mut model, "gpt2")?[..32 * 37], &values(&want, family), family);
        let out = tempfile::tempdir()?;
        assert_eq!(model.export_hf(&out)?.model_type, family);
        assert_close(&logits(out.path(), "gpt2")?[..32 * 37], &values(&want, family), family);
    }
    Ok(())
}

#[test]
fn an_export_is_what_the_converter_writes() -> Result<()> {
    for family in converted_families() {
        let theirs = File::parse(&fs::read(converted(family))?);
        let (mut ours, _) = export(&LanguageModel::open(converted(family), &device())?, None)?;
        // The converter fuses these, which older versions of llama.cpp read only apart.
        for names in [["attn_qkv_gate", "attn_qkv", "attn_gate"], ["ssm_beta_alpha", "ssm_beta", "ssm_alpha"]]
        {
            let [fused, first, second] = names.map(|name| format!("blk.0.{name}.weight"));
            if theirs.tensors.contains_key(&fused) {
                let [mut first, second] = [first, second].map(|name| ours.tensors.remove(&name).unwrap());
                first.sizes[1] += second.sizes[1];
                first.bytes.extend(second.bytes);
                ours.tensors.insert(fused, first);
            }
        }
        assert!(ours.tensors.keys().eq(theirs.tensors.keys()), "{family}: {:?}", theirs.tensors.keys());
        for ((name, got), want) in ours.tensors.iter().zip(theirs.tensors.values()) {
            assert_eq!(got.sizes, want.sizes, "{family} {name}");
            assert_close(&got.values(), &want.values(), &format!("{family} {name}"));
        }
        let architecture = theirs.metadata["general.architecture"].as_str().unwrap();
        for (key, want) in
            theirs.metadata.as_object().unwrap().iter().filter(|row| row.0.starts_with(architecture))
        {
            // Beside a list of the layers, any interval does.
            let is_free = key.ends_with("full_attention_interval");
            assert!(
                is_free || ours.metadata[key] == *want,
                "{family}: {key} is {}, not {want}",
                ours.metadata[key]
            );
        }
    }
    Ok(())
}

#[test]
fn every_type_of_block_gives_the_gguf_packages_values() -> Result<()> {
    let mut floats = LanguageModel::open(converted("values"), &device())?;
    let mut blocks = LanguageModel::open(converted("blocks"), &device())?;
    let saved = tempfile::tempdir()?;
    blocks.save(&saved)?;
    let want = weights_of(&floats)?;
    let held = |model: &LanguageModel| {
        model.model().get_parameter("blocks.2.attention.qkv.weight").unwrap().stored_bytes()
    };
    for (path, weights, is_small) in [
        (converted("blocks"), None, true),
        (converted("blocks"), Some(Format::INT8), true),
        (converted("blocks"), Some(DType::F32.into()), false),
        (saved.path().into(), None, true),
        (fixture("").with_file_name("formats").join("version-1-blocks"), None, true),
    ] {
        let model = open_as(&path, weights)?;
        let names = model.model().named_parameters(Depth::All).into_iter().map(|(name, _)| name);
        for ((name, got), want) in names.zip(weights_of(&model)?).zip(&want) {
            // `--weights int8` rounds the matrices that came as floats, and no others.
            let was_float = name.ends_with("out.weight") || name.ends_with("down.weight");
            assert!(got == *want || (weights == Some(Format::INT8) && was_float), "{name} as {weights:?}");
        }
        assert_eq!(held(&model) < held(&floats) / 2, is_small);
    }
    // Beside four bits, the CPU rounds activations to eight.
    for tokens in [1, 3, 20] {
        let want = few_logits(&mut floats, tokens)?;
        let largest = want.iter().fold(0f32, |most, logit| most.max(logit.abs()));
        for (got, want) in few_logits(&mut blocks, tokens)?.iter().zip(want) {
            assert!((got - want).abs() < 0.01 * largest, "{got} is not {want}");
        }
    }
    Ok(())
}

#[test]
fn blocks_come_back_from_an_export_bit_for_bit() -> Result<()> {
    let delta_net =
        json!({ "type": "gated_delta_net", "heads": 4, "key_heads": 2, "head_size": 32, "epsilon": 1e-6 });
    let gated = json!({ "heads": 2, "qk_norm": { "epsilon": 1e-6 }, "output_gate": true });
    let hybrid = json!({ "width": 32, "block": { "attention": gated, "norm": { "type": "rms_norm", "epsilon": 1e-6 } }, "overrides": [{ "layers": [0], "attention": delta_net }] });
    let experts = json!({ "width": 32, "block": { "attention": { "heads": 4 }, "mlp": { "type": "moe", "hidden": 32 } } });
    for (changes, format) in
        [hybrid, experts].iter().flat_map(|changes| [(changes, Format::INT8), (changes, Format::INT4)])
    {
        let folder = tempfile::tempdir()?;
        let [first, second] = ["a.gguf", "b.gguf"].map(|name| folder.path().join(name));
        ours(true, changes)?.export_gguf(&first, Some(format))?;
        for residency in [Residency::Packed, Residency::OnDisk] {
            let mut options = OpenOptions::default();
            options.residency = residency;
            let exported =
                LanguageModel::open_with(&first, &options, &device())?.export_gguf(&second, None)?;
            assert!(fs::read(&first)? == fs::read(&second)?, "{changes} as {format}");
            assert!(!exported.notes.join("\n").contains("round"));
            fs::remove_file(&second)?;
        }
    }
    Ok(())
}

#[test]
fn quantized_weights_reach_transformers_as_floats() -> Result<()> {
    for model in [open_as(&converted("blocks"), None)?, open_as(&fixture("llama"), Some(Format::INT4))?] {
        let out = tempfile::tempdir()?;
        assert_says(&model.export_hf(&out)?.notes.join("\n"), &["the floats that they stand for"]);
        let file = fs::read(out.path().join("model.safetensors"))?;
        assert!(!String::from_utf8_lossy(&file).contains(r#""U8""#));
        assert_eq!(weights_of(&LanguageModel::open(&out, &device())?)?, weights_of(&model)?);
    }
    Ok(())
}

#[test]
#[cfg(feature = "cli")]
fn every_command_takes_a_file() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mila = |line: &str| command::mila(folder.path(), line, &[]);
    fs::create_dir(folder.path().join("files"))?;
    fs::copy(converted("blocks"), folder.path().join("files/model.GGUF"))?;
    fs::copy(converted("blocks"), folder.path().join("blob"))?;
    fs::write(
        folder.path().join("ids.bin"),
        Vec::from_iter((0..400u16).flat_map(|at| (at % 7).to_le_bytes())),
    )?;
    let loss = |model: &str| {
        mila(&format!("eval {model} --data ids.bin --sequence 16")).json()["loss"].as_f64().unwrap()
    };
    let before = loss("files/model.GGUF");
    assert_eq!([loss("files"), loss("blob")], [before; 2]);
    assert_eq!(
        mila("generate blob --prompt-ids 1,2 --max-tokens 3").json()["ids"].as_array().unwrap().len(),
        3
    );
    let inspected = mila("inspect blob").json();
    assert!(inspected["weight_bytes"].as_u64() < inspected["parameters"].as_u64().map(|count| 2 * count));

    let train = "--init blob --data ids.bin --set train.sequence=16 --set train.steps=12 --set train.optimizer.lr=0.01";
    for (run, changes) in [("lora", ""), ("whole", " --set model.lora=false")] {
        mila(&format!("train smollm2-lora {train}{changes} --out {run} --stop-after 6")).json();
        mila(&format!("train smollm2-lora {train}{changes} --out {run} --resume")).json();
        assert!(loss(run) < 0.9 * before, "{run}");
    }
    // Under LoRA the blocks stay as they came, and an adapter finds them again.
    let frozen = |model: &str| -> Result<Vec<f32>> {
        let model = LanguageModel::open(folder.path().join(model), &device())?;
        model.model().get_parameter("blocks.0.mlp.up.weight")?.to_tensor()?.to_vec()
    };
    assert_eq!(frozen("lora")?, frozen("blob")?);
    assert_says(&mila("export lora --out merged.gguf").stderr, &["`llama-quantize`", "spoil the tuning"]);
    mila("export lora --format peft --out adapter").json();
    assert!((loss("adapter") - loss("lora")).abs() < 1e-3);

    let model = ours(true, &json!({ "width": 32, "block": { "attention": { "heads": 4 } } }))?;
    for (format, finer) in [(Format::INT4, "int8"), (Format::INT8, "bf16")] {
        model.export_gguf(folder.path().join(format.to_string()), Some(format))?;
        mila(&format!(
            "train smollm2-lora {} --out over-{format}",
            train.replace("blob", &format.to_string())
        ))
        .json();
        let export =
            |weights: &str| mila(&format!("export over-{format} --out {format}.gguf --weights {weights}"));
        export("int4").assert_refused(&["would spoil the tuning", finer]);
        export(finer).json();
    }
    Ok(())
}

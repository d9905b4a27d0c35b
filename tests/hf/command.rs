//! `mila inspect`, `train --init` and `export` on Hugging Face folders.

use std::process::Command;

use serde_json::json;

use crate::*;

pub struct Ran {
    pub succeeded: bool,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn json(&self) -> Value {
        assert!(self.succeeded, "{}", self.stderr);
        serde_json::from_str(&self.stdout).unwrap()
    }

    #[track_caller]
    pub fn assert_refused(&self, parts: &[&str]) {
        assert!(!self.succeeded && self.stdout.is_empty(), "{}", self.stdout);
        assert_says(&self.stderr, parts);
    }
}

/// Runs `mila LINE --json` in `folder`, which is its home too. Without an endpoint of the test's own it is offline.
pub fn mila(folder: &Path, line: &str, variables: &[(&str, &str)]) -> Ran {
    let mut command = Command::new(env!("CARGO_BIN_EXE_mila"));
    for (name, _) in std::env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        if upper.ends_with("_PROXY")
            || ["HF_", "HUGGING", "TRANSFORMERS_", "XDG_"].iter().any(|start| upper.starts_with(start))
        {
            command.env_remove(name);
        }
    }
    if variables.iter().all(|variable| variable.0 != "HF_ENDPOINT") {
        command.env("HF_HUB_OFFLINE", "1");
    }
    command.current_dir(folder).env("HOME", folder).env("DEV", "cpu").envs(variables.iter().copied());
    let output = command.args(line.split(' ')).arg("--json").output().unwrap();
    assert!(matches!(output.status.code(), Some(0 | 1)), "{output:?}");
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ran { succeeded: output.status.success(), stdout, stderr }
}

#[test]
fn inspect_counts_what_transformers_stored() {
    for family in families() {
        let checkpoint =
            Checkpoint::of(family).with(json!({ "dtype": "bfloat16", "torch_dtype": "float32" }));
        let count: usize = checkpoint.weights.iter().map(|(_, source)| source.shape().elements()).sum();
        let folder = checkpoint.write();
        // The weights have the last word on their dtype; a config alone is taken at its own.
        for (target, bytes) in [(".", 4), ("config.json", 2), (". --weights f16", 2)] {
            let report = mila(folder.path(), &format!("inspect {target}"), &[]).json();
            assert_eq!(
                [&report["parameters"], &report["weight_bytes"]],
                [count, bytes * count],
                "{family} {target}"
            );
        }
    }
}

#[test]
fn every_family_is_fine_tuned_and_exported() -> Result<()> {
    for family in families() {
        let folder = Checkpoint::of(family).write();
        let run = |line: &str| mila(folder.path(), line, &[]).json();
        // One sequence, so that the first loss is known.
        let ids = &expected(family).get("ids")?.to_vec::<i32>()?[..33];
        fs::write(
            folder.path().join("ids.bin"),
            ids.iter().flat_map(|&id| (id as u16).to_le_bytes()).collect::<Vec<_>>(),
        )?;
        let train = json!({ "steps": 4, "batch": 1, "sequence": 32, "schedule": "constant" });
        fs::write(
            folder.path().join("tune.json"),
            json!({ "data": { "train": ["ids.bin"], "validation": 0 }, "train": train }).to_string(),
        )?;
        run("train tune.json --init . --out run --stop-after 2");
        assert_eq!(run("train tune.json --init . --out run --resume")["steps"], 4);
        assert_eq!(run("export run --format hf --out tuned")["model_type"], family);

        let logits = values(&expected(family), "logits");
        let loss = |(row, &id): (&[f32], &i32)| {
            row.iter().map(|logit| logit.exp()).sum::<f32>().ln() - row[id as usize]
        };
        let want = logits.chunks(37).zip(&ids[1..]).map(loss).sum::<f32>() / 32.0;
        let log = fs::read_to_string(folder.path().join("run/metrics.jsonl"))?;
        let first: Value = serde_json::from_str(log.lines().next().unwrap())?;
        let eval = |model: &str| {
            run(&format!("eval {model} --data ids.bin --sequence 32"))["loss"].as_f64().unwrap() as f32
        };
        assert_close(&[first["loss"].as_f64().unwrap() as f32, eval(".")], &[want; 2], family);
        assert!(eval("tuned") == eval("run") && eval("tuned") < want - 0.01, "{family}");
    }
    Ok(())
}

#[test]
fn a_setting_that_only_training_lacks_gets_a_note_and_survives_export() -> Result<()> {
    for (family, key) in
        [("gpt2", "attn_pdrop"), ("llama", "attention_dropout"), ("mixtral", "router_jitter_noise")]
    {
        let folder = Checkpoint::of(family).with(json!({ key: 0.25 })).write();
        fs::write(folder.path().join("ids.bin"), [3, 0].repeat(200))?;
        let ran = mila(
            folder.path(),
            "train quickstart --init . --data ids.bin --out run --set train.steps=1 --set train.sequence=8",
            &[],
        );
        assert_eq!(ran.json()["steps"], 1);
        assert_says(&ran.stderr, &[&format!("`{key}` to 0.25, but mila trains without")]);
        mila(folder.path(), "export run --out tuned", &[]).json();
        assert_eq!(read_json(&folder.path().join("tuned/config.json"))[key], 0.25);
    }
    Ok(())
}

#[test]
fn the_tokenizer_and_what_came_with_it_are_exported() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = |name: &str| folder.path().join(name);
    let run = |line: &str| mila(folder.path(), line, &[]).json();
    fs::write(path("text.txt"), "Ein Fluß, 12 Brücken; a river, 12 bridges.\n".repeat(60))?;
    run(
        "train llama-small --data text.txt --out run --set train.steps=1 --set train.sequence=8 --set model.layers=1",
    );
    run("export run --out first");
    let settings = read_json(&path("first/tokenizer_config.json"));
    let tokenizer = mila::Tokenizer::load(path("first"))?;
    assert_eq!(
        [&settings["tokenizer_class"], &settings["eos_token"]],
        ["PreTrainedTokenizerFast", "<|endoftext|>"]
    );
    assert_eq!(read_json(&path("first/config.json"))["eos_token_id"], tokenizer.end_token().unwrap());

    fs::write(path("first/chat_template.jinja"), "{{ messages }}")?;
    fs::write(
        path("first/tokenizer_config.json"),
        r#"{"tokenizer_class": "GPT2Tokenizer", "pad_token": "a"}"#,
    )?;
    run("export first --out second");
    let settings = read_json(&path("second/tokenizer_config.json"));
    assert_eq!([&settings["tokenizer_class"], &settings["pad_token"]], ["PreTrainedTokenizerFast", "a"]);
    assert_eq!(fs::read_to_string(path("second/chat_template.jinja"))?, "{{ messages }}");
    assert_eq!(run("eval second --data text.txt --sequence 8"), run("eval run --data text.txt"));
    Ok(())
}

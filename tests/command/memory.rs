//! What can't fit in memory is refused before it starts, with the size that it needs and a fix.

use std::fs::File;
use std::io::Write;
use std::process::{Command, Stdio};

use mila::nn::{Depth, Model};
use mila::prelude::*;
use mila::{Config, LanguageModel, Result};
use serde_json::{Map, Value, json};

use crate::common::command::Outcome;
use crate::common::runs::{Scratch, TEMPLATE, TEXT};
use crate::common::{assert_refused, cpu};
use crate::{command, outcome};

/// The command with about a gigabyte of address space, on two threads unless `line` says otherwise.
pub fn capped(scratch: &Scratch, line: &str) -> Outcome {
    let threads = if line.contains("--threads") { "" } else { "--threads 2" };
    let mut shell = Command::new("sh");
    shell.args([
        "-c",
        "ulimit -v 1000000 && exec \"$@\"",
        "sh",
        env!("CARGO_BIN_EXE_mila"),
        "--device",
        "cpu",
    ]);
    shell.args(line.split_whitespace().chain(threads.split_whitespace())).stdin(Stdio::null());
    outcome(shell.current_dir(scratch.path("")).env("MILA_CACHE", scratch.path("cache")))
}

#[track_caller]
fn expect_refusal(outcome: Outcome, line: &str, parts: &[&str]) {
    assert_eq!(outcome.status, Some(1), "{line}: {}", outcome.stderr);
    assert!(parts.iter().all(|part| outcome.stderr.contains(part)), "{line}: {}", outcome.stderr);
}

/// A model folder like `run` with some keys of its model changed. Its weights are zeros that take no disk.
pub fn resize(scratch: &Scratch, name: &str, changes: Value) -> Result<()> {
    LanguageModel::open(scratch.path("run"), &cpu())?.save(scratch.path(name))?;
    let mut config: Value = serde_json::from_slice(&scratch.read(&format!("{name}/config.json")))?;
    for (key, value) in changes.as_object().unwrap() {
        config["model"][key] = value.clone();
    }
    scratch.write(&format!("{name}/config.json"), config.to_string());
    scratch.write(&format!("{name}/chat_template.jinja"), TEMPLATE);

    let model = Model::declare(Config::from_json(&config.to_string())?.model, &cpu())?;
    let mut header = Map::new();
    let mut end = 0;
    for (name, parameter) in model.named_parameters(Depth::All) {
        let spec = parameter.spec();
        header.insert(
            name,
            json!({"dtype": "F32", "shape": *spec.shape, "data_offsets": [end, end + spec.bytes()]}),
        );
        end += spec.bytes();
    }
    let header = serde_json::to_vec(&header)?;
    let mut file = File::create(scratch.path(&format!("{name}/model.safetensors")))?;
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    Ok(file.set_len((8 + header.len() + end) as u64)?)
}

#[test]
fn every_command_refuses_a_model_or_a_cache_that_does_not_fit() -> Result<()> {
    let scratch = Scratch::new();
    scratch.train("run", &[])?;
    scratch.write("long.txt", TEXT.repeat(4000));
    // 2.1 GB in matrices of 13 MB at most; one table of 3.2 GB; and 32 kB of cache for each token.
    resize(&scratch, "deep", json!({"width": 1024, "layers": 128}))?;
    resize(&scratch, "wide", json!({"width": 1024, "vocab": 786_432}))?;
    let attention = json!({"heads": 16, "head_size": 128, "rope": {}});
    let block = json!({"attention": attention, "mlp": {"hidden": 14}});
    resize(&scratch, "long", json!({"context": 1 << 20, "embedding": "embedding", "block": block}))?;

    let weights: &[&str] = &["holding the weights needs about 2.1", "`--weights int8`"];
    let tensor: &[&str] = &["the largest tensor needs about 3.22 GB", "more memory"];
    let mut table: Vec<(&str, &[&str])> = vec![
        ("generate deep --prompt t", weights),
        ("chat deep", weights),
        ("eval deep --data text.txt", weights),
        ("bench decode deep", weights),
        ("train tiny.json --init deep --out out", &["training needs about", "smaller model"]),
        ("export wide --out out --format mila", tensor),
        ("export wide --out out --format hf", tensor),
        ("export wide --out out --format gguf", tensor),
        (
            "generate long --prompt t --max-tokens 999999",
            &["KV cache", "needs about 32.77 GB", "`--max-tokens`"],
        ),
        ("eval long --data long.txt --sequence 250000", &["250000 tokens needs about", "`--sequence`"]),
        ("bench decode long --batch 100", &["KV cache of 100 x 320 tokens needs about 1.05 GB", "`--batch`"]),
        ("bench decode run --batch 16000000", &["a batch of 16000000 needs about", "`--batch`"]),
    ];
    if cfg!(feature = "serve") {
        table.push(("serve deep --port 0", weights));
        table.push(("serve long --port 0", &["KV cache", "needs about 34.36 GB", "`--context`"]));
        table.push(("serve run --port 0 --batch 16000000", &["needs about", "`--batch`"]));
    }
    for (line, parts) in table {
        expect_refusal(
            capped(&scratch, line),
            line,
            &[parts, &["is free on cpu within `ulimit -v`"]].concat(),
        );
        assert!(!scratch.path("out").exists(), "{line}");
    }
    // What fits still runs under the same cap.
    for line in ["inspect deep", "inspect wide", "generate long --prompt t --max-tokens 3", "train tiny.json"]
    {
        let outcome = capped(&scratch, line);
        assert_eq!(outcome.status, Some(0), "{line}: {}", outcome.stderr);
    }
    Ok(())
}

#[test]
fn the_library_refuses_more_than_any_machine_has() -> Result<()> {
    let scratch = Scratch::new();
    scratch.train("run", &[])?;
    resize(&scratch, "huge", json!({"width": 32_768, "layers": 512}))?;
    assert_refused(LanguageModel::open(scratch.path("huge"), &cpu()), "holding the weights needs about 8.8");

    let mut on_disk = LanguageModel::inspect(scratch.path("huge"), None, &cpu())?;
    assert_refused(on_disk.complete("t", &mila::Sampling::greedy(1)), "needs about 8.8");
    let tokens = on_disk.read_data(&[mila::DataSource::Path(scratch.path("text.txt"))], None, |_| {})?;
    assert_refused(on_disk.evaluate(&tokens, None), "needs about 8.8");
    assert_refused(on_disk.model().pack_weights(), "needs about 8.8");
    assert_refused(on_disk.model().prefetch_weights(), "needs about 8.8");
    assert_refused(Model::new(on_disk.model().config().clone(), &cpu()), "needs about 8.8");
    assert_eq!(on_disk.model().resident_bytes(), 0);
    Ok(())
}

#[test]
fn no_size_in_a_config_escapes_the_check() {
    let scratch = Scratch::new();
    let table = [
        ("train.accumulate=16000000", "so lower `train.accumulate`"),
        ("train.batch=16000000", "lower `train.batch`"),
        ("train.sequence=16000000", "shorten `train.sequence`"),
        ("model.vocab=16000000", "smaller model"),
        ("model.context=16000000", "smaller model"),
        ("model.width=4000000", "smaller model"),
        ("model.layers=16000000", "at most 4096"),
        ("model.block.mlp.hidden=16000000", "smaller model"),
        ("model.block.attention.head_size=2000000", "smaller model"),
        (r#"model.block.attention={"head_size":4000000,"rope":{}}"#, "at most 16384"),
        (r#"model.block.attention={"heads":4000000,"head_size":1}"#, "smaller model"),
        (r#"model.block.mlp={"type":"moe","experts":4000000,"hidden":8}"#, "smaller model"),
    ];
    for (change, fix) in table {
        // A refusal for memory comes before the data is read, so it does not matter that there is none.
        let data = if fix.contains("at most") { "text.txt" } else { "missing.txt" };
        for command in [&format!("train tiny.json --data {data} --out out"), "bench train tiny.json"] {
            let line = format!("{command} --set {change}");
            expect_refusal(capped(&scratch, &line), &line, &[fix]);
        }
        let inspected = capped(&scratch, &format!("inspect tiny.json --set {change}"));
        assert_eq!(
            inspected.status,
            Some(i32::from(fix.contains("at most"))),
            "{change}: {}",
            inspected.stderr
        );
    }
    assert!(!scratch.path("out").exists());
}

#[test]
fn every_count_of_threads_is_checked() {
    let scratch = Scratch::new();
    for line in
        ["train tiny.json", "prepare tiny.json", "generate run --prompt t", "inspect tiny.json", "doctor"]
    {
        let given = format!("{line} --threads 1000000");
        expect_refusal(capped(&scratch, &given), &given, &["from 1 to 1024, got 1000000"]);
        for variable in ["RAYON_NUM_THREADS", "RAYON_RS_NUM_CPUS"] {
            let mut command = command(&scratch, line);
            command.env_remove("RAYON_NUM_THREADS").env(variable, "1000000");
            expect_refusal(outcome(&mut command), line, &[variable, "from 1 to 1024"]);
        }
    }
    let line = "train tiny.json --threads 1024";
    expect_refusal(capped(&scratch, line), line, &["1024 threads needs about", "lower `--threads`"]);
    assert_refused(mila::CpuOptions::default().threads(1_000_000).open(), "from 1 to 1024");
}

//! `mila generate`, `eval`, `inspect` and `gradcheck`

use std::process::Stdio;

use mila::prelude::*;
use serde_json::{Value, json};

use crate::common::assert_close;
use crate::common::runs::{Scratch, TEXT, id_file};
use crate::{command, object, objects, succeed};

/// A scratch folder with the model `run`, of context 8, and its validation loss on `TEXT`.
fn trained() -> (Scratch, Value) {
    let scratch = Scratch::new();
    let val_loss = scratch.train("run", &["data.validation=0.5"]).unwrap().val_loss;
    (scratch, json!(val_loss))
}

#[test]
fn generate_gives_an_object_for_each_prompt_in_order() {
    let (scratch, _) = trained();
    let tokenizer = mila::Tokenizer::load(scratch.path("run")).unwrap();
    let ids = tokenizer.encode("the").unwrap().iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    let lines = objects(
        &scratch,
        &format!("generate run --prompt the --prompt thedogs --prompt-ids {ids} --max-tokens 4 --seed 1"),
    );
    assert_eq!(lines.len(), 3);
    for (line, (count, finish)) in lines.iter().zip([(4, "length"), (1, "context"), (4, "length")]) {
        let ids: Vec<u32> = serde_json::from_value(line["ids"].clone()).unwrap();
        let logprobs: Vec<f64> = serde_json::from_value(line["logprobs"].clone()).unwrap();
        assert_eq!((ids.len(), logprobs.len(), &line["finish"]), (count, count, &json!(finish)));
        assert_eq!(line["text"], tokenizer.decode(&ids));
        assert!(
            logprobs.iter().all(|&logprob| logprob < 0.0)
                && line["prefill_s"].is_f64()
                && line["decode_s"].is_f64()
        );
    }
    assert_eq!(lines[0], lines[2]);

    let plain = succeed(&scratch, "generate run --prompt the --prompt thedogs --max-tokens 4 --seed 1");
    let text = |index: usize| lines[index]["text"].as_str().unwrap();
    assert_eq!(plain.stdout, format!("the{}\n\nthedogs{}\n", text(0), text(1)));
    assert_eq!(plain.stderr, "stopped at the end of the model's context of 8 tokens; `--slide` carries on\n");
}

#[test]
fn each_way_to_keep_one_token_is_greedy() {
    let (scratch, _) = trained();
    let ids = |flags: &str| object(&scratch, &format!("generate run --prompt t {flags}"))["ids"].clone();
    let greedy = ids("--temperature 0");
    for flags in ["--top-k 1", "--top-p 0.0001", "--min-p 1", "--temperature 1e-9 --ignore-eos"] {
        assert_eq!(ids(flags), greedy, "{flags}");
    }
    assert_ne!(ids("--temperature 99 --seed 1"), ids("--temperature 99 --seed 2"));
}

#[test]
fn generate_slides_stops_and_gives_alternatives() {
    let (scratch, _) = trained();
    let run = |flags: &str| {
        object(&scratch, &format!("generate run --prompt t --seed 1 --slide --max-tokens 30 {flags}"))
    };
    let plain = run("");
    let text = plain["text"].as_str().unwrap();
    let ids = plain["ids"].as_array().unwrap();
    assert_eq!((ids.len(), plain.get("alternatives")), (30, None));
    let (at, letter) = text.char_indices().find(|(_, letter)| !letter.is_whitespace()).unwrap();
    for (flags, finish) in [(format!("--stop {letter}"), "stop"), (format!("--end-token {}", ids[at]), "eos")]
    {
        assert_eq!([&run(&flags)["text"], &run(&flags)["finish"]], [&text[..at], finish]);
    }
    assert_ne!(run("--repetition-penalty 50")["ids"], plain["ids"]);
    assert_ne!(run("--cache bf16")["logprobs"], plain["logprobs"]);
    let greedy = run("--temperature 0 --alternatives 2");
    let best = json!({"id": greedy["ids"][29], "logprob": greedy["logprobs"][29]});
    assert_eq!((&greedy["alternatives"][29][0], greedy["alternatives"][29].get(2)), (&best, None));
}

#[test]
fn bench_decode_counts_the_bytes_that_a_step_reads() {
    let scratch = Scratch::new();
    scratch
        .train("run", &[r#"model.block.mlp={"type": "moe", "experts": 4, "top_k": 1, "hidden": 5}"#])
        .unwrap();
    let model = mila::LanguageModel::open(scratch.path("run"), &crate::common::cpu()).unwrap();
    let parameters = model.model().named_parameters(mila::nn::Depth::All);
    let sized = |wanted: fn(&[usize]) -> bool| -> f64 {
        parameters
            .iter()
            .map(|(_, parameter)| parameter.spec())
            .filter(|spec| wanted(&spec.shape))
            .map(|spec| spec.bytes() as f64)
            .sum()
    };
    let rates = object(&scratch, "bench decode run --batch 2 --runs 1");
    let number = |key: &str| rates[key].as_f64().unwrap();
    // The position embedding is only indexed, and both tokens miss an expert 9 times in 16.
    let weights = sized(|_| true) - 8.0 * 12.0 * 4.0 - sized(|shape| shape.len() == 3) * 9.0 / 16.0;
    // Two layers of 24 f32s, for two sequences of 5 to 8 tokens.
    let cache = 2.0 * 24.0 * 4.0 * 2.0 * 6.5;
    let keys = ["prompt_tokens", "new_tokens", "step_weight_bytes", "step_cache_bytes"];
    assert_eq!(keys.map(number), [4.0, 4.0, weights, cache]);
    let read = (weights + cache) * number("decode_tokens_per_s") / 2.0;
    assert_close(&[number("bandwidth_share")], &[read / number("bandwidth_bytes_per_s")], 1e-9, "share");
}

#[test]
fn a_reader_that_leaves_early_is_no_failure() {
    let (scratch, _) = trained();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = command(&scratch, "generate run --prompt t").stdout(Stdio::from(writer)).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn eval_reads_text_and_ids_alike() {
    let (scratch, val_loss) = trained();
    let ids = mila::Tokenizer::load(scratch.path("run")).unwrap().encode(TEXT).unwrap();
    scratch.write("held.txt", TEXT);
    scratch.write("held.bin", id_file(ids.into_iter().map(|id| id as u16)));
    let result = object(&scratch, "eval run --data held.txt");
    let loss = val_loss.as_f64().unwrap();
    // Each token is one byte.
    let bits = result["bits_per_byte"].as_f64().unwrap();
    assert_close(&[bits], &[loss / std::f64::consts::LN_2], 1e-12, "bits per byte");
    let tokens = TEXT.len() - 1;
    assert_eq!(
        result,
        json!({"loss": loss, "perplexity": loss.exp(), "bits_per_byte": bits, "tokens": tokens})
    );
    assert_eq!(object(&scratch, "eval run/checkpoints/step-00000010 --data held.bin --sequence 8"), result);
    assert!(succeed(&scratch, "eval run --data held.txt").stdout.starts_with(&format!("loss {loss:.4}")));
    for flags in ["--sequence 3", "--weights bf16", "--weights f16"] {
        let other = object(&scratch, &format!("eval run --data held.txt {flags}"))["loss"].as_f64().unwrap();
        assert_ne!(other, loss, "{flags}");
        assert_close(&[other], &[loss], 0.05, flags);
    }
}

#[test]
fn inspect_counts_without_allocating() {
    let (scratch, _) = trained();
    assert_eq!(object(&scratch, "inspect run"), object(&scratch, "inspect tiny.json"));
    // GPT-2's and nanoGPT's published sizes, and a model that no machine could hold.
    let table: [(&str, u64); 3] = [
        ("gpt2-124m", 124_439_808),
        ("shakespeare-char --set model.vocab=65", 804_096),
        (
            "gpt2-124m --set model.vocab=16000000 --set model.width=768000 --set model.layers=0",
            12_288_787_968_000,
        ),
    ];
    for (target, parameters) in table {
        let sizes = object(&scratch, &format!("inspect {target}"));
        assert_eq!([&sizes["parameters"], &sizes["weight_bytes"]], [parameters, 4 * parameters]);
        let [workspace, optimizer] =
            ["workspace_bytes", "optimizer_bytes"].map(|key| sizes[key].as_u64().unwrap());
        assert_eq!(sizes["train_bytes"], 8 * parameters + workspace + optimizer);
        // Two moments, and a few partial sums.
        assert!((8 * parameters..8 * parameters + parameters / 100).contains(&optimizer), "{target}");
    }
    let bytes = |change: &str, key: &str| {
        object(&scratch, &format!("inspect gpt2-124m {change}"))[key].as_u64().unwrap()
    };
    // Muon has one moment fewer for 12 squares a block, and scratch for the largest matrix and three squares.
    let muon = bytes("", "optimizer_bytes") - bytes("--set train.optimizer=muon", "optimizer_bytes");
    assert_eq!(muon, 4 * 768 * 768 * (12 * 12 - 4 - 3));
    assert!(4 * bytes("--set train.recompute=true", "workspace_bytes") < bytes("", "workspace_bytes"));
    assert_eq!(object(&scratch, "inspect gpt2-124m --weights bf16")["weight_bytes"], 2 * 124_439_808);
    let tree = succeed(&scratch, "inspect gpt2-124m").stdout;
    for part in ["wte [50257, 768]", "0 to 11, each: block", "parameters  124,439,808", "497.76 MB"] {
        assert!(tree.contains(part), "{tree}");
    }
}

#[test]
fn a_trace_lists_a_forward_pass_of_any_size() {
    let scratch = Scratch::new();
    // The second has 88 billion parameters.
    for width in [768u64, 24_576] {
        let sizes = format!("--set model.width={width} --set model.block.mlp.hidden={}", 4 * width);
        let line = format!("inspect gpt2-124m --trace --set train.batch=2 {sizes}");
        let found = object(&scratch, &line);
        let tokens = 2 * 1024;
        let block = 2 * tokens * 12 * width * width + 4 * width * 2 * (1024 * 1025 / 2);
        assert_eq!(found["flops"], 12 * block + 2 * tokens * width * 50_257);
        let calls = found["trace"].as_array().unwrap();
        let order =
            calls.iter().map(|call| call["operation"].as_str().unwrap()).collect::<Vec<_>>().join(" ");
        let blocks = "LayerNorm Linear Attention Linear LayerNorm Linear Linear ".repeat(12);
        assert_eq!(order, format!("Lpe {blocks}LayerNorm Linear"));
        let qkv = json!({"module": "blocks.0.attention.qkv", "operation": "Linear", "inputs": [[2, 1024, width]],
                         "outputs": [[2, 1024, 3 * width]], "flops": 6 * tokens * width * width});
        assert_eq!(calls[2], qkv);
    }
    let table = succeed(&scratch, "inspect tiny.json --trace").stdout;
    let head = table.lines().find(|line| line.starts_with("head")).unwrap();
    assert_eq!(
        head.split_whitespace().collect::<Vec<_>>().join(" "),
        "head Linear [2, 8, 12] [2, 8, 24] 9,216"
    );
}

#[test]
fn gradcheck_reports_each_check() {
    let scratch = Scratch::new();
    let all = objects(&scratch, "gradcheck");
    let own = objects(&scratch, "gradcheck tiny.json");
    assert!(
        all.iter()
            .chain(&own)
            .all(|check| check["passed"] == true && check["max_error"].as_f64().unwrap() <= 1e-6)
    );
    assert!(all.iter().any(|check| check["name"].as_str().unwrap().contains("moe")));
    assert_eq!(
        Vec::from_iter(own.iter().map(|check| &check["name"])),
        ["lpe", "layer_norm", "attention", "mlp", "model"]
    );
    let table = succeed(&scratch, "gradcheck tiny.json").stdout;
    assert_eq!(table.lines().filter(|line| line.ends_with(" ok")).count(), 5, "{table}");
}

#[test]
fn an_export_to_a_gguf_name_is_gguf() {
    let scratch = Scratch::new();
    scratch.train("run", &["tokenizer=byte", "model.block.mlp.activation=gelu_tanh"]).unwrap();
    succeed(&scratch, "export run --out model.GGUF");
    assert!(scratch.read("model.GGUF").starts_with(b"GGUF"));
}

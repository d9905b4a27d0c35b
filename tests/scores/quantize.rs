//! `mila quantize`

use mila::nn::Depth;

use crate::base::{INSTRUCT, TUNE};
use crate::common::runs::TEXT;
use crate::common::{assert_close, root};
use crate::*;

const LLAMA: &str = r#"--set tokenizer=byte --set model.width=32 --set model.embedding=embedding --set model.bias=false --set train.sequence=32 --set train.steps=60 --set train.batch=4 --set model.block={"norm":"rms_norm","attention":{"heads":2,"rope":true},"mlp":{"gated":true,"hidden":64}}"#;

/// A folder with a trained Llama in `run`, and with other text of its kind in `test.txt`.
fn trained(more: &str) -> Scratch {
    let scratch = Scratch::new();
    let words = Vec::from_iter(TEXT.split_whitespace());
    let text = |seed| {
        Vec::from_iter((0..900).map(|at| words[mila::Random::new(seed).below(at, 18) as usize])).join(" ")
    };
    scratch.write("text.txt", text(1));
    scratch.write("test.txt", text(2));
    succeed(&scratch, &format!("train tiny.json {LLAMA} {more} --out run"));
    scratch
}

fn kl_of(scratch: &Scratch, model: &str) -> f64 {
    number(&object(scratch, &format!("eval {model} --data test.txt --against run"))["kl"])
}

#[test]
fn it_halves_the_kl_of_plain_rounding_in_both_formats() {
    let scratch = trained("");
    for (out, data) in [("sampled", ""), ("given", "--data text.txt"), ("small.gguf", "")] {
        let made = object(&scratch, &format!("quantize run --weights int4 --tokens 2048 --out {out} {data}"));
        let plain = format!("plain-{out}");
        let format = if out.ends_with("gguf") { "gguf" } else { "mila" };
        let plain_bytes = object(
            &scratch,
            &format!("export run --format {format} --weights int4 --out {plain}"),
        )["weight_bytes"]
            .take();
        let [ours, plain] = [out, &plain].map(|model| kl_of(&scratch, model));
        assert!(
            ours < 0.5 * plain && number(&made["kl"]) < number(&made["plain_kl"]),
            "{out}: {ours}, {plain}, {made}"
        );
        assert!((1.0..=1.02).contains(&(number(&made["weight_bytes"]) / number(&plain_bytes))), "{made}");
    }
    assert_eq!(
        object(&scratch, "inspect sampled")["weight_bytes"],
        object(&scratch, "inspect given")["weight_bytes"]
    );
    succeed(&scratch, "quantize run --tokens 2048 --out again --threads 3");
    assert!(scratch.read("again/model.safetensors") == scratch.read("sampled/model.safetensors"));
}

#[test]
fn the_reported_kl_is_that_of_the_file_on_text_that_was_held_out() {
    let scratch = trained("");
    // Two batches of 16 windows, of which the second is held out.
    let text = String::from_utf8(scratch.read("text.txt")).unwrap();
    scratch.write("both.txt", &text[..1025]);
    scratch.write("test.txt", &text[512..1025]);
    for out in ["small", "small.gguf"] {
        let made = object(
            &scratch,
            &format!("quantize run --tokens 512 --data both.txt --distill-epochs 2 --out {out}"),
        );
        assert_eq!(made["tokens"], 512);
        assert_close(
            &[number(&made["kl"])],
            &[number(
                &object(&scratch, &format!("eval {out} --data test.txt --against run --sequence 32"))["kl"],
            )],
            1e-3,
            out,
        );
    }
}

#[test]
fn distilling_goes_on_to_lower_the_kl() {
    let scratch = trained("");
    let [rounded, distilled] = [0, 6].map(|epochs| {
        succeed(
            &scratch,
            &format!(
                "quantize run --weights int2 --tokens 4096 --distill-epochs {epochs} --out after-{epochs}"
            ),
        );
        kl_of(&scratch, &format!("after-{epochs}"))
    });
    assert!(distilled < 0.9 * rounded, "{distilled}, and {rounded} before");
}

#[test]
fn the_spare_bytes_go_to_the_matrix_that_matters_most() {
    // Barely trained, so that every block has a part.
    let scratch = trained(
        "--set model.layers=3 --set model.block.mlp.hidden=160 --set model.init.std=0.2 --set train.steps=1",
    );
    let name = |block| format!("blocks.{block}.attention.out.weight");
    for block in 0..3 {
        // The spare bytes fit only matrices of this shape. Those of the other blocks shrink, and so do their errors.
        let model = LanguageModel::open(scratch.path("run"), &common::cpu()).unwrap();
        for other in (0..3).filter(|&other| other != block) {
            let weight = model.model().get_parameter(&name(other)).unwrap();
            let values = weight.to_tensor().unwrap().to_vec::<f32>().unwrap();
            let values = Vec::from_iter(values.iter().map(|value| 0.05 * value));
            weight.bind(mila::Tensor::from_slice(&values, [32, 32], &common::cpu()).unwrap()).unwrap();
        }
        model.save(scratch.path(&format!("only-{block}"))).unwrap();
        let made = object(&scratch, &format!("quantize only-{block} --tokens 1024 --out small-{block}"));
        assert_eq!(made["eight_bit"][0], name(block));
        let small = LanguageModel::open(scratch.path(&format!("small-{block}")), &common::cpu()).unwrap();
        let mut wide = small.model().named_parameters(Depth::All);
        wide.retain(|(name, own)| name.starts_with("blocks") && own.storage() == Some(mila::Format::INT8));
        assert_eq!(wide.len(), made["eight_bit"].as_array().unwrap().len());
    }
}

#[test]
fn dropout_takes_no_part() {
    let scratch = trained("--set model.dropout=0.3");
    let model = LanguageModel::open(scratch.path("run"), &common::cpu()).unwrap();
    model.save(scratch.path("with")).unwrap();
    model.save(scratch.path("without")).unwrap();
    let config = String::from_utf8(scratch.read("with/config.json")).unwrap();
    assert!(config.contains(r#""dropout": 0.3"#));
    scratch.write("without/config.json", config.replace(r#""dropout": 0.3"#, r#""dropout": 0.0"#));
    let [with, without] = ["with", "without"].map(|name| {
        let line = format!("quantize {name} --tokens 1024 --distill-epochs 1 --out small-{name}");
        number(&object(&scratch, &line)["kl"])
    });
    assert_close(&[with], &[without], 1e-4, "KL");
}

#[test]
fn every_family_is_calibrated() {
    let scratch = Scratch::new();
    for family in
        std::fs::read_dir(root().join("tests/fixtures/hf")).unwrap().map(|entry| entry.unwrap().path())
    {
        if family.is_dir() {
            let mut options = mila::QuantizeOptions::default();
            options.tokens = 1024;
            options.distill_epochs = 1;
            let out = scratch.path("").join(family.file_name().unwrap());
            let made = LanguageModel::open(&family, &common::cpu())
                .unwrap()
                .quantize(&out, &options, |_| {})
                .unwrap();
            assert!(made.kl < made.plain_kl, "{family:?}: {made:?}");
            LanguageModel::open(out, &common::cpu()).unwrap();
        }
    }
}

#[test]
fn experts_are_calibrated_too() {
    let scratch = trained(r#"--set model.block.mlp={"type":"moe","experts":4,"hidden":32}"#);
    succeed(&scratch, "quantize run --tokens 4096 --out small");
    // With attention in floats on both sides, only the experts' rounding is left.
    let [ours, plain] = [("small", None), ("run", Some(mila::Format::INT4))].map(|(name, weights)| {
        let mut options = mila::OpenOptions::default();
        options.weights = weights;
        let rounded = LanguageModel::open_with(scratch.path(name), &options, &common::cpu()).unwrap();
        let mixed = LanguageModel::open(scratch.path("run"), &common::cpu()).unwrap();
        for (name, own) in
            rounded.model().named_parameters(Depth::All).iter().filter(|own| own.0.contains("experts.down"))
        {
            mixed.model().get_parameter(name).unwrap().bind(own.to_tensor().unwrap()).unwrap();
        }
        mixed.save(scratch.path(&format!("mixed-{name}"))).unwrap();
        kl_of(&scratch, &format!("mixed-{name}"))
    });
    assert!(ours < 0.6 * plain, "{ours}, and plainly {plain}");
}

#[test]
fn a_tuning_survives_even_over_four_bits() {
    let scratch = INSTRUCT.scratch();
    scratch.write("tickets.csv", tickets().read("tickets.csv"));
    let columns = r#"--set data.columns={"user":"body","assistant":"queue"}"#;
    let settings =
        "--set model.quantization.weight_storage=int4 --set train.epochs=12 --set train.optimizer.lr=0.01";
    succeed(&scratch, &format!("{TUNE} {columns} {settings} --data tickets.csv --out run"));
    assert_says(&fail(&scratch, "export run --format mila --weights int4 --out undone"), "mila quantize");
    succeed(&scratch, "quantize run --data tickets.csv --tokens 2048 --out small");
    for model in ["run", "small"] {
        assert_eq!(
            object(&scratch, &format!("eval {model} --data tickets.csv --generate"))["accuracy"],
            1.0,
            "{model}"
        );
    }
}

#[test]
fn what_cannot_be_written_is_refused_before_the_work() {
    let scratch = Scratch::new();
    scratch.train("run", &["model.block.attention=gated_delta_net", "model.width=32"]).unwrap();
    scratch.write("taken.gguf", "mine");
    scratch.write("quiz.jsonl", lines([json!({"prompt": "a", "choices": ["b", "c"], "answer": 0})]));
    for (flags, expected) in [
        ("--out run", "choose another `--out`"),
        ("--out taken.gguf", "exists"),
        ("--out text.txt/small", "text.txt"),
        ("--out small.gguf", "llama.cpp"),
        ("--out small --weights bf16", "mila export"),
        ("--out small --weights int12", "2 to 8 bits"),
        ("--out small --data quiz.jsonl", "multiple-choice"),
        ("--out small --data nowhere.txt", "nowhere.txt"),
    ] {
        // The work would take hours.
        assert_says(&fail(&scratch, &format!("quantize run --tokens 10000000 {flags}")), expected);
    }
    assert!(!scratch.path("small").exists() && scratch.read("taken.gguf") == b"mine");
}

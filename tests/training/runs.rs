//! A run from its first step to its folder.

use std::f64::consts::PI;

use mila::nn::Depth;
use mila::prelude::*;
use mila::{Config, LanguageModel, Sampling};
use serde_json::{Value, json};

use crate::common::runs::{Scratch, TEXT, id_file};
use crate::common::*;

fn column(lines: &[Value], key: &str) -> Vec<f64> {
    lines.iter().filter_map(|line| line[key].as_f64()).collect()
}

#[test]
fn a_model_learns_its_text_by_heart() {
    let scratch = Scratch::new();
    scratch.write("text.txt", TEXT.repeat(9));
    let changes =
        ["model.width=32", "train.steps=250", "train.batch=6", "train.sequence=32", "train.eval_every=0"];
    let trained = scratch.train("run", &[&changes[..], &["train.optimizer.lr=0.01"]].concat()).unwrap();
    // At first every character is about as likely as any other.
    assert_close(&column(&scratch.metrics("run"), "loss")[..1], &[24f64.ln()], 0.02, "the first loss");
    assert!(trained.val_loss.unwrap() < 0.25, "{:?}", trained.val_loss);
    let mut opened = LanguageModel::open(scratch.path("run"), &cpu()).unwrap();
    assert_eq!(opened.complete("the dog d", &Sampling::greedy(14)).unwrap(), "ug in the fog.");
}

#[test]
fn the_folder_holds_the_model_its_log_and_the_latest_and_best_checkpoints() {
    let scratch = Scratch::new();
    let trained = scratch.train("run", &["train.checkpoint_every=3", "train.keep_checkpoints=2"]).unwrap();
    let model = ["config.json", "model.safetensors", "tokenizer.json"];
    assert_eq!(
        scratch.list("run"),
        ["checkpoints", model[0], "metrics.jsonl", model[1], "report.html", "samples.jsonl", model[2]]
    );
    assert_eq!(scratch.list("run/checkpoints"), ["step-00000004", "step-00000009", "step-00000010"]);
    assert_eq!(trained.best, Some(scratch.path("run/checkpoints/step-00000004")));
    for name in model {
        assert!(
            scratch.read(&format!("run/{name}"))
                == scratch.read(&format!("run/checkpoints/step-00000010/{name}"))
        );
    }
    let config: Value = serde_json::from_slice(&scratch.read("run/config.json")).unwrap();
    assert_eq!(
        [&config["format_version"], &config["model"]["vocab"], &config["model"]["context"]],
        [1, 24, 8]
    );

    let lines = scratch.metrics("run");
    assert_eq!(column(&lines, "step"), Vec::from_iter((1..=10).map(f64::from)));
    assert!(
        ["loss", "lr", "grad_norm"].iter().all(|key| column(&lines, key)
            .iter()
            .filter(|&&x| x > 0.0)
            .count()
            == 10)
    );
    assert!(column(&lines, "elapsed_s").is_sorted());
    let validated: Vec<_> =
        lines.iter().filter(|line| !line["val_loss"].is_null()).map(|line| &line["step"]).collect();
    assert_eq!(validated, [4, 8, 10]);
    assert_eq!(
        (lines[9]["val_loss"].as_f64(), lines[9]["elapsed_s"].as_f64()),
        (trained.val_loss, Some(trained.elapsed_s))
    );
}

#[test]
fn the_rate_follows_its_schedule() {
    // At a peak of 0.02, over 10 steps.
    type Rate = fn(f64) -> f64;
    let table: [(Value, Rate); 5] = [
        (json!({"type": "constant"}), |_| 0.02),
        (json!({"type": "constant", "warmup": 40}), |t| 0.02 * t / 40.0),
        (json!({"type": "linear", "warmup": 2, "final_lr": 0.004}), |t| (0.01 * t).min(0.024 - 0.002 * t)),
        (json!({"type": "cosine", "warmup": 1}), |t| 0.011 + 0.009 * (PI * (t - 1.0) / 9.0).cos()),
        (json!({"type": "flat_then_decay", "decay": 0.4, "final_lr": 0}), |t| (0.005 * (10.0 - t)).min(0.02)),
    ];
    for (schedule, rate) in table {
        let scratch = Scratch::new();
        scratch.train("run", &[&format!("train.schedule={schedule}")]).unwrap();
        let expected: Vec<f64> = (1..=10).map(|step| rate(step.into())).collect();
        assert_close(&column(&scratch.metrics("run"), "lr"), &expected, 1e-12, &schedule.to_string());
    }
}

#[test]
fn a_step_of_sgd_is_as_long_as_the_rate_times_the_clipped_norm() {
    let scratch = Scratch::new();
    let weights = |out: &str, changes: &[&str]| -> Vec<f64> {
        let plain =
            [r#"train.optimizer={"type": "sgd", "lr": 2}"#, "train.schedule.warmup=4", "train.steps=1"];
        let trained = scratch.train(out, &[&plain, changes].concat()).unwrap();
        let parameters = trained.model.model().named_parameters(Depth::All);
        parameters
            .iter()
            .flat_map(|(_, parameter)| parameter.to_tensor().unwrap().to_vec::<f64>().unwrap())
            .collect()
    };
    let start = weights("start", &["train.steps=0"]);
    let length = |end: Vec<f64>| start.iter().zip(end).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt();
    let lengths =
        [length(weights("free", &["train.clip=0"])), length(weights("clipped", &["train.clip=0.3"]))];
    let norm = column(&scratch.metrics("clipped"), "grad_norm")[0];
    assert_close(&lengths, &[0.5 * norm, 0.5 * 0.3], 1e-5, "the step");
}

const SPARSE: [&str; 2] =
    ["model.dropout=0.1", r#"model.overrides=[{"layers": [1], "mlp": {"type": "moe", "hidden": 9}}]"#];

#[test]
fn accumulating_micro_batches_gives_the_run_of_the_joint_batch() {
    let scratch = Scratch::new();
    for (out, batch, accumulate) in
        [("joint", "train.batch=6", "train.accumulate=1"), ("split", "train.batch=2", "train.accumulate=3")]
    {
        scratch
            .train(out, &[&SPARSE[..], &[batch, accumulate, "train.optimizer.type=sgd"]].concat())
            .unwrap();
    }
    for key in ["loss", "grad_norm", "balance_loss", "z_loss", "val_loss"] {
        let [joint, split] = ["joint", "split"].map(|run| column(&scratch.metrics(run), key));
        assert!(!joint.is_empty());
        assert_close(&split, &joint, 1e-5, key);
    }
}

#[test]
fn the_seed_alone_decides_a_run() {
    let scratch = Scratch::new();
    scratch.write("text.txt", TEXT.repeat(20));
    let changes =
        [&SPARSE[..], &["model.width=70", "train.batch=3", "train.sequence=67", "tokenizer=bpe"]].concat();
    for count in [1, 2, 3, 7] {
        let out = count.to_string();
        mila::train(&scratch.config(&changes), &scratch.options(&out), &threads(count), |_| {}).unwrap();
        scratch.assert_same_run(&out, "1");
    }
    scratch.train("reseeded", &[&changes[..], &["train.seed=2"]].concat()).unwrap();
    assert_ne!(scratch.metrics("reseeded")[0]["loss"], scratch.metrics("1")[0]["loss"]);
}

#[test]
fn every_recipe_learns_at_a_small_size_with_no_dead_expert() {
    for (path, recipe) in recipes() {
        let scratch = Scratch::new();
        let mut model = small(&recipe, 16);
        scratch.write("text.txt", TEXT.repeat(20));
        model["vocab"] = 0.into();
        let model = format!("model={model}");
        let data = format!("data.train={}", json!(scratch.path("text.txt")));
        let changes = [
            "train.steps=40",
            "train.batch=4",
            "train.sequence=16",
            "train.accumulate=1",
            "train.schedule=constant",
            "train.optimizer.lr=0.005",
        ];
        let config = Config::load(&path, &[&changes[..], &[&model, &data]].concat()).unwrap();
        mila::train(&config, &scratch.options("run"), &cpu(), |_| {}).unwrap();
        let lines = scratch.metrics("run");
        let losses = column(&lines, "loss");
        assert!(losses[39] < losses[0] - 0.3, "{path:?}: {losses:?}");

        let loads = |line: &Value| {
            serde_json::from_value::<Vec<Vec<f64>>>(line["expert_load"].clone()).unwrap_or_default()
        };
        let sparse = recipe.model.block.mlp.as_ref().unwrap().kind() == "moe";
        assert_eq!(loads(&lines[0]).len(), if sparse { 2 } else { 0 });
        for (layer, last) in loads(&lines[39]).iter().enumerate() {
            assert_close(&[last.iter().sum()], &[1.0], 1e-6, "the shares");
            let used = |expert: usize| lines[30..].iter().any(|line| loads(line)[layer][expert] > 0.0);
            // The speed workload has nearly as many experts as this text has characters.
            assert!(path.ends_with("bench/moe.json") || (0..last.len()).all(used), "{path:?}: {last:?}");
        }
    }
}

#[test]
fn a_sequence_needs_one_token_more() {
    let scratch = Scratch::new();
    scratch.write("text.txt", "12345678");
    assert_refused(
        scratch.train("run", &["data.validation=0"]),
        "has 8 tokens, and a sequence of 8 needs at least 9",
    );
    scratch.write("text.txt", "123456789");
    let trained = scratch.train("run", &["data.validation=0"]).unwrap();
    assert_eq!((trained.steps, trained.val_loss), (10, None));
}

#[test]
fn ids_train_without_a_tokenizer() {
    let scratch = Scratch::new();
    scratch.write("ids.bin", id_file((0..90).map(|i| [7, 300, 2][i % 3])));
    let data = format!("data.train={}", json!(scratch.path("ids.bin")));
    assert_refused(scratch.train("run", &[&data, "model.vocab=300"]), "the data needs 301 ids");
    scratch
        .train(
            "run",
            &[
                &data,
                "model.head.tied=false",
                "train.steps=200",
                "train.optimizer.lr=0.01",
                "train.eval_every=0",
            ],
        )
        .unwrap();
    let mut model = LanguageModel::open(scratch.path("run"), &cpu()).unwrap();
    let completion =
        model.generate(&[vec![300]], &Sampling::greedy(4), |_, _| Ok(())).unwrap().completions.remove(0);
    assert_eq!((completion.ids, completion.text), (vec![2, 7, 300, 2], String::new()));
    assert_refused(model.encode("a"), "no tokenizer");
}

#[test]
fn fine_tuning_starts_from_the_given_model() {
    let scratch = Scratch::new();
    scratch.train("base", &["tokenizer=bpe"]).unwrap();
    let mut options = scratch.options("tuned");
    options.init = Some(scratch.path("base"));
    let config = scratch.config(&["model={}", "train.seed=5", "train.optimizer.lr=0", "train.sequence=4"]);
    mila::train(&config, &options, &cpu(), |_| {}).unwrap();
    for name in ["model.safetensors", "tokenizer.json"] {
        assert!(scratch.read(&format!("tuned/{name}")) == scratch.read(&format!("base/{name}")), "{name}");
    }
}

#[test]
fn a_run_that_cannot_work_is_refused_before_its_folder_is_made() {
    let scratch = Scratch::new();
    let table: [(&[&str], &str); 8] = [
        (&["data.train=[]"], "pass --data PATH"),
        (&["model.head.soft_cap=0"], "`head.soft_cap` must be from 1e-6 to 1e6, or null for none"),
        (&["model.context=7"], "a sequence of 8 is longer than the model's context of 7"),
        (&["model.vocab=23"], "the data needs 24 ids"),
        (&["model.width=13"], "`heads` (2) does not divide the width (13)"),
        (&["model.block.mlp={\"type\": \"linear\", \"outputs\": 5}"], "`mlp` must keep the shape"),
        (&["model.embedding=mlp"], "no [vocab, width] table"),
        (&["train.optimizer.groups=[{\"match\": \"norm.wieght\"}]"], "did you mean `norm.weight`?"),
    ];
    for (changes, cause) in table {
        assert_refused(scratch.train("run", changes), cause);
        assert!(!scratch.path("run").exists(), "{changes:?}");
    }
}

#[test]
fn a_config_that_could_not_be_read_back_is_refused() {
    let scratch = Scratch::new();
    let mut config = scratch.config(&[]);
    config.report.temperature = -1.0;
    assert_refused(mila::train(&config, &scratch.options("run"), &cpu(), |_| {}), "`report.temperature`");
}

#[test]
fn a_diverging_run_stops_and_keeps_its_checkpoints() {
    let scratch = Scratch::new();
    let changes =
        [r#"train.optimizer={"type": "sgd", "lr": 1e30}"#, "train.clip=0", "train.checkpoint_every=1"];
    assert_refused(scratch.train("run", &changes), "lower `train.optimizer.lr`");
    let latest = LanguageModel::open(scratch.path("run"), &cpu()).unwrap();
    for (name, parameter) in latest.model().named_parameters(Depth::All) {
        assert!(
            parameter.to_tensor().unwrap().to_vec::<f32>().unwrap().iter().all(|value| value.is_finite()),
            "{name}"
        );
    }
}

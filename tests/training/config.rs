//! Reading configs.

use mila::nn::{Build, Model, ModelConfig};
use mila::prelude::*;
use mila::{Config, DataSource, Random};
use serde_json::{Value, json};

use crate::common::runs::Scratch;
use crate::common::*;

#[test]
fn an_unknown_name_gives_its_path_and_the_nearest() {
    let table = [
        (json!({"trian": {}}), "trian", "train"),
        (json!({"train": {"lr": 1}}), "train.lr", "train.optimizer.lr"),
        (json!({"learning_rate": 1}), "learning_rate", "train.optimizer.lr"),
        (json!({"train": {"epsilon": 1}}), "train.epsilon", "train.optimizer.epsilon"),
        (json!({"train": {"optimizer": {"warmup": 1}}}), "train.optimizer.warmup", "train.schedule.warmup"),
        (json!({"optimizer": {"lr": 1}}), "optimizer", "train.optimizer"),
        (json!({"model": {"heads": 1}}), "model.heads", "model.block.attention.heads"),
        (json!({"model": {"rank": 1}}), "model.rank", "model.lora.rank"),
        (json!({"train": {"step": 1}}), "train.step", "steps"),
        (json!({"train": {"optimizer": {"beta": 1}}}), "train.optimizer.beta", "betas"),
        (json!({"train": {"optimizer": "adam"}}), "train.optimizer.type", "adamw"),
        (json!({"train": {"schedule": {"warm_up": 1}}}), "train.schedule.warm_up", "warmup"),
        (json!({"train": {"schedule": "cos"}}), "train.schedule.type", "cosine"),
        (json!({"tokenizer": "CHAR"}), "tokenizer.type", "char"),
        (json!({"data": {"validaton": 0}}), "data.validaton", "validation"),
        (json!({"tokenizer": {"type": "bpe", "vocab_size": 300}}), "tokenizer.vocab_size", "vocab"),
        (json!({"model": {"n_layers": 1}}), "model.n_layers", "layers"),
        (json!({"model": {"block": {"norm": "rmsnorm"}}}), "model.block.norm.type", "rms_norm"),
        (json!({"model": {"block": {"mlp": {"activation": "sliu"}}}}), "model.block.mlp.activation", "silu"),
        (
            json!({"model": {"block": {"attention": {"rope": {"teta": 1}}}}}),
            "model.block.attention.rope.teta",
            "theta",
        ),
        (
            json!({"model": {"overrides": [{"layers": [], "mlp": {"type": "moe", "topk": 1}}]}}),
            "model.overrides[0].mlp.topk",
            "top_k",
        ),
        (
            json!({"model": {"overrides": [{"layers": {"evry": 2}}]}}),
            "model.overrides[0].layers.evry",
            "every",
        ),
    ];
    for (config, path, nearest) in table {
        let error = format!("{:#}", Config::from_json(&config.to_string()).unwrap_err());
        assert!(
            error.starts_with(&format!("`{path}`: unknown")) && error.contains(&format!("mean `{nearest}`?")),
            "{error}"
        );
    }
}

#[test]
fn a_config_may_name_its_schema_and_has_limits() {
    assert_eq!(Config::from_json(r#"{"$schema": "config.schema.json"}"#).unwrap(), Config::default());
    assert_refused(Config::from_json(&"[".repeat(128)), "127 deep at most");
    let scratch = Scratch::new();
    scratch.write("large.json", format!("{{}}{}", " ".repeat(16 << 20)));
    assert_refused(
        Config::load(scratch.path("large.json"), &[]),
        "large.json: it is over the limit of 16 MiB",
    );
    scratch.write("large.safetensors", 100_000_001u64.to_le_bytes());
    assert_refused(mila::read_safetensors(scratch.path("large.safetensors"), &cpu()), "limit of 100 MB");
}

#[test]
fn other_mistakes_are_named() {
    let table = [
        ("", "not valid JSON"),
        (r#"{"tokenizer": {"type": "bpe", "vocab": 256}}"#, "at least 257"),
        ("[]", "a config is a JSON object"),
        (
            r#"{"train": {"steps": 1,}}"#,
            "line 1 column 23; JSON takes straight double quotes, and no comments or trailing",
        ),
        (r#"{"train": {"steps": 1, "steps": 2}}"#, "the key `steps` is given twice"),
        (
            r#"{"train": {"steps": -1}}"#,
            "`train.steps`: invalid value: integer `-1`, expected a whole number",
        ),
        (r#"{"train": {"optimizer": {"lr": "fast"}}}"#, "`train.optimizer.lr`: invalid type"),
        (r#"{"train": {"optimizer": {"betas": [0.9, 1]}}}"#, "`betas` must be at least 0 and below 1, got 1"),
        (
            r#"{"train": {"optimizer": {"type": "muon", "iterations": 0}}}"#,
            "`iterations` must be from 1 to 99",
        ),
        (
            r#"{"train": {"optimizer": {"type": "muon", "momentum": 1}}}"#,
            "`momentum` must be at least 0 and below 1",
        ),
        (r#"{"train": {"optimizer": {"type": "muon", "adamw_lr": -1}}}"#, "`adamw_lr` must be 0 or more"),
        (r#"{"train": {"steps": 2.5}}"#, "floating point `2.5`, expected a whole number"),
        (r#"{"train": {"batch": 0}}"#, "`train.batch` must be from 1"),
        (r#"{"train": {"schedule": {"decay": 2}}}"#, "`decay` must be from 0 to 1"),
        (r#"{"model": {"overrides": [{"layers": [4]}]}}"#, "there is no layer 4"),
        (
            r#"{"model": {"overrides": [{"layers": {"every": 0}}]}}"#,
            "`model.overrides[0].layers.every` must be from 1",
        ),
        (r#"{"model": {"block": {"width": 64}}}"#, "set `model.width`"),
        (r#"{"model": {"overrides": [{"layers": [1], "width": 64}]}}"#, "set `model.width`"),
        (r#"{"format_version": 2, "novelty": 1}"#, "format version 2, and this mila reads up to 1"),
    ];
    for (text, cause) in table {
        assert_refused(Config::from_json(text), cause);
    }
}

#[test]
fn overrides_change_their_layers_in_order() {
    let config = json!({
        "layers": 5, "block": {"mlp": {"hidden": 7}},
        "overrides": [
            {"layers": {"every": 2}, "mlp": {"type": "moe", "experts": 3}},
            {"layers": {"every": 3, "from": 0}, "mlp": {"gated": true, "hidden": 9}},
            {"layers": [4], "mlp": null}
        ]
    });
    let blocks = json!(ModelConfig::from_json(&config.to_string()).unwrap().blocks().unwrap());
    let of = |key| Value::from_iter((0..5).map(|layer| blocks[layer]["mlp"][key].clone()));
    assert_eq!(of("type"), json!(["mlp", "moe", "mlp", "moe", null]));
    assert_eq!(of("hidden"), json!([9, null, 7, 9, null]));
    assert_eq!(of("experts"), json!([null, 3, null, 3, null]));
}

#[test]
fn a_change_sets_one_key() {
    let table = [
        ("train.steps=7", "/train/steps", json!(7)),
        ("train.steps=1e4", "/train/steps", json!(10_000)),
        ("model.block.attention.heads=12.0", "/model/block/attention/heads", json!(12)),
        ("description=a=b c", "/description", json!("a=b c")),
        ("train.optimizer.betas.1=0.5", "/train/optimizer/betas", json!([0.9, 0.5])),
        (
            "model.block.attention.rope.theta=99",
            "/model/block/attention/rope",
            json!({"theta": 99.0, "scaling": null}),
        ),
        ("tokenizer=byte", "/tokenizer", json!({"type": "byte"})),
        // The keys that both types have are kept.
        ("train.optimizer.type=sgd", "/train/optimizer/lr", json!(0.002)),
        ("model.block.mlp.type=moe", "/model/block/mlp/hidden", json!(512)),
    ];
    for (change, pointer, expected) in table {
        assert_eq!(
            json!(Config::load("llama-small", &[change]).unwrap()).pointer(pointer),
            Some(&expected),
            "{change}"
        );
    }
    let refusals: [(&[&str], &str); 5] = [
        (&["train.steps"], "is not KEY=VALUE"),
        (&["train.stpes=1"], "did you mean `steps`?"),
        (&["train.optimizer={lr: 1}"], "mind the shell's quotes"),
        (&["train.optimizer.betas.2=0.5"], "the list has 2 entries"),
        (&["train.optimizer.type=sgd", "train.optimizer.epsilon=1"], "unknown key `epsilon`"),
    ];
    for (changes, cause) in refusals {
        assert_refused(Config::load("llama-small", changes), cause);
    }
}

#[test]
fn paths_count_from_the_file_and_changed_ones_from_here() {
    let scratch = Scratch::new();
    let here = std::env::current_dir().unwrap();
    assert_eq!(scratch.config(&[]).data.train, [DataSource::Path(scratch.path("text.txt"))]);
    assert_eq!(scratch.config(&["data.train=a.txt"]).data.train, [DataSource::Path(here.join("a.txt"))]);

    // A change to one entry of a list leaves the others where they were.
    scratch.write("tiny.json", r#"{"data": {"train": ["a.txt", "b.txt"]}}"#);
    let expected = [scratch.path("a.txt"), here.join("c.txt")].map(DataSource::Path);
    assert_eq!(scratch.config(&["data.train.1=c.txt"]).data.train, expected);
}

#[test]
fn every_file_in_configs_is_a_built_in_recipe() {
    for (path, recipe) in all_recipes() {
        let name = path.strip_prefix(root().join("configs")).unwrap().with_extension("");
        assert_eq!(Config::load(name.to_string_lossy().replace('\\', "/"), &[]).unwrap(), recipe);
    }
}

/// The pointer to every value within `value`.
fn pointers(value: &Value, at: &str) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(object) => object.iter().map(|(key, child)| (format!("{at}/{key}"), child)).collect(),
        Value::Array(list) => {
            list.iter().enumerate().map(|(index, child)| (format!("{at}/{index}"), child)).collect()
        }
        _ => Vec::new(),
    };
    children.into_iter().flat_map(|(at, child)| pointers(child, &at).into_iter().chain([at])).collect()
}

#[test]
fn a_mangled_config_is_refused_or_round_trips_and_plans() {
    let oddities = json!([
        null, true, false, 0, 1, 2, 3, 64, -1, 0.5, 1e300, 16_777_216, u64::MAX, "", "moe", "lpe", "linear", "sgd", "`: `",
        [], [0], {}, {"type": "attention", "rope": true}, {"type": 1}, [{"layers": {"every": 2}, "mlp": "moe"}]
    ]);
    let device = cpu();
    let oddities = oddities.as_array().unwrap();
    let mut outcomes = [0; 3];
    let resolved = Vec::from_iter(all_recipes().into_iter().map(|(_, recipe)| json!(recipe)));
    for random in (0..3000).map(Random::new) {
        let pick = |index, count: usize| random.below(index, count as u64) as usize;
        let mut given = resolved[pick(0, resolved.len())].clone();
        given["model"]["vocab"] = 50.into();
        given["model"]["layers"] = 2.into();
        for change in 1..=1 + pick(9, 2) as u64 {
            let places = pointers(&given, "");
            *given.pointer_mut(&places[pick(change, places.len())]).unwrap() =
                oddities[pick(change + 4, oddities.len())].clone();
        }
        let Ok(config) = Config::from_json(&given.to_string()) else {
            outcomes[0] += 1;
            continue;
        };
        assert_eq!(Config::from_json(&json!(config).to_string()).unwrap(), config, "{given}");
        let shape = [config.train.batch, config.train.sequence];
        let plan = Model::declare(config.model.clone(), &device)
            .and_then(|mut model| model.estimate(Build::training(shape)));
        outcomes[1 + usize::from(plan.is_ok())] += 1;
        assert!(
            plan.is_err() || plan.is_ok_and(|plan| *plan.output == [shape[0], shape[1], config.model.vocab]),
            "{given}"
        );
    }
    assert!(outcomes.iter().all(|&count| count > 50), "{outcomes:?}");
}

#[test]
fn a_change_reaches_into_a_list_that_the_file_leaves_out() {
    let scratch = Scratch::new();
    let config = json!(scratch.config(&["train.optimizer.betas.1=0.5"]));
    let default = json!(scratch.config(&[]))["train"]["optimizer"]["betas"][0].clone();
    assert_eq!(config["train"]["optimizer"]["betas"], json!([default, 0.5]));
    assert_refused(
        Config::load(scratch.path("tiny.json"), &["train.optimizer.betas.2=0.5"]),
        "has 2 entries",
    );
}

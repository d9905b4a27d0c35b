//! DPO: against TRL's recorded steps, and as a run that stops and carries on.

use mila::{Config, read_safetensors};

use crate::base::{Base, INSTRUCT};
use crate::common::runs::copy_folder;
use crate::common::{assert_close, ranks, root};
use crate::*;

#[test]
fn the_loss_the_metrics_and_the_gradients_are_those_of_trl() {
    let scratch = Scratch::new();
    copy_folder(&root().join("tests/fixtures/dpo"), &scratch.path(""));
    let read = |name: &str| read_safetensors(scratch.path(name), &common::cpu()).unwrap();
    let before = read("model/model.safetensors");
    for case in ["strings", "messages"] {
        let recorded = read_json(&scratch, &format!("{case}.json"));
        scratch.write("pairs.json", recorded["pairs"].to_string());
        // One step at a rate of 1 moves each weight by minus its gradient.
        for (key, steps, rate, batch, sign) in [("grad", 1, 1.0, 3, -1.0), ("moved", 3, 0.02, 1, 1.0)] {
            let config = json!({"data": {"train": "pairs.json", "validation": 0}, "train": {
                "objective": {"type": "dpo", "beta": 0.3}, "steps": steps, "batch": batch, "accumulate": 3 / batch,
                "sequence": "auto", "clip": 0, "optimizer": {"type": "sgd", "lr": rate}, "schedule": {"type": "constant", "warmup": 0}}});
            scratch.write("dpo.json", config.to_string());
            let run = format!("{case}-{key}");
            succeed(&scratch, &format!("train dpo.json --init model --out {run}"));
            for (line, theirs) in scratch.metrics(&run).iter().zip(recorded["steps"].as_array().unwrap()) {
                for (name, value) in theirs.as_object().unwrap() {
                    assert!(
                        (number(&line[name]) - number(value)).abs() < 1e-4,
                        "{run}: {name} is not {value} in {line}"
                    );
                }
            }
            succeed(&scratch, &format!("export {run} --out {run}-hf"));
            let after = read(&format!("{run}-hf/model.safetensors"));
            let theirs = read(&format!("{case}.safetensors"));
            for name in before.names() {
                let [from, to] = [&before, &after].map(|own| own.get(name).unwrap().to_vec::<f64>().unwrap());
                let ours = Vec::from_iter(from.iter().zip(to).map(|(from, to)| sign * (to - from)));
                let theirs = theirs.get(&format!("{key}.{name}")).unwrap().to_vec::<f64>().unwrap();
                assert_close(&ours, &theirs, 1e-4, &format!("{run}: {name}"));
            }
        }
    }
}

/// Pairs that prefer answers of early letters, and a config for them, with a context that takes several rows a batch.
fn preferences() -> Scratch {
    let scratch = Base { context: 32, ..INSTRUCT }.scratch();
    let pair = |index| json!({"prompt": word(index, 6), "chosen": word(index + 100, 5), "rejected": word(index + 200, 5).to_uppercase()});
    scratch.write("pairs.jsonl", lines((0..47).map(pair)));
    let config = json!({"model": {"lora": {"rank": 4, "dropout": 0.5}}, "data": {"train": "pairs.jsonl", "validation": 0.2},
        "train": {"objective": "dpo", "steps": 14, "batch": 3, "accumulate": 2, "sequence": "auto", "eval_every": 4,
            "eval_tokens": 50, "checkpoint_every": 3, "optimizer": {"lr": 0.01}}, "report": {"sample_tokens": 0}});
    scratch.write("dpo.json", config.to_string());
    scratch
}

#[test]
fn it_learns_and_resumes_to_the_same_bits_without_its_reference() {
    let scratch = preferences();
    for (name, change) in [("lora", "train.seed=1"), ("full", "model.lora=null")] {
        copy_folder(&scratch.path("base"), &scratch.path("start"));
        let train = format!("train dpo.json --init start --set {change}");
        succeed(&scratch, &format!("{train} --out {name} --threads 3"));
        let log = scratch.metrics(name);
        assert_eq!([&log[0]["loss"], &log[0]["rewards/margins"]].map(number), [2f64.ln(), 0.0]);
        assert!(
            number(&log[13]["val_rewards/accuracies"]) > 0.8 && number(&log[13]["val_loss"]) < 0.6,
            "{}",
            log[13]
        );

        let stopped = format!("{name}-stopped");
        succeed(&scratch, &format!("{train} --out {stopped} --stop-after 2"));
        std::fs::remove_dir_all(scratch.path("start")).unwrap();
        succeed(&scratch, &format!("{train} --out {stopped} --resume --stop-after 8"));
        succeed(&scratch, &format!("train {stopped}/config.json --out {stopped} --resume --threads 1"));
        scratch.assert_same_run(&stopped, name);
    }
}

#[test]
fn a_run_that_is_given_more_steps_goes_back_to_its_first_model() {
    let scratch = preferences();
    let train = "train dpo.json --init base --set train.schedule=constant --set train.schedule.warmup=0 --set train.eval_every=0";
    succeed(&scratch, &format!("{train} --out whole --set train.steps=5"));
    succeed(&scratch, &format!("{train} --out longer --set train.steps=2"));
    let kept = read_safetensors(
        scratch.path("longer/checkpoints/step-00000002/objective.safetensors"),
        &common::cpu(),
    );
    // Two steps of five or six pairs, and the ten that are held out.
    assert!((20..=22).contains(&kept.unwrap().get("reference.log_probs").unwrap().shape()[0]));

    std::fs::rename(scratch.path("base"), scratch.path("moved")).unwrap();
    assert_says(
        &fail(&scratch, "train longer/config.json --out longer --resume --set train.steps=5"),
        "name it with `--init`",
    );
    succeed(&scratch, &format!("{train} --out longer --resume --set train.steps=5").replace("base", "moved"));
    assert!(scratch.read("longer/model.safetensors") == scratch.read("whole/model.safetensors"));
}

#[test]
fn the_reference_of_a_tuned_start_has_its_adapters() {
    let scratch = preferences();
    succeed(&scratch, "train dpo.json --init base --out first");
    succeed(&scratch, "train dpo.json --init first --out second --set train.steps=1");
    let line = &scratch.metrics("second")[0];
    assert_eq!([&line["rewards/chosen"], &line["rewards/rejected"]].map(number), [0.0, 0.0]);
}

#[test]
fn pairs_with_equal_sides_are_counted_and_refused_if_there_are_no_others() {
    let scratch = preferences();
    let pair = |rejected| json!({"prompt": "a", "chosen": "b", "rejected": rejected});
    let train = "train dpo.json --init base --set data.validation=0 --set train.steps=1 --out run";
    scratch.write("pairs.jsonl", lines(["b", "b"].map(pair)));
    assert_says(&fail(&scratch, train), "nothing to prefer");
    scratch.write("pairs.jsonl", lines(["b", "c", "d"].map(pair)));
    assert_says(&succeed(&scratch, train).stderr, "in 1 of the pairs");
}

#[test]
fn ranks_divide_the_reference_and_the_steps() {
    let scratch = preferences();
    let changes =
        ["train.optimizer=sgd", "train.steps=9", "train.score.type=generate", "train.score.max_tokens=2"];
    let config = Config::load(scratch.path("dpo.json"), &changes).unwrap();
    for count in [1, 4] {
        ranks::as_ranks(count, |ranks| {
            let mut options = scratch.options(&format!("run-{count}"));
            options.init = Some(scratch.path("base"));
            options.ranks = ranks;
            mila::train(&config, &options, &common::cpu(), |_| {}).unwrap();
        });
    }
    ranks::assert_follows(&scratch, "run-4", "run-1");
}

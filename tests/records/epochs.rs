//! Each record is learnt whole, alone and once an epoch, whatever the order of its file.

use mila::{Config, DataSource, Random};

use crate::base::*;
use crate::common::ranks::{as_ranks, assert_follows};
use crate::*;

#[test]
fn a_sorted_and_a_shuffled_table_give_the_same_run_in_any_container() {
    let scratch = PLAIN.scratch();
    let mut tickets = Vec::from_iter(
        (0..80).map(|n| (format!("ticket {n}:"), ["billing", "login", "other", "refund"][n / 20])),
    );
    let table = |tickets: &[(String, &str)], separator: char| {
        String::from_iter(tickets.iter().map(|(body, queue)| format!("{body}{separator}{queue}\n")))
    };
    scratch.write("sorted.csv", format!("body,queue\n{}", table(&tickets, ',')));
    tickets.sort_by_key(|(body, _)| Random::new(1).fork_named(body).key());
    scratch.write("shuffled.tsv", format!("body\tqueue\n{}", table(&tickets, '\t')));
    let list =
        Value::from_iter(tickets.iter().rev().map(|(body, queue)| json!({"queue": queue, "body": body})));
    scratch.write("list.json", list.to_string());
    for (name, out) in [("sorted.csv", "sorted"), ("shuffled.tsv", "shuffled"), ("list.json", "list")] {
        let columns =
            "--set data.columns.prompt=body --set data.columns.completion=queue --set train.sequence=64";
        let said = succeed(&scratch, &format!("{TUNE} --data {name} {columns} --out {out}")).stderr;
        assert!(
            said.contains("72 records to train on and 8 to validate on") && said.contains("(1 epoch)"),
            "{said}"
        );
    }
    scratch.assert_same_run("shuffled", "sorted");
    scratch.assert_same_run("list", "sorted");
}

/// With a rate of 0 the model stays as it is, so an epoch's summed loss shows any record that is missing or repeated,
/// that has lost its prompt, that sees another, or whose positions do not start at 0.
#[test]
fn every_epoch_has_the_loss_of_each_record_alone_across_stops_and_ranks() {
    for is_gpt2 in [false, true] {
        let scratch = Base { is_gpt2, ..PLAIN }.scratch();
        for random in (0..5).map(|seed| Random::new(seed + 5 * u64::from(is_gpt2))) {
            let draw = |index: u64, bound: u64| 1 + random.below(index, bound);
            let word = |key: u64| {
                String::from_iter(
                    (0..draw(key, 14)).map(|at| char::from(b'a' + random.fork(key).below(at, 26) as u8)),
                )
            };
            let records =
                Vec::from_iter((0..3 + draw(0, 30)).map(|record| (word(100 + record), word(200 + record))));
            scratch.write("a.jsonl", lines(records.iter().map(|(prompt, answer)| pair(prompt, answer))));
            let ids = records
                .iter()
                .map(|(prompt, answer)| (bytes(prompt), [bytes(answer), vec![END_OF_TEXT]].concat()));
            let (expected, count) = loss_alone(&scratch, "base", &Vec::from_iter(ids));

            let mut config = Config::load(
                "smollm2-lora",
                &[
                    "train.epochs=2",
                    "train.optimizer.lr=0",
                    "data.validation=0",
                    "model.quantization={}",
                    "report.sample_tokens=0",
                ],
            )
            .unwrap();
            config.data.train = vec![DataSource::Path(scratch.path("a.jsonl"))];
            config.train.batch = 1 + draw(1, 3) as usize;
            config.train.accumulate = draw(2, 2) as usize;
            config.train.sequence = [0, 40, 70][draw(3, 3) as usize - 1];
            let out = format!("run-{}", random.key());
            for (part, stop_after) in [Some(draw(4, 3)), Some(3 + draw(5, 4)), None].into_iter().enumerate() {
                as_ranks(draw(6 + part as u64, 2) as usize, |ranks| {
                    let mut options = scratch.options(&out);
                    options.init = Some(scratch.path("base"));
                    options.resume = true;
                    options.stop_after = stop_after;
                    options.ranks = ranks;
                    mila::train(&config, &options, &common::cpu(), |_| {}).unwrap();
                });
            }
            let log = scratch.metrics(&out);
            for epoch in log.chunks(log.len() / 2) {
                assert_eq!(epoch.iter().map(|step| number(&step["targets"])).sum::<f64>(), count as f64);
                let total = epoch.iter().map(|step| number(&step["loss"]) * number(&step["targets"])).sum();
                common::assert_close(&[total], &[expected], 1e-6, &out);
            }
        }
    }
}

#[test]
fn a_rank_that_has_no_sequence_in_a_step_follows_one_process() {
    let scratch = Scratch::new();
    scratch.write("text.txt", lines((0..9).map(|n| pair(&format!("p{n}"), "answer"))));
    let changes = [
        "model.block.mlp=moe",
        "model.dropout=0.1",
        "train.batch=6",
        "train.sequence=auto",
        "train.epochs=3",
    ];
    scratch.train("alone", &changes).unwrap();
    as_ranks(3, |ranks| {
        let mut options = scratch.options("ranks");
        options.ranks = ranks;
        mila::train(&scratch.config(&changes), &options, &common::cpu(), |_| {}).unwrap();
    });
    assert_eq!(scratch.metrics("alone").len(), 6);
    assert_follows(&scratch, "ranks", "alone");
}

#[test]
fn epochs_and_steps_replace_each_other() {
    let scratch = PLAIN.scratch();
    scratch.write("a.jsonl", lines((10..22).map(|n| pair(&format!("p{n}"), "a"))));
    let steps = |line: &str| object(&scratch, &format!("{line} --set data.validation=0"))["steps"].clone();
    let tune = format!("{TUNE} --data a.jsonl --resume");
    assert_eq!(steps(&format!("{tune} --out one")), 6);
    assert_eq!(steps(&format!("{tune} --out one --set train.epochs=2.5")), 15);
    assert_eq!(steps("train one/config.json --out one --resume"), 15);
    assert!(
        fail(&scratch, &format!("{tune} --out one --set data.validation=0")).contains("raise `train.epochs`")
    );
    assert_eq!(steps(&format!("{tune} --out two --set train.steps=4")), 4);
    // A stream of 148 tokens has 17 windows of 8 in an epoch.
    assert_eq!(steps("train tiny.json --out stream --set train.epochs=2"), 17);
    common::assert_refused(Config::from_json(r#"{"train": {"steps": 5, "epochs": 1}}"#), "keep one");

    let mut config = Config::load("smollm2-lora", &[]).unwrap();
    let mut options = scratch.options("rust");
    config.data.train = vec![DataSource::Path(scratch.path("a.jsonl"))];
    options.init = Some(scratch.path("base"));
    config.train.steps = 2;
    assert_eq!(mila::train(&config, &options, &common::cpu(), |_| {}).unwrap().steps, 2);
}

#[test]
fn a_hand_written_layer_that_may_look_back_gets_one_record_in_a_sequence() {
    mila::nn::register::<crate::hand_written::Conv>("by_hand").unwrap();
    mila::nn::register::<mila::nn::Traced<crate::traced::Conv>>("traced").unwrap();
    let scratch = Scratch::new();
    scratch.write("text.txt", lines((0..8).map(|n| pair(&format!("{n}"), "a"))));
    for (layer, steps) in [("traced", 1), ("by_hand", 4)] {
        let block = format!("model.block.mlp={}", json!({"type": layer, "taps": 2}));
        let changes = [&*block, "train.epochs=1", "data.validation=0"];
        assert_eq!(scratch.train(layer, &changes).unwrap().steps, steps);
    }
}

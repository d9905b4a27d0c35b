//! Records that are longer than a sequence.

use crate::base::*;
use crate::*;

/// Two records of 301 tokens with the end token, of which one is nearly all answer, and three of 4.
fn scratch(base: Base) -> Scratch {
    let scratch = base.scratch();
    let long = "x".repeat(298);
    let records = [
        pair(&format!("y{long}"), "Y"),
        pair("n", &format!("N{long}")),
        pair("a", "bc"),
        pair("d", "ef"),
        pair("g", "hi"),
    ];
    scratch.write("a.jsonl", lines(records));
    scratch
}

const ALL: &str = "--data a.jsonl --set data.validation=0 --set train.optimizer.lr=0";

fn targets(scratch: &Scratch, run: &str) -> f64 {
    scratch.metrics(run).iter().map(|step| number(&step["targets"])).sum()
}

#[test]
fn a_record_is_whole_or_refused_unless_it_is_to_be_skipped_or_truncated() {
    let scratch = scratch(PLAIN);
    succeed(&scratch, &format!("{TUNE} {ALL} --out auto"));
    assert_eq!(read_json(&scratch, "auto/config.json")["train"]["sequence"], 301);
    assert_eq!(targets(&scratch, "auto"), 2.0 + 300.0 + 9.0);

    let short = format!("{TUNE} {ALL} --set train.sequence=256");
    let said = fail(&scratch, &format!("{short} --out refused"));
    for part in ["2 of 5 records", "the longest has 301", "`train.sequence` to 301", "`data.too_long`"] {
        assert!(said.contains(part), "{said}");
    }
    assert!(!scratch.path("refused").exists());

    let shorts = [("a", "bc"), ("d", "ef"), ("g", "hi")]
        .map(|(prompt, answer)| (bytes(prompt), [bytes(answer), vec![END_OF_TEXT]].concat()));
    let truncated = [&shorts[..], &[(bytes("n"), bytes(&format!("N{}", "x".repeat(255))))]].concat();
    for (rule, note, learnt) in
        [("skip", "skipped 2 of 5", &shorts[..]), ("truncate", "skipped 1 whose prompt alone", &truncated)]
    {
        let said = succeed(&scratch, &format!("{short} --set data.too_long={rule} --out {rule}")).stderr;
        assert!(said.contains(note), "{said}");
        assert_eq!(targets(&scratch, rule), loss_alone(&scratch, "base", learnt).1 as f64);
        succeed(&scratch, &format!("export {rule} --out {rule}-hf"));
        for model in [rule, &format!("{rule}-hf")] {
            assert_scores(&scratch, &object(&scratch, &format!("eval {model} --data a.jsonl")), learnt);
        }
    }
}

#[test]
fn the_advice_works_within_the_models_context() {
    let scratch = scratch(Base { context: 128, ..PLAIN });
    let said = fail(&scratch, &format!("{TUNE} {ALL}"));
    assert!(said.contains("can't pass the model's context of 128"), "{said}");
    let said = fail(&scratch, &format!("{TUNE} --data text.txt --set train.sequence=130"));
    assert!(
        said.contains("set `train.sequence` to 128 or less") && !said.contains("model.context"),
        "{said}"
    );
    assert!(fail(&scratch, "eval base --data a.jsonl").contains("2 of 5 records"));
    assert_eq!(object(&scratch, "eval base --data a.jsonl --set data.too_long=skip")["tokens"], 9);
    assert!(fail(&scratch, "eval base --data a.jsonl --set train.batch=1").contains("does not apply"));
}

#[test]
fn a_long_text_is_cut_and_loses_no_token() {
    let scratch = PLAIN.scratch();
    scratch
        .write("a.jsonl", lines(["abcdefg".repeat(100), "short".into()].map(|text| json!({"text": text}))));
    succeed(&scratch, &format!("{TUNE} {ALL} --set train.sequence=64 --out run"));
    assert_eq!(targets(&scratch, "run"), 705.0);
}

#[test]
fn inspect_sizes_the_sequence_that_training_takes() {
    let scratch = scratch(PLAIN);
    assert!(
        succeed(&scratch, "inspect smollm2-lora --init base --data a.jsonl")
            .stdout
            .contains("at 2 x 301 tokens")
    );
    assert!(succeed(&scratch, "inspect smollm2-lora --init base").stdout.contains("at 2 x 256 tokens"));
}

#[test]
fn one_long_record_does_not_leave_an_epoch_with_few_steps() {
    let scratch = Base { context: 2048, ..PLAIN }.scratch();
    let records = |outlier: usize| {
        lines((0..128).map(|n| pair(&format!("{n:063}"), "a")).chain([pair(&"x".repeat(outlier), "a")]))
    };
    // The short ones fill 16 sequences of 512, or 128 of their own length.
    for (outlier, rule, sequence, steps) in
        [(2000, "refuse", 2002, 9), (3000, "skip", 65, 64), (3000, "truncate", 65, 64)]
    {
        scratch.write("a.jsonl", records(outlier));
        succeed(&scratch, &format!("{TUNE} {ALL} --set data.too_long={rule} --out {rule} --stop-after 1"));
        assert_eq!(
            object(&scratch, &format!("train {rule}/config.json --out {rule} --resume"))["steps"],
            steps
        );
        assert_eq!(read_json(&scratch, &format!("{rule}/config.json"))["train"]["sequence"], sequence);
        assert_eq!(targets(&scratch, rule), if rule == "refuse" { 258.0 } else { 256.0 });
    }
}

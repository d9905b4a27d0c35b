//! What a person sees before, during and after a run.

use mila::{Config, DataSource, Event};

use crate::base::*;
use crate::*;

#[test]
fn prepare_shows_what_is_learnt_and_counts() {
    let scratch = INSTRUCT.scratch();
    let rows =
        String::from_iter((0..20).map(|n| format!("{n};what is {n}?;\u{1b}it is {};x\n", "n".repeat(n))));
    scratch.write("a.csv", format!("id;question;answer;note\n{rows}"));
    let prepare = "prepare smollm2-lora --init base --data a.csv";
    let found = object(&scratch, prepare);
    // The end of the last turn's line is not learnt, and so does not count.
    let longest = "^user\nwhat is 19?$\n^assistant\n_it is $".len() + 19;
    assert_eq!([&found["records"], &found["val_records"], &found["longest"]], [18, 2, longest]);
    assert_eq!(found["unused_keys"], json!(["id", "note"]));
    assert_eq!(object(&scratch, prepare)["unused_keys"], found["unused_keys"]);

    let shown =
        succeed(&scratch, &format!("{prepare} --set data.validation=0 --show 2 --set train.sequence=50"));
    let record = "--- training record 2\n<|im_start|>user\nwhat is 1?<|im_end|>\n<|im_start|>assistant\n⟦\\u{1b}it is n<|im_end|>⟧\n";
    assert!(shown.stdout.contains(record) && !shown.stdout.contains("record 3"), "{}", shown.stdout);
    assert!(
        shown.stdout.contains("20 records to train on") && shown.stdout.contains("unused keys: id, note")
    );
    assert!(shown.stderr.contains("are longer than the sequence of 50"), "{}", shown.stderr);

    let cut =
        format!("{prepare} --set data.validation=0 --show 1 --set train.sequence=31 --set data.too_long=");
    assert!(succeed(&scratch, &format!("{cut}truncate")).stdout.contains("assistant\n⟦\\u{1b}it⟧\n\n"));
    assert_eq!(object(&scratch, &format!("{cut}skip --set train.sequence=40"))["records"], 5);
    scratch.write("a.csv", format!("question,answer\nq,{}\n", "a".repeat(400)));
    assert!(succeed(&scratch, prepare).stderr.contains("can't pass the model's context of 384"));
}

#[test]
fn an_early_stop_validates_a_sample_and_reports_its_progress() {
    let scratch = PLAIN.scratch();
    scratch.write("a.jsonl", lines((0..1000).map(|n| pair(&format!("{n:0100}"), "a"))));
    let mut config = Config::load("smollm2-lora", &[]).unwrap();
    let mut options = scratch.options("run");
    config.data.train = vec![DataSource::Path(scratch.path("a.jsonl"))];
    options.init = Some(scratch.path("base"));
    options.stop_after = Some(1);
    let mut reports = Vec::new();
    let trained = mila::train(&config, &options, &common::cpu(), |event| {
        if let Event::Evaluating { done, total, .. } = event {
            reports.push((done, total));
        }
    });
    let (done, total) = *reports.last().unwrap();
    assert!(trained.unwrap().val_loss.is_some() && reports.len() > 3);
    assert!(done == total && (4096..4096 + 384).contains(&total), "{reports:?}");
}

#[test]
fn the_closing_sample_follows_the_report() {
    let scratch = PLAIN.scratch();
    scratch.write("a.jsonl", lines([pair("a", "b"), pair("c", "d")]));
    let closing = |out: &str, changes: &str| {
        succeed(&scratch, &format!("{TUNE} --data a.jsonl --out {out} {changes}")).stdout
    };
    let said = closing("own", r#"--set report.prompts=["Once"] --set report.sample_tokens=5"#);
    let greedy = succeed(&scratch, "generate own --prompt Once --max-tokens 5 --temperature 0").stdout;
    assert!(said.ends_with(&format!("A sample:\n\n{greedy}\n")), "{said}\n{greedy}");
    assert!(!closing("none", "--set report.sample_tokens=0").contains("A sample"));
}

#[cfg(unix)]
#[test]
fn a_command_that_waits_says_so() {
    use std::io::{BufRead, BufReader};
    use std::process::Stdio;

    let scratch = Scratch::new();
    let mut train = command(&scratch, "train tiny.json --data /dev/stdin");
    let mut child = train.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let first = BufReader::new(child.stderr.take().unwrap()).lines().next();
    child.wait().unwrap();
    assert_eq!(first.unwrap().unwrap(), "loading the model and the data");
}

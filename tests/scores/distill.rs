//! Distillation as a run's objective.

use mila::Random;

use crate::common::runs::TEXT;
use crate::common::{assert_close, ranks};
use crate::*;

const DISTILL: &str = "--set train.objective=distill --set train.objective.teacher=teacher";

#[test]
fn the_loss_is_the_mix_of_the_full_logits() {
    let scratch = Scratch::new();
    scratch.write("one.jsonl", lines([json!({"prompt": "the cat", "completion": " sat on a mat"})]));
    let own = "train tiny.json --data one.jsonl --set data.validation=0 --set train.sequence=32";
    succeed(&scratch, &format!("{own} --out teacher --set model.width=20 --set model.vocab=16"));
    succeed(&scratch, &format!("{own} --out student --set train.steps=3 --set model.vocab=16"));
    let mix = "--set train.objective.temperature=2 --set train.objective.label_weight=0.25";
    succeed(&scratch, &format!("{own} {DISTILL} {mix} --init student --out run --set train.steps=1"));

    let [mut teacher, mut student] = ["teacher", "student"].map(|name| Plain::open(&scratch, name));
    let ids = teacher.0.encode("the cat sat on a mat<|endoftext|>").unwrap();
    let rows = teacher.rows(&ids[..20], 2.0).into_iter().zip(student.rows(&ids[..20], 2.0));
    let soft = rows.skip(6).map(|(p, q)| kl(&p, &q)).sum::<f64>() / 14.0;
    let hard = -student.log_prob(&ids[..7], &ids[7..]) / 14.0;
    let line = &scratch.metrics("run")[0];
    let found = ["loss", "teacher_kl", "cross_entropy"].map(|key| number(&line[key]));
    assert_close(&found, &[0.75 * 4.0 * soft + 0.25 * hard, soft, hard], 1e-5, "the metrics");
}

#[test]
fn a_student_beats_itself_on_labels_alone() {
    // Each letter has its own distribution over the next, which a few labels show only noisily.
    let mut letter = 0;
    let text = String::from_iter((0..20_000).map(|at| {
        let draw = Random::new(1).uniform(at).powi(3);
        letter = (Random::new(2).below(letter, 20) + (20.0 * draw) as u64) % 20;
        char::from(b'a' + letter as u8)
    }));
    let scratch = Scratch::new();
    scratch.write("text.txt", text);
    let own = "train tiny.json --set model.layers=1 --set model.width=20 --set train.eval_every=0";
    succeed(&scratch, &format!("{own} --out teacher --set train.batch=32 --set train.steps=200"));
    let student = format!("{own} --set train.steps=80");
    let alone = object(&scratch, &format!("{student} --out alone"));
    let taught = object(&scratch, &format!("{student} {DISTILL} --out taught"));
    assert!(number(&taught["val_loss"]) < number(&alone["val_loss"]) - 0.05, "{taught} {alone}");
}

#[test]
fn it_resumes_to_the_same_bits_and_only_with_the_same_teacher() {
    let scratch = Scratch::new();
    succeed(&scratch, "train tiny.json --out teacher --set model.width=16");
    let train = format!("train tiny.json {DISTILL} --set model.dropout=0.1 --set train.accumulate=2");
    succeed(&scratch, &format!("{train} --out whole --threads 3"));
    succeed(&scratch, &format!("{train} --out stopped --stop-after 5"));
    // The saved config finds the teacher from any folder.
    let resume = "train config.json --out . --resume --stop-after 7 --threads 1";
    assert_eq!(outcome(command(&scratch, resume).current_dir(scratch.path("stopped"))).status, Some(0));

    std::fs::rename(scratch.path("teacher"), scratch.path("kept")).unwrap();
    succeed(&scratch, "train tiny.json --out teacher --set model.width=16 --set train.seed=2");
    assert_says(&fail(&scratch, &format!("{train} --out stopped --resume")), "has other weights");
    std::fs::remove_dir_all(scratch.path("teacher")).unwrap();
    std::fs::rename(scratch.path("kept"), scratch.path("teacher")).unwrap();
    succeed(&scratch, &format!("{train} --out stopped --resume"));
    scratch.assert_same_run("stopped", "whole");

    let config = mila::Config::load(scratch.path("whole/config.json"), &[]).unwrap();
    ranks::as_ranks(2, |ranks| {
        let mut options = scratch.options("ranks");
        options.ranks = ranks;
        mila::train(&config, &options, &common::cpu(), |_| {}).unwrap();
    });
    ranks::assert_follows(&scratch, "ranks", "whole");
}

#[test]
fn a_teacher_that_does_not_suit_is_refused_before_any_folder() {
    let scratch = Scratch::new();
    succeed(&scratch, "train tiny.json --out teacher");
    scratch.write("more.txt", format!("{TEXT}{TEXT}z"));
    for (more, expected) in [
        ("--set tokenizer=byte", "another tokenizer"),
        // Its ids are the teacher's, and one more.
        ("--data more.txt", "another tokenizer"),
        ("--set train.sequence=9", "its context is 8"),
        ("--set train.objective.teacher=./nowhere", "nowhere"),
        ("--set train.objective.temperature=0", "temperature"),
        ("--set train.objective.label_weight=2", "from 0 to 1"),
    ] {
        assert_says(&fail(&scratch, &format!("train tiny.json {DISTILL} {more} --out refused")), expected);
        assert!(!scratch.path("refused").exists());
    }
    assert_says(&fail(&scratch, "train tiny.json --set train.objective=distill"), "teacher");
    // The refusal's own advice works.
    let message = fail(&scratch, &format!("train tiny.json {DISTILL} --set tokenizer=byte"));
    let advice = message.rsplit('`').nth(1).unwrap();
    succeed(&scratch, &format!("train tiny.json {DISTILL} {advice} --out run"));
}

//! A score that a run tracks, its best checkpoint, and stopping early.

use crate::*;

const TRACK: &str = "train route.json --set train.eval_every=10 --set train.checkpoint_every=1000";

fn validations(scratch: &Scratch, run: &str) -> Vec<Value> {
    scratch
        .metrics(run)
        .into_iter()
        .filter(|line| line.as_object().unwrap().keys().any(|key| key.starts_with("val_")))
        .collect()
}

fn step_of(checkpoint: &Value) -> u64 {
    checkpoint.as_str().unwrap().rsplit('-').next().unwrap().parse().unwrap()
}

#[test]
fn each_score_is_that_of_eval_and_changes_no_weight() {
    let scratch = tickets();
    succeed(&scratch, &format!("{TRACK} --out plain --set train.steps=20"));
    let question = |id: usize| json!({"prompt": format!("{}a ", ["x", "y", "z"][id % 3]), "choices": QUEUES, "answer": id % 2});
    scratch.write("quiz.jsonl", lines((0..9).map(question)));
    succeed(&scratch, "train route.json --out other --set train.steps=5");
    for (kind, settings, eval, keys) in [
        ("generate", "data=tickets.csv", "tickets.csv --generate", &["accuracy"][..]),
        ("choices", "data=quiz.jsonl", "quiz.jsonl", &["accuracy", "accuracy_norm"]),
        (
            "kl",
            "data=tickets.csv --set train.score.against=other",
            "tickets.csv --against other",
            &["kl", "top1_agreement"],
        ),
        ("bits_per_byte", "data=tickets.csv", "tickets.csv", &["bits_per_byte"]),
    ] {
        succeed(
            &scratch,
            &format!(
                "{TRACK} --out {kind} --set train.steps=20 --set train.score={kind} --set train.score.{settings}"
            ),
        );
        assert!(
            scratch.read(&format!("{kind}/model.safetensors")) == scratch.read("plain/model.safetensors"),
            "{kind}"
        );
        let found = object(&scratch, &format!("eval {kind} --data {eval}"));
        let page = String::from_utf8(scratch.read(&format!("{kind}/report.html"))).unwrap();
        for key in keys {
            let logged = number(&validations(&scratch, kind)[1][format!("val_{key}")]);
            assert!((logged - number(&found[key])).abs() < 1e-6, "{key}: {logged}, and {found}");
            assert_says(&page, &format!("val_{key}"));
        }
    }
}

#[test]
fn the_best_goes_by_the_score_and_the_loss_breaks_ties() {
    let scratch = tickets();
    let trained = object(&scratch, &format!("{TRACK} --out run --set train.score=generate"));
    let log = validations(&scratch, "run");
    let rank = |line: &&Value| (-number(&line["val_accuracy"]), number(&line["val_loss"]));
    let best = log.iter().min_by(|a, b| rank(a).partial_cmp(&rank(b)).unwrap()).unwrap();
    assert_eq!(
        (step_of(&trained["best"]), number(&best["val_accuracy"])),
        (best["step"].as_u64().unwrap(), 1.0)
    );

    let worst = object(
        &scratch,
        &format!(
            "{TRACK} --out worst --set train.score=bits_per_byte --set train.best.highest=bits_per_byte"
        ),
    );
    assert_eq!(step_of(&worst["best"]), 10);
    // A misspelt metric loses no step, and can be mended.
    let misspelt =
        format!("{TRACK} --out misspelt --resume --set train.score=generate --set train.best.highest=");
    assert_says(&fail(&scratch, &format!("{misspelt}acuracy")), "did you mean `accuracy`");
    assert_says(&succeed(&scratch, &format!("{misspelt}accuracy")).stderr, "resuming after step 10");
}

#[test]
fn a_best_stays_while_its_records_do_and_is_never_deleted_for_another_measure() {
    let scratch = tickets();
    // By this measure, the first validation is the best.
    let worst =
        "--set train.score=bits_per_byte --set train.best.highest=bits_per_byte --set train.score.data=";
    let best_after = |step: u64, flags: &str| {
        let line =
            format!("{TRACK} --out run --resume --set train.keep_checkpoints=1 --stop-after {step} {flags}");
        step_of(&object(&scratch, &line)["best"])
    };
    scratch.write("moved.csv", scratch.read("tickets.csv"));
    assert_eq!(best_after(20, &format!("{worst}tickets.csv")), 10);
    assert_eq!(best_after(30, &format!("{worst}moved.csv")), 10);
    scratch.write("moved.csv", "body,queue\nxa ,billing\n");
    assert_eq!(best_after(40, &format!("{worst}moved.csv")), 40);
    assert_eq!(best_after(50, ""), 50);
    best_after(70, "");
    for step in [10, 40] {
        assert!(scratch.path(&format!("run/checkpoints/step-{step:08}")).exists(), "{step}");
    }
    for command in ["quantize run", "export run --format mila"] {
        assert_says(&fail(&scratch, &format!("{command} --out run/best")), "that run's best checkpoint");
    }
}

#[test]
fn a_run_stops_early_at_the_same_step_however_it_is_resumed() {
    let scratch = tickets();
    // These are labelled against the rule, so they get worse as the model learns.
    scratch.write("wrong.csv", "body,queue\nxa ,sales\nyb ,repairs\nzc ,billing\n");
    let train = format!(r#"{TRACK} --set data.validation=["wrong.csv"] --set train.early_stop=3"#);
    let trained = object(&scratch, &format!("{train} --out run"));
    let steps = trained["steps"].as_u64().unwrap();
    assert_eq!((&trained["stopped_early"], steps), (&json!(true), step_of(&trained["best"]) + 30));

    succeed(&scratch, &format!("{train} --out stopped --stop-after {}", steps - 15));
    for _ in 0..2 {
        let said = succeed(&scratch, &format!("{train} --out stopped --resume")).stderr;
        assert_says(&said, "stopped early");
        assert_says(&said, "stopped/best");
        scratch.assert_same_run("stopped", "run");
    }
    assert_eq!(
        object(&scratch, &format!("{train} --out stopped --resume --set train.early_stop=0"))["steps"],
        120
    );
}

#[test]
fn a_score_that_cannot_be_taken_is_refused_before_any_folder() {
    let scratch = tickets();
    for (line, expected) in [
        ("route.json --set train.score=choices", "needs multiple-choice records"),
        (
            "route.json --set train.score=choices --set train.score.data=tickets.csv",
            "go with the type `choices`",
        ),
        ("route.json --set train.best=accuracy", r#"{"highest": "accuracy"}"#),
        ("route.json --set train.score=kl", "`against`"),
        (
            "route.json --set train.score=bits_per_byte --set train.score.match=number",
            "for the type `generate`",
        ),
        ("route.json --set train.score.match=number", "no match"),
        ("route.json --set train.score=generate --set data.validation=0", "no validation split"),
        ("tiny.json --set train.score=generate", "no prompt"),
        ("route.json --set train.early_stop=2", "train.eval_every"),
        (
            "route.json --set train.early_stop=2 --set train.eval_every=5 --set data.validation=0",
            "data.validation",
        ),
    ] {
        assert_says(&fail(&scratch, &format!("train {line} --out refused")), expected);
        assert!(!scratch.path("refused").exists());
    }
}

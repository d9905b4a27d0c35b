//! The learning rate follows the run.

use mila::Config;

use crate::base::*;
use crate::*;

fn rates(scratch: &Scratch, run: &str) -> Vec<f64> {
    scratch.metrics(run).iter().map(|step| number(&step["lr"])).collect()
}

#[test]
fn a_recipe_with_a_lower_rate_peaks_there_and_decays() {
    let scratch = PLAIN.scratch();
    succeed(
        &scratch,
        &format!(
            "{TUNE} --data text.txt --set train.sequence=8 --set train.steps=30 --set train.optimizer.lr=1e-5 --out run"
        ),
    );
    let rates = rates(&scratch, "run");
    assert!(rates.iter().all(|&rate| rate <= 1e-5));
    common::assert_close(&[rates[2], rates[29]], &[1e-5, 1e-6], 1e-9, "the peak and the end");
}

#[test]
fn the_warm_up_is_a_tenth_of_a_short_run_and_outlives_a_change_of_one_key() {
    let scratch = Scratch::new();
    scratch
        .write("plain.json", r#"{"model": {"width": 8, "layers": 1}, "train": {"batch": 1, "sequence": 4}}"#);
    for (out, change) in [
        ("plain", "train.seed=1"),
        ("linear", "train.schedule.type=linear"),
        ("final", "train.schedule.final_lr=0"),
    ] {
        succeed(
            &scratch,
            &format!("train plain.json --data text.txt --set train.steps=120 --set {change} --out {out}"),
        );
        let expected = Vec::from_iter((1..=12).map(|step| 1e-3 * f64::from(step) / 12.0));
        common::assert_close(&rates(&scratch, out)[..12], &expected, 1e-9, out);
    }
    // More steps do not warm a run up again.
    succeed(
        &scratch,
        "train plain.json --data text.txt --set train.steps=200 --set train.seed=1 --out plain --resume",
    );
    assert_eq!(read_json(&scratch, "plain/config.json")["train"]["schedule"]["warmup"], 12);

    for (recipe, full) in
        [("llama-small", 50), ("moe-small", 50), ("shakespeare-char", 100), ("gpt2-124m", 715)]
    {
        let train = Config::load(recipe, &[]).unwrap().train;
        assert_eq!(
            [train.steps, 120].map(|steps| train.schedule.warmup_steps(steps)),
            [full, 12],
            "{recipe}"
        );
    }
}

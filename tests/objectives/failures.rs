//! A failure in a user's code loses no step, wherever it happens and on whichever rank.

use std::ops::ControlFlow;

use anyhow::bail;
use mila::nn::Sequential;
use mila::{MicroBatch, Objective, Outcome, Ranks, Result, Step, Trainer, TrainingBuild, ValidationPass};

use crate::assert_fails;
use crate::classifier::{Classifier, config};
use crate::common::ranks::as_ranks;
use crate::common::runs::Scratch;

/// The classifier, with a fault at `place` from when 8 steps are done.
struct Faulty {
    classifier: Classifier,
    place: &'static str,
    panics: bool,
    steps_done: u64,
}

impl Faulty {
    fn reach(&self, place: &str) -> Result<()> {
        if place == self.place && self.steps_done >= 8 {
            assert!(!self.panics, "a fault");
            bail!("a fault");
        }
        Ok(())
    }
}

impl Objective for Faulty {
    type Module = Sequential;

    fn module(&mut self) -> &mut Sequential {
        self.classifier.module()
    }

    fn build(&mut self, build: &TrainingBuild) -> Result<()> {
        self.reach("build")?;
        self.classifier.build(build)
    }

    fn load(&mut self, step: &mut Step) -> Result<()> {
        self.reach("before a sum")?;
        if self.reach("by leaving out a sum").is_ok() {
            let own = step.micro_batches().map(|examples| examples.count()).sum::<usize>();
            assert_eq!(step.sum_over_ranks([own as f64])?, [9.0]);
        }
        self.reach("after a sum")
    }

    fn backpropagate(&mut self, micro: &mut MicroBatch) -> Result<()> {
        self.classifier.backpropagate(micro)?;
        self.reach("backpropagate")?;
        if micro.is_last() {
            self.steps_done = micro.step();
        }
        Ok(())
    }

    fn validate(&mut self, pass: &mut ValidationPass) -> Result<()> {
        self.reach("validate")?;
        self.classifier.validate(pass)
    }
}

fn faulty(place: &'static str, panics: bool) -> Faulty {
    Faulty { classifier: Classifier::new(), place, panics, steps_done: 0 }
}

/// It saves nothing on its way, and validates at step 8.
fn run(objective: &mut Faulty, scratch: &Scratch, out: &str, ranks: Ranks) -> Result<Outcome> {
    let mut train = config();
    train.checkpoint_every = 0;
    let mut options = scratch.options(out);
    options.resume = true;
    options.ranks = ranks;
    let in_callback = objective.place == "callback";
    Trainer::new(objective, &train, &options)
        .on_step(|report, _| {
            assert!(!in_callback || report.step < 8, "a fault");
            ControlFlow::Continue(())
        })
        .run()
}

const PLACES: [&str; 6] = ["build", "before a sum", "after a sum", "backpropagate", "validate", "callback"];

#[test]
fn the_steps_before_an_error_or_a_panic_are_saved() -> Result<()> {
    let scratch = Scratch::new();
    run(&mut faulty("nowhere", false), &scratch, "whole", Ranks::default())?;
    for place in PLACES {
        for panics in [false, true] {
            let out = format!("{place} {panics}");
            let mut objective = faulty(place, panics);
            let error = format!("{:#}", run(&mut objective, &scratch, &out, Ranks::default()).unwrap_err());
            assert!(error.contains("step 8") && error.ends_with("a fault"), "{out}: {error}");
            assert_eq!(scratch.list(&format!("{out}/checkpoints")), ["step-00000008"], "{out}");

            // The same module goes on, with any gradients of the step that failed still in it.
            objective.place = "nowhere";
            run(&mut objective, &scratch, &out, Ranks::default())?;
            assert_eq!(scratch.metrics(&out).len(), 20);
            assert!(
                scratch.read(&format!("{out}/model.safetensors")) == scratch.read("whole/model.safetensors"),
                "{out}"
            );
        }
    }
    Ok(())
}

#[test]
fn rank_0_saves_when_another_rank_fails() {
    let scratch = Scratch::new();
    for place in PLACES.into_iter().chain(["by leaving out a sum"]) {
        let outcomes = as_ranks(3, |ranks| {
            let mut objective = faulty(if ranks.rank() == 1 { place } else { "nowhere" }, false);
            run(&mut objective, &scratch, place, ranks)
        });
        assert_eq!(scratch.list(&format!("{place}/checkpoints")), ["step-00000008"], "{place}");
        for (rank, outcome) in outcomes.into_iter().enumerate() {
            match (place, rank) {
                ("by leaving out a sum", 0 | 2) => {
                    assert_fails(outcome, "did not make this call of `sum_over_ranks`")
                }
                ("by leaving out a sum", _) => assert_fails(outcome, "another rank"),
                (_, 1) => assert_fails(outcome, "a fault"),
                ("callback", _) => assert_eq!(outcome.unwrap().steps, 8),
                _ => assert_fails(outcome, "another rank"),
            }
        }
    }
}

//! An objective's own metrics.

use mila::nn::{Build, ModuleExt, Sequential};
use mila::{MicroBatch, Objective, Result, Trainer, TrainingBuild};

use crate::assert_fails;
use crate::classifier::{Classifier, config};
use crate::common::ranks::as_ranks;
use crate::common::runs::Scratch;

#[test]
fn a_metric_is_the_mean_by_counts_whichever_ranks_log_it() {
    let scratch = Scratch::new();
    let mut train = config();
    train.batch = 2;
    train.accumulate = 5;
    as_ranks(3, |ranks| {
        let mut classifier = Classifier::new();
        classifier.extra = Box::new(|micro| {
            for position in micro.examples() {
                // Only the last rank has this one, and it logs it before the others.
                if position % 10 == 9 {
                    micro.log("last", position as f64, 1)?;
                }
                micro.log("weighted", (position % 10) as f64, position as usize % 10)?;
            }
            micro.log("of_nothing", f64::NAN, 0)
        });
        let mut options = scratch.options("run");
        options.ranks = ranks;
        Trainer::new(&mut classifier, &train, &options).run().unwrap();
    });
    for (index, line) in scratch.metrics("run").iter().enumerate() {
        // The sum of the squares of 0 to 9, over their sum.
        assert!((line["weighted"].as_f64().unwrap() - 285.0 / 45.0).abs() < 1e-12, "{line}");
        assert_eq!(line["last"], (10 * index + 9) as f64);
        assert!(line.get("of_nothing").is_none());
    }
}

#[test]
fn names_that_would_garble_the_log_or_the_page_are_refused() {
    let scratch = Scratch::new();
    type Namer = fn(u64) -> String;
    let cases: [(Namer, &str); 7] = [
        (|_| "lr".into(), "the trainer logs `lr` itself"),
        (|_| "val_loss".into(), "puts `val_` before those of a validation"),
        (|_| "<script>".into(), "can't name a metric"),
        (|_| String::new(), "can't name a metric"),
        (|_| "x".repeat(49), "up to 48 letters"),
        (|call| format!("m{call}"), "`m30` is one more than the 32 metrics"),
        (|call| format!("m{}", call / 40), "`m30` is one more than the 32 metrics"),
    ];
    let mut train = config();
    train.steps = 40;
    for (index, (name, expected)) in cases.into_iter().enumerate() {
        let mut classifier = Classifier::new();
        let mut calls = 0..;
        classifier.extra = Box::new(move |micro| {
            calls.by_ref().take(40).try_for_each(|call| micro.log(&name(call), 1.0, 1))
        });
        assert_fails(
            Trainer::new(&mut classifier, &train, &scratch.options(&index.to_string())).run(),
            expected,
        );
    }
}

/// It has only the methods that have no default, and runs no backward pass.
struct Idle {
    network: Sequential,
    uses_the_build: bool,
    logs: bool,
}

impl Objective for Idle {
    type Module = Sequential;

    fn module(&mut self) -> &mut Sequential {
        &mut self.network
    }

    fn build(&mut self, build: &TrainingBuild) -> Result<()> {
        self.network.build(if self.uses_the_build {
            build.for_input([9, 2])
        } else {
            Build::training([9, 2])
        })?;
        Ok(())
    }

    fn backpropagate(&mut self, micro: &mut MicroBatch) -> Result<()> {
        if self.logs { micro.log("loss", 1.0, 1) } else { Ok(()) }
    }
}

#[test]
fn what_an_objective_lacks_is_named() -> Result<()> {
    let scratch = Scratch::new();
    let mut train = config();
    let mut idle = Idle { network: Classifier::new().network, uses_the_build: false, logs: false };
    assert_fails(Trainer::new(&mut idle, &train, &scratch.options("a")).run(), "`build.for_input(shape)`");
    idle.uses_the_build = true;
    assert_fails(Trainer::new(&mut idle, &train, &scratch.options("b")).run(), "logged no loss");

    idle.logs = true;
    let mut notes = Vec::new();
    Trainer::new(&mut idle, &train, &scratch.options("c"))
        .on_note(|note| notes.push(note.to_owned()))
        .run()?;
    assert_eq!(notes, ["warning: every gradient of step 1 is 0; does the objective run a backward pass?"]);

    train.epochs = Some(1.0);
    assert_fails(Trainer::new(&mut idle, &train, &scratch.options("d")).run(), "`dataset_size`");
    assert!(!scratch.path("d").exists());
    Ok(())
}

//! Several ranks, as threads.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use anyhow::{bail, ensure};
use mila::nn::ModuleExt;
use mila::{Event, Ranks, Result, TrainOptions, Trained};
use serde_json::json;

use crate::common::ranks::{as_ranks, assert_follows, watched, weights};
use crate::common::runs::{Scratch, TEXT};
use crate::common::*;
use crate::{BUSY, probe};

const FIRST_BLOCK_PROBES: &str = r#"model.overrides=[{"layers": [0], "mlp": "probe"}]"#;

fn options(scratch: &Scratch, out: &str, ranks: Ranks) -> TrainOptions {
    let mut options = scratch.options(out);
    options.ranks = ranks;
    options.resume = true;
    options
}

fn train(scratch: &Scratch, out: &str, changes: &[&str], ranks: Ranks, stop: Option<u64>) -> Result<Trained> {
    let mut options = options(scratch, out, ranks);
    options.stop_after = stop;
    mila::train(&scratch.config(changes), &options, &cpu(), |_| {})
}

#[test]
fn any_number_of_ranks_follows_one_process_with_equal_weights() {
    let table: [(usize, &[&str]); 7] = [
        (2, &[]),
        (7, &["model.head.tied=false"]),
        // Rank 0 has micro-batches of 3 and 2, and rank 1 one of 4.
        (2, &["train.batch=3", "train.accumulate=3", "train.recompute=true"]),
        (3, &["train.batch=1", "train.accumulate=8", "train.optimizer=sgd", "train.clip=0.5"]),
        (2, &["train.optimizer=muon", "train.optimizer.lr=0.003"]),
        // The backward pass ends early.
        (2, &[r#"train.freeze=["embedding.*", "blocks.0.*"]"#]),
        // Validation takes several batches, the last of them short.
        (3, &["data.validation=0.9"]),
    ];
    for (count, changes) in table {
        let scratch = Scratch::new();
        let changes = [&BUSY[..], changes].concat();
        scratch.write("text.txt", TEXT.repeat(53));
        scratch.train("alone", &changes).unwrap();
        let all = as_ranks(count, |ranks| weights(&train(&scratch, "run", &changes, ranks, None).unwrap()));
        assert!(all.iter().all(|weights| *weights == all[0]), "{changes:?}");
        assert_follows(&scratch, "run", "alone");
        assert_eq!(scratch.list("run"), scratch.list("alone"));
    }
}

#[test]
fn a_run_resumes_exactly_with_the_same_ranks_and_closely_with_others() {
    let scratch = Scratch::new();
    scratch.train("alone", &BUSY).unwrap();
    let table: [(&str, &[(usize, u64)]); 3] = [
        ("whole", &[(3, 30)]),
        ("same", &[(3, 7), (3, 30)]),
        ("others", &[(2, 7), (1, 11), (4, 22), (3, 30)]),
    ];
    for (out, legs) in table {
        for &(count, stop) in legs {
            let steps =
                as_ranks(count, |ranks| train(&scratch, out, &BUSY, ranks, Some(stop)).unwrap().steps);
            assert_eq!(steps, vec![stop; count]);
        }
        assert_follows(&scratch, out, "alone");
    }
    scratch.assert_same_run("same", "whole");
}

#[test]
fn every_rank_falls_back_from_a_damaged_checkpoint() {
    let scratch = Scratch::new();
    for (out, stop) in [("whole", 10), ("run", 3), ("run", 6)] {
        as_ranks(2, |ranks| {
            train(&scratch, out, &[], ranks, Some(stop)).unwrap();
        });
    }
    scratch.write("run/checkpoints/step-00000006/model.safetensors", "");
    as_ranks(2, |ranks| {
        train(&scratch, "run", &[], ranks, None).unwrap();
    });
    scratch.assert_same_run("run", "whole");
}

/// The first block's backward pass waits for the later blocks' all-reduces, which must therefore be under way.
#[test]
fn all_reduces_overlap_the_last_backward_pass_and_cover_each_gradient_once() {
    let scratch = Scratch::new();
    let summed = Arc::new((Mutex::new(0), Condvar::new()));
    let changes = [FIRST_BLOCK_PROBES, "model.layers=4", "train.accumulate=4", "train.steps=1"];
    let counter = summed.clone();
    let count = move |elements| {
        *counter.0.lock().unwrap() += elements;
        counter.1.notify_all();
    };
    let parameters = watched(2, count, |ranks| {
        let summed = summed.clone();
        let mut passes = 0;
        probe::in_backward(move || {
            passes += 1;
            let so_far = summed.0.lock().unwrap();
            let changed = &summed.1;
            // The three later blocks have 3,102 elements, of which less than a bucket of 523 may still wait.
            let wanted = if passes == 1 { 0 } else { 2 * (3102 - 523) };
            ensure!(passes == 2 || *so_far == 0, "a sum began before the last pass");
            let waited =
                changed.wait_timeout_while(so_far, Duration::from_secs(120), |so_far| *so_far < wanted);
            ensure!(!waited.unwrap().1.timed_out(), "the sums did not overlap");
            Ok(1.0)
        });
        train(&scratch, "run", &changes, ranks, None).unwrap().model.model().parameter_count()
    });
    assert_eq!(*summed.0.lock().unwrap(), parameters.iter().sum::<usize>());
}

#[test]
fn a_rank_that_fails_in_a_step_ends_the_others_and_loses_no_step() {
    let changes = [FIRST_BLOCK_PROBES, "train.batch=3", "train.checkpoint_every=2"];
    for failing in [0, 2] {
        let scratch = Scratch::new();
        let attempt = |out: &str, failing: Option<usize>| -> Vec<Result<()>> {
            as_ranks(3, |ranks| {
                let fails = failing == Some(ranks.rank());
                let mut steps = 1..;
                probe::in_backward(
                    move || if fails && steps.next() == Some(6) { bail!("a fault") } else { Ok(1.0) },
                );
                train(&scratch, out, &changes, ranks, None)?;
                Ok(())
            })
        };
        for (rank, outcome) in attempt("run", Some(failing)).into_iter().enumerate() {
            assert_refused(outcome, if rank == failing { "a fault" } else { "failed on another rank" });
        }
        assert_eq!(
            scratch.list("run/checkpoints"),
            Vec::from_iter([2, 4, 5].iter().map(|step| format!("step-{step:08}")))
        );
        for out in ["run", "whole"] {
            for outcome in attempt(out, None) {
                outcome.unwrap();
            }
        }
        scratch.assert_same_run("run", "whole");
    }
}

#[test]
fn one_ranks_bad_gradient_or_interrupt_stops_all_at_the_same_step() {
    let scratch = Scratch::new();
    as_ranks(2, |ranks| {
        let mut factors = [1.0, if ranks.rank() == 1 { f64::NAN } else { 1.0 }].into_iter();
        probe::in_backward(move || Ok(factors.next().unwrap()));
        assert_refused(
            train(&scratch, "bad", &[FIRST_BLOCK_PROBES], ranks, None),
            "step 2 has a non-finite gradient",
        );
    });
    as_ranks(2, |ranks| {
        let options = options(&scratch, "run", ranks);
        let trained = mila::train(&scratch.config(&[]), &options, &cpu(), |event| {
            let now = matches!(event, Event::Step(report) if report.step == 3) && options.ranks.rank() == 1;
            options.interrupt.fetch_or(now, Relaxed);
        });
        assert_eq!(trained.map(|trained| (trained.steps, trained.interrupted)).unwrap(), (3, true));
    });
    assert_eq!(scratch.list("run/checkpoints"), ["step-00000003"]);
}

#[test]
fn ranks_that_would_not_do_the_same_are_refused() {
    let scratch = Scratch::new();
    scratch.write("other.txt", TEXT.replace("cat", "act").repeat(2));
    scratch.resume("started", &[], Some(2)).unwrap();
    let other = format!("data.train={}", json!(scratch.path("other.txt")));
    // Each rank's folder, and the change that rank 1 makes.
    let table = [
        (["a", "a"], "train.seed=2", "their config"),
        (["b", "b"], &other, "their data"),
        (["started", "elsewhere"], "train.steps=10", "their checkpoint"),
    ];
    for (outs, change, cause) in table {
        as_ranks(2, |ranks| {
            let rank = ranks.rank();
            let outcome = train(&scratch, outs[rank], &[change][..rank], ranks, None);
            assert_refused(outcome, &format!("rank 1 and rank 0 differ in {cause}"));
        });
    }
    let devices = Vec::from_iter(every_isa());
    as_ranks(2, |ranks| {
        let device = &devices[ranks.rank() * (devices.len() - 1)].1;
        let outcome = mila::train(&scratch.config(&[]), &options(&scratch, "c", ranks), device, |_| {});
        // Some machines have only the portable kernels.
        if devices.len() > 1 {
            assert_refused(outcome, "differ in their kind of device");
        }
    });
    as_ranks(3, |ranks| {
        let cause =
            if ranks.rank() == 0 { "2 sequences, which is too few for 3 ranks" } else { "rank 0 is lost" };
        assert_refused(train(&scratch, "few", &[], ranks, None), cause);
    });
    assert!(!scratch.path("few").exists() && !scratch.path("elsewhere").exists());
}

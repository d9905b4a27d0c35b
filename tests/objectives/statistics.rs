//! A batch norm's running statistics, through validation, failures, resuming and ranks.

use mila::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, Sequential};
use mila::prelude::*;
use mila::{Ranks, Result, Trainer};

use crate::classifier::{Classifier, config};
use crate::common::cpu;
use crate::common::ranks::as_ranks;
use crate::common::runs::Scratch;

/// Trains up to step `stop` in two micro-batches each, and gives the running mean and the count of batches.
fn run(
    scratch: &Scratch,
    out: &str,
    stop: Option<u64>,
    fails_at: u64,
    ranks: Ranks,
) -> Result<(Vec<f32>, i32)> {
    let mut classifier = Classifier::new();
    classifier.builds_for_evaluation = false;
    classifier.network = Sequential::new()
        .then(BatchNorm::declare(BatchNormConfig::new(2), &cpu())?)
        .then(Linear::declare(LinearConfig::new(2, 4), &cpu())?);
    classifier.extra = Box::new(move |micro| {
        anyhow::ensure!(micro.step() != fails_at, "a fault");
        Ok(())
    });
    let mut train = config();
    // A build for training then has room for the validation.
    train.batch = 44;
    train.accumulate = 2;
    let mut options = scratch.options(out);
    options.resume = true;
    options.stop_after = stop;
    options.ranks = ranks;
    Trainer::new(&mut classifier, &train, &options).run()?;
    let buffer = |name| classifier.network.get_buffer(name)?.to_tensor();
    Ok((buffer("0.running_mean")?.to_vec()?, buffer("0.num_batches_tracked")?.to_vec()?[0]))
}

#[test]
fn only_the_steps_that_are_done_count() -> Result<()> {
    let scratch = Scratch::new();
    let whole = run(&scratch, "whole", None, 0, Ranks::default())?;
    assert_eq!(whole.1, 2 * 20, "validation has changed them");
    crate::assert_fails(run(&scratch, "parts", None, 7, Ranks::default()), "stopped after step 6");
    assert_eq!(run(&scratch, "parts", None, 0, Ranks::default())?, whole);
    Ok(())
}

#[test]
fn all_ranks_have_the_same_and_resume_to_the_same_bits() {
    let scratch = Scratch::new();
    let together = |out, stop| as_ranks(2, |ranks| run(&scratch, out, stop, 0, ranks).unwrap());
    let whole = together("whole", None);
    assert_eq!(whole[0], whole[1]);
    together("parts", Some(7));
    assert_eq!(together("parts", None), whole);
}

//! Several ranks that all-reduce through NCCL. They are threads, and each has a device of its own on the one GPU.

use mila::Ranks;

use crate::common::ranks::{as_ranks, assert_follows, weights};
use crate::common::runs::Scratch;
use crate::support::open_gpu;

#[test]
#[ignore = "needs the emulator"]
fn ranks_on_gpus_follow_one_with_equal_weights() {
    let scratch = Scratch::new();
    // No number of ranks divides 5 sequences evenly.
    let config = scratch.config(&["train.batch=5", "train.steps=4", "report.sample_tokens=0"]);
    let train = |out: &str, ranks: Ranks| {
        let mut options = scratch.options(out);
        options.ranks = ranks;
        weights(&mila::train(&config, &options, &open_gpu(), |_| {}).unwrap())
    };
    train("alone", Ranks::default());
    for (count, out) in [(2, "two"), (3, "three")] {
        let all = as_ranks(count, |ranks| train(out, ranks));
        assert!(all.iter().all(|weights| *weights == all[0]), "{out}");
        assert_follows(&scratch, out, "alone");
    }
}

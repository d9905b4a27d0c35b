//! Several ranks that sum through NCCL. They are threads, and each has a device of its own on the one card.

use mila::Ranks;
use mila::nn::Depth;
use mila::prelude::*;

use crate::common::ranks::{as_ranks, assert_follows};
use crate::common::runs::Scratch;
use crate::support::open_card;

#[test]
#[ignore = "needs the stand-in"]
fn ranks_on_cards_follow_one_with_equal_weights() {
    let scratch = Scratch::new();
    // No number of ranks divides 5 sequences evenly.
    let config = scratch.config(&["train.batch=5", "train.steps=4", "report.sample_tokens=0"]);
    let train = |out: &str, ranks: Ranks| {
        let mut options = scratch.options(out);
        options.ranks = ranks;
        let trained = mila::train(&config, &options, &open_card(), |_| {}).unwrap();
        let parameters = trained.model.model().named_parameters(Depth::All);
        Vec::from_iter(parameters.iter().map(|(_, slot)| slot.to_tensor().unwrap().to_vec::<f32>().unwrap()))
    };
    train("alone", Ranks::default());
    for (count, out) in [(2, "two"), (3, "three")] {
        let all = as_ranks(count, |ranks| train(out, ranks));
        assert!(all.iter().all(|weights| *weights == all[0]), "{out}");
        assert_follows(&scratch, out, "alone");
    }
}

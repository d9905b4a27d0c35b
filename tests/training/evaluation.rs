//! The loss over a stream of tokens.

use mila::nn::Build;
use mila::prelude::*;
use mila::{LanguageModel, Tokens};

use crate::common::runs::{Scratch, TEXT};
use crate::common::*;

#[test]
fn every_token_but_the_first_is_predicted_once() {
    let device = cpu();
    let config = serde_json::json!({"vocab": VOCAB, "context": 9, "width": 8, "layers": 1});
    let mut plain = model(&config, DType::F64, &device);
    let mut logits = plain.build(Build::evaluation([1, 9])).unwrap().new_output().unwrap();
    let mut subject = LanguageModel::new(model(&config, DType::F32, &device), None);
    // The longest takes two batches.
    for (count, sequence) in [(2, 9), (9, 9), (10, 9), (11, 9), (23, 1), (1100, 7)] {
        let ids = random_ids("ids", count, VOCAB);
        let mut total = 0.0;
        for (window, targets) in ids[..count - 1].chunks(sequence).zip(ids[1..].chunks(sequence)) {
            plain
                .forward(&Tensor::from_slice(window, [1, window.len()], &device).unwrap(), &mut logits)
                .unwrap();
            for (row, &target) in logits.to_vec::<f64>().unwrap().chunks(VOCAB).zip(targets) {
                total += row.iter().map(|logit| logit.exp()).sum::<f64>().ln() - row[target as usize];
            }
        }
        let tokens = Tokens::from(Vec::from_iter(ids.iter().map(|&id| id as u32)));
        let result = subject.evaluate(&tokens, Some(sequence)).unwrap();
        assert_eq!(result.tokens, count - 1);
        assert_close(
            &[result.loss, result.perplexity.ln()],
            &[total / (count - 1) as f64; 2],
            1e-5,
            "the loss",
        );
    }
    let refusals = [
        (vec![1], 9, "at least 2 tokens"),
        (vec![1, 37], 9, "holds id 37"),
        (vec![1, 2], 10, "context of 9"),
    ];
    for (ids, sequence, cause) in refusals {
        assert_refused(subject.evaluate(&ids.into(), Some(sequence)), cause);
    }
}

#[test]
fn the_last_validation_covers_the_whole_split() {
    let scratch = Scratch::new();
    let changes = ["data.validation=0.5", "train.eval_tokens=8", "model.context=20", "model.dropout=0.3"];
    let val_loss = scratch.train("run", &changes).unwrap().val_loss;
    let mut opened = LanguageModel::open(scratch.path("run"), &cpu()).unwrap();
    let tokens = opened.encode(TEXT).unwrap().into();
    assert_eq!(Some(opened.evaluate(&tokens, None).unwrap().loss), val_loss);
}

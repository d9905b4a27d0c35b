//! `--against`, and bits per byte.

use crate::base::{PLAIN, bytes};
use crate::common::assert_close;
use crate::common::runs::TEXT;
use crate::*;

#[test]
fn kl_and_agreement_are_those_of_the_full_logits() {
    let scratch = Scratch::new();
    scratch.write("one.txt", &TEXT[..40]);
    let padded = ["model.vocab=32", "model.width=16", "model.head.soft_cap=2", "model.head.scale=1.5"];
    scratch.train("other", &[&padded[..], &["train.sequence=40"]].concat()).unwrap();
    scratch.train("run", &["train.sequence=40", "model.vocab=32"]).unwrap();
    let mut other = Plain::open(&scratch, "other");
    let ids = other.0.encode(&TEXT[..39]).unwrap();
    let rows =
        Vec::from_iter(other.rows(&ids, 1.0).into_iter().zip(Plain::open(&scratch, "run").rows(&ids, 1.0)));
    let mean = |of: &dyn Fn(&[f64], &[f64]) -> f64| rows.iter().map(|(p, q)| of(p, q)).sum::<f64>() / 39.0;

    let found = object(&scratch, "eval run --data one.txt --against other");
    assert_close(&[number(&found["kl"])], &[mean(&kl)], 1e-5, "kl");
    assert_eq!(number(&found["top1_agreement"]), mean(&|p, q| f64::from(likeliest(p) == likeliest(q))));
    assert_close(
        &[number(&found["loss"])],
        &[number(&object(&scratch, "eval run --data one.txt")["loss"])],
        1e-6,
        "loss",
    );

    let same = object(&scratch, "eval run --data one.txt --against run");
    assert_eq!([&same["kl"], &same["top1_agreement"]].map(number), [0.0, 1.0]);
    // `--weights` rounds only the first.
    assert!(number(&object(&scratch, "eval run --data one.txt --against run --weights int2")["kl"]) > 1e-4);
}

#[test]
fn another_tokenizer_is_refused_and_bits_per_byte_compare_it() {
    let scratch = Scratch::new();
    let text = "naïve café, 東京. ".repeat(12);
    scratch.write("text.txt", &text);
    for tokenizer in ["char", "byte", "bpe"] {
        scratch.train(tokenizer, &[&format!("tokenizer={tokenizer}"), "train.sequence=4"]).unwrap();
        let found = object(&scratch, &format!("eval {tokenizer} --data text.txt"));
        let tokenizer = mila::Tokenizer::load(scratch.path(tokenizer)).unwrap();
        let predicted = text.len() - tokenizer.decode(&tokenizer.encode(&text).unwrap()[..1]).len();
        let bits = number(&found["loss"]) * number(&found["tokens"]) / 2f64.ln();
        assert_close(&[number(&found["bits_per_byte"])], &[bits / predicted as f64], 1e-12, "bits per byte");
    }
    for other in ["byte", "bpe"] {
        assert_says(
            &fail(&scratch, &format!("eval char --data text.txt --against {other}")),
            "another tokenizer",
        );
    }
    assert_says(&fail(&scratch, "eval byte --data text.txt --against bpe"), "bits_per_byte");
}

#[test]
fn a_record_counts_the_bytes_of_its_answer_and_the_loss_of_its_end() {
    let scratch = PLAIN.scratch();
    scratch.write("one.jsonl", lines([json!({"prompt": "abc", "completion": "dé"})]));
    let nats =
        -Plain::open(&scratch, "base").log_prob(&bytes("abc"), &[bytes("dé"), vec![PLAIN.end]].concat());
    let found = object(&scratch, "eval base --data one.jsonl");
    assert_close(&[number(&found["bits_per_byte"])], &[nats / 2f64.ln() / 3.0], 1e-5, "bits per byte");
}

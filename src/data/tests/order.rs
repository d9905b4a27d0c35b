//! Packing examples, and the order in which a run takes them.

use mila_core::Random;
use mila_nn::Batch;

use super::super::tokens::{DOCUMENT_END, LOSS_MASKED};
use super::*;
use mila_cpu::CpuOptions;

use crate::formats::trained_on::TooLong;

/// Records of these lengths, whose tokens all count up from a multiple of 1,000, so that each is its own.
fn records(lengths: &[usize], has_prompts: bool) -> Tokens {
    let mut flagged = FlaggedTokens::default();
    for (record, &len) in lengths.iter().enumerate() {
        flagged.ids.extend((0..len).map(|token| (1000 * (record + 1) + token) as u32));
        flagged.flags.extend(
            (0..len).map(|token| if has_prompts && token <= (len - 2) / 2 { LOSS_MASKED } else { 0 }),
        );
        *flagged.flags.last_mut().unwrap() |= DOCUMENT_END;
    }
    Tokens::with_flags(flagged, true)
}

/// The scored targets of one step, as `ranks` would take it in batches of `batch`. It checks that each stands after
/// the token before it, in an example that starts with its record.
fn targets(order: &Order, length: usize, step: u64, step_size: u64, batch: u64, is_whole: bool) -> Vec<i32> {
    let mut sequences = HostBatch::new(batch as usize, length);
    let mut all = Vec::new();
    let mut on_device =
        Batch::with_capacity(batch as usize, length, &CpuOptions::default().threads(1).open().unwrap())
            .unwrap();
    for first in (0..step_size).step_by(batch as usize) {
        order
            .fill(&mut sequences, &mut on_device, step, step_size, first..step_size.min(first + batch))
            .unwrap();
        let mut example_start = 0;
        for (id, target, is_start) in sequences.take_filled() {
            example_start = if is_start { id } else { example_start };
            if target >= 0 {
                assert!(
                    target == id + 1
                        && example_start / 1000 == id / 1000
                        && (!is_whole || example_start % 1000 == 0)
                );
                all.push(target);
            }
        }
    }
    all
}

#[test]
fn each_example_is_learnt_exactly_once_an_epoch() {
    for random in (0..60).map(Random::new) {
        let draw = |index, bound| 1 + random.below(index, bound);
        let sequence = 1 + draw(0, 40) as usize;
        let step_size = draw(1, 7);
        let batch = draw(2, 3);
        let has_prompts = draw(3, 3) > 1;
        let longest = if has_prompts { sequence } else { 3 * sequence } as u64;
        let lengths = Vec::from_iter((0..draw(4, 60)).map(|record| 1 + draw(10 + record, longest) as usize));
        let tokens = records(&lengths, has_prompts);
        let mut expected = Vec::new();
        tokens
            .for_each_block(LOSS_MASKED, |ids, flags| {
                expected.extend(
                    ids.iter()
                        .zip(flags)
                        .filter(|(id, flag)| **flag == 0 && *id % 1000 > 0)
                        .map(|(id, _)| *id),
                );
            })
            .unwrap();
        // A resume makes the order anew, so each step has one of its own.
        let order = || {
            let packing = Packing::new(&tokens, Fit::new(sequence, TooLong::Refuse), sequence, true).unwrap();
            Order::Examples { packing, seed: random.key(), from: 3 }
        };
        let steps = order().steps_per_epoch(step_size) as u64;
        for epoch in [0, 1, 7] {
            let step =
                |step| targets(&order(), sequence, 3 + epoch * steps + step, step_size, batch, has_prompts);
            let steps = Vec::from_iter((0..steps).map(step));
            assert!(steps.iter().all(|targets| !targets.is_empty()));
            let mut learnt = steps.concat();
            learnt.sort();
            assert_eq!(learnt, expected);
        }
    }
}

#[test]
fn seeds_and_epochs_differ_and_the_files_order_does_not_matter() {
    let tokens = records(&Vec::from_iter((0..90).map(|record| 4 + record % 5)), true);
    let mut documents = Vec::new();
    let visit = |document: examples::Document| {
        documents.insert(0, document.start..document.start + document.len);
        Ok(())
    };
    tokens.for_each_document(visit).unwrap();
    let epoch = |tokens: &Tokens, seed, epoch: u64| {
        let order = Order::Examples {
            packing: Packing::new(tokens, Fit::new(20, TooLong::Refuse), 20, true).unwrap(),
            seed,
            from: 0,
        };
        let steps = order.steps_per_epoch(1) as u64;
        Vec::from_iter((0..steps).map(|step| targets(&order, 20, epoch * steps + step, 1, 1, true)))
    };
    let first = epoch(&tokens, 1, 0);
    assert_eq!(epoch(&tokens.select(documents), 1, 0), first);
    for other in [epoch(&tokens, 2, 0), epoch(&tokens, 1, 1)] {
        assert!(other.iter().filter(|sequence| first.contains(sequence)).count() < 2);
    }
}

#[test]
fn packing_leaves_little_room() {
    for (shortest, longest, sequence) in
        [(60, 70, 256), (10, 250, 256), (40, 110, 256), (2, 30, 64), (20, 400, 1024)]
    {
        let lengths = Vec::from_iter(
            (0..2000).map(|record| shortest + Random::new(1).below(record, longest - shortest + 1)),
        );
        let tokens = records(&Vec::from_iter(lengths.iter().map(|&len| len as usize)), true);
        let packing = Packing::new(&tokens, Fit::new(sequence, TooLong::Refuse), sequence, true).unwrap();
        let filled = packing.positions() as f64 / (packing.sequences() * sequence) as f64;
        assert!(filled > 0.95, "{shortest} to {longest} in {sequence}: {filled}");
    }
}

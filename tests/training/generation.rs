//! Choosing tokens, streaming them, and stopping.

use mila::prelude::*;
use mila::{Completion, Finish, LanguageModel, Sampling, Tokenizer};
use serde_json::json;

use crate::common::runs::Scratch;
use crate::common::*;

fn tokenizer(kind: &str) -> Tokenizer {
    let scratch = Scratch::new();
    scratch.write("text.txt", if kind == "char" { "abcde" } else { "a b c" });
    let changes = [&format!("tokenizer={kind}"), "train.steps=0", "train.sequence=1", "data.validation=0"];
    scratch.train("run", &changes).unwrap().model.tokenizer().unwrap().clone()
}

/// A model whose logit for `next` after `last` is `logit(last, next)`.
fn bigram(vocab: usize, tokenizer: Tokenizer, logit: impl Fn(usize, usize) -> f64) -> LanguageModel {
    let config = json!({
        "vocab": vocab, "context": 4096, "width": vocab, "layers": 0,
        "embedding": "embedding", "block": {"norm": "identity"}, "head": {"tied": false}
    });
    let model = model(&config, DType::F32, &cpu());
    let matrix = |at: &dyn Fn(usize, usize) -> f64| {
        Vec::from_iter((0..vocab * vocab).map(|i| at(i % vocab, i / vocab) as f32))
    };
    model.set_weights(&[&matrix(&|a, b| f64::from(a == b)), &matrix(&logit)]).unwrap();
    LanguageModel::new(model, Some(tokenizer))
}

fn sampling(max_tokens: usize, seed: u64) -> Sampling {
    let mut sampling = Sampling::default();
    sampling.max_tokens = max_tokens;
    sampling.seed = seed;
    sampling
}

#[test]
fn tokens_follow_the_distribution_and_are_never_padding() {
    // Five characters, padded to eight ids, of which the last is by far the likeliest.
    let weights = [1.0f64, 4.0, 0.5, 2.5, 2.0, 5.0, 5.0, 80.0];
    let mut model = bigram(8, tokenizer("char"), |_, next| weights[next].ln());
    let table = [
        (0.0, 0, 1.0, [0.0, 1.0, 0.0, 0.0, 0.0]),
        (1.0, 0, 1.0, [1.0, 4.0, 0.5, 2.5, 2.0]),
        (0.5, 0, 1.0, [1.0, 16.0, 0.25, 6.25, 4.0]),
        (1.0, 2, 1.0, [0.0, 4.0, 0.0, 2.5, 0.0]),
        (1.0, 0, 0.8, [0.0, 4.0, 0.0, 2.5, 2.0]),
    ];
    for (temperature, top_k, top_p, expected) in table {
        let mut sampling = sampling(4000, 1);
        sampling.temperature = temperature;
        sampling.top_k = top_k;
        sampling.top_p = top_p;
        let Completion { ids, logprobs, text, .. } = alone(&mut model, &[0], &sampling);
        assert_eq!(text, String::from_iter(ids.iter().map(|&id| ['a', 'b', 'c', 'd', 'e'][id as usize])));
        assert!(
            ids.iter()
                .zip(logprobs)
                .all(|(&id, got)| (f64::from(got) - (weights[id as usize] / 100.0).ln()).abs() < 1e-5)
        );
        for (id, weight) in (0..).zip(expected) {
            let count = ids.iter().filter(|&&got| got == id).count() as f64;
            let share = weight / expected.iter().sum::<f64>();
            let deviation = (4000.0 * share * (1.0 - share)).sqrt();
            assert!((count - 4000.0 * share).abs() <= 4.0 * deviation, "{sampling:?}: {count} of id {id}");
        }
    }
}

fn transformer(context: usize) -> LanguageModel {
    LanguageModel::new(
        model(&json!({"vocab": VOCAB, "context": context, "width": 8, "layers": 2}), DType::F32, &cpu()),
        None,
    )
}

#[test]
fn a_seed_gives_the_same_tokens_alone_and_in_a_batch() {
    // The long prompt is prefilled in two chunks.
    let prompts = [2, 5, 530, 1]
        .map(|length| Vec::from_iter(random_ids("ids", length, VOCAB).into_iter().map(|id| id as u32)));
    let mut model = transformer(600);
    let batch = model.generate(&prompts, &sampling(12, 3), |_, _| Ok(())).unwrap().completions;
    for (prompt, together) in prompts.iter().zip(batch) {
        let solo = alone(&mut model, prompt, &sampling(12, 3));
        assert_eq!((&together.ids, together.finish), (&solo.ids, Finish::Length));
        assert!(together.logprobs.iter().zip(&solo.logprobs).all(|(a, b)| (a - b).abs() < 1e-5));
        assert_ne!(alone(&mut model, prompt, &sampling(12, 4)).ids, solo.ids);

        // Evaluation uses no KV cache: the summed loss grows by what the new tokens cost.
        let mut summed =
            |ids: Vec<u32>| model.evaluate(&ids.into(), None).map_or(0.0, |all| all.loss * all.tokens as f64);
        let cost = summed([&prompt[..], &solo.ids].concat()) - summed(prompt.clone());
        assert_close(&[-f64::from(solo.logprobs.iter().sum::<f32>())], &[cost], 1e-5, "logprobs");
    }
}

#[test]
fn generation_ends_with_the_context_and_says_so() {
    let mut model = transformer(8);
    let table = [
        (5, 2, 2, Finish::Length),
        (5, 0, 0, Finish::Length),
        (7, 9, 1, Finish::Context),
        (8, 9, 0, Finish::Context),
    ];
    for (prompt, max_tokens, tokens, finish) in table {
        let completion = alone(&mut model, &vec![1; prompt], &Sampling::greedy(max_tokens));
        assert_eq!((completion.ids.len(), completion.finish), (tokens, finish), "{prompt}");
    }
    assert_eq!(alone(&mut model, &[1], &Sampling::greedy(usize::MAX)).ids.len(), 7);
    let refusals = [
        (vec![1; 9], "9 tokens, more than the model's context of 8"),
        (vec![], "is empty"),
        (vec![37], "id 37"),
    ];
    for (prompt, cause) in refusals {
        assert_refused(model.generate(&[prompt], &Sampling::default(), |_, _| Ok(())), cause);
    }
}

#[test]
fn an_end_token_ends_a_reply_unless_it_is_ignored() {
    let tokenizer = tokenizer("bpe");
    let end = tokenizer.end_token().unwrap();
    let vocab = tokenizer.vocab();
    let [a, b] = ["a", "b"].map(|text| tokenizer.encode(text).unwrap()[0]);
    let follows =
        |last: usize, next: usize| [[a, b], [b, end], [end, a]].contains(&[last as u32, next as u32]).into();
    let mut model = bigram(vocab, tokenizer, follows);
    let mut greedy = Sampling::greedy(4);
    let stopped = alone(&mut model, &[a], &greedy);
    assert_eq!((stopped.ids, stopped.finish), (vec![b], Finish::Eos));
    greedy.ignore_eos = true;
    assert_eq!(alone(&mut model, &[a], &greedy).text, "b<|endoftext|>ab");
}

#[test]
fn a_character_that_spans_tokens_streams_whole() {
    let bytes = [b'>', 0xF0, 0x9F, 0x98, 0xB8, 0xFF, b'!', 0xE2];
    let follows =
        |last: usize, next: usize| bytes.windows(2).any(|pair| pair == [last as u8, next as u8]).into();
    let mut model = bigram(256, tokenizer("byte"), follows);
    // The prompt ends before the emoji, or anywhere within it.
    for cut in 1..5 {
        let prompt = bytes[..cut].iter().map(|&byte| byte.into()).collect();
        let mut pieces = Vec::new();
        let collect = |_, text: &str| {
            pieces.push(text.to_owned());
            Ok(())
        };
        model.generate(&[prompt], &Sampling::greedy(8 - cut), collect).unwrap();
        assert_eq!(pieces, ["", "", "", "😸", "\u{FFFD}", "!", "\u{FFFD}"][cut - 1..]);
    }
}

/// A model that goes round the alphabet of `abcde`.
fn alphabet() -> LanguageModel {
    bigram(5, tokenizer("char"), |last, next| ((last + 1) % 5 == next).into())
}

#[test]
fn a_stop_string_ends_the_text_and_is_never_streamed() {
    // The stop strings, the pieces after `a` with a bar after each, and why it ends.
    let table = [
        (&["de"][..], "b|c|||", Finish::Stop),
        (&["b"], "|", Finish::Stop),
        (&["ab"], "b|c|d|e|||", Finish::Stop),
        (&["cdeb", "abe"], "b||||cde|ab|", Finish::Length),
        (&["bcde", "cd"], "||b|", Finish::Stop),
    ];
    for (stops, expected, finish) in table {
        let mut sampling = Sampling::greedy(6);
        let mut pieces = String::new();
        sampling.stop = stops.iter().map(|&stop| stop.into()).collect();
        let collect = |_, text: &str| {
            pieces.extend([text, "|"]);
            Ok(())
        };
        let got = alphabet().generate(&[vec![0]], &sampling, collect).unwrap().completions.remove(0);
        assert_eq!((&*pieces, got.finish, got.ids.len()), (expected, finish, expected.matches('|').count()));
        assert_eq!(got.text, expected.replace('|', ""));
        let streamed = alphabet().stream("a", &sampling).unwrap().collect::<mila::Result<Vec<_>>>().unwrap();
        assert_eq!(streamed, Vec::from_iter(expected.split('|').filter(|piece| !piece.is_empty())));
    }
}

#[test]
fn any_of_several_end_tokens_ends_a_reply() {
    let mut sampling = Sampling::greedy(9);
    sampling.end_tokens = vec![4, 2];
    sampling.ignore_eos = true;
    for (prompt, text) in [(0, "b"), (2, "d"), (3, "")] {
        let got = alone(&mut alphabet(), &[prompt], &sampling);
        assert_eq!((&*got.text, got.finish), (text, Finish::Eos));
    }
}

#[test]
fn the_penalty_counts_the_prompt_and_the_reply_but_leaves_logprobs_raw() {
    let logits = [4.0, 3.0, 2.5, 1.0, -1.0f64];
    let mut model = bigram(5, tokenizer("char"), |_, next| logits[next]);
    let mut sampling = Sampling::greedy(4);
    sampling.repetition_penalty = 2.0;
    sampling.alternatives = 20;
    let got = alone(&mut model, &[1], &sampling);
    let log_sum = logits.map(f64::exp).iter().sum::<f64>().ln();
    assert_eq!(got.text, "acaa");
    let logprobs = Vec::from_iter(got.logprobs.iter().map(|&logprob| f64::from(logprob) + log_sum));
    assert_close(&logprobs, &[4.0, 2.5, 4.0, 4.0], 1e-6, "logprobs");
    let raw =
        Vec::from_iter(got.alternatives.concat().iter().map(|token| f64::from(token.logprob) + log_sum));
    assert_close(&raw, &logits.repeat(4), 1e-6, "alternatives");
}

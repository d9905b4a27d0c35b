//! A model that is tuned on records stops, here and in its exports.

use mila::{Finish, LanguageModel, Message, Sampling};

use crate::base::*;
use crate::*;

const UNTIL_LEARNT: &str = "--set train.steps=120 --set train.optimizer.lr=0.01 --set data.validation=0";

/// What `model` adds to `prompt`. It must stop at one of the end tokens that its folder declares.
#[track_caller]
fn completed(
    scratch: &Scratch,
    model: &str,
    prompt: impl Fn(&LanguageModel) -> mila::Result<Vec<u32>>,
) -> String {
    let mut model = LanguageModel::open(scratch.path(model), &common::cpu()).unwrap();
    let ids = prompt(&model).unwrap();
    let completion = common::alone(&mut model, &ids, &Sampling::greedy(20));
    assert_eq!(completion.finish, Finish::Eos, "{:?}", completion.text);
    completion.text
}

#[test]
fn a_base_model_with_chatml_stops_even_if_it_was_never_taught_the_turns_end() {
    for untrained in [None, Some(IM_END)] {
        let scratch = Base { template: Some(CHAT_ML), untrained, ..PLAIN }.scratch();
        scratch.write("a.jsonl", lines([chat("a", "cat"), chat("b", "dog")]));
        let said = succeed(&scratch, &format!("{TUNE} --data a.jsonl {UNTIL_LEARNT} --out run")).stderr;
        assert_eq!(said.contains("never taught `<|im_end|>`"), untrained.is_some(), "{said}");
        assert_eq!(reply(&scratch, "run", "a"), "cat");
        let taught = if untrained.is_some() { END_OF_TEXT } else { IM_END };
        for format in ["hf", "mila", "peft"] {
            succeed(&scratch, &format!("export run --format {format} --out {format}"));
            let ends =
                read_json(&scratch, &format!("{format}/generation_config.json"))["eos_token_id"].clone();
            assert!(ends.as_array().unwrap().contains(&taught.into()), "{format}: {ends}");
        }
        for model in ["run", "hf", "mila"] {
            assert_eq!(
                completed(&scratch, model, |model| model.encode_chat(&[Message::new("user", "b")])),
                "dog"
            );
        }
        succeed(&scratch, "export run --out a.gguf");
        let metadata = common::gguf::File::parse(&scratch.read("a.gguf")).metadata;
        assert!(
            ["eos", "eot"].iter().any(|role| metadata[format!("tokenizer.ggml.{role}_token_id")] == taught)
        );

        let shown = succeed(
            &scratch,
            "prepare smollm2-lora --init base --data a.jsonl --set data.validation=0 --show 1",
        )
        .stdout;
        assert!(shown.contains(&format!("⟦cat{}⟧", SPECIALS[taught as usize - 256])), "{shown}");
    }
}

#[test]
fn texts_end_with_a_token_at_which_an_instruct_model_stops() {
    let scratch = INSTRUCT.scratch();
    scratch.write("a.jsonl", lines(["a cat", "the dog"].map(|text| json!({"text": text}))));
    scratch.write("notes/1.txt", "a cat");
    scratch.write("notes/2.txt", "the dog");
    succeed(&scratch, &format!("{TUNE} --data a.jsonl {UNTIL_LEARNT} --out run"));
    assert_eq!(completed(&scratch, "run", |model| model.encode("a")), " cat");
    let shown =
        succeed(&scratch, "prepare smollm2-lora --init base --data notes --set data.validation=0 --show 1")
            .stdout;
    assert!(shown.contains("a⟦ cat<|im_end|>the dog⟧"), "{shown}");
}

#[test]
fn answers_end_with_a_tokenizer_of_characters_or_of_bytes() {
    let scratch = Scratch::new();
    let sizes = "--set train.sequence=auto --set model.context=16 --set model.width=24";
    for (tokenizer, answer) in [("char", "a\nb"), ("byte", "a\nb")] {
        scratch.write("a.jsonl", lines([pair("t", answer), pair("h", "e")]));
        let tokenizer_and_size = format!("--set tokenizer={tokenizer} {sizes}");
        succeed(
            &scratch,
            &format!("train tiny.json --data a.jsonl {UNTIL_LEARNT} {tokenizer_and_size} --out {tokenizer}"),
        );
        assert_eq!(completed(&scratch, tokenizer, |model| model.encode("t")), answer);
    }
    // A model that began on plain text has no id to spare for an end token.
    for (tokenizer, answer, is_possible) in
        [("char", "ab", true), ("byte", "a\nb", true), ("char", "a\nb", false)]
    {
        let [base, out] = ["base", "tuned"].map(|name| format!("{name}-{tokenizer}-{is_possible}"));
        succeed(
            &scratch,
            &format!("train tiny.json --set tokenizer={tokenizer} --set model.width=24 --out {base}"),
        );
        scratch.write("a.jsonl", lines([pair("t", answer), pair("h", "e")]));
        let tune = format!("train tiny.json --init {base} --data a.jsonl {UNTIL_LEARNT} --out {out}");
        if is_possible {
            succeed(&scratch, &tune);
            assert_eq!(completed(&scratch, &out, |model| model.encode("t")), answer);
        } else {
            assert!(fail(&scratch, &tune).contains("could not learn to stop"));
        }
    }
}

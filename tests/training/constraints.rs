//! Decoding under a constraint, with biases, and with the prompt's log-probabilities.

use std::collections::BTreeSet;

use mila::{Completion, Constraint, Engine, EngineOptions, Finish, LanguageModel, Sampling};
use regex::Regex;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::common::alone;
use crate::common::runs::Scratch;

/// A model whose tokens span several characters, and which has an end token.
fn model() -> LanguageModel {
    let scratch = Scratch::new();
    scratch
        .write("text.txt", "{\"name\": \"the cat\", \"age\": 12, \"tags\": [true, null]}\n  é ".repeat(30));
    let rope = ["model.embedding=embedding", "model.block.attention.rope=true", "model.context=400"];
    scratch.train("run", &[&rope[..], &["tokenizer.type=bpe", "tokenizer.vocab=290"]].concat()).unwrap().model
}

fn under(constraint: &Constraint, seed: u64) -> Sampling {
    let mut sampling = Sampling::default();
    sampling.constraint = Some(constraint.clone());
    sampling.temperature = 1.5;
    sampling.seed = seed;
    sampling
}

/// All `samplings` in one batch.
fn together(
    model: &mut LanguageModel,
    prompt: &[u32],
    samplings: &[Sampling],
    options: &EngineOptions,
) -> Vec<Completion> {
    let mut engine = Engine::new(model, options).unwrap();
    let ids = Vec::from_iter(samplings.iter().map(|sampling| engine.add(prompt, sampling).unwrap()));
    while !engine.is_idle() {
        engine.step().unwrap().for_each(drop);
    }
    ids.into_iter().map(|id| engine.remove(id).unwrap()).collect()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Pet {
    name: String,
    age: u8,
    tags: Option<Vec<Option<bool>>>,
}

fn pet_schema() -> Value {
    let tags =
        json!({"type": "array", "items": {"type": ["boolean", "null"]}, "maxItems": 2, "uniqueItems": false});
    json!({
        "type": "object", "required": ["name", "age"], "additionalProperties": false, "x-guidance": {"lenient": true},
        "properties": {"name": {"type": "string", "maxLength": 6}, "age": {"$ref": "#/$defs/age"}, "tags": tags},
        "$defs": {"age": {"type": "integer", "minimum": 3, "maximum": 21}}
    })
}

fn is_pet(text: &str) -> bool {
    serde_json::from_str(text).is_ok_and(|pet: Pet| {
        pet.name.chars().count() <= 6
            && (3..=21).contains(&pet.age)
            && pet.tags.is_none_or(|tags| tags.len() <= 2)
    })
}

#[test]
fn every_text_fits_its_constraint_whatever_it_is_batched_with_or_guessed() {
    let mut model = model();
    let prompt = model.encode("{\"name\": \"the cat\", \"age\": 12}\n").unwrap();
    let choices = ["the", "the cat", "a/b\\c\n(é)", "<|endoftext|>"];
    let pattern = Regex::new(r"^([a-c/]{2,4}|the cat)-[0-9]{1,2}é?$").unwrap();
    let wide = json!({"type": "integer", "minimum": i64::MIN, "maximum": u64::MAX});
    type Fits<'a> = &'a dyn Fn(&str) -> bool;
    let table: [(_, Fits<'_>); 4] = [
        (Constraint::json_schema(&model, &pet_schema()), &is_pet),
        (Constraint::json_schema(&model, &wide), &|text| text.parse::<i64>().is_ok()),
        (Constraint::choices(&model, &choices), &|text| choices.contains(&text)),
        (Constraint::pattern(&model, r"^([a-c/]{2,4}|the cat)-\d{1,2}é?$"), &|text| pattern.is_match(text)),
    ];
    for (constraint, fits) in table {
        let constraint = constraint.unwrap();
        let mut samplings = Vec::from_iter((0..24).map(|seed| under(&constraint, seed)));
        samplings[0].temperature = 0.0;
        samplings[1].frequency_penalty = 2.0;
        // An end token that is also text can't end the sequence early.
        samplings[2].end_tokens = model.encode("t").unwrap();
        samplings[3].constraint = None;
        let all = together(&mut model, &prompt, &samplings, &EngineOptions::default());
        for (sampling, completion) in samplings.iter().zip(&all) {
            let fits = completion.finish == Finish::Eos && fits(&completion.text);
            let is_blocked = completion.finish == Finish::Stuck && !sampling.end_tokens.is_empty();
            assert!(fits || is_blocked || sampling.constraint.is_none(), "{completion:?}");
            let guessed =
                together(&mut model, &prompt, std::slice::from_ref(sampling), &EngineOptions::default());
            assert_eq!((&guessed[0].ids, &guessed[0].logprobs), (&completion.ids, &completion.logprobs));
        }
        assert!(BTreeSet::from_iter(all[4..].iter().map(|completion| &completion.text)).len() > 2);
    }
}

#[test]
fn a_model_that_wants_only_whitespace_still_ends_its_json() {
    let mut model = model();
    let mut sampling = under(&Constraint::json_schema(&model, &pet_schema()).unwrap(), 0);
    sampling.max_tokens = 390;
    sampling.logit_bias =
        [" ", "\n", "\t", "\r"].map(|space| (model.encode(space).unwrap()[0], 100.0)).into();
    sampling.logit_bias.insert(model.encode("}").unwrap()[0], 50.0);
    let completion = alone(&mut model, &[1], &sampling);
    assert!(completion.finish == Finish::Eos && is_pet(&completion.text), "{completion:?}");
    assert!(completion.text.contains('\n') && completion.text == completion.text.trim());
}

#[test]
fn tokens_that_leave_no_choice_share_a_forward_pass() {
    let mut model = model();
    let sampling = under(&Constraint::choices(&model, &["zyxwvutsrqponmlk"]).unwrap(), 0);
    let generation = model.generate(&[vec![1]], &sampling, |_, _| Ok(())).unwrap();
    assert_eq!(generation.completions[0].text, "zyxwvutsrqponmlk");
    assert!(generation.accepted == generation.guessed && generation.accepted >= 12, "{generation:?}");
}

#[test]
fn what_cannot_be_enforced_or_is_past_a_limit_is_refused_by_name() {
    let model = model();
    let properties =
        |count: usize| Value::from_iter((0..count).map(|index| (format!("p{index}"), json!({}))));
    let chain = Value::from_iter(
        (0..2400)
            .map(|index| (index.to_string(), json!({"items": {"$ref": format!("#/$defs/{}", index + 1)}}))),
    );
    for (schema, cause) in [
        (json!({"type": "array", "uniqueItems": true}), "the keyword \"uniqueItems\";"),
        (json!({"properties": {"a": {"not": {}}}, "x-guidance": {"lenient": true}}), "the keyword \"not\";"),
        (json!({"oneOf": [{"type": "integer"}, {"minimum": 3}]}), "use `anyOf`"),
        (json!({"type": "string", "format": "iri"}), "`format` iri;"),
        (json!({"type": "string", "pattern": "(?=a)b"}), "look-around"),
        (json!({"$ref": "#/none"}), "'/none' does not exist"),
        (json!({"$ref": "#/$defs/0", "$defs": chain}), "'/$defs/2400' does not exist"),
        (json!({"$ref": "urn:elsewhere"}), "not within the schema"),
        (json!({"$ref": "#"}), "no text"),
        (json!({"type": "integer", "minimum": 3, "maximum": 2}), "minimum (3) is greater"),
        (json!({"enum": [{"id": 1_234_567_890_123_456_789u64}]}), "1234567890123456789, and numbers beyond"),
        (json!({"type": "integer", "minimum": 1e18}), "beyond 2^53"),
        (json!({"type": "object", "minProperties": 2}), "`minProperties` can be enforced only"),
        (json!({"name": "string"}), "`name` but no `type`"),
        (json!([]), "must be an object"),
        (json!({"properties": properties(501)}), "more than 500 names"),
        (json!({"anyOf": vec![json!({}); 5000]}), "more than 5000 objects"),
        ((0..65).fold(json!({}), |inner, _| json!({"items": inner})), "more than 64 levels"),
        (json!({"description": "a".repeat(1 << 18)}), "262144 bytes"),
        (json!({"const": "a".repeat(4096)}), "4096 bytes"),
        (json!({"items": {"pattern": "b|((a{100}){100}){100}"}}), "4096 bytes"),
    ] {
        let error = format!("{:#}", Constraint::json_schema(&model, &schema).unwrap_err());
        assert!(
            error.contains(cause) && !error.contains("guidance") && !error.contains('\n'),
            "{cause}: {error}"
        );
    }
    for (refused, cause) in [
        (Constraint::pattern(&model, "a(b"), "unclosed group"),
        (Constraint::pattern(&model, "a\\"), "incomplete escape"),
        (Constraint::pattern(&model, ""), "empty"),
        (Constraint::choices(&model, &[""; 0]), "at least one"),
        (Constraint::choices(&model, &["a", ""]), "a choice is empty"),
    ] {
        let error = format!("{:#}", refused.unwrap_err());
        assert!(error.contains(cause), "{cause}: {error}");
    }
    let mut model = model;
    let widest = json!({"type": "object", "properties": properties(500), "additionalProperties": false});
    let mut sampling = under(&Constraint::json_schema(&model, &widest).unwrap(), 1);
    sampling.logit_bias.insert(model.encode("}").unwrap()[0], -100.0);
    sampling.max_tokens = 12;
    assert_eq!(alone(&mut model, &[1], &sampling).finish, Finish::Length);
}

#[test]
fn a_constraint_that_the_tokens_cannot_follow_ends_only_its_own_sequence() {
    // This model's tokens are the characters of its text, which has no `z`.
    let mut characters = Scratch::new().train("run", &[]).unwrap().model;
    let stuck = under(&Constraint::pattern(&characters, "[ab]z").unwrap(), 0);
    let all =
        together(&mut characters, &[1], &[stuck.clone(), Sampling::greedy(5)], &EngineOptions::default());
    assert_eq!([all[0].finish, all[1].finish], [Finish::Stuck, Finish::Length]);
    assert!(characters.complete("a", &stuck).unwrap_err().to_string().contains("can't be followed"));
    assert!(model().complete("a", &stuck).unwrap_err().to_string().contains("another tokenizer"));
}

#[test]
fn a_prompt_gets_the_log_probabilities_that_its_tokens_had_when_they_were_generated() {
    let mut model = model();
    let mut sampling = Sampling::default();
    sampling.max_tokens = 150;
    sampling.ignore_eos = true;
    let generated = alone(&mut model, &[1], &sampling);
    let prompt = [&[1], &generated.ids[..]].concat();
    let mut samplings = [0, 3, 3].map(Sampling::greedy);
    samplings[0].prompt_logprobs = true;
    samplings[2].prompt_logprobs = true;
    samplings[2].alternatives = 2;
    for (batch, chunk) in [(1, 512), (3, 7), (64, 512)] {
        let mut options = EngineOptions::default();
        options.batch = batch;
        options.chunk = chunk;
        let all = together(&mut model, &prompt, &samplings, &options);
        assert_eq!([&all[0].prompt_logprobs, &all[2].prompt_logprobs], [&generated.logprobs; 2]);
        assert!(all[0].ids.is_empty() && all[1].prompt_logprobs.is_empty());
        assert_eq!((all[0].finish, &all[2].ids), (Finish::Length, &all[1].ids));
    }
}

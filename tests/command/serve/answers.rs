//! What the server says, against what the library says.

use mila::{Completion, LanguageModel, Message, Sampling};
use serde_json::{Value, json};

use crate::common::alone;
use crate::common::http::{CHAT, COMPLETIONS, Served, trained};

fn after(model: &mut LanguageModel, prompt: &[u8], sampling: &Sampling) -> Completion {
    let ids = Vec::from_iter(prompt.iter().map(|&byte| u32::from(byte)));
    alone(model, &ids, sampling)
}

fn seeded(max_tokens: usize, change: impl FnOnce(&mut Sampling)) -> Sampling {
    let mut sampling = Sampling::default();
    sampling.max_tokens = max_tokens;
    sampling.seed = 7;
    change(&mut sampling);
    sampling
}

/// `base` with the keys of `more`.
pub fn with(mut base: Value, more: &Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

/// `value` as JSON, with each f32 in its shortest digits, as the server writes it.
pub fn written(value: impl serde::Serialize) -> Value {
    serde_json::from_str(&serde_json::to_string(&value).unwrap()).unwrap()
}

fn usage(prompt: usize, new: usize) -> Value {
    json!({"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new})
}

#[test]
fn each_parameter_does_what_it_does_in_the_library() {
    let served = Served::start(|options| options.engine.context = Some(50));
    let mut model = served.model();
    let off = json!({
        "frequency_penalty": 0, "presence_penalty": 0.0, "best_of": 1, "echo": false, "logit_bias": {},
        "suffix": null, "stop": null, "logprobs": null, "user": "someone", "model": "mila", "top_k": -1,
        "store": true, "metadata": {"a": "b"}, "service_tier": "flex", "prompt_cache_retention": "24h"
    });
    for (more, sampling, reason) in [
        (json!({}), seeded(30, |_| {}), "length"),
        (off, seeded(30, |_| {}), "length"),
        (json!({"max_tokens": null}), seeded(16, |_| {}), "length"),
        (json!({"max_tokens": 0}), seeded(0, |_| {}), "length"),
        (json!({"max_tokens": 1e6}), seeded(50 - 7, |_| {}), "length"),
        (json!({"temperature": 0}), Sampling::greedy(30), "length"),
        (json!({"top_p": 0}), Sampling::greedy(30), "length"),
        (json!({"temperature": 1.9}), seeded(30, |to| to.temperature = 1.9), "length"),
        (json!({"top_p": 0.6}), seeded(30, |to| to.top_p = 0.6), "length"),
        (json!({"top_k": 2}), seeded(30, |to| to.top_k = 2), "length"),
        (json!({"min_p": 0.4}), seeded(30, |to| to.min_p = 0.4), "length"),
        (json!({"repetition_penalty": 2}), seeded(30, |to| to.repetition_penalty = 2.0), "length"),
        (json!({"frequency_penalty": 1.5}), seeded(30, |to| to.frequency_penalty = 1.5), "length"),
        (json!({"presence_penalty": -2}), seeded(30, |to| to.presence_penalty = -2.0), "length"),
        (
            json!({"logit_bias": {"32": -100}}),
            seeded(30, |to| to.logit_bias = [(32, -100.0)].into()),
            "length",
        ),
        (json!({"seed": -1}), seeded(30, |to| to.seed = u64::MAX), "length"),
        (json!({"seed": u64::MAX - 1}), seeded(30, |to| to.seed = u64::MAX - 1), "length"),
        (json!({"stop": " "}), seeded(30, |to| to.stop = vec![" ".into()]), "stop"),
        (json!({"stop": ["zz", "t "]}), seeded(30, |to| to.stop = vec!["t ".into()]), "stop"),
    ] {
        let request = with(json!({"prompt": "the cat", "max_tokens": 30, "seed": 7}), &more);
        let answer = served.client.post(COMPLETIONS, &request).json();
        let expected = after(&mut model, b"the cat", &sampling);
        let choice = json!({"index": 0, "text": expected.text, "logprobs": null, "finish_reason": reason});
        assert_eq!(
            (&answer["choices"], &answer["usage"]),
            (&json!([choice]), &usage(7, expected.ids.len())),
            "{more}"
        );
        assert_eq!((&answer["object"], &answer["model"]), (&json!("text_completion"), &json!("mila")));

        let chunks = served.client.post(COMPLETIONS, &with(request, &json!({"stream": true}))).events();
        let text: String = chunks.iter().map(|chunk| chunk["choices"][0]["text"].as_str().unwrap()).collect();
        let reasons =
            Vec::from_iter(chunks.iter().map(|chunk| chunk["choices"][0]["finish_reason"].as_str()));
        assert_eq!(
            (text, reasons),
            (expected.text, [vec![None; chunks.len() - 1], vec![Some(reason)]].concat())
        );
        assert!(chunks.iter().all(|chunk| chunk["id"] == chunks[0]["id"] && chunk["id"] != answer["id"]));
    }
    let unseeded = || served.client.post(COMPLETIONS, &json!({"prompt": "a", "temperature": 9})).json();
    assert_ne!(unseeded()["choices"], unseeded()["choices"]);
}

#[test]
fn choices_come_by_prompt_and_then_by_seed() {
    let served = Served::start(|options| options.engine.batch = 3);
    let mut model = served.model();
    for (prompt, prompts) in [
        (json!(b"a dog"), &["a dog"][..]),
        (json!(["a dog", "the"]), &["a dog", "the"]),
        (json!([b"a dog", b"the"]), &["a dog", "the"]),
    ] {
        let answer = served.client.post(COMPLETIONS, &json!({"prompt": prompt, "n": 2, "seed": 7})).json();
        assert_eq!(answer["usage"], usage(prompts.concat().len(), 2 * 16 * prompts.len()));
        for index in 0..2 * prompts.len() {
            let sampling = seeded(16, |to| to.seed += index as u64 % 2);
            let choice = &answer["choices"][index];
            let text = after(&mut model, prompts[index / 2].as_bytes(), &sampling).text;
            assert_eq!((&choice["index"], &choice["text"]), (&json!(index), &json!(text)));
        }
    }
}

#[test]
fn a_chat_is_its_template_continued() {
    let served = Served::start(|options| options.engine.context = Some(64));
    let messages = [("system", "be"), ("user", "the cat"), ("assistant", "sat"), ("user", "é")];
    let prompt = served.model().encode_chat(&messages.map(|(role, text)| Message::new(role, text))).unwrap();
    let prompt = Vec::from_iter(prompt.iter().map(|&id| id as u8));
    let request = json!({"seed": 7, "tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "messages": [
        {"role": "developer", "content": "be"},
        {"role": "user", "content": [{"type": "text", "text": "the "}, {"type": "text", "text": "cat"}]},
        {"role": "assistant", "content": "sat", "refusal": null, "annotations": []},
        {"role": "user", "content": "é"},
    ]});
    for (more, tokens) in [
        (json!({}), 64 - prompt.len()),
        (json!({"max_tokens": 5}), 5),
        (json!({"max_completion_tokens": 9}), 9),
    ] {
        let request = with(request.clone(), &more);
        let text = after(&mut served.model(), &prompt, &seeded(tokens, |_| {})).text;
        let answer = served.client.post(CHAT, &request).json();
        assert_eq!(
            answer["choices"][0]["message"],
            json!({"role": "assistant", "content": text, "refusal": null})
        );
        assert_eq!(
            (&answer["object"], &answer["usage"]),
            (&json!("chat.completion"), &usage(prompt.len(), tokens))
        );

        let streaming = json!({"stream": true, "stream_options": {"include_usage": true}});
        let mut chunks = served.client.post(CHAT, &with(request, &streaming)).events();
        assert!(chunks.iter().all(|chunk| chunk["object"] == "chat.completion.chunk"));
        let last = chunks.pop().unwrap();
        assert_eq!((&last["choices"], &last["usage"]), (&json!([]), &answer["usage"]));
        let deltas = Vec::from_iter(chunks.iter().map(|chunk| &chunk["choices"][0]["delta"]));
        assert_eq!(deltas[0]["role"], "assistant");
        assert_eq!(String::from_iter(deltas.iter().map(|delta| delta["content"].as_str().unwrap())), text);
        assert_eq!(chunks[chunks.len() - 1]["choices"][0]["finish_reason"], "length");
    }
}

#[test]
fn a_chat_ends_at_its_templates_end_token_unless_told_not_to() {
    let scratch = trained();
    scratch.write("run/tokenizer_config.json", json!({"eos_token": " "}).to_string());
    let served = Served::of(scratch, |_| {});
    let whole = after(&mut served.model(), b"u:the;a:", &seeded(60, |_| {})).text;
    let request = json!({"messages": [{"role": "user", "content": "the"}], "seed": 7, "max_tokens": 60});
    for (ignore_eos, text, reason) in
        [(false, whole.split_once(' ').unwrap().0, "stop"), (true, &whole, "length")]
    {
        let answer =
            served.client.post(CHAT, &with(request.clone(), &json!({"ignore_eos": ignore_eos}))).json();
        let choice = &answer["choices"][0];
        assert_eq!((&choice["message"]["content"], &choice["finish_reason"]), (&json!(text), &json!(reason)));
    }
}

#[test]
fn log_probabilities_are_the_librarys_whole_or_streamed() {
    let served = Served::start(|_| {});
    // At this temperature, half of the bytes are parts of characters.
    let sampling = seeded(24, |to| {
        to.temperature = 50.0;
        to.alternatives = 3;
    });
    let expected = after(&mut served.model(), "u:é;a:".as_bytes(), &sampling);
    assert!(expected.ids.iter().any(|&id| id > 127) && expected.ids.iter().any(|&id| id < 128));
    let name =
        |id: u32| if id < 128 { char::from(id as u8).to_string() } else { format!("bytes:\\x{id:02x}") };
    let entry =
        |id: u32, logprob: f32| json!({"token": name(id), "logprob": written(logprob), "bytes": [id]});
    let mut content = vec![];
    let mut top = vec![];
    let mut offsets = vec![];
    let mut offset = 6;
    for ((&id, &logprob), others) in expected.ids.iter().zip(&expected.logprobs).zip(&expected.alternatives) {
        let others = Vec::from_iter(others.iter().map(|other| (other.id, other.logprob)));
        let listed = Vec::from_iter(others.iter().map(|&(id, logprob)| entry(id, logprob)));
        content.push(with(entry(id, logprob), &json!({"top_logprobs": listed})));
        top.push(Value::from_iter(
            others.into_iter().chain([(id, logprob)]).map(|(id, logprob)| (name(id), written(logprob))),
        ));
        offsets.push(offset);
        offset += usize::from(!(0x80..0xC0).contains(&id));
    }
    let names = Vec::from_iter(expected.ids.iter().map(|&id| name(id)));
    let chat = json!({"messages": [{"role": "user", "content": "é"}], "logprobs": true, "top_logprobs": 3});
    for (path, request, lists) in [
        (CHAT, chat, json!({"content": content})),
        (
            COMPLETIONS,
            json!({"prompt": "u:é;a:", "logprobs": 3}),
            json!({"tokens": names, "token_logprobs": written(&expected.logprobs), "top_logprobs": top, "text_offset": offsets}),
        ),
    ] {
        let request = with(request, &json!({"seed": 7, "temperature": 50, "max_tokens": 24}));
        let whole = vec![served.client.post(path, &request).json()];
        for chunks in [whole, served.client.post(path, &with(request, &json!({"stream": true}))).events()] {
            for (key, list) in lists.as_object().unwrap() {
                let parts = chunks.iter().filter_map(|chunk| chunk["choices"][0]["logprobs"][key].as_array());
                assert_eq!(&Value::from_iter(parts.flatten().cloned()), list, "{key}");
            }
        }
    }
}

#[test]
fn the_model_is_listed_under_its_name() {
    let served = Served::start(|options| options.model_id = "some one/tiny".into());
    let list = served.client.get("/v1/models").json();
    assert_eq!((&list["object"], &list["data"][0]["id"]), (&json!("list"), &json!("some one/tiny")));
    for path in ["/v1/models/some%20one/tiny", "/v1/models/some%20one%2Ftiny?a=b"] {
        assert_eq!(json!([served.client.get(path).json()]), list["data"]);
    }
    assert_eq!(served.client.get("/v1/models/other").error(404)["code"], "model_not_found");
}

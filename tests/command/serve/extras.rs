//! Tools, formats, echo and vLLM's routes, over HTTP.

use mila::{Constraint, Sampling};
use serde_json::{Value, json};

use super::answers::{with, written};
use crate::common::alone;
use crate::common::http::{CHAT, COMPLETIONS, Served, trained};

fn ask(more: &Value) -> Value {
    with(json!({"messages": [{"role": "user", "content": "the"}], "seed": 3, "max_tokens": 900}), more)
}

fn flag_schema() -> Value {
    let properties = json!({"on": {"type": "boolean"}, "note": {"type": "string", "maxLength": 3}});
    json!({"type": "object", "properties": properties, "required": ["on", "note"], "additionalProperties": false})
}

fn is_flag(text: &Value) -> bool {
    let value: Value = serde_json::from_str(text.as_str().unwrap()).unwrap();
    value.as_object().unwrap().len() == 2
        && value["on"].is_boolean()
        && value["note"].as_str().unwrap().chars().count() <= 3
}

fn tools() -> Value {
    ["set", "reset"]
        .map(|name| json!({"type": "function", "function": {"name": name, "parameters": flag_schema()}}))
        .into()
}

/// The first choice of a chat, without the ids of its calls. Its stream, put together as clients do, must give the same.
fn choice(served: &Served, request: &Value) -> Value {
    let mut whole = served.client.post(CHAT, request).json()["choices"][0].take();
    let mut message = json!({"content": ""});
    let append = |to: &mut Value, more: &Value| {
        *to = format!("{}{}", to.as_str().unwrap_or(""), more.as_str().unwrap()).into()
    };
    let mut calls = Vec::<Value>::new();
    let chunks = served.client.post(CHAT, &with(request.clone(), &json!({"stream": true}))).events();
    for delta in chunks.iter().map(|chunk| &chunk["choices"][0]["delta"]) {
        for key in ["content", "reasoning_content"].into_iter().filter(|key| delta[key].is_string()) {
            append(&mut message[key], &delta[key]);
        }
        for call in delta["tool_calls"].as_array().into_iter().flatten() {
            match calls.get_mut(call["index"].as_u64().unwrap() as usize) {
                Some(known) => append(&mut known["function"]["arguments"], &call["function"]["arguments"]),
                None => calls.push(call.clone()),
            }
        }
    }
    let expected = &mut whole["message"];
    assert_eq!(message["content"], expected["content"].as_str().unwrap_or(""));
    assert_eq!(message["reasoning_content"], expected["reasoning_content"]);
    let whole_calls =
        expected.get_mut("tool_calls").and_then(Value::as_array_mut).map_or(&mut [][..], |all| all);
    assert_eq!(calls.len(), whole_calls.len());
    let mut ids = std::collections::HashSet::new();
    for (streamed, call) in calls.iter().zip(whole_calls) {
        assert_eq!((&streamed["type"], &streamed["function"]), (&json!("function"), &call["function"]));
        assert!(
            [&streamed["id"], &call["id"].take()]
                .iter()
                .all(|id| ids.insert(id.as_str().unwrap().to_owned()))
        );
    }
    assert_eq!(chunks[chunks.len() - 1]["choices"][0]["finish_reason"], whole["finish_reason"]);
    whole
}

#[test]
fn a_format_is_the_librarys_constraint() {
    let served = Served::start(|_| {});
    let mut model = served.model();
    let in_schema =
        json!({"type": "json_schema", "json_schema": {"name": "a", "strict": true, "schema": flag_schema()}});
    for (more, constraint) in [
        (json!({"response_format": in_schema}), Constraint::json_schema(&model, &flag_schema())),
        (json!({"response_format": {"type": "json_object"}}), Constraint::json_object(&model)),
        (
            json!({"structured_outputs": {"json": flag_schema().to_string()}}),
            Constraint::json_schema(&model, &flag_schema()),
        ),
        (json!({"structured_outputs": {"regex": "[x-z]{5}"}}), Constraint::pattern(&model, "[x-z]{5}")),
        (
            json!({"structured_outputs": {"choice": ["yes", "no"]}}),
            Constraint::choices(&model, &["yes", "no"]),
        ),
    ] {
        let mut sampling = Sampling::default();
        sampling.seed = 3;
        sampling.max_tokens = 900;
        sampling.constraint = constraint.ok();
        let expected = model.complete("u:the;a:", &sampling).unwrap();
        assert_eq!(choice(&served, &ask(&more))["message"]["content"], expected, "{more}");
        let request = with(json!({"prompt": "u:the;a:", "seed": 3, "max_tokens": 900}), &more);
        assert_eq!(
            served.client.post(COMPLETIONS, &request).json()["choices"][0]["text"],
            expected,
            "{more}"
        );
    }
}

#[test]
fn calls_fit_their_schemas_whole_or_streamed() {
    let served = Served::start(|_| {});
    let named = json!({"type": "function", "function": {"name": "reset"}});
    for (more, reason, count) in [
        (json!({"tool_choice": named, "stop": "\n"}), "tool_calls", 1),
        (json!({"tool_choice": "required", "parallel_tool_calls": false}), "tool_calls", 1),
        // This model has no end token, so it makes calls until it is cut off.
        (json!({"tool_choice": "required", "max_tokens": 250}), "length", 3),
        (json!({"tool_choice": "auto", "max_tokens": 9}), "length", 0),
        (json!({"tool_choice": "none", "max_tokens": 9}), "length", 0),
        (json!({"tool_choice": "auto", "stop": "t"}), "stop", 0),
    ] {
        let choice = choice(&served, &ask(&with(json!({"tools": tools(), "temperature": 1.5}), &more)));
        let calls = choice["message"]["tool_calls"].as_array().cloned().unwrap_or_default();
        assert_eq!((&choice["finish_reason"], calls.len()), (&json!(reason), count), "{choice}");
        assert_eq!(choice["message"]["content"].is_null(), count > 0, "{choice}");
        for call in calls.iter().take(2) {
            assert!(is_flag(&call["function"]["arguments"]), "{choice}");
            assert!(call["function"]["name"] == "reset" || more["tool_choice"] != named);
        }
    }
}

/// The text that the model is given for a chat request.
fn prompt(served: &Served, request: &Value) -> Value {
    let tokens = served.client.post("/tokenize", request).json()["tokens"].take();
    if request.get("add_generation_prompt").is_none() {
        let usage =
            &served.client.post(CHAT, &with(request.clone(), &json!({"max_tokens": 0}))).json()["usage"];
        assert_eq!(usage["prompt_tokens"], tokens.as_array().unwrap().len());
    }
    served.client.post("/detokenize", &json!({"tokens": tokens})).json()["prompt"].take()
}

#[test]
fn tools_calls_and_results_reach_the_template_or_else_the_messages() {
    let call = |id: &str, arguments: &str| json!({"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}});
    let request = json!({
        "tools": [{"type": "function", "function": {"name": "f", "strict": false}}],
        "chat_template_kwargs": {"mood": "calm"},
        "messages": [
            {"role": "user", "content": "q", "name": "ada"},
            {"role": "assistant", "content": null, "reasoning_content": "r", "tool_calls": [call("1", "{\"x\":1}"), call("2", "")]},
            {"role": "tool", "tool_call_id": "1", "content": "one"},
            {"role": "tool", "tool_call_id": "2", "content": [{"type": "text", "text": "two"}]},
        ],
    });
    let expected = [
        "s:You may call these tools:\n<tools>\n",
        r#"{"type": "function", "function": {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}}"#,
        "\n</tools>\nTo call one, answer in this form:\n",
        "<tool_call>\n{\"name\": \"TOOL_NAME\", \"arguments\": {\"ARGUMENT_NAME\": \"VALUE\"}}\n</tool_call>;u:q;",
        "a:<think>\nr\n</think>\n\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": 1}}\n</tool_call>\n",
        "<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>;",
        "u:<tool_response>\none\n</tool_response>\n<tool_response>\ntwo\n</tool_response>;a:",
    ];
    assert_eq!(prompt(&Served::start(|_| {}), &request), expected.concat());

    let scratch = trained();
    let template = "{{ mood }};{{ tools[0].function.name if tools }};{% for m in messages %}{{ m.role[0] }}({{ m.name }}):\
        {{ m.reasoning_content }}{{ m.content }}{% for c in m.tool_calls %}<{{ c.function.name }}>\
        {{ c.function.arguments | tojson }}{% endfor %};{% endfor %}{{ 'a:' if add_generation_prompt }}";
    scratch.write("run/chat_template.jinja", template);
    let served = Served::of(scratch, |_| {});
    assert_eq!(prompt(&served, &request), r#"calm;f;u(ada):q;a():r<f>{"x": 1}<f>{};t(f):one;t(f):two;a:"#);
    let closed = with(request, &json!({"tool_choice": "none", "add_generation_prompt": false}));
    assert_eq!(prompt(&served, &closed), r#"calm;;u(ada):q;a():r<f>{"x": 1}<f>{};t(f):one;t(f):two;"#);
}

#[test]
fn a_template_that_opens_reasoning_gets_it_apart_unless_it_is_turned_off() {
    let scratch = trained();
    scratch.write(
        "run/chat_template.jinja",
        "{{ messages[0].content }}<think>{{ '</think>' if enable_thinking is false }}",
    );
    let served = Served::of(scratch, |_| {});
    let mut model = served.model();
    let mut sampling = Sampling::default();
    sampling.max_tokens = 20;
    sampling.seed = 3;
    for (more, prompt, key) in [
        (json!({}), "the<think>", "reasoning_content"),
        (json!({"chat_template_kwargs": {"enable_thinking": false}}), "the<think></think>", "content"),
        (json!({"reasoning_effort": "none"}), "the<think></think>", "content"),
    ] {
        let message = choice(&served, &ask(&with(json!({"max_tokens": 20}), &more)))["message"].take();
        let expected = model.complete(prompt, &sampling).unwrap();
        assert_eq!(message[key].as_str().unwrap().trim(), expected.trim(), "{more}");
        assert!(message["content"] == "" || message.get("reasoning_content").is_none());
    }
}

#[test]
fn an_echo_starts_with_the_prompt_and_its_log_probabilities() {
    let served = Served::start(|_| {});
    let mut sampling = Sampling::greedy(150);
    sampling.alternatives = 1;
    let made = alone(&mut served.model(), b"t".map(u32::from).as_slice(), &sampling);
    let text = format!("t{}", made.text);
    for (prompt, new) in [(json!(text[..149]), 2), (json!(text.as_bytes()), 0), (json!("t"), 150)] {
        let request = json!({"prompt": prompt, "echo": true, "temperature": 0, "max_tokens": new, "n": 2});
        assert_eq!(served.client.post(COMPLETIONS, &request).json()["choices"][1]["text"], text);
        let request = with(request, &json!({"logprobs": 1, "n": 1}));
        let whole = vec![served.client.post(COMPLETIONS, &request).json()];
        for chunks in
            [whole, served.client.post(COMPLETIONS, &with(request, &json!({"stream": true}))).events()]
        {
            let list = |key: &str| {
                Vec::from_iter(
                    chunks
                        .iter()
                        .flat_map(|chunk| chunk["choices"][0]["logprobs"][key].as_array().unwrap().clone()),
                )
            };
            let logprobs = [vec![Value::Null], made.logprobs.iter().map(written).collect()].concat();
            let names = Vec::from_iter(text.chars().map(String::from));
            let mut top =
                Vec::from_iter(names.iter().zip(&logprobs).map(|(name, logprob)| json!({name: logprob})));
            top[0] = Value::Null;
            assert_eq!(
                (list("tokens"), list("token_logprobs")),
                (names.into_iter().map(Value::from).collect(), logprobs)
            );
            assert_eq!(
                (list("top_logprobs"), list("text_offset")),
                (top, (0..151).map(Value::from).collect())
            );
        }
    }
}

#[test]
fn the_tokenizer_answers_as_in_vllm() {
    let served = Served::start(|options| options.engine.context = Some(2));
    let request =
        json!({"model": "mila", "prompt": "a é", "add_special_tokens": false, "return_token_strs": true});
    let expected = json!({"count": 4, "max_model_len": 2, "tokens": "a é".as_bytes(), "token_strs": ["a", "Ġ", "Ã", "©"]});
    assert_eq!(served.client.post("/tokenize", &request).json(), expected);
    assert!(
        served.client.get("/tokenizer_info").json()["chat_template"].as_str().unwrap().contains("messages")
    );
    assert_eq!(served.client.post("/tokenize", &json!({})).error(400)["param"], "prompt");
    assert_eq!(served.client.post("/detokenize", &json!({"tokens": [999]})).error(400)["param"], "tokens");
}

#[test]
fn metrics_count_what_was_served() {
    let served = Served::start(|options| options.model_id = "a \"b\"\n".into());
    for stop in [json!(null), json!(null), json!("zz")] {
        served
            .client
            .post(
                COMPLETIONS,
                &json!({"prompt": "the cat", "max_tokens": 5, "stop": stop, "logit_bias": {"122": 100}}),
            )
            .json();
    }
    let metrics = served.client.get("/metrics");
    assert!(metrics.headers.contains("content-type: text/plain; version=0.0.4"));
    for (series, labels, value) in [
        ("prompt_tokens_total", "", 21),
        ("generation_tokens_total", "", 12),
        ("prefix_cache_hits_total", "", 12),
        ("request_success_total", "finished_reason=\"length\",", 2),
        ("request_success_total", "finished_reason=\"stop\",", 1),
        ("time_to_first_token_seconds_count", "", 3),
        ("inter_token_latency_seconds_count", "", 9),
        ("num_requests_running", "", 0),
        ("num_requests_waiting", "", 0),
    ] {
        let line = format!("\nvllm:{series}{{{labels}model_name=\"a \\\"b\\\"\\n\"}} {value}\n");
        assert!(metrics.body.contains(&line), "{line}{}", metrics.body);
    }
}

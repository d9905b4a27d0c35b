//! Requests that get an error.

use mila::Random;
use mila::nn::{Depth, ModuleExt};
use serde_json::{Value, json};

use super::answers::with;
use crate::common::http::{CHAT, COMPLETIONS, Response, Served, trained};

fn chat(message: Value) -> Value {
    json!({"messages": [with(json!({"role": "user", "content": "hi"}), &message)]})
}

#[test]
fn a_bad_or_unsupported_parameter_is_named() {
    let served = Served::start(|options| {
        options.engine.context = Some(32);
        options.queue = 0;
    });
    let invalid = "invalid_value";
    let unsupported = "unsupported_parameter";
    let both = [
        ("temperature", json!(-1), invalid),
        ("temperature", json!("hot"), invalid),
        ("top_p", json!(1.5), invalid),
        ("top_k", json!(-2), invalid),
        ("min_p", json!(2), invalid),
        ("repetition_penalty", json!(0), invalid),
        ("max_tokens", json!(-1), invalid),
        ("max_tokens", json!(1.5), invalid),
        ("seed", json!("7"), invalid),
        ("stop", json!(""), invalid),
        ("stop", json!([1]), invalid),
        ("stop", json!(vec!["a"; 65]), invalid),
        ("stop", json!("a".repeat(1025)), invalid),
        ("n", json!(0), invalid),
        ("n", json!(33), invalid),
        ("n", json!(u64::MAX), invalid),
        ("stream", json!("yes"), invalid),
        ("stream_options", json!({"include_usage": true}), invalid),
        ("temprature", json!(1), unsupported),
        ("frequency_penalty", json!(2.5), invalid),
        ("presence_penalty", json!(-3), invalid),
        ("logit_bias", json!({"1": 101}), invalid),
        ("logit_bias", json!({"99999": 1}), invalid),
        ("logit_bias", json!({"the": 1}), invalid),
        ("best_of", json!(2), unsupported),
        ("web_search_options", json!({}), unsupported),
        ("suffix", json!("."), unsupported),
        ("functions", json!([{"name": "f"}]), unsupported),
        (
            "response_format",
            json!({"type": "json_schema", "json_schema": {"schema": {"not": {}}}}),
            "invalid_schema",
        ),
        ("structured_outputs", json!({"regex": "("}), "invalid_schema"),
    ];
    let mut cases = Vec::new();
    for (key, value, code) in both {
        cases.extend([COMPLETIONS, CHAT].map(|path| (path, json!({key: value}), key, code)));
    }
    let image = json!({"content": [{"type": "image_url", "image_url": {"url": "a.png"}}]});
    let tool = |name: &str| json!({"type": "function", "function": {"name": name}});
    let calling = |arguments: &str| json!({"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": arguments}}]});
    cases.extend([
        (COMPLETIONS, json!({"prompt": null}), "prompt", "missing_required_parameter"),
        (COMPLETIONS, json!({"prompt": ""}), "prompt", invalid),
        (COMPLETIONS, json!({"prompt": []}), "prompt", invalid),
        (COMPLETIONS, json!({"prompt": [1, "a"]}), "prompt", invalid),
        (COMPLETIONS, json!({"prompt": [99999]}), "prompt", invalid),
        (COMPLETIONS, json!({"prompt": vec!["a"; 33]}), "prompt", invalid),
        (COMPLETIONS, json!({"prompt": ["a", "a".repeat(32)]}), "prompt", "context_length_exceeded"),
        (COMPLETIONS, json!({"logprobs": 21}), "logprobs", invalid),
        (COMPLETIONS, json!({"top_logprobs": 1}), "top_logprobs", unsupported),
        (CHAT, json!({"messages": []}), "messages", invalid),
        (CHAT, json!({"messages": ["hi"]}), "messages[0]", invalid),
        (CHAT, chat(json!({"role": "function"})), "messages[0].role", invalid),
        (CHAT, chat(json!({"content": null})), "messages[0].content", "missing_required_parameter"),
        (CHAT, chat(json!({"tool_calls": [{}]})), "messages[0].tool_calls", unsupported),
        (CHAT, chat(calling("{")), "messages[0].tool_calls[0].function.arguments", invalid),
        (CHAT, json!({"echo": true}), "echo", unsupported),
        (CHAT, json!({"reasoning_effort": "high"}), "reasoning_effort", unsupported),
        (CHAT, json!({"response_format": {"type": "xml"}}), "response_format.type", invalid),
        (CHAT, json!({"chat_template_kwargs": {"messages": []}}), "chat_template_kwargs.messages", invalid),
        (CHAT, json!({"tools": [{"type": "custom"}]}), "tools[0].type", invalid),
        (CHAT, json!({"tools": [tool("a b")]}), "tools[0].function.name", invalid),
        (CHAT, json!({"tools": [tool("a"), tool("a")]}), "tools[1].function.name", invalid),
        (CHAT, json!({"tools": vec![tool("a"); 129]}), "tools", invalid),
        (CHAT, json!({"tools": [tool("a")], "tool_choice": tool("b")}), "tool_choice", invalid),
        (CHAT, json!({"tools": [tool("a")], "tool_choice": "a"}), "tool_choice", invalid),
        (CHAT, json!({"tool_choice": "required"}), "tool_choice", invalid),
        (COMPLETIONS, json!({"tools": [tool("a")]}), "tools", unsupported),
        (CHAT, chat(image), "messages[0].content[0].type", invalid),
        (CHAT, chat(json!({"content": "a".repeat(32)})), "messages", "context_length_exceeded"),
        (CHAT, json!({"top_logprobs": 2}), "top_logprobs", invalid),
        (CHAT, json!({"logprobs": true, "top_logprobs": 21}), "top_logprobs", invalid),
        (CHAT, json!({"max_tokens": 1, "max_completion_tokens": 2}), "max_tokens", invalid),
        (CHAT, json!({"stream": true, "stream_options": {"a": 1}}), "stream_options.a", unsupported),
    ]);
    for (path, more, param, code) in cases {
        let good = if path == CHAT { chat(json!({})) } else { json!({"prompt": "hi"}) };
        let error = served.client.post(path, &with(good, &more)).error(400);
        assert_eq!((&error["param"], &error["code"]), (&json!(param), &json!(code)), "{more}: {error}");
        assert_eq!(error["type"], "invalid_request_error");
    }
    served.client.await_sequences(0);
}

#[test]
fn what_is_wrong_with_a_request_as_a_whole_has_its_own_status() {
    let scratch = trained();
    std::fs::remove_file(scratch.path("run/chat_template.jinja")).unwrap();
    let served = Served::of(scratch, |options| options.max_body = 100);
    let post = "POST /v1/completions";
    let large = vec![b' '; 8 << 20];
    let at_the_limit = format!("{:<97}", r#"{"prompt": "a"}"#);
    served.client.send(post, "", format!("\u{feff}{at_the_limit}").as_bytes()).json();
    for (line, body, status, code) in [
        (post, &b""[..], 400, "invalid_json"),
        (post, b"{\"prompt\": ", 400, "invalid_json"),
        (post, b"[]", 400, "invalid_json"),
        (post, b"{\"prompt\": \"\xff\"}", 400, "invalid_json"),
        (post, br#"{"prompt": "a", "prompt": "b"}"#, 400, "invalid_json"),
        (post, br#"{"prompt": "a", "model": "gpt-4"}"#, 404, "model_not_found"),
        (post, &large[..101], 413, "body_too_large"),
        // This client sends all of it before it reads.
        (post, &large, 413, "body_too_large"),
        ("POST /v1/chat/completions", b"{}", 400, "no_chat_template"),
        ("POST /v1/embeddings", b"{}", 404, "unknown_url"),
        ("GET /v1/completions", b"", 405, "method_not_allowed"),
        ("DELETE /v1/models/mila", b"", 405, "method_not_allowed"),
    ] {
        assert_eq!(served.client.send(line, "", body).error(status)["code"], code, "{line}");
    }
    // Neither body ever ends.
    Response::read(served.client.open(post, "Content-Length: 99999999999\r\n", b"")).error(413);
    let chunk = format!("65\r\n{}\r\n", " ".repeat(0x65));
    Response::read(served.client.open(post, "Transfer-Encoding: chunked\r\n", chunk.as_bytes())).error(413);
}

#[test]
fn a_key_guards_every_route_but_health() {
    let served = Served::start(|options| options.api_key = Some("key".into()));
    for (header, is_right) in [
        ("Bearer key", true),
        ("bearer  key", true),
        ("Bearer ke", false),
        ("Bearer keys", false),
        ("Basic key", false),
        ("key", false),
    ] {
        for (line, body) in [("GET /v1/models", ""), ("POST /v1/completions", r#"{"prompt": "a"}"#)] {
            let response = served.client.send(line, &format!("Authorization: {header}\r\n"), body.as_bytes());
            assert_eq!(response.status, if is_right { 200 } else { 401 }, "{header}");
        }
    }
    for path in ["/v1/models", "/v1/models/mila", "/metrics", "/tokenizer_info", "/other"] {
        assert_eq!(served.client.get(path).error(401)["code"], "invalid_api_key");
    }
    assert_eq!(served.client.get("/health").json()["status"], "ok");
}

#[test]
fn without_a_key_only_this_machines_pages_are_served() {
    let open = Served::start(|_| {});
    let keyed = Served::start(|options| options.api_key = Some("key".into()));
    for (origin, status) in [
        ("http://localhost:3000", 200),
        ("http://[::1]", 200),
        ("app://editor", 200),
        ("https://example.com", 403),
        ("http://localhost.example.com", 403),
        ("null", 403),
    ] {
        let headers = format!("Origin: {origin}\r\nAuthorization: Bearer key\r\n");
        let statuses =
            [&open, &keyed].map(|served| served.client.send("GET /v1/models", &headers, b"").status);
        assert_eq!(statuses, [status, 200], "{origin}");
    }
}

#[test]
fn without_a_key_only_requests_addressed_to_the_server_are_answered() {
    let open = Served::start(|options| options.allowed_hosts.push("llm.example.invalid".into()));
    let keyed = Served::start(|options| options.api_key = Some("key".into()));
    for (request, status) in [
        ("/v1/models HTTP/1.1\r\nHost: LocalHost.:9", 200),
        ("/v1/models HTTP/1.1\r\nHost: 127.0.0.1", 200),
        ("/v1/models HTTP/1.1\r\nHost: [::1]:8080", 200),
        ("/v1/models HTTP/1.1\r\nHost: llm.example.invalid\r\nOrigin: https://llm.example.invalid", 200),
        ("/v1/models HTTP/1.0", 200),
        ("http://localhost/v1/models HTTP/1.1\r\nHost: localhost", 200),
        ("/v1/models HTTP/1.1\r\nHost: example.invalid", 403),
        ("/health HTTP/1.1\r\nHost: example.invalid", 403),
        ("/v1/models HTTP/1.0\r\nHost: example.invalid", 403),
        ("/v1/models HTTP/1.1\r\nHost: localhost.example.invalid", 403),
        ("/v1/models HTTP/1.1\r\nHost: example.invalid@localhost", 403),
        ("/v1/models HTTP/1.1\r\nHost: 192.0.2.7", 403),
        ("/v1/models HTTP/1.1\r\nHost: localhost\r\nHost: example.invalid", 403),
        ("/v1/models HTTP/1.1\r\nHost: example.invalid\r\nX-Forwarded-Host: localhost", 403),
        ("http://example.invalid/v1/models HTTP/1.1\r\nHost: localhost", 403),
        ("/v1/models HTTP/1.1\r\nHost: ", 403),
        ("/v1/models HTTP/1.1", 403),
    ] {
        let whole = format!("GET {request}\r\nAuthorization: Bearer key\r\nConnection: close\r\n\r\n");
        let [without, with] =
            [&open, &keyed].map(|served| Response::read(served.client.write(whole.as_bytes())));
        assert_eq!([without.status, with.status], [status, 200], "{request}");
        if request.ends_with("Host: example.invalid") {
            assert!(without.error(403)["message"].to_string().contains("`--allow-host example.invalid`"));
        }
    }
}

#[test]
fn an_answer_that_is_not_streamed_has_a_limit_of_log_probabilities() {
    let served = Served::start(|options| options.max_logprobs = 60);
    let ask = |tokens: usize, ignore_eos: bool, stream: bool| {
        let request = json!({"prompt": "a", "n": 2, "logprobs": 2, "temperature": 0, "max_tokens": tokens,
            "ignore_eos": ignore_eos, "stream": stream});
        served.client.post(COMPLETIONS, &request)
    };
    // More answers than the server could hold at once.
    for ignore_eos in [false, true].repeat(3) {
        assert_eq!(ask(10, ignore_eos, false).json()["usage"]["completion_tokens"], 20);
        for tokens in [11, 999_000] {
            assert_eq!(ask(tokens, ignore_eos, false).error(400)["code"], "answer_too_large");
        }
    }
    assert_eq!(ask(11, true, true).events().len(), 22);
}

#[test]
fn any_values_in_any_keys_get_an_answer_or_a_clients_error() {
    let served = Served::start(|options| options.engine.context = Some(24));
    let keys = "prompt messages max_tokens temperature top_p top_k min_p repetition_penalty seed stop n stream \
                stream_options logprobs top_logprobs ignore_eos user echo logit_bias frequency_penalty tools tool_choice \
                response_format structured_outputs chat_template_kwargs";
    let keys = Vec::from_iter(keys.split_whitespace());
    let values = json!([
        null, true, 0, 1, 3, 0.5, -0.0, 1e-320, 1e308, u64::MAX, i64::MIN, "", "a", "\u{0}é", [], [0], [[]], ["a"], [[255]],
        [{}], [{"role": "system", "content": []}], {}
    ]);
    let values = values.as_array().unwrap();
    let mut answered = 0;
    for case in 0..400 {
        let any = |index, bound: usize| Random::new(case).below(index, bound as u64) as usize;
        let (path, mut request) =
            [(CHAT, chat(json!({}))), (COMPLETIONS, json!({"prompt": "a"}))][any(0, 2)].clone();
        for change in 0..=any(1, 2) as u64 {
            request[keys[any(2 + change, keys.len())]] = values[any(5 + change, values.len())].clone();
        }
        let response = served.client.post(path, &request);
        assert!(response.status == 400 || !response.body.contains("\"error\""), "{request}: {response:?}");
        answered += usize::from(response.status == 200);
    }
    assert!((40..360).contains(&answered), "{answered}");
}

#[test]
fn a_failed_step_fails_its_requests_and_not_the_server() {
    let scratch = trained();
    let device = crate::common::cpu();
    let model = mila::LanguageModel::open(scratch.path("run"), &device).unwrap();
    for (_, parameter) in model.model().named_parameters(Depth::All) {
        let spec = parameter.spec();
        parameter
            .bind(mila::Tensor::from_fn(spec.shape, spec.dtype, &device, |_| f64::NAN).unwrap())
            .unwrap();
    }
    std::fs::remove_dir_all(scratch.path("run")).unwrap();
    model.save(scratch.path("run")).unwrap();
    let served = Served::of(scratch, |_| {});
    let error = served.client.post(COMPLETIONS, &json!({"prompt": "a"})).error(500);
    assert!(error["type"] == "server_error" && error["message"].as_str().unwrap().contains("non-finite"));
    let events = served.client.post(COMPLETIONS, &json!({"prompt": "a", "stream": true})).events();
    assert_eq!(events, [json!({"error": error})]);
    served.client.await_sequences(0);
}

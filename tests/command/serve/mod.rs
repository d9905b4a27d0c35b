//! `Server` and `mila serve`, over real connections on loopback.

mod answers;
mod extras;
mod load;
mod refusals;

use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;

use serde_json::json;

use crate::common::http::{CHAT, COMPLETIONS, Client, Response, endless, trained};
use crate::{command, object, outcome};

#[cfg(unix)]
#[test]
fn the_command_serves_on_loopback_until_a_signal() {
    let scratch = trained();
    let mut serve = command(&scratch, "serve ./run --port 0 --verbose --grace 0");
    let mut child = serve.env("MILA_API_KEY", "s3cret").stderr(Stdio::piped()).spawn().unwrap();
    let mut stderr = BufReader::new(child.stderr.take().unwrap());
    let mut said = String::new();
    stderr.read_line(&mut said).unwrap();
    let address = said.strip_prefix("Serving ./run at http://").and_then(|rest| rest.strip_suffix("/v1\n"));
    let client = Client(address.expect(&said).parse().unwrap());
    assert!(client.0.ip().is_loopback());

    let key = "Authorization: Bearer s3cret\r\n";
    let post = |path, body: serde_json::Value| {
        client.send(&format!("POST {path}"), key, body.to_string().as_bytes())
    };
    let answer = post(COMPLETIONS, json!({"model": "./run", "prompt": "the", "seed": 5, "max_tokens": 40}));
    let generated = object(&scratch, "generate run --prompt the --seed 5 --max-tokens 40");
    assert_eq!(answer.json()["choices"][0]["text"], generated["text"]);
    for content in ["the cat", "the cap"] {
        post(CHAT, json!({"messages": [{"role": "user", "content": content}], "max_tokens": 2})).json();
    }
    client.get("/v1/models").error(401);

    let body = endless(false).to_string();
    let headers = format!("{key}Content-Length: {}\r\n", body.len());
    let running = client.open("POST /v1/completions", &headers, body.as_bytes());
    client.await_sequences(1);
    let kill = format!("kill -TERM {}", child.id());
    assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    assert_eq!(Response::read(running).error(503)["code"], "shutting_down");
    assert!(child.wait().unwrap().success());
    stderr.read_to_string(&mut said).unwrap();
    // The second chat shares `u:the ca` with the first.
    for line in
        ["12 prompt tokens (0 cached), 2 new", "12 prompt tokens (8 cached), 2 new", "GET /v1/models: 401"]
    {
        assert!(said.contains(line) && !said.contains("s3cret"), "{said}");
    }
}

#[test]
fn a_server_that_cannot_work_does_not_start() {
    let scratch = trained();
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    scratch.train("ids", &[]).unwrap();
    std::fs::remove_file(scratch.path("ids/tokenizer.json")).unwrap();
    for (line, cause) in [
        (format!("run --port {}", taken.local_addr().unwrap().port()), "choose another port"),
        ("run --port 0 --json".into(), "--json"),
        ("run --port 0 --batch 0".into(), "`batch`"),
        ("run --port 0 --queue 99999999999".into(), "`queue`"),
        ("run --port 0 --max-body 0".into(), "`max_body`"),
        ("run --port 0 --context 2000000".into(), "`context`"),
        ("run --port 0 --context 1".into(), "`context`"),
        ("run --port 0 --timeout 0".into(), "`timeout`"),
        ("run --port 0 --allow-host http://a".into(), "a name alone"),
        ("run --port 0 --api-key=".into(), "API key"),
        ("ids --port 0".into(), "no tokenizer"),
    ] {
        let outcome = outcome(&mut command(&scratch, &format!("serve {line}")));
        assert!(outcome.status == Some(1) && outcome.stderr.contains(cause), "{line}: {}", outcome.stderr);
    }
}

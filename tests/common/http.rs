//! A server with a tiny model, and an HTTP client of the tests' own.
#![cfg(feature = "serve")]

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use mila::{LanguageModel, ServeOptions, Server};
use serde_json::{Value, json};

use super::runs::{Scratch, TEMPLATE};

pub const COMPLETIONS: &str = "/v1/completions";
pub const CHAT: &str = "/v1/chat/completions";

/// A test that waits this long has failed.
const FOREVER: Duration = Duration::from_secs(120);

/// A scratch folder with the model `run`, which has a byte tokenizer and a chat template, and never emits an end token.
pub fn trained() -> Scratch {
    let scratch = Scratch::new();
    let rope = ["model.embedding=embedding", "model.block.attention.rope=true", "model.context=1000000"];
    scratch.train("run", &[&rope[..], &["tokenizer=byte", "train.steps=60"]].concat()).unwrap();
    scratch.write("run/chat_template.jinja", TEMPLATE);
    scratch
}

/// A completion that would take hours.
pub fn endless(stream: bool) -> Value {
    json!({"prompt": "the", "max_tokens": 999_000, "stream": stream})
}

pub struct Served {
    pub server: Server,
    pub client: Client,
    pub scratch: Scratch,
}

impl Served {
    pub fn start(change: impl FnOnce(&mut ServeOptions)) -> Self {
        Self::of(trained(), change)
    }

    pub fn of(scratch: Scratch, change: impl FnOnce(&mut ServeOptions)) -> Self {
        let mut options = ServeOptions::default();
        options.address.set_port(0);
        change(&mut options);
        let model = LanguageModel::open(scratch.path("run"), &super::cpu()).unwrap();
        let server = Server::start(model, &options).unwrap();
        Self { client: Client(server.address()), server, scratch }
    }

    /// A copy of its model, to compare with.
    pub fn model(&self) -> LanguageModel {
        LanguageModel::open(self.scratch.path("run"), &super::cpu()).unwrap()
    }
}

#[derive(Clone, Copy)]
pub struct Client(pub SocketAddr);

impl Client {
    /// Sends `line`, as in `GET /health`, with `headers`, each of which ends in CRLF, and then `body` as it is.
    pub fn open(self, line: &str, headers: &str, body: &[u8]) -> TcpStream {
        let head = format!("{line} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{headers}\r\n");
        self.write(&[head.as_bytes(), body].concat())
    }

    /// Sends these bytes and no others.
    pub fn write(self, request: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(self.0).unwrap();
        stream.set_read_timeout(Some(FOREVER)).unwrap();
        stream.write_all(request).unwrap();
        stream
    }

    pub fn send(self, line: &str, headers: &str, body: &[u8]) -> Response {
        Response::read(self.open(line, &format!("{headers}Content-Length: {}\r\n", body.len()), body))
    }

    pub fn get(self, path: &str) -> Response {
        self.send(&format!("GET {path}"), "", b"")
    }

    /// Posts, and leaves the response unread.
    pub fn begin(self, path: &str, body: &Value) -> TcpStream {
        let body = body.to_string();
        self.open(&format!("POST {path}"), &format!("Content-Length: {}\r\n", body.len()), body.as_bytes())
    }

    pub fn post(self, path: &str, body: &Value) -> Response {
        Response::read(self.begin(path, body))
    }

    /// Waits until this many sequences run or wait.
    #[track_caller]
    pub fn await_sequences(self, count: usize) {
        let start = Instant::now();
        while self.get("/health").json()["sequences"] != count {
            assert!(start.elapsed() < FOREVER, "the server never had {count} sequences");
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    /// The status line and the headers, in lower case.
    pub headers: String,
    pub body: String,
}

impl Response {
    pub fn read(mut stream: TcpStream) -> Self {
        let mut all = String::new();
        stream.read_to_string(&mut all).unwrap();
        let (head, mut rest) = all.split_once("\r\n\r\n").unwrap();
        let headers = head.to_lowercase();
        let mut body = String::new();
        while headers.contains("transfer-encoding: chunked") && !rest.is_empty() {
            let (size, after) = rest.split_once("\r\n").unwrap();
            let (chunk, after) = after.split_at(usize::from_str_radix(size, 16).unwrap());
            body += chunk;
            rest = after.strip_prefix("\r\n").unwrap();
        }
        Self { status: head[9..12].parse().unwrap(), headers, body: body + rest }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert!(self.status == 200 && self.headers.contains("content-type: application/json"), "{self:?}");
        serde_json::from_str(&self.body).unwrap()
    }

    /// A stream's chunks, before its `[DONE]`.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        assert!(self.status == 200 && self.headers.contains("content-type: text/event-stream"), "{self:?}");
        let events = self.body.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
    }

    /// The body of an error with this status, which must have OpenAI's keys.
    #[track_caller]
    pub fn error(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{self:?}");
        let error = serde_json::from_str::<Value>(&self.body).unwrap()["error"].take();
        assert_eq!(Vec::from_iter(error.as_object().unwrap().keys()), ["message", "type", "param", "code"]);
        error
    }
}

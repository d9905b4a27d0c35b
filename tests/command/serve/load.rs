//! Many clients, clients that leave, and stopping.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use mila::Sampling;
use serde_json::json;

use super::answers::written;
use crate::common::alone;
use crate::common::http::{COMPLETIONS, Response, Served, endless};
use crate::common::runs::TEXT;

#[test]
fn thirty_two_at_once_each_get_their_solo_answer() {
    for batch in [32, 5] {
        let served = Served::start(|options| {
            options.engine.batch = batch;
            options.engine.chunk = 40;
        });
        // Some prompts share a prefix, and some are prefilled in several chunks.
        let prompts = Vec::from_iter((0..32).map(|index| &TEXT[index % 7..10 + 2 * index]));
        let request = |prompt| json!({"prompt": prompt, "temperature": 0, "max_tokens": 80, "logprobs": 0});
        // This request fills the batch until all the others have arrived.
        let blocker =
            served.client.begin(COMPLETIONS, &json!({"prompt": vec!["a"; batch], "max_tokens": 999_000}));
        served.client.await_sequences(batch);
        let pending =
            Vec::from_iter(prompts.iter().map(|prompt| served.client.begin(COMPLETIONS, &request(prompt))));
        served.client.await_sequences(batch + 32);
        drop(blocker);
        let mut model = served.model();
        for (prompt, pending) in prompts.iter().zip(pending) {
            let alone =
                alone(&mut model, &prompt.bytes().map(u32::from).collect::<Vec<_>>(), &Sampling::greedy(80));
            let choice = &Response::read(pending).json()["choices"][0];
            assert_eq!(
                (&choice["text"], &choice["logprobs"]["token_logprobs"]),
                (&json!(alone.text), &written(alone.logprobs))
            );
        }
    }
}

#[test]
fn a_full_queue_refuses_until_a_client_leaves() {
    for stream in [false, true] {
        let Served { client, server: _server, .. } = Served::start(|options| {
            options.engine.batch = 1;
            options.queue = 1;
        });
        let short = json!({"prompt": "a"});
        let running = client.begin(COMPLETIONS, &endless(stream));
        client.await_sequences(1);
        // This request needs room for two sequences, and must keep none when it is refused.
        client.post(COMPLETIONS, &json!({"prompt": "a", "n": 2})).error(429);
        let waiting = client.begin(COMPLETIONS, &endless(stream));
        client.await_sequences(2);
        let refused = client.post(COMPLETIONS, &short);
        assert!(refused.error(429)["code"] == "queue_full" && refused.headers.contains("retry-after: 1"));

        drop(waiting);
        client.await_sequences(1);
        let next = client.begin(COMPLETIONS, &short);
        drop(running);
        assert_eq!(Response::read(next).json()["usage"]["completion_tokens"], 16);
    }
}

#[test]
fn stopping_takes_no_new_client_and_waits_for_those_that_it_has() {
    let Served { client, server, .. } = Served::start(|options| {
        options.engine.batch = 1;
        options.grace = Duration::MAX;
    });
    let _idle = TcpStream::connect(client.0).unwrap();
    let running = client.begin(COMPLETIONS, &endless(false));
    client.await_sequences(1);
    let waiting = client.begin(COMPLETIONS, &json!({"prompt": "a"}));
    client.await_sequences(2);
    let stopping = thread::spawn(|| server.stop());
    while TcpStream::connect(client.0).is_ok() {
        thread::sleep(Duration::from_millis(1));
    }
    drop(running);
    assert_eq!(Response::read(waiting).json()["choices"][0]["finish_reason"], "length");
    stopping.join().unwrap().unwrap();
}

#[test]
fn a_stream_that_outlasts_the_grace_ends_with_an_error() {
    let Served { client, server, .. } = Served::start(|options| options.grace = Duration::ZERO);
    let running = client.begin(COMPLETIONS, &endless(true));
    // The status has been sent.
    running.peek(&mut [0]).unwrap();
    let reading = thread::spawn(|| Response::read(running).events());
    assert!(server.is_running());
    server.stop().unwrap();
    assert_eq!(reading.join().unwrap().pop().unwrap()["error"]["code"], "shutting_down");
}

#[test]
fn the_choices_of_a_prompt_prefill_it_once() {
    let (lines, logged) = mpsc::channel();
    let served = Served::start(|options| {
        options.log = Some(Arc::new(move |line| lines.send(line.to_owned()).unwrap()))
    });
    served.client.post(COMPLETIONS, &json!({"prompt": &TEXT[..50], "n": 3, "max_tokens": 1})).json();
    for cached in [0, 49, 49] {
        let line = logged.recv().unwrap();
        assert!(line.starts_with(&format!("50 prompt tokens ({cached} cached), 1 new")), "{line}");
    }
}

/// A stream of `n` choices, each of which is many times what a connection holds.
fn long_stream(n: usize, tokens: usize) -> serde_json::Value {
    json!({"prompt": "a", "n": n, "max_tokens": tokens, "logprobs": 20, "stream": true, "seed": 1, "ignore_eos": true})
}

#[test]
fn an_unread_stream_stops_its_own_generation_and_no_other() {
    let (lines, logged) = mpsc::channel();
    let served = Served::start(|options| {
        options.timeout = Duration::from_secs(3600);
        options.log = Some(Arc::new(move |line| lines.send(line.to_owned()).unwrap()));
    });
    // It fills the batch, and has as many again in the queue.
    let unread = served.client.begin(COMPLETIONS, &long_stream(64, 999_000));
    served.client.await_sequences(64);
    let other = json!({"prompt": "a", "max_tokens": 1000, "ignore_eos": true});
    assert_eq!(served.client.post(COMPLETIONS, &other).json()["usage"]["completion_tokens"], 1000);
    assert!(logged.recv().unwrap().contains("1000 new"));

    drop(unread);
    served.client.await_sequences(0);
    served.server.stop().unwrap();
    let new_tokens = |line: String| line.split(' ').nth(5).unwrap().parse::<usize>().unwrap();
    let made = Vec::from_iter(logged.try_iter().map(new_tokens));
    assert!(made.len() == 32 && made.iter().all(|&count| count < 500), "{made:?}");
}

#[test]
fn streams_that_waited_for_their_readers_are_what_they_would_have_been() {
    let served = Served::start(|options| {
        options.engine.batch = 2;
        options.timeout = Duration::from_secs(3600);
    });
    let choices = |stream: TcpStream| {
        let mut choices =
            Vec::from_iter(Response::read(stream).events().iter().map(|chunk| chunk["choices"][0].clone()));
        choices.sort_by_key(|choice| choice["index"].as_u64());
        choices
    };
    let request = long_stream(2, 1500);
    let expected = choices(served.client.begin(COMPLETIONS, &request));
    // The first stream keeps its KV cache while it is paused, and the second is evicted.
    let unread = [2, 4].map(|sequences| {
        let stream = served.client.begin(COMPLETIONS, &request);
        served.client.await_sequences(sequences);
        stream
    });
    served.client.post(COMPLETIONS, &json!({"prompt": "a"})).json();
    assert_eq!(served.client.get("/health").json()["sequences"], 4);
    for stream in unread.into_iter().rev() {
        assert!(choices(stream) == expected);
    }
}

#[test]
fn a_client_that_stalls_is_dropped() {
    let served = Served::start(|options| options.timeout = Duration::from_secs(1));
    let client = served.client;
    let unread = json!({"prompt": "a", "n": 32, "max_tokens": 999_000, "logprobs": 20, "stream": true});
    let mut unread = client.begin(COMPLETIONS, &unread);
    unread.read_exact(&mut [0]).unwrap();
    client.await_sequences(0);

    Response::read(client.open("POST /v1/completions", "Content-Length: 9\r\n", b"{")).error(408);
    // An idle client hears of the end, and can still write: what it writes is drained, for the sake of a 413.
    let mut idle = TcpStream::connect(client.0).unwrap();
    assert_eq!(idle.read(&mut [0]).unwrap(), 0);
    for _ in 0..2 {
        idle.write_all(b"late").unwrap();
        thread::sleep(Duration::from_millis(20));
    }
}

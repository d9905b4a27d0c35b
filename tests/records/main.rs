//! Supervised fine-tuning (SFT) on a user's own records, through the command.
#![cfg(all(feature = "cli", feature = "tables"))]

#[path = "../common/mod.rs"]
mod common;
#[allow(dead_code, reason = "only its layer is used")]
#[path = "../../examples/hand_written_layer.rs"]
mod hand_written;
#[allow(dead_code, reason = "only its layer is used")]
#[path = "../../examples/custom_layer.rs"]
mod traced;

mod base;
mod epochs;
mod exports;
mod lengths;
mod released;
mod reporting;
mod schedules;
mod special_tokens;
mod stopping;
mod tokens;

use common::command::{command, fail, object, outcome, succeed};
use common::runs::Scratch;
use serde_json::{Value, json};

fn lines(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}

fn pair(prompt: &str, completion: &str) -> Value {
    json!({"prompt": prompt, "completion": completion})
}

fn chat(question: &str, answer: &str) -> Value {
    json!({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]})
}

fn read_json(scratch: &Scratch, name: &str) -> Value {
    serde_json::from_slice(&scratch.read(name)).unwrap()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

/// The greedy reply of `model` in a chat.
fn reply(scratch: &Scratch, model: &str, question: &str) -> String {
    scratch.write("asked", question);
    let mut chat = command(scratch, &format!("chat {model} --temperature 0 --max-tokens 20"));
    let said = outcome(chat.stdin(std::fs::File::open(scratch.path("asked")).unwrap()));
    assert_eq!(said.status, Some(0), "{}", said.stderr);
    said.stdout.trim_end().into()
}

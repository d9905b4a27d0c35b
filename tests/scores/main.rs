//! Scoring a model, improving it by DPO or distillation, and quantizing it, through the command.
#![cfg(all(feature = "cli", feature = "tables"))]

#[allow(dead_code, reason = "only its models are used")]
#[path = "../records/base.rs"]
mod base;
#[path = "../common/mod.rs"]
mod common;

mod against;
mod answers;
mod choices;
mod distill;
mod dpo;
mod pairs;
mod prompts;
mod quantize;
mod tracking;

use common::command::{command, fail, object, objects, outcome, succeed};
use common::runs::Scratch;
use mila::LanguageModel;
use mila::prelude::*;
use serde_json::{Value, json};

fn lines(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}

fn read_json(scratch: &Scratch, name: &str) -> Value {
    serde_json::from_slice(&scratch.read(name)).unwrap()
}

fn read_lines(scratch: &Scratch, name: &str) -> Vec<Value> {
    common::runs::json_lines(&String::from_utf8(scratch.read(name)).unwrap())
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

#[track_caller]
fn assert_says(message: &str, expected: &str) {
    assert!(message.contains(expected), "`{expected}` is not in: {message}");
}

/// The reference of these tests: a plain forward pass over one sequence, which holds all its logits.
struct Plain(LanguageModel, Tensor);

impl Plain {
    fn open(scratch: &Scratch, name: &str) -> Self {
        let mut model = LanguageModel::open(scratch.path(name), &common::cpu()).unwrap();
        let context = model.model().config().context;
        let logits = model.model_mut().build(Build::evaluation([1, context])).unwrap().new_output().unwrap();
        Self(model, logits)
    }

    /// For each of `ids`, the log-probabilities of the next token at `temperature`.
    fn rows(&mut self, ids: &[u32], temperature: f64) -> Vec<Vec<f64>> {
        let ids = Vec::from_iter(ids.iter().map(|&id| id as i32));
        let ids = Tensor::from_slice(&ids, [1, ids.len()], &common::cpu()).unwrap();
        self.0.model_mut().forward(&ids, &mut self.1).unwrap();
        let normalize = |row: &[f64]| {
            let total = row.iter().map(|logit| (logit / temperature).exp()).sum::<f64>().ln();
            row.iter().map(|logit| logit / temperature - total).collect()
        };
        self.1.to_vec::<f64>().unwrap().chunks(self.1.shape().width()).map(normalize).collect()
    }

    fn log_prob(&mut self, prompt: &[u32], answer: &[u32]) -> f64 {
        let ids = [prompt, answer].concat();
        let rows = self.rows(&ids[..ids.len() - 1], 1.0);
        rows[prompt.len() - 1..].iter().zip(answer).map(|(row, &id)| row[id as usize]).sum()
    }
}

fn kl(p: &[f64], q: &[f64]) -> f64 {
    p.iter().zip(q).map(|(p, q)| p.exp() * (p - q)).sum()
}

fn likeliest(row: &[f64]) -> usize {
    (0..row.len()).rev().max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap()
}

/// Some letters that follow from `seed`.
fn word(seed: usize, longest: u64) -> String {
    let random = mila::Random::new(seed as u64);
    (0..=random.below(99, longest)).map(|at| char::from(b'a' + random.below(at, 6) as u8)).collect()
}

/// The queue of a ticket follows from its first letter.
const QUEUES: [&str; 3] = ["billing", "sales", "repairs"];

/// A folder with `tickets.csv`, and with `route.json`, which learns its queues from scratch.
fn tickets() -> Scratch {
    let scratch = Scratch::new();
    let row = |id: usize| format!("{id},{}{} ,{}\n", ["x", "y", "z"][id % 3], word(id, 4), QUEUES[id % 3]);
    scratch.write("tickets.csv", format!("id,body,queue\n{}", String::from_iter((0..120).map(row))));
    let config = json!({
        "model": {"width": 32, "layers": 1, "context": 48, "block": {"attention": {"heads": 2}, "mlp": {"hidden": 32}}},
        "tokenizer": "byte",
        "data": {"train": "tickets.csv", "columns": {"prompt": "body", "completion": "queue"}},
        "train": {"steps": 120, "batch": 4, "sequence": 32, "eval_every": 0, "optimizer": {"lr": 0.01}},
        "report": {"sample_tokens": 0}
    });
    scratch.write("route.json", config.to_string());
    scratch
}

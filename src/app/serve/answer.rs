//! A request's answer in OpenAI's form, whole or in chunks.

use std::future::poll_fn;

use serde::Serialize;
use serde_json::{Value, json};

use super::budget::{Budget, Share};
use super::fault::Fault;
use super::logprobs::Logprobs;
use super::pieces::{Piece, Pieces};
use super::request::{Api, Order, Reader};
use crate::infer::{Finish, new_seed};
use crate::tokenizer::Tokenizer;

#[derive(Serialize)]
struct Body<'a> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    choices: Vec<Choice<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    /// `text`, `message` or `delta`.
    #[serde(flatten)]
    said: Value,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
}

pub(super) struct Answer {
    order: Order,
    id: String,
    created: i64,
    model: String,
    tokenizer: Tokenizer,
    /// For each choice, the characters before its next token, the prompt's included.
    offsets: Vec<usize>,
    new_tokens: usize,
    unfinished: usize,
}

impl Answer {
    pub fn new(order: Order, reader: &Reader) -> Self {
        let prefix = if order.api == Api::Chat { "chatcmpl" } else { "cmpl" };
        let offsets = Vec::from_iter(order.prompt_characters.iter().flat_map(|&count| vec![count; order.n]));
        Self {
            id: format!("{prefix}-{:016x}", new_seed()),
            created: chrono::Utc::now().timestamp(),
            model: reader.model_id.clone(),
            tokenizer: reader.tokenizer.clone(),
            unfinished: offsets.len(),
            offsets,
            new_tokens: 0,
            order,
        }
    }

    pub fn is_complete(&self) -> bool {
        self.unfinished == 0
    }

    /// Waits for every choice to end.
    pub async fn gather(
        &mut self,
        mut pieces: Pieces,
        budget: &Budget,
    ) -> Result<(Vec<Piece>, Share), Fault> {
        let mut share = Share::default();
        let mut choices = vec![Piece::default(); self.unfinished];
        while !self.is_complete() {
            let piece = poll_fn(|context| pieces.poll_next(context)).await?;
            self.count(&piece);
            let whole = &mut choices[piece.choice];
            whole.choice = piece.choice;
            whole.finish = piece.finish;
            whole.text += &piece.text;
            if self.order.logprobs {
                budget.take(piece.tokens.iter().map(|(_, others)| 1 + others.len()).sum(), &mut share)?;
                whole.tokens.extend(piece.tokens);
            }
        }
        Ok((choices, share))
    }

    /// The JSON of what [`gather`](Self::gather) gave.
    pub fn whole(mut self, choices: &[Piece]) -> String {
        self.render(choices, self.usage())
    }

    /// The chunks before any token: a chat's say who speaks.
    pub fn opening(&self) -> Vec<String> {
        let said = json!({"delta": {"role": "assistant", "content": ""}});
        let role = |index| Choice { index, said: said.clone(), logprobs: None, finish_reason: None };
        let choices = if self.order.api == Api::Chat { self.offsets.len() } else { 0 };
        (0..choices).map(|index| self.body(vec![role(index)], Value::Null)).collect()
    }

    /// The chunks for one piece: none if it has nothing to show, and after the last, any usage.
    pub fn chunks(&mut self, piece: Piece) -> Vec<String> {
        self.count(&piece);
        let has_news = !piece.text.is_empty() || piece.finish.is_some() || self.order.logprobs;
        let news = has_news.then(|| self.render(&[piece], Value::Null));
        let is_due = self.is_complete() && self.order.include_usage;
        news.into_iter().chain(is_due.then(|| self.body(Vec::new(), self.usage()))).collect()
    }

    fn count(&mut self, piece: &Piece) {
        self.new_tokens += piece.tokens.len();
        self.unfinished -= usize::from(piece.finish.is_some());
    }

    fn usage(&self) -> Value {
        let (prompt, new): (usize, _) = (self.order.prompts.iter().map(Vec::len).sum(), self.new_tokens);
        json!({"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new})
    }

    fn render(&mut self, pieces: &[Piece], usage: Value) -> String {
        let choices = pieces.iter().map(|Piece { choice: index, text, tokens, finish }| {
            let said = match (self.order.api, self.order.stream) {
                (Api::Completions, _) => json!({"text": text}),
                (Api::Chat, true) => json!({"delta": {"content": text}}),
                (Api::Chat, false) => {
                    json!({"message": {"role": "assistant", "content": text, "refusal": null}})
                }
            };
            let logprobs = self.order.logprobs.then(|| match self.order.api {
                Api::Completions => Logprobs::completion(tokens, &self.tokenizer, &mut self.offsets[*index]),
                Api::Chat => Logprobs::chat(tokens, &self.tokenizer),
            });
            let reason =
                |finish| if matches!(finish, Finish::Length | Finish::Context) { "length" } else { "stop" };
            Choice { index: *index, said, logprobs, finish_reason: finish.map(reason) }
        });
        let choices = choices.collect();
        self.body(choices, usage)
    }

    fn body(&self, choices: Vec<Choice<'_>>, usage: Value) -> String {
        let object = match (self.order.api, self.order.stream) {
            (Api::Completions, _) => "text_completion",
            (Api::Chat, false) => "chat.completion",
            (Api::Chat, true) => "chat.completion.chunk",
        };
        // In a stream that ends with its usage, the other chunks have `null`.
        let usage = Some(usage).filter(|usage| !usage.is_null() || self.order.include_usage);
        let body = Body { id: &self.id, object, created: self.created, model: &self.model, choices, usage };
        serde_json::to_string(&body).unwrap_or_else(|error| Fault::internal(error).body().to_string())
    }
}

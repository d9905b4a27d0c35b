//! A request's answer in OpenAI's form, whole or in chunks.

use std::future::poll_fn;

use serde::Serialize;
use serde_json::{Value, json};

use super::budget::{Budget, Share};
use super::deltas::{Delta, DeltaReceiver};
use super::error::ApiError;
use super::logprobs::Logprobs;
use super::request::{Api, GenerationRequest, RequestParser};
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
    content: Value,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
}

/// Builds the response to one request from its deltas.
pub(super) struct Answer {
    request: GenerationRequest,
    id: String,
    created: i64,
    model: String,
    tokenizer: Tokenizer,
    /// For each choice, the characters before its next token, the prompt's included.
    offsets: Vec<usize>,
    new_tokens: usize,
    /// How many choices have not ended yet.
    unfinished: usize,
}

impl Answer {
    pub fn new(request: GenerationRequest, parser: &RequestParser) -> Self {
        let prefix = if request.api == Api::Chat { "chatcmpl" } else { "cmpl" };
        let offsets =
            Vec::from_iter(request.prompt_characters.iter().flat_map(|&count| vec![count; request.n]));
        Self {
            id: format!("{prefix}-{:016x}", new_seed()),
            created: chrono::Utc::now().timestamp(),
            model: parser.model_id.clone(),
            tokenizer: parser.tokenizer.clone(),
            unfinished: offsets.len(),
            offsets,
            new_tokens: 0,
            request,
        }
    }

    pub fn is_complete(&self) -> bool {
        self.unfinished == 0
    }

    /// Waits for every choice to end. Returns each choice's deltas merged into one, and their share of `budget`.
    pub async fn gather(
        &mut self,
        mut deltas: DeltaReceiver,
        budget: &Budget,
    ) -> Result<(Vec<Delta>, Share), ApiError> {
        let mut share = Share::default();
        let mut choices = vec![Delta::default(); self.unfinished];
        while !self.is_complete() {
            let delta = poll_fn(|context| deltas.poll_next(context)).await?;
            self.count(&delta);
            let whole = &mut choices[delta.choice];
            whole.choice = delta.choice;
            whole.finish = delta.finish;
            whole.text += &delta.text;
            if self.request.logprobs {
                budget.take(delta.tokens.iter().map(|(_, others)| 1 + others.len()).sum(), &mut share)?;
                whole.tokens.extend(delta.tokens);
            }
        }
        Ok((choices, share))
    }

    /// The JSON of a non-streamed response, from the choices that [`gather`](Self::gather) returned.
    pub fn whole(mut self, choices: &[Delta]) -> String {
        self.render(choices, self.usage())
    }

    /// The chunks that precede any token. A chat has one for each choice, which gives the role.
    pub fn first_chunks(&self) -> Vec<String> {
        let content = json!({"delta": {"role": "assistant", "content": ""}});
        let role = |index| Choice { index, content: content.clone(), logprobs: None, finish_reason: None };
        let choices = if self.request.api == Api::Chat { self.offsets.len() } else { 0 };
        (0..choices).map(|index| self.body(vec![role(index)], Value::Null)).collect()
    }

    /// The chunks to stream for one delta: none if it has nothing to show. The usage follows the last, if asked for.
    pub fn chunks(&mut self, delta: Delta) -> Vec<String> {
        self.count(&delta);
        let mut chunks = Vec::new();
        if !delta.text.is_empty() || delta.finish.is_some() || self.request.logprobs {
            chunks.push(self.render(&[delta], Value::Null));
        }
        if self.is_complete() && self.request.include_usage {
            chunks.push(self.body(Vec::new(), self.usage()));
        }
        chunks
    }

    fn count(&mut self, delta: &Delta) {
        self.new_tokens += delta.tokens.len();
        self.unfinished -= usize::from(delta.finish.is_some());
    }

    fn usage(&self) -> Value {
        let prompt: usize = self.request.prompts.iter().map(Vec::len).sum();
        let new = self.new_tokens;
        json!({"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new})
    }

    fn render(&mut self, deltas: &[Delta], usage: Value) -> String {
        let choices = deltas.iter().map(|Delta { choice: index, text, tokens, finish }| {
            let content = match (self.request.api, self.request.stream) {
                (Api::Completions, _) => json!({"text": text}),
                (Api::Chat, true) => json!({"delta": {"content": text}}),
                (Api::Chat, false) => {
                    json!({"message": {"role": "assistant", "content": text, "refusal": null}})
                }
            };
            let logprobs = self.request.logprobs.then(|| match self.request.api {
                Api::Completions => Logprobs::completion(tokens, &self.tokenizer, &mut self.offsets[*index]),
                Api::Chat => Logprobs::chat(tokens, &self.tokenizer),
            });
            let reason =
                |finish| if matches!(finish, Finish::Length | Finish::Context) { "length" } else { "stop" };
            Choice { index: *index, content, logprobs, finish_reason: finish.map(reason) }
        });
        let choices = choices.collect();
        self.body(choices, usage)
    }

    fn body(&self, choices: Vec<Choice<'_>>, usage: Value) -> String {
        let object = match (self.request.api, self.request.stream) {
            (Api::Completions, _) => "text_completion",
            (Api::Chat, false) => "chat.completion",
            (Api::Chat, true) => "chat.completion.chunk",
        };
        // In a stream that ends with its usage, the other chunks have `null`.
        let usage = Some(usage).filter(|usage| !usage.is_null() || self.request.include_usage);
        let body = Body { id: &self.id, object, created: self.created, model: &self.model, choices, usage };
        serde_json::to_string(&body).unwrap_or_else(|error| ApiError::internal(error).body().to_string())
    }
}

//! A request's answer in OpenAI's form, whole or in chunks.

use std::future::poll_fn;

use mila_core::Random;
use serde::Serialize;
use serde_json::{Value, json};

use super::budget::{Budget, Share};
use super::deltas::{Delta, DeltaReceiver};
use super::error::ApiError;
use super::logprobs::{Logprobs, Scored};
use super::reply::{Call, Reply};
use super::request::{Api, GenerationRequest, RequestParser};
use crate::infer::{Finish, Token, new_seed};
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

/// One choice in the API's terms, or what one delta adds to it.
#[derive(Clone, Default)]
pub(super) struct Part {
    choice: usize,
    reply: Reply,
    /// The tokens of an echoed prompt and the new ones, if their log-probabilities are wanted.
    echoed: Vec<Scored>,
    tokens: Vec<Scored>,
    finish_reason: Option<&'static str>,
}

/// What the answer keeps of one choice between its deltas.
#[derive(Clone)]
struct Progress {
    has_begun: bool,
    /// The characters before its next token, the prompt's included.
    offset: usize,
    has_calls: bool,
}

/// Builds the response to one request from its deltas.
pub(super) struct Answer {
    request: GenerationRequest,
    /// The answer's id and those of its calls follow from this.
    seed: u64,
    id: String,
    created: i64,
    model: String,
    tokenizer: Tokenizer,
    choices: Vec<Progress>,
    new_tokens: usize,
    /// How many choices have not ended yet.
    unfinished: usize,
}

impl Answer {
    pub fn new(request: GenerationRequest, parser: &RequestParser) -> Self {
        let prefix = if request.api == Api::Chat { "chatcmpl" } else { "cmpl" };
        let choices = Vec::from_iter(request.prompts.iter().flat_map(|prompt| {
            vec![
                Progress { has_begun: false, offset: prompt.text.chars().count(), has_calls: false };
                request.n
            ]
        }));
        let seed = new_seed();
        Self {
            seed,
            id: format!("{prefix}-{seed:016x}"),
            created: chrono::Utc::now().timestamp(),
            model: parser.model_id.clone(),
            tokenizer: parser.tokenizer.clone(),
            unfinished: choices.len(),
            choices,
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
    ) -> Result<(Vec<Part>, Share), ApiError> {
        let mut share = Share::default();
        let mut choices = vec![Part::default(); self.unfinished];
        while !self.is_complete() {
            let delta = poll_fn(|context| deltas.poll_next(context)).await?;
            let part = self.read(delta);
            let predicted = part.echoed.iter().skip(1).chain(&part.tokens);
            budget.take(predicted.map(|(_, others)| 1 + others.len()).sum(), &mut share)?;
            let whole = &mut choices[part.choice];
            whole.choice = part.choice;
            whole.reply.append(part.reply);
            whole.echoed.extend(part.echoed);
            whole.tokens.extend(part.tokens);
            whole.finish_reason = part.finish_reason;
        }
        Ok((choices, share))
    }

    /// The JSON of a non-streamed response, from the choices that [`gather`](Self::gather) returned.
    pub fn whole(mut self, choices: &[Part]) -> String {
        self.render(choices, self.usage())
    }

    /// The chunks that precede any token. A chat has one for each choice, which gives the role.
    pub fn first_chunks(&self) -> Vec<String> {
        let content = json!({"delta": {"role": "assistant", "content": ""}});
        let role = |index| Choice { index, content: content.clone(), logprobs: None, finish_reason: None };
        let choices = if self.request.api == Api::Chat { self.choices.len() } else { 0 };
        (0..choices).map(|index| self.body(vec![role(index)], Value::Null)).collect()
    }

    /// The chunks to stream for one delta: none if it has nothing to show. The usage follows the last, if asked for.
    pub fn chunks(&mut self, delta: Delta) -> Vec<String> {
        let part = self.read(delta);
        let mut chunks = Vec::new();
        if !part.reply.is_empty() || part.finish_reason.is_some() || self.request.logprobs {
            chunks.push(self.render(&[part], Value::Null));
        }
        if self.is_complete() && self.request.include_usage {
            chunks.push(self.body(Vec::new(), self.usage()));
        }
        chunks
    }

    /// Counts a delta, and puts it in the API's terms.
    fn read(&mut self, delta: Delta) -> Part {
        let Delta { choice, reply, prompt_scores, tokens, finish } = delta;
        self.new_tokens += tokens.len();
        self.unfinished -= usize::from(finish.is_some());
        let progress = &mut self.choices[choice];
        progress.has_calls |= !reply.calls.is_empty();
        let mut part = Part { choice, reply, ..Part::default() };
        if self.request.logprobs {
            part.tokens = tokens;
        }
        if self.request.echo && !std::mem::replace(&mut progress.has_begun, true) {
            let prompt = &self.request.prompts[choice / self.request.n];
            part.reply.content.insert_str(0, &prompt.text);
            if self.request.logprobs {
                part.echoed = scored_prompt(&prompt.ids, &prompt_scores);
            }
        }
        part.finish_reason = finish.map(|finish| match finish {
            Finish::Length | Finish::Context => "length",
            _ if progress.has_calls => "tool_calls",
            _ => "stop",
        });
        part
    }

    fn usage(&self) -> Value {
        let prompt: usize = self.request.prompts.iter().map(|prompt| prompt.ids.len()).sum();
        let new = self.new_tokens;
        json!({"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new})
    }

    /// A call, or a piece of one. Its id is nine letters and digits, the only form that Mistral's templates take back.
    fn call(&self, choice: usize, Call { index, name, arguments }: &Call) -> Value {
        const SYMBOLS: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
        let mut call = json!({"function": {"arguments": arguments}});
        if let Some(name) = name {
            let random = Random::new(self.seed).fork(choice as u64).fork(*index as u64);
            let id = String::from_iter(
                (0..9).map(|at| char::from(SYMBOLS[random.below(at, SYMBOLS.len() as u64) as usize])),
            );
            call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        }
        if self.request.stream {
            call["index"] = (*index).into();
        }
        call
    }

    /// The `message` of a chat's choice, or the `delta` of a chunk.
    fn message(&self, Part { choice, reply, .. }: &Part) -> Value {
        let Reply { reasoning, content, calls } = reply;
        let mut message = match self.request.stream {
            true if content.is_empty() && !reply.is_empty() => json!({}),
            true => json!({"content": content}),
            false => {
                let content = Some(content).filter(|content| !content.is_empty() || calls.is_empty());
                json!({"role": "assistant", "content": content, "refusal": null})
            }
        };
        if !reasoning.is_empty() {
            message["reasoning_content"] = json!(reasoning);
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.iter().map(|call| self.call(*choice, call)).collect();
        }
        message
    }

    fn render(&mut self, parts: &[Part], usage: Value) -> String {
        let mut choices = Vec::new();
        for part in parts {
            let Part { choice: index, ref echoed, ref tokens, finish_reason, .. } = *part;
            let content = match (self.request.api, self.request.stream) {
                (Api::Completions, _) => json!({"text": part.reply.content}),
                (Api::Chat, true) => json!({"delta": self.message(part)}),
                (Api::Chat, false) => json!({"message": self.message(part)}),
            };
            let logprobs = self.request.logprobs.then(|| match self.request.api {
                Api::Completions => {
                    Logprobs::completion(echoed, tokens, &self.tokenizer, &mut self.choices[index].offset)
                }
                Api::Chat => Logprobs::chat(tokens, &self.tokenizer),
            });
            choices.push(Choice { index, content, logprobs, finish_reason });
        }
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

/// Each token of a prompt with its alternatives, from the engine's `scores` of all but the first.
fn scored_prompt(ids: &[u32], scores: &[Token]) -> Vec<Scored> {
    let each = scores.len().checked_div(ids.len() - 1).unwrap_or(0).max(1);
    let first = (Token { id: ids[0], logprob: 0.0 }, Vec::new());
    [first].into_iter().chain(scores.chunks(each).map(|scores| (scores[0], scores[1..].to_vec()))).collect()
}

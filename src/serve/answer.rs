//! A request's answer in OpenAI's form, whole or in chunks.

use serde_json::{Map, Value, json};

use super::batch::{Piece, Pieces};
use super::fault::Fault;
use super::request::{Api, Order, Reader};
use crate::generate::new_seed;
use crate::{Finish, Token, Tokenizer};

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
        let characters = |prompt: &Vec<u32>| reader.tokenizer.decode(prompt).chars().count();
        let offsets =
            Vec::from_iter(order.prompts.iter().flat_map(|prompt| vec![characters(prompt); order.n]));
        Self {
            id: format!("{prefix}-{:016x}", new_seed()),
            created: chrono::Utc::now().timestamp(),
            model: reader.name.clone(),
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
    pub async fn whole(mut self, mut pieces: Pieces) -> Result<Value, Fault> {
        let mut choices = vec![Piece::default(); self.unfinished];
        while !self.is_complete() {
            let piece = pieces.recv().await.ok_or_else(Fault::stopping)??;
            self.count(&piece);
            let whole = &mut choices[piece.choice];
            (whole.choice, whole.finish) = (piece.choice, piece.finish);
            whole.text += &piece.text;
            whole.tokens.extend(piece.tokens);
        }
        let choices = choices.iter().map(|choice| self.choice(choice)).collect();
        Ok(self.body(choices, Some(self.usage())))
    }

    /// The chunks before any token: a chat's say who speaks.
    pub fn opening(&self) -> Vec<Value> {
        let delta = json!({"role": "assistant", "content": ""});
        let role = |index| json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": null});
        let choices = if self.order.api == Api::Chat { self.offsets.len() } else { 0 };
        (0..choices).map(|index| self.body(vec![role(index)], None)).collect()
    }

    /// The chunks for one piece: none if it has nothing to show, and after the last, any usage.
    pub fn chunks(&mut self, piece: &Piece) -> Vec<Value> {
        self.count(piece);
        let has_news = !piece.text.is_empty() || piece.finish.is_some() || self.order.logprobs;
        let news = has_news.then(|| vec![self.choice(piece)]).map(|choices| self.body(choices, None));
        let is_due = self.is_complete() && self.order.include_usage;
        news.into_iter().chain(is_due.then(|| self.body(Vec::new(), Some(self.usage())))).collect()
    }

    fn count(&mut self, piece: &Piece) {
        self.new_tokens += piece.tokens.len();
        self.unfinished -= usize::from(piece.finish.is_some());
    }

    fn usage(&self) -> Value {
        let (prompt, new): (usize, _) = (self.order.prompts.iter().map(Vec::len).sum(), self.new_tokens);
        json!({"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new})
    }

    fn body(&self, choices: Vec<Value>, usage: Option<Value>) -> Value {
        let object = match (self.order.api, self.order.stream) {
            (Api::Completions, _) => "text_completion",
            (Api::Chat, false) => "chat.completion",
            (Api::Chat, true) => "chat.completion.chunk",
        };
        let mut body = json!({"id": self.id, "object": object, "created": self.created, "model": self.model});
        body["choices"] = choices.into();
        if usage.is_some() || self.order.include_usage {
            body["usage"] = usage.into();
        }
        body
    }

    fn choice(&mut self, piece: &Piece) -> Value {
        let mut choice = json!({"index": piece.choice});
        match (self.order.api, self.order.stream) {
            (Api::Completions, _) => choice["text"] = json!(piece.text),
            (Api::Chat, true) => choice["delta"] = json!({"content": piece.text}),
            (Api::Chat, false) => {
                choice["message"] = json!({"role": "assistant", "content": piece.text, "refusal": null});
            }
        }
        choice["logprobs"] = match self.order.api {
            _ if !self.order.logprobs => Value::Null,
            Api::Completions => self.completion_logprobs(piece),
            Api::Chat => self.chat_logprobs(piece),
        };
        let is_cut = |finish| matches!(finish, Finish::Length | Finish::Context);
        choice["finish_reason"] =
            piece.finish.map(|finish| if is_cut(finish) { "length" } else { "stop" }).into();
        choice
    }

    fn completion_logprobs(&mut self, piece: &Piece) -> Value {
        let (mut names, mut logprobs, mut likeliest, mut offsets) = (vec![], vec![], vec![], vec![]);
        for (token, others) in &piece.tokens {
            names.push(self.name(token));
            logprobs.push(logprob(token));
            let mut top = Map::new();
            for one in others.iter().chain([token]) {
                top.entry(self.name(one)).or_insert(logprob(one).into());
            }
            likeliest.push(top);
            offsets.push(self.offsets[piece.choice]);
            let starts_a_character = |byte: &&u8| **byte & 0xC0 != 0x80;
            self.offsets[piece.choice] +=
                self.tokenizer.bytes(token.id).iter().filter(starts_a_character).count();
        }
        json!({"tokens": names, "token_logprobs": logprobs, "top_logprobs": likeliest, "text_offset": offsets})
    }

    fn chat_logprobs(&self, piece: &Piece) -> Value {
        let entry = |token: &Token| json!({"token": self.name(token), "logprob": logprob(token), "bytes": self.tokenizer.bytes(token.id)});
        let content = piece.tokens.iter().map(|(token, others)| {
            let mut chosen = entry(token);
            chosen["top_logprobs"] = others.iter().map(entry).collect();
            chosen
        });
        json!({"content": Value::from_iter(content), "refusal": null})
    }

    /// A token's text. Part of a character is spelled as OpenAI does it: `bytes:\xe2\x80`.
    fn name(&self, token: &Token) -> String {
        let bytes = self.tokenizer.bytes(token.id);
        let escaped = || bytes.iter().fold("bytes:".to_owned(), |name, byte| format!("{name}\\x{byte:02x}"));
        str::from_utf8(bytes).map_or_else(|_| escaped(), str::to_owned)
    }
}

/// JSON has no infinity, so OpenAI gives an impossible token -9999.
fn logprob(token: &Token) -> f32 {
    token.logprob.max(-9999.0)
}

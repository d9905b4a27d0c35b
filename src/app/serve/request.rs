//! Parsing a request's body into token ids and sampling parameters that the engine will accept.

use anyhow::{Context, Result, ensure};
use hyper::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::error::ApiError;
use super::fields::Fields;
use crate::infer::{Bounds, Engine, Sampling, new_seed};
use crate::tokenizer::{ChatTemplate, Message, Tokenizer};

/// Every stop string is looked for after every token, on the thread that all requests share.
const MOST_STOPS: usize = 64;
const MOST_STOP_BYTES: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Api {
    Completions,
    Chat,
}

/// A request that has passed every check.
pub(super) struct GenerationRequest {
    pub api: Api,
    pub prompts: Vec<Vec<u32>>,
    /// The length in characters of each prompt as the client gave it, which is where `text_offset` starts.
    pub prompt_characters: Vec<usize>,
    /// How many choices to generate for each prompt.
    pub n: usize,
    pub sampling: Sampling,
    pub logprobs: bool,
    pub stream: bool,
    /// Whether a stream ends with its usage.
    pub include_usage: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Prompts {
    One(Prompt),
    Many(Vec<Prompt>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stops {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a whole number")]
enum Seed {
    Positive(u64),
    Negative(i64),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of text parts")]
enum Content {
    Text(String),
    Parts(Vec<Value>),
}

/// Checks and tokenizes requests. It has copies of what it needs, as the engine is busy on another thread.
pub(super) struct RequestParser {
    pub model_id: String,
    pub tokenizer: Tokenizer,
    /// The BOS tokens that the tokenizer puts before a text.
    bos: Vec<u32>,
    /// The chat template, or why there is none. Without a template, only chat requests are refused.
    template: Result<ChatTemplate>,
    reply_ends: Vec<u32>,
    /// The values of the parameters that a request leaves out. `max_tokens` here applies only to chat.
    defaults: Sampling,
    bounds: Bounds,
}

impl RequestParser {
    pub fn new(engine: &Engine, model_id: &str) -> Result<Self> {
        let tokenizer = (engine.model().tokenizer().cloned())
            .context("the model has no tokenizer, so no text to serve; put a tokenizer.json in its folder")?;
        ensure!(engine.bounds().context > 1, "`context` must be at least 2, for a prompt and a new token");
        let template = ChatTemplate::of(&engine.model().text);
        let reply_ends =
            template.as_ref().map(|template| engine.model().reply_ends(template)).unwrap_or_default();
        let defaults = engine.model().sampling(Sampling { max_tokens: usize::MAX, ..Sampling::default() })?;
        defaults.check(engine.bounds()).context("in the model's generation_config.json")?;
        Ok(Self {
            model_id: model_id.into(),
            bos: tokenizer.bos_ids(),
            tokenizer,
            template,
            reply_ends,
            defaults,
            bounds: engine.bounds(),
        })
    }

    pub fn check_model(&self, asked: &str) -> Result<(), ApiError> {
        if asked == self.model_id {
            return Ok(());
        }
        let message = format!("the model `{asked}` does not exist; this server has `{}`", self.model_id);
        Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message).at("model"))
    }

    /// `most` is how many sequences the server can hold.
    pub fn parse(&self, api: Api, body: &[u8], most: usize) -> Result<GenerationRequest, ApiError> {
        let mut fields = Fields::of_body(body)?;
        if let Some(asked) = fields.optional::<String>("model")? {
            self.check_model(&asked)?;
        }
        let mut sampling = self.sampling(&mut fields)?;
        let key = if api == Api::Chat { "messages" } else { "prompt" };
        let (prompts, logprobs) = match api {
            Api::Completions => self.completion(&mut fields, &mut sampling)?,
            Api::Chat => self.chat(&mut fields, &mut sampling)?,
        };
        let n: usize = fields.optional("n")?.unwrap_or(1);
        let (stream, include_usage) = streaming(&mut fields)?;
        // These keys only label a request, so they are accepted and ignored.
        for key in ["user", "safety_identifier", "prompt_cache_key"] {
            fields.optional::<String>(key)?;
        }
        fields.finish()?;

        if !(1..=most).contains(&n.saturating_mul(prompts.len())) {
            let message = format!("`n` times the number of prompts must be from 1 to {most}");
            return Err(ApiError::invalid(if n == 1 { key } else { "n" }, message));
        }
        let prompt_characters = prompts.iter().map(|prompt| self.characters(prompt)).collect();
        let prompts = prompts.into_iter().map(|prompt| self.ids(prompt, api, &sampling, key));
        let prompts = prompts.collect::<Result<_, _>>()?;
        Ok(GenerationRequest {
            api,
            prompts,
            prompt_characters,
            n,
            sampling,
            logprobs,
            stream,
            include_usage,
        })
    }

    /// A prompt's length in characters. A BOS token counts only if the prompt's text spells it out.
    fn characters(&self, prompt: &Prompt) -> usize {
        match prompt {
            Prompt::Text(text) => text.chars().count(),
            Prompt::Ids(ids) => {
                let own = ids.strip_prefix(&self.bos[..]).unwrap_or(ids);
                self.tokenizer.decode(own).chars().count()
            }
        }
    }

    /// How many log-probabilities the answer is certain to hold. It is 0 if anything may end a sequence early.
    pub fn certain_logprobs(&self, request: &GenerationRequest) -> usize {
        let GenerationRequest { prompts, n, sampling, logprobs, .. } = request;
        if !(*logprobs && sampling.ignore_eos && sampling.stop.is_empty() && sampling.end_tokens.is_empty()) {
            return 0;
        }
        let tokens = prompts.iter().map(|prompt| sampling.max_tokens.min(self.bounds.context - prompt.len()));
        let per_token = 1 + sampling.alternatives.min(self.tokenizer.vocab());
        tokens.sum::<usize>().saturating_mul(n * per_token)
    }

    /// Reads one parameter into `sampling` and checks it at once, so that an error can name its key. Returns whether
    /// the request has the key.
    fn set<T: DeserializeOwned>(
        &self,
        fields: &mut Fields,
        sampling: &mut Sampling,
        key: &'static str,
        assign: impl FnOnce(&mut Sampling, T),
    ) -> Result<bool, ApiError> {
        let Some(value) = fields.optional(key)? else { return Ok(false) };
        assign(sampling, value);
        // The library calls `logprobs` and `top_logprobs` by the name `alternatives`.
        let invalid =
            |error: anyhow::Error| ApiError::invalid(key, error.to_string().replace("alternatives", key));
        sampling.check(self.bounds).map_err(invalid)?;
        Ok(true)
    }

    fn sampling(&self, fields: &mut Fields) -> Result<Sampling, ApiError> {
        let mut sampling = Sampling { seed: new_seed(), ..self.defaults.clone() };
        self.set(fields, &mut sampling, "temperature", |to, value| to.temperature = value)?;
        // To OpenAI, 0 keeps the likeliest token alone.
        self.set(fields, &mut sampling, "top_p", |to, value: f64| {
            to.top_p = if value == 0.0 { f64::MIN_POSITIVE } else { value };
        })?;
        self.set(fields, &mut sampling, "top_k", |to, value| to.top_k = value)?;
        self.set(fields, &mut sampling, "min_p", |to, value| to.min_p = value)?;
        self.set(fields, &mut sampling, "repetition_penalty", |to, value| to.repetition_penalty = value)?;
        self.set(fields, &mut sampling, "ignore_eos", |to, value| to.ignore_eos = value)?;
        self.set(fields, &mut sampling, "seed", |to, value| match value {
            Seed::Positive(seed) => to.seed = seed,
            Seed::Negative(seed) => to.seed = seed.cast_unsigned(),
        })?;
        self.set(fields, &mut sampling, "stop", |to, value| match value {
            Stops::One(stop) => to.stop = vec![stop],
            Stops::Many(stops) => to.stop = stops,
        })?;
        if sampling.stop.len() > MOST_STOPS || sampling.stop.iter().any(|stop| stop.len() > MOST_STOP_BYTES) {
            let message = format!("`stop` takes at most {MOST_STOPS} strings of {MOST_STOP_BYTES} bytes");
            return Err(ApiError::invalid("stop", message));
        }
        Ok(sampling)
    }

    /// The prompts, and whether log-probabilities are wanted.
    fn completion(
        &self,
        fields: &mut Fields,
        sampling: &mut Sampling,
    ) -> Result<(Vec<Prompt>, bool), ApiError> {
        const OPENAI_DEFAULT: usize = 16;
        let prompts = match fields.required("prompt")? {
            Prompts::One(prompt) => vec![prompt],
            Prompts::Many(prompts) => prompts,
        };
        sampling.max_tokens = fields.optional("max_tokens")?.unwrap_or(OPENAI_DEFAULT);
        let logprobs = self.set(fields, sampling, "logprobs", |to, value| to.alternatives = value)?;
        Ok((prompts, logprobs))
    }

    /// The conversation in the model's template, and whether log-probabilities are wanted.
    fn chat(&self, fields: &mut Fields, sampling: &mut Sampling) -> Result<(Vec<Prompt>, bool), ApiError> {
        let template = self.template.as_ref().map_err(|why| {
            ApiError::bad_request("no_chat_template", format!("{why:#}; /v1/completions needs none"))
        })?;
        let messages = (fields.required::<Vec<Value>>("messages")?.into_iter().enumerate())
            .map(|(index, value)| message(Fields::of(value, &format!("messages[{index}]"))?))
            .collect::<Result<Vec<_>, _>>()?;
        if messages.is_empty() {
            return Err(ApiError::invalid("messages", "`messages` is empty; give at least one"));
        }
        sampling.max_tokens =
            match (fields.optional("max_completion_tokens")?, fields.optional("max_tokens")?) {
                (Some(new), Some(old)) if new != old => {
                    return Err(ApiError::invalid(
                        "max_tokens",
                        "`max_tokens` differs from `max_completion_tokens`; give one",
                    ));
                }
                (new, old) => new.or(old).unwrap_or(self.defaults.max_tokens),
            };
        let logprobs = fields.optional("logprobs")?.unwrap_or(false);
        self.set(fields, sampling, "top_logprobs", |to, value| to.alternatives = value)?;
        if sampling.alternatives > 0 && !logprobs {
            return Err(ApiError::invalid("top_logprobs", "`top_logprobs` needs `logprobs` to be true"));
        }
        sampling.end_with_turn(&self.reply_ends);
        let text = template.prompt(&messages).map_err(|error| ApiError::invalid("messages", error))?;
        Ok((vec![Prompt::Text(text)], logprobs))
    }

    fn ids(&self, prompt: Prompt, api: Api, sampling: &Sampling, key: &str) -> Result<Vec<u32>, ApiError> {
        let invalid = |error| ApiError::invalid(key, error);
        let ids = match prompt {
            Prompt::Ids(ids) => ids,
            // A template writes its own BOS token.
            Prompt::Text(text) if api == Api::Chat => {
                self.tokenizer.encode_rendered(&text).map_err(invalid)?
            }
            Prompt::Text(text) => self.tokenizer.encode_prompt(&text).map_err(invalid)?,
        };
        let len = ids.len();
        let context = self.bounds.context;
        if len >= context {
            let message = format!(
                "the prompt has {len} tokens, which leaves no room in the context of {context}; shorten it"
            );
            return Err(ApiError::bad_request("context_length_exceeded", message).at(key));
        }
        self.bounds.check(&ids, sampling).map_err(invalid)?;
        Ok(ids)
    }
}

/// Whether to stream, and whether the stream ends with its usage.
fn streaming(fields: &mut Fields) -> Result<(bool, bool), ApiError> {
    let stream = fields.optional("stream")?.unwrap_or(false);
    let Some(options) = fields.optional("stream_options")? else { return Ok((stream, false)) };
    if !stream {
        return Err(ApiError::invalid("stream_options", "`stream_options` needs `stream` to be true"));
    }
    let mut options = Fields::of(options, "stream_options")?;
    let include_usage = options.optional("include_usage")?.unwrap_or(false);
    options.finish()?;
    Ok((stream, include_usage))
}

fn message(mut fields: Fields) -> Result<Message, ApiError> {
    let role = match fields.required::<String>("role")?.as_str() {
        "system" | "developer" => "system",
        "user" => "user",
        "assistant" => "assistant",
        other => {
            let message = format!("the role `{other}` is not supported; use system, user or assistant");
            return Err(ApiError::invalid(&fields.path("role"), message));
        }
    };
    let path = fields.path("content");
    let content = fields.required("content");
    // A tool call has no content. Its unsupported key makes the more useful error, so that is checked first.
    fields.finish()?;
    let content = match content? {
        Content::Text(text) => text,
        Content::Parts(parts) => (parts.into_iter().enumerate())
            .map(|(index, part)| text_part(Fields::of(part, &format!("{path}[{index}]"))?))
            .collect::<Result<_, _>>()?,
    };
    Ok(Message::new(role, content))
}

fn text_part(mut fields: Fields) -> Result<String, ApiError> {
    let kind: String = fields.required("type")?;
    if kind != "text" {
        let message = format!("a part of type `{kind}` is not supported; the model reads only text");
        return Err(ApiError::invalid(&fields.path("type"), message));
    }
    let text = fields.required("text")?;
    fields.finish()?;
    Ok(text)
}

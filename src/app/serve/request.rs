//! From a request's body to prompts and sampling that the engine will take.

use anyhow::{Context, Result, ensure};
use hyper::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::fault::Fault;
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
pub(super) struct Order {
    pub api: Api,
    pub prompts: Vec<Vec<u32>>,
    /// The characters of each prompt as the client gave it, from which `text_offset` counts on.
    pub prompt_characters: Vec<usize>,
    /// The choices for each prompt.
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

/// What it takes to check and tokenize a request, apart from the engine, which is busy.
pub(super) struct Reader {
    pub model_id: String,
    pub tokenizer: Tokenizer,
    /// The tokens that the tokenizer puts before a text.
    opening: Vec<u32>,
    /// Without one, only chat is refused.
    template: Result<ChatTemplate>,
    reply_ends: Vec<u32>,
    /// What a request leaves open. Its `max_tokens` is that of a chat.
    defaults: Sampling,
    bounds: Bounds,
}

impl Reader {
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
            opening: tokenizer.bos_ids(),
            tokenizer,
            template,
            reply_ends,
            defaults,
            bounds: engine.bounds(),
        })
    }

    pub fn check_model(&self, asked: &str) -> Result<(), Fault> {
        let message = || format!("the model `{asked}` does not exist; this server has `{}`", self.model_id);
        let unknown = || Fault::new(StatusCode::NOT_FOUND, "model_not_found", message()).at("model");
        (asked == self.model_id).then_some(()).ok_or_else(unknown)
    }

    /// `most` is how many sequences the server can hold.
    pub fn read(&self, api: Api, body: &[u8], most: usize) -> Result<Order, Fault> {
        let mut fields = Fields::of_body(body)?;
        fields.optional::<String>("model")?.map_or(Ok(()), |asked| self.check_model(&asked))?;
        let mut sampling = self.sampling(&mut fields)?;
        let (key, (prompts, logprobs)) = match api {
            Api::Completions => ("prompt", self.completion(&mut fields, &mut sampling)?),
            Api::Chat => ("messages", self.chat(&mut fields, &mut sampling)?),
        };
        let n: usize = fields.optional("n")?.unwrap_or(1);
        let (stream, include_usage) = streaming(&mut fields)?;
        // These label a request, and ask for nothing.
        for key in ["user", "safety_identifier", "prompt_cache_key"] {
            fields.optional::<String>(key)?;
        }
        fields.finish()?;

        if !(1..=most).contains(&n.saturating_mul(prompts.len())) {
            let message = format!("`n` times the number of prompts must be from 1 to {most}");
            return Err(Fault::invalid(if n == 1 { key } else { "n" }, message));
        }
        let prompt_characters = prompts.iter().map(|prompt| self.characters(prompt)).collect();
        let prompts = prompts.into_iter().map(|prompt| self.ids(prompt, api, &sampling, key));
        let prompts = prompts.collect::<Result<_, _>>()?;
        Ok(Order { api, prompts, prompt_characters, n, sampling, logprobs, stream, include_usage })
    }

    /// A beginning-of-text token is no part of a prompt's text, unless that spells it.
    fn characters(&self, prompt: &Prompt) -> usize {
        match prompt {
            Prompt::Text(text) => text.chars().count(),
            Prompt::Ids(ids) => {
                let own = ids.strip_prefix(&self.opening[..]).unwrap_or(ids);
                self.tokenizer.decode(own).chars().count()
            }
        }
    }

    /// The log-probabilities that an order is sure to come to. With anything that may end it early, that is none.
    pub fn certain_logprobs(&self, order: &Order) -> usize {
        let Order { prompts, n, sampling, logprobs, .. } = order;
        if !(*logprobs && sampling.ignore_eos && sampling.stop.is_empty() && sampling.end_tokens.is_empty()) {
            return 0;
        }
        let tokens = prompts.iter().map(|prompt| sampling.max_tokens.min(self.bounds.context - prompt.len()));
        let for_each = 1 + sampling.alternatives.min(self.tokenizer.vocab());
        tokens.sum::<usize>().saturating_mul(n * for_each)
    }

    /// Reads one parameter into `sampling` and checks that, so that a fault names it. It says if it was there.
    fn set<T: DeserializeOwned>(
        &self,
        (fields, sampling): (&mut Fields, &mut Sampling),
        key: &'static str,
        assign: impl FnOnce(&mut Sampling, T),
    ) -> Result<bool, Fault> {
        let given = fields.optional(key)?.map(|value| assign(sampling, value)).is_some();
        // The library's name for the number of log-probabilities.
        let invalid =
            |error: anyhow::Error| Fault::invalid(key, error.to_string().replace("alternatives", key));
        sampling.check(self.bounds).map(|()| given).map_err(invalid)
    }

    fn sampling(&self, fields: &mut Fields) -> Result<Sampling, Fault> {
        let mut sampling = Sampling { seed: new_seed(), ..self.defaults.clone() };
        self.set((fields, &mut sampling), "temperature", |to, value| to.temperature = value)?;
        // To OpenAI, 0 keeps the likeliest token alone.
        self.set((fields, &mut sampling), "top_p", |to, value: f64| {
            to.top_p = if value == 0.0 { f64::MIN_POSITIVE } else { value };
        })?;
        self.set((fields, &mut sampling), "top_k", |to, value| to.top_k = value)?;
        self.set((fields, &mut sampling), "min_p", |to, value| to.min_p = value)?;
        self.set((fields, &mut sampling), "repetition_penalty", |to, value| to.repetition_penalty = value)?;
        self.set((fields, &mut sampling), "ignore_eos", |to, value| to.ignore_eos = value)?;
        self.set((fields, &mut sampling), "seed", |to, value| match value {
            Seed::Positive(seed) => to.seed = seed,
            Seed::Negative(seed) => to.seed = seed.cast_unsigned(),
        })?;
        self.set((fields, &mut sampling), "stop", |to, value| match value {
            Stops::One(stop) => to.stop = vec![stop],
            Stops::Many(stops) => to.stop = stops,
        })?;
        if sampling.stop.len() > MOST_STOPS || sampling.stop.iter().any(|stop| stop.len() > MOST_STOP_BYTES) {
            let message = format!("`stop` takes at most {MOST_STOPS} strings of {MOST_STOP_BYTES} bytes");
            return Err(Fault::invalid("stop", message));
        }
        Ok(sampling)
    }

    /// The prompts, and whether log-probabilities are wanted.
    fn completion(&self, fields: &mut Fields, sampling: &mut Sampling) -> Result<(Vec<Prompt>, bool), Fault> {
        const OPENAI_DEFAULT: usize = 16;
        let prompts = match fields.required("prompt")? {
            Prompts::One(prompt) => vec![prompt],
            Prompts::Many(prompts) => prompts,
        };
        sampling.max_tokens = fields.optional("max_tokens")?.unwrap_or(OPENAI_DEFAULT);
        Ok((prompts, self.set((fields, sampling), "logprobs", |to, value| to.alternatives = value)?))
    }

    /// The conversation in the model's template, and whether log-probabilities are wanted.
    fn chat(&self, fields: &mut Fields, sampling: &mut Sampling) -> Result<(Vec<Prompt>, bool), Fault> {
        let template = self.template.as_ref().map_err(|why| {
            Fault::bad_request("no_chat_template", format!("{why:#}; /v1/completions needs none"))
        })?;
        let messages = (fields.required::<Vec<Value>>("messages")?.into_iter().enumerate())
            .map(|(index, value)| message(Fields::of(value, &format!("messages[{index}]"))?))
            .collect::<Result<Vec<_>, _>>()?;
        if messages.is_empty() {
            return Err(Fault::invalid("messages", "`messages` is empty; give at least one"));
        }
        sampling.max_tokens =
            match (fields.optional("max_completion_tokens")?, fields.optional("max_tokens")?) {
                (Some(new), Some(old)) if new != old => {
                    return Err(Fault::invalid(
                        "max_tokens",
                        "`max_tokens` differs from `max_completion_tokens`; give one",
                    ));
                }
                (new, old) => new.or(old).unwrap_or(self.defaults.max_tokens),
            };
        let logprobs = fields.optional("logprobs")?.unwrap_or(false);
        self.set((fields, sampling), "top_logprobs", |to, value| to.alternatives = value)?;
        if sampling.alternatives > 0 && !logprobs {
            return Err(Fault::invalid("top_logprobs", "`top_logprobs` needs `logprobs` to be true"));
        }
        sampling.end_with_turn(&self.reply_ends);
        let text = template.prompt(&messages).map_err(|error| Fault::invalid("messages", error))?;
        Ok((vec![Prompt::Text(text)], logprobs))
    }

    fn ids(&self, prompt: Prompt, api: Api, sampling: &Sampling, key: &str) -> Result<Vec<u32>, Fault> {
        let invalid = |error| Fault::invalid(key, error);
        let ids = match prompt {
            Prompt::Ids(ids) => ids,
            // A template writes its own opening token.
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
            return Err(Fault::bad_request("context_length_exceeded", message).at(key));
        }
        self.bounds.check(&ids, sampling).map(|()| ids).map_err(invalid)
    }
}

/// Whether to stream, and whether the stream ends with its usage.
fn streaming(fields: &mut Fields) -> Result<(bool, bool), Fault> {
    let stream = fields.optional("stream")?.unwrap_or(false);
    let Some(options) = fields.optional("stream_options")? else { return Ok((stream, false)) };
    if !stream {
        return Err(Fault::invalid("stream_options", "`stream_options` needs `stream` to be true"));
    }
    let mut options = Fields::of(options, "stream_options")?;
    let include_usage = options.optional("include_usage")?.unwrap_or(false);
    options.finish().map(|()| (stream, include_usage))
}

fn message(mut fields: Fields) -> Result<Message, Fault> {
    let role = match fields.required::<String>("role")?.as_str() {
        "system" | "developer" => "system",
        "user" => "user",
        "assistant" => "assistant",
        other => {
            let message = format!("the role `{other}` is not supported; use system, user or assistant");
            return Err(Fault::invalid(&fields.path("role"), message));
        }
    };
    let path = fields.path("content");
    let content = fields.required("content");
    // A call of a tool has no content, and is the better reason to give.
    fields.finish()?;
    let content = match content? {
        Content::Text(text) => text,
        Content::Parts(parts) => (parts.into_iter().enumerate())
            .map(|(index, part)| text_part(Fields::of(part, &format!("{path}[{index}]"))?))
            .collect::<Result<_, _>>()?,
    };
    Ok(Message::new(role, content))
}

fn text_part(mut fields: Fields) -> Result<String, Fault> {
    let kind: String = fields.required("type")?;
    if kind != "text" {
        let message = format!("a part of type `{kind}` is not supported; the model reads only text");
        return Err(Fault::invalid(&fields.path("type"), message));
    }
    let text = fields.required("text")?;
    fields.finish().map(|()| text)
}

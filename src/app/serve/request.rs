//! Parsing a request's body into token ids and sampling parameters that the engine will accept.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::chat::Conversation;
use super::error::ApiError;
use super::fields::Fields;
use super::format::Format;
use super::parameters::Parameters;
use super::reply::{Grammars, Layout, Reasoning};
use crate::data::ChatRenderer;
use crate::infer::{Bounds, Engine, Sampling};
use crate::tokenizer::files::TextFiles;
use crate::tokenizer::{ChatTemplate, Tokenizer};

/// The keys that label a request, or say how OpenAI is to cache, store or bill it. None can change the answer.
const IGNORED: [&str; 9] = [
    "user",
    "safety_identifier",
    "metadata",
    "store",
    "service_tier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Api {
    Completions,
    Chat,
}

pub(super) struct Prompt {
    pub ids: Vec<u32>,
    /// For a completion, its text as the client gave it. A BOS token is in it only if the client spelled that out.
    pub text: String,
}

/// A request that has passed every check.
pub(super) struct GenerationRequest {
    pub api: Api,
    pub prompts: Vec<Prompt>,
    /// How many choices to generate for each prompt.
    pub n: usize,
    pub sampling: Sampling,
    pub logprobs: bool,
    /// Whether each choice starts with its prompt.
    pub echo: bool,
    pub stream: bool,
    /// Whether a stream ends with its usage.
    pub include_usage: bool,
    /// How a chat's reply is taken apart.
    pub layout: Option<Arc<Layout>>,
    /// The stop strings of a reply that may have calls. They end only its content, and so are not among the engine's.
    pub content_stops: Vec<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Prompts {
    One(GivenPrompt),
    Many(Vec<GivenPrompt>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum GivenPrompt {
    Text(String),
    Ids(Vec<u32>),
}

/// Checks and tokenizes requests. It has copies of what it needs, as the engine is busy on another thread.
pub(super) struct RequestParser {
    pub model_id: String,
    pub tokenizer: Tokenizer,
    /// The BOS tokens that the tokenizer puts before a text.
    pub bos: Vec<u32>,
    pub tokenizer_info: Value,
    /// The chat template, or why there is none. Without a template, only chat requests are refused.
    renderer: Result<ChatRenderer>,
    reply_ends: Vec<u32>,
    grammars: Grammars,
    /// The values of the parameters that a request leaves out. `max_tokens` here applies only to chat.
    defaults: Sampling,
    pub bounds: Bounds,
}

impl RequestParser {
    pub fn new(engine: &Engine, model_id: &str) -> Result<Self> {
        let model = engine.model();
        let tokenizer = (model.tokenizer().cloned())
            .context("the model has no tokenizer, so no text to serve; put a tokenizer.json in its folder")?;
        ensure!(engine.bounds().context > 1, "`context` must be at least 2, for a prompt and a new token");
        let renderer = ChatTemplate::of(&model.text)
            .and_then(|template| ChatRenderer::with_template(template, &model.text));
        let reply_ends = renderer.as_ref().map(|own| model.reply_ends(own.template())).unwrap_or_default();
        let defaults = model.sampling(Sampling { max_tokens: usize::MAX, ..Sampling::default() })?;
        defaults.check(engine.bounds()).context("in the model's generation_config.json")?;
        Ok(Self {
            model_id: model_id.into(),
            bos: tokenizer.bos_ids(),
            tokenizer_info: tokenizer_info(&model.text),
            grammars: Grammars::new(&tokenizer, renderer.as_ref().ok().and_then(ChatRenderer::call_format)),
            tokenizer,
            renderer,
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

    /// The fields of a body that asks for this server's model, or for none.
    pub fn fields(&self, body: &[u8]) -> Result<Fields, ApiError> {
        let mut fields = Fields::of_body(body)?;
        if let Some(asked) = fields.optional::<String>("model")? {
            self.check_model(&asked)?;
        }
        Ok(fields)
    }

    pub fn renderer(&self) -> Result<&ChatRenderer, ApiError> {
        (self.renderer.as_ref()).map_err(|why| {
            ApiError::bad_request("no_chat_template", format!("{why:#}; /v1/completions needs none"))
        })
    }

    /// `most` is how many sequences the server can hold.
    pub fn parse(&self, api: Api, body: &[u8], most: usize) -> Result<GenerationRequest, ApiError> {
        let mut parameters = Parameters::read(self.fields(body)?, &self.defaults, self.bounds)?;
        let fields = &mut parameters.fields;
        fields.ignore(&IGNORED);
        let (stream, include_usage) = streaming(fields)?;
        let request = GenerationRequest {
            api,
            prompts: Vec::new(),
            n: fields.optional("n")?.unwrap_or(1),
            sampling: Sampling::default(),
            logprobs: false,
            echo: false,
            stream,
            include_usage,
            layout: None,
            content_stops: Vec::new(),
        };
        if fields.optional("best_of")?.is_some_and(|best_of: usize| best_of != request.n) {
            let message =
                "`best_of` is not supported; leave it out, and choose among `n` choices by their `logprobs`";
            return Err(ApiError::bad_request("unsupported_parameter", message).at("best_of"));
        }
        match api {
            Api::Completions => self.completion(parameters, request, most),
            Api::Chat => self.chat(parameters, request, most),
        }
    }

    /// How many log-probabilities the answer is certain to hold.
    pub fn certain_logprobs(&self, request: &GenerationRequest) -> usize {
        let GenerationRequest { prompts, n, sampling, logprobs, .. } = request;
        let may_end_early = !sampling.ignore_eos
            || !sampling.stop.is_empty()
            || !sampling.end_tokens.is_empty()
            || sampling.constraint.is_some();
        let tokens = prompts.iter().map(|Prompt { ids, .. }| {
            let echoed = if sampling.prompt_logprobs { ids.len() - 1 } else { 0 };
            let new = if *logprobs && !may_end_early { sampling.max_tokens } else { 0 };
            echoed + new.min(self.bounds.context - ids.len())
        });
        let per_token = 1 + sampling.alternatives.min(self.tokenizer.vocab());
        tokens.sum::<usize>().saturating_mul(n * per_token)
    }

    fn completion(
        &self,
        mut parameters: Parameters,
        mut request: GenerationRequest,
        most: usize,
    ) -> Result<GenerationRequest, ApiError> {
        const OPENAI_DEFAULT: usize = 16;
        request.logprobs = parameters.set("logprobs", |to, value| to.alternatives = value)?;
        let Parameters { mut fields, mut sampling, .. } = parameters;
        let prompts = match fields.required("prompt")? {
            Prompts::One(prompt) => vec![prompt],
            Prompts::Many(prompts) => prompts,
        };
        sampling.max_tokens = fields.optional("max_tokens")?.unwrap_or(OPENAI_DEFAULT);
        request.echo = fields.optional("echo")?.unwrap_or(false);
        sampling.prompt_logprobs = request.echo && request.logprobs;
        let format = Format::read(&mut fields)?;
        fields.finish()?;

        expect_room(request.n, prompts.len(), most)?;
        for prompt in prompts {
            let prompt = match prompt {
                GivenPrompt::Text(text) => {
                    let ids = self
                        .tokenizer
                        .encode_prompt(&text)
                        .map_err(|error| ApiError::invalid("prompt", error))?;
                    Prompt { ids, text }
                }
                GivenPrompt::Ids(ids) => Prompt {
                    text: self.tokenizer.decode(ids.strip_prefix(&self.bos[..]).unwrap_or(&ids)),
                    ids,
                },
            };
            self.check_prompt(&prompt.ids, &sampling, "prompt")?;
            request.prompts.push(prompt);
        }
        sampling.constraint =
            format.map(|format| self.grammars.of_format(&format, Reasoning::Unexpected)).transpose()?;
        Ok(GenerationRequest { sampling, ..request })
    }

    fn chat(
        &self,
        mut parameters: Parameters,
        mut request: GenerationRequest,
        most: usize,
    ) -> Result<GenerationRequest, ApiError> {
        let renderer = self.renderer()?;
        parameters.set("top_logprobs", |to, value| to.alternatives = value)?;
        let Parameters { mut fields, mut sampling, .. } = parameters;
        let conversation = Conversation::read(&mut fields, renderer.template())?;
        sampling.max_tokens =
            match (fields.optional("max_completion_tokens")?, fields.optional("max_tokens")?) {
                (Some(new), Some(old)) if new != old => {
                    let message = "`max_tokens` differs from `max_completion_tokens`; give one";
                    return Err(ApiError::invalid("max_tokens", message));
                }
                (new, old) => new.or(old).unwrap_or(self.defaults.max_tokens),
            };
        request.logprobs = fields.optional("logprobs")?.unwrap_or(false);
        if sampling.alternatives > 0 && !request.logprobs {
            return Err(ApiError::invalid("top_logprobs", "`top_logprobs` needs `logprobs` to be true"));
        }
        let format = Format::read(&mut fields)?;
        fields.finish()?;

        expect_room(request.n, 1, most)?;
        sampling.end_with_turn(&self.reply_ends);
        let text = conversation.render(renderer, true)?;
        // A template writes its own BOS token.
        let ids =
            self.tokenizer.encode_rendered(&text).map_err(|error| ApiError::invalid("messages", error))?;
        self.check_prompt(&ids, &sampling, "messages")?;
        let tools = conversation.tools.as_ref();
        if tools.is_some_and(|tools| !tools.callable.is_empty()) {
            request.content_stops = std::mem::take(&mut sampling.stop);
        }
        let reasoning = Reasoning::after(&text, renderer.template());
        let (constraint, layout) = self.grammars.of_reply(reasoning, format.as_ref(), tools)?;
        Ok(GenerationRequest {
            prompts: vec![Prompt { ids, text: String::new() }],
            sampling: Sampling { constraint, ..sampling },
            layout: Some(layout.into()),
            ..request
        })
    }

    fn check_prompt(&self, ids: &[u32], sampling: &Sampling, key: &str) -> Result<(), ApiError> {
        let len = ids.len();
        let context = self.bounds.context;
        if len >= context {
            let message = format!(
                "the prompt has {len} tokens, which leaves no room in the context of {context}; shorten it"
            );
            return Err(ApiError::bad_request("context_length_exceeded", message).at(key));
        }
        self.bounds.check(ids, sampling).map_err(|error| ApiError::invalid(key, error))
    }
}

/// Refuses `n` choices for each of `prompts` if that is none, or more than the `most` sequences that the server holds.
fn expect_room(n: usize, prompts: usize, most: usize) -> Result<(), ApiError> {
    if (1..=most).contains(&n.saturating_mul(prompts)) {
        return Ok(());
    }
    let message = format!("`n` times the number of prompts must be from 1 to {most}");
    Err(ApiError::invalid(if n == 1 { "prompt" } else { "n" }, message))
}

/// Whether to stream, and whether the stream ends with its usage.
fn streaming(fields: &mut Fields) -> Result<(bool, bool), ApiError> {
    let stream = fields.optional("stream")?.unwrap_or(false);
    let Some(options) = fields.optional("stream_options")? else { return Ok((stream, false)) };
    if !stream {
        return Err(ApiError::invalid("stream_options", "`stream_options` needs `stream` to be true"));
    }
    let include_usage = fields.within("stream_options", options, |options| {
        options.ignore(&["include_obfuscation"]);
        options.optional("include_usage")
    })?;
    Ok((stream, include_usage.unwrap_or(false)))
}

/// The special tokens and the chat template, with which a client such as lm-evaluation-harness needs no tokenizer of its own.
fn tokenizer_info(text: &TextFiles) -> Value {
    let (template, tokens) = ChatTemplate::parts(text).unwrap_or_default();
    let mut info =
        json!({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": null, "chat_template": template});
    for (key, token) in tokens {
        info[key] = token;
    }
    info
}

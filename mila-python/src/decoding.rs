//! Sampling options, generating, streaming and chat.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use anyhow::{Context, Result, ensure};
use mila::cli::bindings;
use mila::{Constraint, DType, Engine, EngineOptions, LanguageModel, Message, Sampling, TableOptions};
use parking_lot::{Mutex, MutexGuard};
use pyo3::prelude::*;
use serde::Deserialize;
use serde_json::Value;

use crate::model::{Model, Reading};
use crate::work::{Observer, Signals, detached, parse};

/// What a model was loaded with that bears on its engines.
#[derive(Clone, Copy)]
pub struct EngineSettings {
    pub cache: Option<DType>,
    pub draft_tokens: Option<usize>,
}

impl EngineSettings {
    fn apply(self, mut options: EngineOptions) -> EngineOptions {
        options.cache = self.cache;
        options.draft_tokens = self.draft_tokens;
        options
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Prompt {
    Text(String),
    Ids(Vec<u32>),
    Messages(Vec<Message>),
}

impl Prompt {
    pub fn encode(&self, model: &LanguageModel) -> Result<Vec<u32>> {
        match self {
            Self::Text(text) => model.encode(text),
            Self::Ids(ids) => Ok(ids.clone()),
            Self::Messages(messages) => model.encode_chat(messages),
        }
    }
}

/// The sampling parameters that a call names.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    max_tokens: Option<usize>,
    temperature: Option<f64>,
    top_k: Option<usize>,
    top_p: Option<f64>,
    min_p: Option<f64>,
    repetition_penalty: Option<f64>,
    frequency_penalty: f64,
    presence_penalty: f64,
    logit_bias: BTreeMap<u32, f64>,
    seed: Option<u64>,
    stop: Vec<String>,
    end_tokens: Vec<u32>,
    ignore_eos: bool,
    slide: bool,
    alternatives: usize,
    prompt_logprobs: bool,
    schema: Option<Value>,
    pattern: Option<String>,
    choices: Option<Vec<String>>,
}

impl Options {
    fn constraint(&self, model: &LanguageModel) -> Result<Option<Constraint>> {
        let mut all = Vec::new();
        all.extend(
            self.schema.as_ref().map(|schema| Constraint::json_schema(model, schema).context("`schema`")),
        );
        all.extend(
            self.pattern.as_ref().map(|pattern| Constraint::pattern(model, pattern).context("`pattern`")),
        );
        all.extend(
            self.choices.as_ref().map(|choices| Constraint::choices(model, choices).context("`choices`")),
        );
        ensure!(all.len() <= 1, "give only one of `schema`, `pattern` and `choices`");
        all.pop().transpose()
    }

    /// `sampling`, with what these options change.
    fn apply(self, model: &LanguageModel, mut sampling: Sampling) -> Result<Sampling> {
        sampling.constraint = self.constraint(model)?;
        sampling.max_tokens = self.max_tokens.unwrap_or(sampling.max_tokens);
        sampling.temperature = self.temperature.unwrap_or(sampling.temperature);
        sampling.top_k = self.top_k.unwrap_or(sampling.top_k);
        sampling.top_p = self.top_p.unwrap_or(sampling.top_p);
        sampling.min_p = self.min_p.unwrap_or(sampling.min_p);
        sampling.repetition_penalty = self.repetition_penalty.unwrap_or(sampling.repetition_penalty);
        sampling.frequency_penalty = self.frequency_penalty;
        sampling.presence_penalty = self.presence_penalty;
        sampling.logit_bias = self.logit_bias;
        sampling.seed = self.seed.unwrap_or_else(bindings::new_seed);
        sampling.stop = self.stop;
        sampling.end_tokens = self.end_tokens;
        sampling.ignore_eos = self.ignore_eos;
        sampling.slide = self.slide;
        sampling.alternatives = self.alternatives;
        sampling.prompt_logprobs = self.prompt_logprobs;
        Ok(sampling)
    }
}

/// An engine for `prompts`, their ids, and how they are sampled: messages as in `mila chat`, and others as in `mila generate`.
fn prepare(owner: &Model, prompts: &[Prompt], options: Options) -> Result<(Engine, Vec<Vec<u32>>, Sampling)> {
    let model = owner.get();
    let chats = prompts.iter().filter(|prompt| matches!(prompt, Prompt::Messages(_))).count();
    ensure!(
        chats == 0 || chats == prompts.len(),
        "some prompts are messages and some are not; generate them apart"
    );
    let ids = prompts.iter().map(|prompt| prompt.encode(&model)).collect::<Result<_>>()?;
    let defaults = if chats > 0 { model.sampling(Sampling::for_chat())? } else { Sampling::default() };
    let mut sampling = options.apply(&model, defaults)?;
    if chats > 0 {
        bindings::end_with_turn(&model, &mut sampling)?;
    }
    Ok((Engine::new(model, &owner.engine.apply(bindings::engine_options(prompts.len())))?, ids, sampling))
}

/// The completions of `prompts`, as a JSON list.
pub fn generate(owner: &Model, prompts: &[Prompt], options: &str) -> Result<String> {
    let options: Options = parse(options)?;
    let seed_each = options.seed.is_none();
    let (mut engine, ids, sampling) = prepare(owner, prompts, options)?;
    let mut signals = Signals::new();
    let generation = bindings::generate(&mut engine, &ids, &sampling, seed_each, || Ok(signals.check()?))?;
    Ok(serde_json::to_string(&generation.completions)?)
}

/// The JSON of each record with its answer.
pub fn generate_table(
    owner: &Model,
    data: Reading,
    options: &str,
    observer: &mut Observer<'_>,
) -> Result<Vec<String>> {
    let mut model = owner.get();
    let options: Options = parse(options)?;
    let mut table = TableOptions::default();
    table.seed_each = options.seed.is_none();
    table.sampling = options.apply(&model, Sampling::default())?;
    table.engine = Some(owner.engine.apply(bindings::engine_options(usize::MAX)));
    let data = data.config(&model, "generate_table")?;
    let mut records = Vec::new();
    let keep = |answered: mila::Answered<'_>| {
        records.push(serde_json::to_string(&answered.brief())?);
        Ok(())
    };
    model.generate_table(&data, &table, keep, |event| observer.observe(event))?;
    Ok(records)
}

/// Waiting for the lock could be forever, if this call comes from a callback of the one that holds it.
fn claim<T>(shared: &Mutex<T>) -> Result<MutexGuard<'_, T>> {
    shared
        .try_lock()
        .context("it is still generating in another call; give each thread a stream or a chat of its own")
}

/// One prompt's text, a step at a time.
#[pyclass(frozen, module = "mila._native")]
pub struct Stream(Mutex<Engine>);

impl Stream {
    pub fn new(owner: &Model, prompt: &Prompt, options: &str) -> Result<Self> {
        let (mut engine, ids, sampling) = prepare(owner, std::slice::from_ref(prompt), parse(options)?)?;
        engine.add(&ids[0], &sampling)?;
        Ok(Self(Mutex::new(engine)))
    }
}

#[pymethods]
impl Stream {
    /// The text of the next step, which may be empty, or `None` after the last.
    fn step(&self, py: Python<'_>) -> PyResult<Option<String>> {
        detached(py, || {
            let mut engine = claim(&self.0)?;
            if engine.is_idle() {
                return Ok(None);
            }
            engine.step()?.map(bindings::checked_text).collect::<Result<_>>().map(Some)
        })
    }
}

/// A conversation, with the model that gives its defaults.
#[pyclass(frozen, module = "mila._native")]
pub struct Chat(Mutex<(mila::Chat, LanguageModel)>);

impl Chat {
    pub fn new(owner: &Model) -> Result<Self> {
        let chat = mila::Chat::new(owner.get(), &owner.engine.apply(EngineOptions::default()))?;
        Ok(Self(Mutex::new((chat, owner.get()))))
    }
}

#[pymethods]
impl Chat {
    fn messages(&self, py: Python<'_>) -> PyResult<String> {
        detached(py, || Ok(serde_json::to_string(claim(&self.0)?.0.messages())?))
    }

    fn set_messages(&self, py: Python<'_>, messages: &str) -> PyResult<()> {
        detached(py, || {
            *claim(&self.0)?.0.messages_mut() = parse(messages)?;
            Ok(())
        })
    }

    fn say(
        &self,
        py: Python<'_>,
        text: &str,
        sampling: &str,
        on_text: Option<Py<PyAny>>,
    ) -> PyResult<String> {
        detached(py, || {
            let (chat, model) = &mut *claim(&self.0)?;
            let sampling = parse::<Options>(sampling)?.apply(model, model.sampling(Sampling::for_chat())?)?;
            let mut signals = Signals::new();
            let mut told = Ok(());
            let reply = chat.say(text, &sampling, |piece| {
                told = signals.check().and_then(|()| match on_text.as_ref().filter(|_| !piece.is_empty()) {
                    Some(on_text) => Python::attach(|py| on_text.call1(py, (piece,)).map(drop)),
                    None => Ok(()),
                });
                if told.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            });
            told?;
            Ok(serde_json::to_string(&reply?)?)
        })
    }
}

//! A model's chat template, rendered as transformers renders it.

use std::ops::Range;

use anyhow::{Context, Result, anyhow, ensure};
use minijinja::Environment;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::budget::OverLimit;
use super::jinja::{self, GENERATION_DELIMITERS, MARK_GENERATION, NAME};
use super::literal::Reserved;
use super::metered::Metered;
use super::{Tokenizer, token_text};
use crate::tokenizer::files::{CHAT_TEMPLATE, SOURCE_CONFIG, TOKENIZER_CONFIG, TextFiles};

/// Replaces a part of a chat, to show where a template puts that part. It is a noncharacter, so no real text starts
/// or ends with it.
pub(crate) const PLACEHOLDER: &str = "\u{FDD2}";

/// Up to this many messages, a chat is rendered whole for each of its turns. A longer one is rendered in excerpts.
pub(crate) const SHORT_CHAT: usize = 16;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user` or `assistant` in most templates.
    pub role: String,
    /// What they say. It is always text: spelling a special token in it does not give that token.
    pub content: String,
}

impl Message {
    /// What `role` says.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

/// A compiled Jinja chat template: the equivalent of transformers' `apply_chat_template`.
pub(crate) struct ChatTemplate {
    source: String,
    program: Metered,
    environment: Environment<'static>,
    tokenizer: Option<Tokenizer>,
    /// The tokens that are escaped in assistant messages: the special ones, and the added ones between an assistant's
    /// turn and the user's.
    reserved_in_answers: Reserved,
    /// The tokens that are escaped in other messages: also every added token that the template writes, such as
    /// `<think>`.
    reserved: Reserved,
    /// `bos_token`, `eos_token` and the like, which a template may name.
    tokens: Map<String, Value>,
    /// Whether it marks its answers with `{% generation %}`.
    has_generation: bool,
}

/// What a template writes after the text of an answer.
#[derive(Default)]
pub(crate) struct TurnEnd {
    /// The text up to and including `token`, or all of it if there is no token.
    pub text: String,
    /// The special token that ends the turn, such as `<|im_end|>`.
    pub token: Option<u32>,
}

impl ChatTemplate {
    /// Whether the model has a chat template, even a damaged one.
    pub fn exists(text: &TextFiles) -> bool {
        let has_one =
            |json| serde_json::from_str::<Value>(json).map_or(true, |settings| !settings[NAME].is_null());
        text.companion(CHAT_TEMPLATE).is_some() || text.companion(TOKENIZER_CONFIG).is_some_and(has_one)
    }

    /// Fixes the template's date at 2025-01-01, so that training data has the same tokens on any day.
    pub fn undated(mut self) -> Self {
        let day = chrono::NaiveDate::from_ymd_opt(2025, 1, 1)
            .unwrap_or_default()
            .and_time(Default::default())
            .and_utc();
        self.environment
            .add_function("strftime_now", move |format: &str| jinja::show_time(day.fixed_offset(), format));
        self
    }

    /// The template as it was written, if there is one, and the tokens that it may name.
    pub fn parts(text: &TextFiles) -> Result<(Option<String>, Map<String, Value>)> {
        let settings = text.tokenizer_settings()?;
        let in_settings = settings.get(NAME).and_then(|setting| match setting {
            Value::Array(named) => named.iter().find(|one| one["name"] == "default")?["template"].as_str(),
            single => single.as_str(),
        });
        let mut tokens: Map<_, _> = (settings.iter().filter(|(key, _)| key.ends_with("_token")))
            .filter_map(|(key, token)| Some((key.clone(), token_text(token)?.into())))
            .collect();
        // A tokenizer's class has defaults, such as GPT-2's, which are then the tokens that the model's config gives.
        if let Some(tokenizer) = &text.tokenizer {
            let source: Value =
                serde_json::from_str(text.companion(SOURCE_CONFIG).unwrap_or_default()).unwrap_or_default();
            let in_config = source["bos_token_id"].as_u64().and_then(|id| id.try_into().ok());
            let bos = tokenizer.bos_ids().first().copied().or(in_config.filter(|&id| tokenizer.is_added(id)));
            for (key, id) in [("bos_token", bos), ("eos_token", text.declared_end())] {
                if let Some(id) = id.filter(|_| !settings.contains_key(key)) {
                    tokens.insert(key.into(), tokenizer.decode(&[id]).into());
                }
            }
        }
        Ok((text.companion(CHAT_TEMPLATE).or(in_settings).map(String::from), tokens))
    }

    pub fn of(text: &TextFiles) -> Result<Self> {
        let (source, tokens) = Self::parts(text)?;
        let source = source.with_context(|| {
            format!(
                "the model has no chat template; use one that is tuned for instructions, \
                 such as HuggingFaceTB/SmolLM2-135M-Instruct, or put a {CHAT_TEMPLATE} in its folder"
            )
        })?;
        // Jinja reads every line end as LF.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        let (program, has_generation) =
            jinja::compile(&source).context("the model's chat template can't be read")?;
        let mut template = Self {
            source,
            program,
            environment: jinja::environment(),
            tokenizer: text.tokenizer.clone(),
            reserved_in_answers: Reserved::default(),
            reserved: Reserved::default(),
            tokens,
            has_generation,
        };
        template.reserve_tokens(&text.end_tokens)?;
        Ok(template)
    }

    /// Finds the added tokens that frame a turn, as not every model declares them special. It also refuses a template
    /// that passes its limits on the simplest chats.
    fn reserve_tokens(&mut self, end_tokens: &[u32]) -> Result<()> {
        let chat =
            ["system", "user", "assistant", "user"].map(|role| json!({"role": role, "content": PLACEHOLDER}));
        let render = |first: usize| match self.render_with(&chat[first..], &Map::new(), false) {
            Err(error) if error.is::<OverLimit>() => Err(error),
            text => Ok(text.unwrap_or_default()),
        };
        let with_system = render(0)?;
        let without = render(1)?;
        let Some(tokenizer) = &self.tokenizer else { return Ok(()) };
        let added_in = |text: &str| {
            let mut added = tokenizer.added_tokens_in(text);
            added.retain(|(_, bytes)| !text[bytes.clone()].trim().is_empty());
            added.into_iter().map(|(id, _)| id)
        };
        let mut ids = tokenizer.special_ids();
        ids.extend(end_tokens);
        ids.extend(added_in(without.rsplit(PLACEHOLDER).nth(1).unwrap_or_default()));
        self.reserved_in_answers = Reserved::new(ids.clone(), tokenizer, &self.source);
        ids.extend([&with_system, &without, &self.source].into_iter().flat_map(|text| added_in(text)));
        self.reserved = Reserved::new(ids, tokenizer, &self.source);
        Ok(())
    }

    /// A value that differs between any two templates that may render a chat differently.
    pub fn identity(&self) -> Value {
        let source = &self.source;
        let named = Map::from_iter(self.tokens.clone().into_iter().filter(|(key, _)| source.contains(key)));
        json!([source, named])
    }

    /// Whether its source has `word`, such as a variable's name.
    pub fn mentions(&self, word: &str) -> bool {
        self.source.contains(word)
    }

    /// Whether its tokenizer has an added token of this name.
    pub(super) fn has_token(&self, name: &str) -> bool {
        self.tokenizer.as_ref().is_some_and(|own| own.single_id(name).is_some_and(|id| own.is_added(id)))
    }

    /// Escapes the tokens that frame a turn in a message, or in a variable such as `tools`, so that they stay text.
    pub fn make_literal(&self, message: &mut Value) -> Result<()> {
        let tokens = if message["role"] == "assistant" { &self.reserved_in_answers } else { &self.reserved };
        if let Some(tokenizer) = &self.tokenizer {
            tokenizer.make_literal(message, tokens)?;
        }
        Ok(())
    }

    /// The text of `messages` up to where the reply begins, for [`Tokenizer::encode_rendered`].
    pub fn prompt(&self, messages: &[Message]) -> Result<String> {
        let mut messages = Vec::from_iter(messages.iter().map(|message| json!(message)));
        for message in &mut messages {
            self.make_literal(message)?;
        }
        self.render_with(&messages, &Map::new(), true)
    }

    /// The token ids of [`prompt`](Self::prompt).
    pub fn encode(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let tokenizer = self
            .tokenizer
            .as_ref()
            .context("the model has no tokenizer; put a tokenizer.json in its folder")?;
        tokenizer.encode_rendered(&self.prompt(messages)?)
    }

    /// Renders `messages` and more `variables` as they are. What a user wrote goes through
    /// [`make_literal`](Self::make_literal) first. With `open_reply`, the text ends where the assistant's next message
    /// begins.
    pub fn render_with(
        &self,
        messages: &[Value],
        variables: &Map<String, Value>,
        open_reply: bool,
    ) -> Result<String> {
        let mut all = self.tokens.clone();
        all.extend([("tools".into(), Value::Null), ("documents".into(), Value::Null)]);
        all.extend(variables.clone());
        all.extend([
            ("messages".into(), messages.into()),
            ("add_generation_prompt".into(), open_reply.into()),
        ]);
        self.program.render(&self.environment, all.into()).map_err(|error| {
            if error.is::<OverLimit>() {
                return error;
            }
            anyhow!("the model's chat template refuses these messages: {error}")
        })
    }

    /// Where the `{% generation %}` blocks are in `whole`, the text of this chat, if the template has any.
    pub fn generation_spans(
        &self,
        messages: &[Value],
        variables: &Map<String, Value>,
        whole: &str,
    ) -> Result<Option<Vec<Range<usize>>>> {
        if !self.has_generation {
            return Ok(None);
        }
        let mut variables = variables.clone();
        variables.insert(MARK_GENERATION.into(), true.into());
        let delimited = self.render_with(messages, &variables, false)?;
        let mut text = String::new();
        let mut spans = Vec::new();
        for (index, part) in delimited.split(GENERATION_DELIMITERS).enumerate() {
            if index % 2 == 1 {
                spans.push(text.len()..text.len() + part.len());
            }
            text += part;
        }
        ensure!(
            text == whole,
            "the chat template's `{{% generation %}}` blocks can't be located in its text"
        );
        Ok(Some(spans))
    }

    /// Finds what the template writes after an answer. The tokens in `stops` count as special, as do the tokenizer's
    /// added tokens.
    pub fn turn_end(&self, tokenizer: &Tokenizer, stops: &[u32]) -> TurnEnd {
        let probe = [json!(Message::new("user", "?")), json!(Message::new("assistant", PLACEHOLDER))];
        let whole = self.render_with(&probe, &Map::new(), false).unwrap_or_default();
        let Some((_, after)) = whole.rsplit_once(PLACEHOLDER) else { return TurnEnd::default() };
        let is_special = |id: &u32| {
            stops.contains(id) || (tokenizer.is_added(*id) && !tokenizer.decode(&[*id]).trim().is_empty())
        };
        let token = tokenizer.encode(after).unwrap_or_default().into_iter().find(is_special);
        let name = token.map(|id| tokenizer.decode(&[id]));
        let end = name.and_then(|name| Some(after.find(&name)? + name.len()));
        TurnEnd { text: after[..end.unwrap_or(after.len())].into(), token }
    }

    /// The tokens at which a reply ends, beside the model's own: `eos_token`, and the one that closes a turn.
    pub fn reply_ends(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let named = self.tokens.get("eos_token").and_then(|name| tokenizer.single_id(name.as_str()?));
        named.into_iter().chain(self.turn_end(tokenizer, &[]).token).collect()
    }
}

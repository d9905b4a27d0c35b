//! A model's chat template, rendered as transformers renders it.

use std::fmt::Write;

use anyhow::{Context, Result, anyhow};
use minijinja::{Environment, ErrorKind};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::store::folder::{CHAT_TEMPLATE, SPECIAL_TOKENS, TOKENIZER_CONFIG, TextFiles};

const NAME: &str = "chat_template";

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user` or `assistant` in most templates.
    pub role: String,
    /// What they say.
    pub content: String,
}

impl Message {
    /// What `role` says.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

pub(crate) struct ChatTemplate {
    environment: Environment<'static>,
    /// `bos_token`, `eos_token` and the like, which a template may name.
    tokens: Map<String, Value>,
}

impl ChatTemplate {
    /// Whether the model has one, be it sound or not.
    pub fn exists(text: &TextFiles) -> bool {
        let has_one =
            |json| serde_json::from_str::<Value>(json).map_or(true, |settings| !settings[NAME].is_null());
        text.companions
            .iter()
            .any(|(name, text)| *name == CHAT_TEMPLATE || (*name == TOKENIZER_CONFIG && has_one(text)))
    }

    /// For training data, whose tokens must be the same on any day.
    pub fn undated(mut self) -> Self {
        let day = chrono::NaiveDate::from_ymd_opt(2025, 1, 1)
            .unwrap_or_default()
            .and_time(Default::default())
            .and_utc();
        self.environment
            .add_function("strftime_now", move |format: &str| show_time(day.fixed_offset(), format));
        self
    }

    /// The template as it was written, if there is one, and the tokens that it may name.
    pub fn parts(text: &TextFiles) -> Result<(Option<String>, Map<String, Value>)> {
        let file = |name| text.companions.iter().find(|file| file.0 == name).map(|file| file.1.as_str());
        let mut settings = Map::new();
        for name in [SPECIAL_TOKENS, TOKENIZER_CONFIG] {
            let read: Map<_, _> = serde_json::from_str(file(name).unwrap_or("{}"))
                .with_context(|| format!("the model's {name} is damaged"))?;
            settings.extend(read.into_iter().filter(|setting| !setting.1.is_null()));
        }
        let in_settings = settings.get(NAME).and_then(|setting| match setting {
            Value::Array(named) => named.iter().find(|one| one["name"] == "default")?["template"].as_str(),
            single => single.as_str(),
        });
        // A token is a string, or an object that has it as `content`.
        let tokens = (settings.iter().filter(|(key, _)| key.ends_with("_token")))
            .filter_map(|(key, token)| {
                Some((key.clone(), token.get("content").unwrap_or(token).as_str()?.into()))
            })
            .collect();
        Ok((file(CHAT_TEMPLATE).or(in_settings).map(String::from), tokens))
    }

    pub fn of(text: &TextFiles) -> Result<Self> {
        let (source, tokens) = Self::parts(text)?;
        let source = source.with_context(|| {
            format!(
                "the model has no chat template; use one that is tuned for instructions, \
                 such as HuggingFaceTB/SmolLM2-135M-Instruct, or put a {CHAT_TEMPLATE} in its folder"
            )
        })?;
        Ok(Self {
            environment: environment(&source).context("the model's chat template can't be read")?,
            tokens,
        })
    }

    /// With `open_reply`, the text ends where the assistant's next message begins.
    pub fn render(&self, messages: &[Message], open_reply: bool) -> Result<String> {
        let mut variables = self.tokens.clone();
        variables.extend(
            [
                ("messages", json!(messages)),
                ("add_generation_prompt", json!(open_reply)),
                ("tools", Value::Null),
                ("documents", Value::Null),
            ]
            .map(|(name, value)| (name.to_owned(), value)),
        );
        let rendered = self.environment.get_template(NAME)?.render(variables);
        rendered.map_err(|error| anyhow!("the model's chat template refuses these messages: {error}"))
    }

    /// The text of the token that ends a turn.
    pub fn end_token(&self) -> Option<&str> {
        self.tokens.get("eos_token")?.as_str()
    }
}

/// Jinja with transformers' settings and additions.
fn environment(source: &str) -> Result<Environment<'static>> {
    let invalid = |why: String| minijinja::Error::new(ErrorKind::InvalidOperation, why);
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", move |why: String| Err::<String, _>(invalid(why)));
    environment
        .add_function("strftime_now", |format: &str| show_time(chrono::Local::now().fixed_offset(), format));
    environment.add_filter("tojson", |value: minijinja::Value| python_json(&json!(value)));
    // Jinja reads every line end as LF. `generation` only marks text, and is no tag of Jinja's own.
    let mut source = source.replace("\r\n", "\n");
    for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
        for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
            source = source.replace(&format!("{open} {tag} {close}"), &format!("{open} {plain} {close}"));
        }
    }
    environment.add_template_owned(NAME, source)?;
    Ok(environment)
}

fn show_time(time: chrono::DateTime<chrono::FixedOffset>, format: &str) -> Result<String, minijinja::Error> {
    let mut text = String::new();
    let invalid = |_| {
        minijinja::Error::new(ErrorKind::InvalidOperation, format!("`{format}` is not a format of dates"))
    };
    write!(text, "{}", time.format(format)).map(|()| text).map_err(invalid)
}

/// Python puts a space after each comma and colon.
fn python_json(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(python_json)).join(", ")),
        Value::Object(entries) => {
            let entries =
                entries.iter().map(|(key, value)| format!("{}: {}", json!(key), python_json(value)));
            format!("{{{}}}", Vec::from_iter(entries).join(", "))
        }
        scalar => scalar.to_string(),
    }
}

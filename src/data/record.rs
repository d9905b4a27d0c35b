//! One line of JSON Lines: a text, a prompt with its completion, or a chat, which may be in ShareGPT's or
//! Alpaca's layout.

use std::fmt;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::Message;

pub(super) const ROLES: [&str; 4] = ["system", "user", ASSISTANT, "tool"];
pub(super) const ASSISTANT: &str = "assistant";
/// The keys that can hold what is learnt.
const FIELDS: [&str; 3] = ["text", "completion", "messages"];
/// Those that mark ShareGPT's and Alpaca's layouts. They count only in a record that has none of the others.
const SHARE_GPT: &str = "conversations";
const ALPACA: &str = "instruction";

#[derive(Debug, PartialEq)]
pub(super) enum Record {
    Text(String),
    Pair { prompt: String, completion: String },
    Chat(Vec<Message>),
}

/// An object's entries in order, with any that a map would lose to a repeated key.
struct Entries(Vec<(String, Value)>);

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Entries {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut object: A) -> Result<Self, A::Error> {
        while let Some(entry) = object.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}

impl Entries {
    fn parse(line: &str) -> Result<Self> {
        ensure!(
            line.trim_start().starts_with('{'),
            "it is not a JSON object; write one a line, such as {{\"text\": \"...\"}}. For a JSON list, \
             `jq -c '.[]'` does that; to train on the file as it is, name it .txt"
        );
        serde_json::from_str(line).map_err(|error| {
            let (message, column) = (error.to_string(), error.column());
            let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
            match error.is_eof() {
                true => anyhow!("it ends within its object; keep each on one line, as `jq -c` does"),
                false => anyhow!("it is not valid JSON at byte {column} ({cause}); mend or remove it"),
            }
        })
    }

    /// Keys are taken in any letter case, and `null` is as good as absent.
    fn places(&self, key: &str) -> impl Iterator<Item = usize> {
        let is_it = |(name, value): &(String, Value)| name.eq_ignore_ascii_case(key) && !value.is_null();
        self.0.iter().enumerate().filter(move |(_, entry)| is_it(entry)).map(|(place, _)| place)
    }

    fn has(&self, key: &str) -> bool {
        self.places(key).next().is_some()
    }

    fn take(&mut self, key: &str) -> Result<Value> {
        ensure!(self.places(key).count() < 2, "it has `{key}` twice; keep one");
        let place =
            self.places(key).next().with_context(|| format!("it has no `{key}`, but {}", self.keys()))?;
        Ok(self.0[place].1.take())
    }

    fn string(&mut self, key: &str) -> Result<String> {
        match self.take(key)? {
            Value::String(text) => Ok(text),
            _ => bail!("its `{key}` must be a string in quotes"),
        }
    }

    /// A chat of `turns`, after the system message if there is one beside them.
    fn chat(&mut self, turns: Vec<Message>) -> Result<Record> {
        let system = self.has("system").then(|| self.string("system")).transpose()?;
        Ok(Record::Chat(system.map(|text| Message::new("system", text)).into_iter().chain(turns).collect()))
    }

    fn keys(&self) -> String {
        let given = self.0.iter().filter(|entry| !entry.1.is_null()).take(8);
        let keys: Vec<_> = given.map(|(key, _)| format!("`{key:.40}`")).collect();
        if keys.is_empty() { "nothing".into() } else { keys.join(", ") }
    }
}

fn message(value: Value) -> Result<Message> {
    let Value::Object(object) = value else { bail!("it must be an object with `role` and `content`") };
    let mut entries =
        Entries(object.into_iter().filter(|(_, value)| *value != Value::Array(vec![])).collect());
    // To pass over these would train on something other than what was meant.
    for key in ["tool_calls", "function_call"] {
        ensure!(!entries.has(key), "mila does not read `{key}`; write the call into `content`");
    }
    let weight = entries.take("weight").ok().and_then(|weight| weight.as_f64());
    ensure!(
        weight.is_none_or(|weight| weight == 1.0),
        "mila does not read `weight`; remove it or the message"
    );
    let is_share_gpt = (entries.has("from") || entries.has("value")) && !entries.has("role");
    let [role, content] = if is_share_gpt { ["from", "value"] } else { ["role", "content"] };
    let role = match entries.string(role)?.to_ascii_lowercase() {
        role if is_share_gpt && role == "human" => "user".into(),
        role if is_share_gpt && role == "gpt" => ASSISTANT.into(),
        role => role,
    };
    ensure!(ROLES.contains(&&*role), "its role is `{role:.40}`; use one of {}", ROLES.join(", "));
    let text = text_of(&entries.take(content)?).with_context(|| {
        format!(r#"its `{content}` must be a string, or a list of parts that are all {{"type": "text", "text": ...}}"#)
    })?;
    Ok(Message::new(role, text))
}

/// A string, or a list of text parts joined with nothing between them.
fn text_of(content: &Value) -> Option<String> {
    match content {
        Value::Array(parts) => {
            parts.iter().map(|part| part["text"].as_str().filter(|_| part["type"] == "text")).collect()
        }
        plain => plain.as_str().map(String::from),
    }
}

/// The user gives the instruction, and after a blank line any input.
fn alpaca(mut entries: Entries) -> Result<Record> {
    let has_history = entries.has("history") && entries.take("history")? != Value::Array(vec![]);
    ensure!(!has_history, "mila does not read `history`; write all the turns as `messages`");
    let mut asked = vec![entries.string(ALPACA)?];
    asked.extend(entries.has("input").then(|| entries.string("input")).transpose()?);
    asked.retain(|part| !part.is_empty());
    let answer = Message::new(ASSISTANT, entries.string("output")?);
    entries.chat(vec![Message::new("user", asked.join("\n\n")), answer])
}

impl Record {
    /// `field` is the key that holds what is learnt. Without one, the line must have just one of the usual.
    pub fn parse(line: &str, field: Option<&str>) -> Result<Self> {
        let mut entries = Entries::parse(line)?;
        let mut usual = FIELDS.into_iter().filter(|key| entries.has(key));
        let field = match (field.or_else(|| usual.next()), field.map_or(usual.next(), |_| None)) {
            (Some(field), None) => field,
            (Some(one), Some(other)) => {
                bail!("it has both `{one}` and `{other}`; remove one, or choose with `data.field`")
            }
            (None, _) if entries.has(SHARE_GPT) => SHARE_GPT,
            (None, _) if entries.has(ALPACA) && entries.has("output") => return alpaca(entries),
            (None, _) => bail!(
                "it has {}; give `text`, `prompt` and `completion`, or `messages`, converting other layouts as \
                 with `jq`, or name the one key that holds all the text as `data.field`",
                entries.keys()
            ),
        };
        Ok(match &*field.to_ascii_lowercase() {
            "completion" => {
                Self::Pair { prompt: entries.string("prompt")?, completion: entries.string(field)? }
            }
            "messages" | SHARE_GPT => {
                let Value::Array(list) = entries.take(field)? else { bail!("its `{field}` must be a list") };
                let read = |(value, number)| message(value).with_context(|| format!("message {number}"));
                entries.chat(list.into_iter().zip(1usize..).map(read).collect::<Result<_>>()?)?
            }
            _ => Self::Text(entries.string(field)?),
        })
    }

    /// Of a whole JSON object, whether it has a key that records have. Of any other line, nothing.
    pub fn resembles(line: &str, field: Option<&str>) -> Option<bool> {
        let entries = Entries::parse(line).ok()?;
        let is_known = |key: &str| {
            FIELDS
                .into_iter()
                .chain([SHARE_GPT, ALPACA])
                .chain(field)
                .any(|known| known.eq_ignore_ascii_case(key))
        };
        Some(entries.0.iter().any(|(key, _)| is_known(key)))
    }

    pub fn texts(&self) -> Vec<&str> {
        match self {
            Self::Text(text) => vec![text],
            Self::Pair { prompt, completion } => vec![prompt, completion],
            Self::Chat(messages) => messages.iter().map(|message| &*message.content).collect(),
        }
    }

    /// Whether the loss would cover any of its text.
    pub fn teaches(&self) -> bool {
        match self {
            Self::Text(text) | Self::Pair { completion: text, .. } => !text.is_empty(),
            Self::Chat(messages) => messages.iter().any(is_answer),
        }
    }
}

pub(super) fn is_answer(message: &Message) -> bool {
    message.role == ASSISTANT && !message.content.trim().is_empty()
}

#[cfg(test)]
mod tests {
    use mila_core::Random;

    use super::*;

    const CHAT: &str = r#"{"id": 1, "prompt": "p", "messages": [{"role": "User", "content": "q", "weight": 1},
        {"role": "assistant", "content": "a", "tool_calls": []}]}"#;

    #[test]
    fn each_form_is_read() {
        let pair = || Record::Pair { prompt: "p".into(), completion: "c".into() };
        let chat =
            |asked: &str| Record::Chat(vec![Message::new("user", asked), Message::new("assistant", "a")]);
        let parts = r#"{"messages": [{"role": "user", "content": [{"type": "text", "text": "q"}, {"type": "text", "text": "?"}]},
            {"role": "assistant", "content": "a"}]}"#;
        let share_gpt =
            r#"{"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]}"#;
        let cases = [
            (parts, None, chat("q?")),
            (share_gpt, None, chat("q")),
            (share_gpt, Some("conversations"), chat("q")),
            (r#"{"instruction": "q", "input": "", "output": "a", "history": []}"#, None, chat("q")),
            (r#"{"instruction": "q", "input": "i", "output": "a"}"#, None, chat("q\n\ni")),
            (r#"{"instruction": "q", "output": "a", "text": "t"}"#, None, Record::Text("t".into())),
            (r#"{"text": "a\u00e9\n", "meta": {"text": 1}}"#, None, Record::Text("aé\n".into())),
            (r#" {"prompt": "p", "TEXT": "t", "completion": null} "#, None, Record::Text("t".into())),
            (r#"{"text": "t", "content": "c"}"#, Some("content"), Record::Text("c".into())),
            (r#"{"completion": "c", "Prompt": "p"}"#, None, pair()),
            (r#"{"text": "t", "prompt": "p", "completion": "c"}"#, Some("completion"), pair()),
            (r#"{"system": "s", "messages": []}"#, None, Record::Chat(vec![Message::new("system", "s")])),
            (CHAT, None, chat("q")),
        ];
        for (line, field, record) in cases {
            assert_eq!(Record::parse(line, field).unwrap(), record);
        }
    }

    #[test]
    fn what_is_broken_or_ambiguous_is_named() {
        let nested = format!(r#"{{"text": {}}}"#, "[".repeat(100_000));
        let cases = [
            (r#"[{"text": "a"}]"#, "not a JSON object"),
            (r#"{"text": "a"#, "ends within its object"),
            (r#"{"text": "a"},"#, "at byte 14 (trailing characters)"),
            (r#"{"text": "\ud83d."}"#, "not valid JSON at byte"),
            (&nested, "recursion limit"),
            (r#"{"text": 3}"#, "`text` must be a string"),
            (r#"{"text": "a", "text": "b"}"#, "has `text` twice"),
            (r#"{"text": "a", "messages": []}"#, "both `text` and `messages`"),
            (r#"{"instruction": "a", "response": "b"}"#, "it has `instruction`, `response`; give `text`"),
            (r#"{"instruction": "a", "output": "b", "history": [["c", "d"]]}"#, "does not read `history`"),
            (r#"{"conversations": [{"from": "observation", "value": "a"}]}"#, "its role is `observation`"),
            (r#"{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}"#, "parts that are all"),
            (r#"{"completion": "a"}"#, "no `prompt`, but `completion`"),
            (r#"{"messages": "a"}"#, "must be a list"),
            (r#"{"messages": [{"role": "gpt", "content": "a"}]}"#, "message 1: its role is `gpt`"),
            (r#"{"messages": [{"role": "user", "content": [1]}]}"#, "`content` must be a string"),
            (r#"{"messages": [{"role": "assistant", "tool_calls": [{}]}]}"#, "does not read `tool_calls`"),
            (
                r#"{"messages": [{"role": "assistant", "content": "a", "weight": 0}]}"#,
                "does not read `weight`",
            ),
        ];
        for (line, cause) in cases {
            let message = format!("{:#}", Record::parse(line, None).unwrap_err());
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn a_mangled_line_is_refused_or_gives_only_strings_that_it_holds() {
        let mut accepted = 0;
        for random in (0..5000).map(Random::new) {
            let mut line = CHAT.as_bytes().to_vec();
            for edit in 0..=random.below(9, 2) {
                let [to, from] = [0, 4].map(|key| random.below(key + edit, CHAT.len() as u64) as usize);
                line[to] = line[from];
            }
            let line = String::from_utf8(line).unwrap();
            let Ok(record) = Record::parse(&line, None) else { continue };
            let plain: Value = serde_json::from_str(&line).unwrap();
            let contents = plain["messages"].as_array().unwrap().iter().map(|message| &message["content"]);
            assert_eq!(Vec::from_iter(contents.map(|content| content.as_str().unwrap())), record.texts());
            accepted += 1;
        }
        assert!(accepted > 500);
    }
}

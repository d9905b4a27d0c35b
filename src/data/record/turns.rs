//! Reading the messages of a chat, in OpenAI's layout or ShareGPT's, and what stands beside them.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::cells::{Cells, leave_out};
use super::{ASSISTANT, Chat, ROLES, RecordStats, Turn};
use crate::data::parts::{HISTORY, REASONING, SYSTEM, TEMPLATE_VARIABLES, TOOLS, UNREADABLE, WANTED};

/// `value`, or the list of messages that it holds as JSON text.
pub(super) fn as_messages(value: Value) -> Value {
    let is_message = |message: &Value| message["role"].is_string() && message.get("content").is_some();
    let text = value.as_str().filter(|text| text.starts_with('['));
    match text.and_then(|text| serde_json::from_str::<Vec<Value>>(text).ok()) {
        Some(list) if !list.is_empty() && list.iter().all(is_message) => list.into(),
        _ => value,
    }
}

/// A string, or a list of text parts joined with nothing between them.
fn text_of(content: &Value) -> Option<String> {
    match content {
        Value::Null => Some(String::new()),
        Value::Array(parts) => {
            parts.iter().map(|part| part["text"].as_str().filter(|_| part["type"] == "text")).collect()
        }
        plain => plain.as_str().map(String::from),
    }
}

/// A tool or a call of one in the form that templates take, which has its own keys under `function`.
fn as_function(value: Value) -> Result<Value> {
    let value =
        if value.get("function").is_some() { value } else { json!({"type": "function", "function": value}) };
    ensure!(value["function"]["name"].is_string(), "each of its tools and `tool_calls` must have a `name`");
    Ok(value)
}

/// OpenAI's API holds the arguments as JSON text, and templates take an object.
fn tool_call(call: Value) -> Result<Value> {
    let mut call = as_function(call)?;
    let function = call["function"].as_object_mut().context("a call's `function` must be an object")?;
    // LangChain, Llama and Anthropic have their own names for the arguments.
    let keys = ["arguments", "args", "parameters", "input"];
    let given = keys.into_iter().find_map(|key| function.shift_remove(key).filter(|value| !value.is_null()));
    if let Some(other) =
        function.keys().find(|key| given.is_none() && !["name", "id", "type"].contains(&key.as_str()))
    {
        bail!("a tool call has `{other:.40}` and no `arguments`; put its arguments under that key");
    }
    let arguments = function.entry("arguments").or_insert(given.unwrap_or_default());
    match arguments.as_str().map(serde_json::from_str) {
        Some(Ok(Value::Object(parsed))) => *arguments = parsed.into(),
        None if arguments.is_null() => *arguments = json!({}),
        _ => {}
    }
    Ok(call)
}

pub(super) struct ChatReader<'r, 'a> {
    pub cells: &'r mut Cells<'a>,
    pub stats: &'r mut RecordStats,
    /// The key, such as `weight`, that has excluded an answer from the loss.
    pub unwanted: Option<&'static str>,
}

impl ChatReader<'_, '_> {
    pub fn turns(&mut self, messages: Vec<Value>) -> Result<Vec<Turn>> {
        let numbered = messages.into_iter().zip(1usize..);
        numbered
            .map(|(message, number)| self.turn(message).with_context(|| format!("message {number}")))
            .collect()
    }

    fn turn(&mut self, message: Value) -> Result<Turn> {
        let Value::Object(message) = message else { bail!("it must be an object with `role` and `content`") };
        let mut cells = self.cells.of_message(message.into_iter().collect());
        let is_share_gpt = (cells.has("from") || cells.has("value")) && !cells.has("role");
        let [role_key, content_key] = if is_share_gpt { ["from", "value"] } else { ["role", "content"] };
        let written_role = cells.take_text(role_key)?.to_ascii_lowercase();
        let role = match &*written_role {
            "human" if is_share_gpt => "user",
            "gpt" | "function_call" if is_share_gpt => ASSISTANT,
            "observation" | "function" | "ipython" => "tool",
            "developer" => "system",
            role => role,
        };
        ensure!(ROLES.contains(&role), "its role is `{role:.40}`; use one of {}", ROLES.join(", "));

        let mut calls = cells.take_list("tool_calls")?;
        let older_key = if written_role == "function_call" { content_key } else { "function_call" };
        match cells.take_nested(older_key)? {
            Value::Null => {}
            Value::Array(several) => calls.extend(several),
            one => calls.push(one),
        }
        ensure!(cells.has_column(content_key) || !calls.is_empty(), "it has no `{content_key}`");
        let content = text_of(&cells.take(content_key)?).with_context(|| {
            format!(r#"its `{content_key}` must be a string, or a list of parts that are all {{"type": "text", "text": ...}}; mila reads no images, and reasoning goes in `reasoning_content`"#)
        })?;
        if let Some(part) = cells.first_filled(&UNREADABLE) {
            bail!("mila can't show its `{part}` to a model; leave them out with {}", leave_out(part));
        }
        let mut turn = Turn::new(role, content);
        turn.tool_calls = calls.into_iter().map(tool_call).collect::<Result<_>>()?;
        turn.reasoning = cells.take_first_text(&REASONING)?;
        for key in ["name", "tool_call_id"] {
            if cells.has(key) {
                turn.labels.insert(key.into(), cells.take(key)?);
            }
        }
        turn.is_learnt |= role == ASSISTANT && !turn.tool_calls.is_empty();
        if let Some(key) = cells.take_unwanted(&WANTED)?.filter(|_| turn.is_learnt) {
            turn.is_learnt = false;
            self.unwanted = Some(key);
        }
        for key in cells.unused() {
            self.stats.add_unused(&format!("messages.{key}"));
        }
        Ok(turn)
    }

    /// The chat of `latest`, with the system message, the history, the tools and the reasoning that stand beside them.
    pub fn chat(&mut self, latest: Vec<Turn>) -> Result<Chat> {
        let mut turns = Vec::new();
        let system = self.cells.take_first_text(&SYSTEM)?;
        if !system.is_empty()
            && latest.first().is_none_or(|first| first.role != "system" || first.content != system)
        {
            turns.push(Turn::new("system", system));
        }
        for entry in self.cells.take_list(HISTORY)? {
            match serde_json::from_value::<[String; 2]>(entry.clone()) {
                Ok([asked, answered]) => {
                    turns.extend([Turn::new("user", asked), Turn::new(ASSISTANT, answered)])
                }
                Err(_) => turns.push(self.turn(entry).context("its `history`")?),
            }
        }
        turns.extend(latest);
        if let Some(last) =
            turns.last_mut().filter(|last| last.role == ASSISTANT && last.reasoning.is_empty())
        {
            last.reasoning = self.cells.take_first_text(&REASONING)?;
        }

        let mut variables = match self.cells.take_nested(TEMPLATE_VARIABLES)? {
            Value::Null => Map::new(),
            Value::Object(variables) => variables,
            _ => bail!("its `{TEMPLATE_VARIABLES}` must be an object"),
        };
        if let Some(part) = self.cells.first_filled(&TOOLS) {
            let tools = self.cells.take_list(part)?.into_iter().map(as_function);
            variables.insert("tools".into(), tools.collect::<Result<_>>()?);
        }
        Ok(Chat { turns, variables })
    }
}

//! A request's `messages`, as the turns that a chat template gets.

use std::collections::HashMap;

use mila_nn::json::from_text;
use serde::Deserialize;
use serde_json::{Value, json};

use super::error::ApiError;
use super::fields::Fields;
use crate::data::Turn;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of text parts")]
enum Content {
    Text(String),
    Parts(Vec<Value>),
}

pub(super) fn read(fields: &mut Fields) -> Result<Vec<Turn>, ApiError> {
    let messages = fields.required("messages")?;
    let mut turns = fields.each("messages", messages, turn)?;
    if turns.is_empty() {
        return Err(ApiError::invalid("messages", "`messages` is empty; give at least one"));
    }
    // Some templates name the tool before its result, and OpenAI's clients send only the call's id.
    let mut names = HashMap::new();
    for turn in &mut turns {
        names.extend(
            turn.tool_calls.iter().map(|call| (call["id"].clone(), call["function"]["name"].clone())),
        );
        if let Some(name) = turn.labels.get("tool_call_id").and_then(|id| names.get(id)) {
            turn.labels.entry("name").or_insert(name.clone());
        }
    }
    Ok(turns)
}

fn turn(fields: &mut Fields) -> Result<Turn, ApiError> {
    let role: String = fields.required("role")?;
    let mut turn = Turn::new(&role, String::new());
    let mut refusal = None;
    match &*role {
        "system" | "developer" => turn.role = "system".into(),
        "user" => {}
        "assistant" => {
            let calls = fields.optional("tool_calls")?.unwrap_or_default();
            turn.tool_calls = fields.each("tool_calls", calls, tool_call)?;
            let reasoning = [fields.optional("reasoning_content")?, fields.optional("reasoning")?];
            turn.reasoning = reasoning.into_iter().flatten().next().unwrap_or_default();
            refusal = fields.optional("refusal")?;
            // These come back with a message that a client got, and only repeat what its content says.
            fields.ignore(&["annotations", "parsed"]);
        }
        "tool" => {
            let id: Option<String> = fields.optional("tool_call_id")?;
            turn.labels.extend(id.map(|id| ("tool_call_id".into(), id.into())));
        }
        other => {
            let message = format!("the role `{other}` is not supported; use system, user, assistant or tool");
            return Err(ApiError::invalid(&fields.path("role"), message));
        }
    }
    let name: Option<String> = fields.optional("name")?;
    turn.labels.extend(name.map(|name| ("name".into(), name.into())));
    let needs_content = turn.tool_calls.is_empty() && turn.reasoning.is_empty() && refusal.is_none();
    let content =
        if needs_content { Some(fields.required("content")?) } else { fields.optional("content")? };
    turn.content = match content {
        Some(Content::Text(text)) => text,
        Some(Content::Parts(parts)) => fields.each("content", parts, text_part)?.concat(),
        None => refusal.unwrap_or_default(),
    };
    Ok(turn)
}

fn text_part(fields: &mut Fields) -> Result<String, ApiError> {
    fields.ignore(&["cache_control", "prompt_cache_breakpoint"]);
    match &*fields.required::<String>("type")? {
        "text" => fields.required("text"),
        "refusal" => fields.required("refusal"),
        other => {
            let message = format!("a part of type `{other}` is not supported; the model reads only text");
            Err(ApiError::invalid(&fields.path("type"), message))
        }
    }
}

/// A call as templates take it, with its arguments as an object.
fn tool_call(fields: &mut Fields) -> Result<Value, ApiError> {
    let id: String = fields.required("id")?;
    fields.ignore(&["index"]);
    let function = fields.function(|function| {
        function.ignore(&["parsed_arguments"]);
        let name: String = function.required("name")?;
        let arguments = match function.optional("arguments")?.unwrap_or(json!({})) {
            Value::String(text) if text.trim().is_empty() => Some(json!({})),
            Value::String(text) => from_text(&text).ok(),
            given => Some(given),
        };
        let path = function.path("arguments");
        let arguments = (arguments.filter(Value::is_object))
            .ok_or_else(|| ApiError::invalid(&path, format!("`{path}` must be the text of a JSON object")))?;
        Ok(json!({"name": name, "arguments": arguments}))
    })?;
    Ok(json!({"id": id, "type": "function", "function": function}))
}

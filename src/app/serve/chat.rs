//! The parts of a chat request that make its prompt.

use anyhow::Result;
use serde_json::{Map, Value};

use super::error::ApiError;
use super::fields::Fields;
use super::messages;
use super::tools::Tools;
use crate::data::{Chat, ChatRenderer};
use crate::tokenizer::ChatTemplate;

const VARIABLES: &str = "chat_template_kwargs";

/// A conversation and its tools. It is rendered as a training record with the same parts would be.
pub(super) struct Conversation {
    chat: Chat,
    pub tools: Option<Tools>,
}

impl Conversation {
    pub fn read(fields: &mut Fields, template: &ChatTemplate) -> Result<Self, ApiError> {
        let turns = messages::read(fields)?;
        let tools = Tools::read(fields)?;
        let mut variables: Map<String, Value> = fields.optional(VARIABLES)?.unwrap_or_default();
        if let Some(key) =
            ["messages", "tools", "add_generation_prompt"].iter().find(|&&key| variables.contains_key(key))
        {
            let path = format!("{VARIABLES}.{key}");
            return Err(ApiError::invalid(
                &path,
                format!("`{path}` is set by the request itself; leave it out"),
            ));
        }
        if let Some(effort) = fields.optional::<String>("reasoning_effort")? {
            let (key, value) = effort_variable(effort, template)?;
            variables.entry(key).or_insert(value);
        }
        if let Some(tools) = tools.as_ref().filter(|tools| !tools.shown.is_empty()) {
            variables.insert("tools".into(), tools.shown.clone().into());
        }
        Ok(Self { chat: Chat { turns, variables }, tools })
    }

    /// Its text, which with `open_reply` ends where the reply begins.
    pub fn render(&self, renderer: &ChatRenderer, open_reply: bool) -> Result<String, ApiError> {
        renderer.render_text(&self.chat, open_reply).map_err(|error| ApiError::invalid("messages", error))
    }
}

/// The template's variable that stands for OpenAI's `reasoning_effort`.
fn effort_variable(effort: String, template: &ChatTemplate) -> Result<(&'static str, Value), ApiError> {
    const KEY: &str = "reasoning_effort";
    const SWITCH: &str = "enable_thinking";
    if effort == "none" && (template.mentions(SWITCH) || !template.mentions("think")) {
        Ok((SWITCH, false.into()))
    } else if template.mentions(KEY) {
        Ok((KEY, effort.into()))
    } else {
        let message =
            format!("the model's chat template has no way to set `{KEY}` to `{effort}`; leave it out");
        Err(ApiError::bad_request("unsupported_parameter", message).at(KEY))
    }
}

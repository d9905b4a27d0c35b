//! Adapts a chat to a chat template that may not support reasoning or tools.

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use crate::data::record::{ASSISTANT, Chat, Turn};
use crate::tokenizer::{ChatTemplate, Dumps};

/// The parts of a chat that a template renders. The default is only the text of messages.
#[derive(Clone, Copy, Default)]
pub(in crate::data) struct TemplateSupport {
    drops_system: bool,
    reasoning: bool,
    tools: bool,
    tool_calls: bool,
    /// Whether a call's arguments must be JSON text.
    text_arguments: bool,
    tool_role: bool,
}

/// The arguments with which a template renders one chat.
pub(in crate::data) struct Arguments {
    pub messages: Vec<Value>,
    /// For each message, whether the loss covers it.
    pub is_learnt: Vec<bool>,
    pub variables: Map<String, Value>,
    /// The keys that were written into the messages' text.
    pub inlined: Vec<&'static str>,
}

impl TemplateSupport {
    /// Probes `template`: it renders small chats with a sentinel word in one field, and looks for that word in the
    /// output.
    pub fn of(template: &ChatTemplate) -> Self {
        const WORD: &str = "telltale";
        let shows = |messages: &[Value], variables: Value| {
            let variables = variables.as_object().cloned().unwrap_or_default();
            template.render_with(messages, &variables, false).ok().map(|text| text.contains(WORD))
        };
        let say = |role: &str, content: &str| json!({"role": role, "content": content});
        let call = |name: &str, arguments: Value| {
            let call = json!({"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}});
            json!({"role": ASSISTANT, "content": "", "tool_calls": [call]})
        };
        let ask = say("user", "?");
        let answer = say(ASSISTANT, ".");
        let none = || Value::Null;
        let thought = json!({"role": ASSISTANT, "content": ".", "reasoning_content": WORD, "thinking": WORD});
        let parameters = json!({"type": "object", "properties": {}, "required": []});
        let tool = json!({"type": "function", "function": {"name": WORD, "description": "", "parameters": parameters}});
        let by_object = shows(&[ask.clone(), call(WORD, json!({}))], none());
        let text_arguments =
            by_object.is_none() && shows(&[ask.clone(), call(WORD, json!("{}"))], none()).is_some();
        // A template that fails on a probe has read the field, so that counts as support. Real data gets the
        // template's own error.
        let tool_calls = by_object.unwrap_or(true);
        let result = json!({"role": "tool", "content": WORD, "name": "f", "tool_call_id": "call00001"});
        Self {
            drops_system: shows(&[say("system", WORD), ask.clone(), answer.clone()], none()) == Some(false)
                && shows(&[say("system", WORD), ask.clone()], none()) == Some(false),
            reasoning: shows(&[ask.clone(), thought], none()).unwrap_or(true),
            tools: shows(&[ask.clone(), answer], json!({"tools": [tool]})).unwrap_or(true),
            tool_calls,
            text_arguments,
            tool_role: shows(&[ask, call("f", json!({})), result], none()).unwrap_or(tool_calls),
        }
    }

    /// The template's arguments for `chat`. What the template would drop is written into the messages, in the tags
    /// that Hermes and Qwen use.
    pub fn arguments(self, chat: &Chat) -> Result<Arguments> {
        let mut arguments = Arguments {
            messages: Vec::new(),
            is_learnt: Vec::from_iter(chat.turns.iter().map(|turn| turn.is_learnt)),
            variables: chat.variables.clone(),
            inlined: Vec::new(),
        };
        for turn in &chat.turns {
            arguments.messages.push(self.message(turn, &mut arguments.inlined));
        }
        if !self.tools
            && let Some(tools) = arguments.variables.shift_remove("tools")
        {
            let lines = tools.as_array().into_iter().flatten().map(|tool| Dumps::default().text(tool) + "\n");
            let listing = format!("You may call these tools:\n<tools>\n{}</tools>", String::from_iter(lines));
            match chat.turns.first().filter(|first| first.role == "system") {
                Some(system) => {
                    arguments.messages[0]["content"] = format!("{}\n\n{listing}", system.content).into()
                }
                None => {
                    arguments.messages.insert(0, json!({"role": "system", "content": listing}));
                    arguments.is_learnt.insert(0, false);
                }
            }
            arguments.inlined.push("tools");
        }
        ensure!(
            !self.drops_system || arguments.messages.iter().all(|message| message["role"] != "system"),
            "the model's chat template has no place for a `system` message; write it into the user's first message"
        );
        Ok(arguments)
    }

    fn message(self, turn: &Turn, inlined: &mut Vec<&'static str>) -> Value {
        let mut message = Value::Object(turn.labels.clone());
        let mut role = &*turn.role;
        let mut content = turn.content.clone();
        match turn.reasoning.as_str() {
            "" => {}
            reasoning if self.reasoning => {
                message["reasoning_content"] = reasoning.into();
                message["thinking"] = reasoning.into();
            }
            reasoning => {
                content = format!("<think>\n{reasoning}\n</think>\n\n{content}");
                inlined.push("reasoning_content");
            }
        }
        let mut calls = turn.tool_calls.clone();
        for function in calls.iter_mut().map(|call| &mut call["function"]) {
            if !self.tool_calls {
                let call = Dumps::default()
                    .text(&json!({"name": function["name"], "arguments": function["arguments"]}));
                let gap = if content.is_empty() || content.ends_with('\n') { "" } else { "\n" };
                content += &format!("{gap}<tool_call>\n{call}\n</tool_call>");
                inlined.push("tool_calls");
            } else if self.text_arguments && function["arguments"].is_object() {
                function["arguments"] = Dumps::default().text(&function["arguments"]).into();
            }
        }
        if self.tool_calls && !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        if role == "tool" && !self.tool_role {
            role = "user";
            content = format!("<tool_response>\n{content}\n</tool_response>");
        }
        message["role"] = role.into();
        message["content"] = content.into();
        message
    }
}

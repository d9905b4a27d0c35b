//! Adapts a chat to a chat template that may not support reasoning or tools.

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use crate::data::record::{ASSISTANT, Chat, Turn};
use crate::tokenizer::{CallFormat, ChatTemplate, Dumps};

/// The parts of a chat that a template renders. The default is only the text of messages.
#[derive(Default)]
pub(in crate::data) struct TemplateSupport {
    drops_system: bool,
    reasoning: bool,
    tools: bool,
    tool_calls: bool,
    /// Whether a call's arguments must be JSON text.
    text_arguments: bool,
    tool_role: bool,
    /// How calls are written into an answer, if the template can't show them.
    inlined_calls: CallFormat,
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
        let tools = shows(&[ask.clone(), answer.clone()], json!({"tools": [tool]})).unwrap_or(true);
        Self {
            drops_system: shows(&[say("system", WORD), ask.clone(), answer.clone()], none()) == Some(false)
                && shows(&[say("system", WORD), ask.clone()], none()) == Some(false),
            reasoning: shows(&[ask.clone(), thought], none()).unwrap_or(true),
            tools,
            tool_calls,
            text_arguments,
            // A template with no place for tools or calls may print any role, but its model has not learnt this one.
            tool_role: (tools || tool_calls)
                && shows(&[ask, call("f", json!({})), result], none()).unwrap_or(tool_calls),
            inlined_calls: CallFormat::by_tokens(template),
        }
    }

    /// How the model writes calls, unless its template shows them in an unknown way.
    #[cfg(feature = "serve")]
    pub fn call_format(&self, template: &ChatTemplate) -> Option<CallFormat> {
        if self.tool_calls {
            CallFormat::shown_by(template, self.text_arguments)
        } else {
            Some(self.inlined_calls.clone())
        }
    }

    /// The template's arguments for `chat`, after `escape` has had each message and variable. What the template would
    /// drop is written into the messages: calls as the model writes them, and the rest in the tags of Hermes and Qwen.
    pub fn arguments(&self, chat: &Chat, escape: &dyn Fn(&mut Value) -> Result<()>) -> Result<Arguments> {
        let mut arguments = Arguments {
            messages: Vec::new(),
            is_learnt: Vec::new(),
            variables: chat.variables.clone(),
            inlined: Vec::new(),
        };
        // Results that become the user's words share one message, as some templates want the roles to alternate.
        let are_joined = |a: &Turn, b: &Turn| !self.tool_role && a.role == "tool" && b.role == "tool";
        for turns in chat.turns.chunk_by(are_joined) {
            let mut messages =
                Vec::from_iter(turns.iter().map(|turn| self.message(turn, &mut arguments.inlined)));
            if messages.len() > 1 {
                let contents =
                    Vec::from_iter(messages.iter().filter_map(|message| message["content"].as_str()));
                messages[0]["content"] = contents.join("\n").into();
            }
            arguments.messages.push(messages.swap_remove(0));
            arguments.is_learnt.push(turns[0].is_learnt);
        }
        if !self.tools
            && let Some(tools) = arguments.variables.shift_remove("tools")
        {
            let listing = self.listing(&tools);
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
        for value in arguments.messages.iter_mut().chain(arguments.variables.values_mut()) {
            escape(value)?;
        }
        // This comes after escaping, as the text around a call may be special tokens.
        if !self.tool_calls {
            for message in &mut arguments.messages {
                self.inline_calls(message, &mut arguments.inlined);
            }
        }
        Ok(arguments)
    }

    /// What tells a model of its tools, if its template can't.
    fn listing(&self, tools: &Value) -> String {
        let lines = tools.as_array().into_iter().flatten().map(|tool| Dumps::default().text(tool) + "\n");
        let example = json!({"function": {"name": "TOOL_NAME", "arguments": {"ARGUMENT_NAME": "VALUE"}}});
        format!(
            "You may call these tools:\n<tools>\n{}</tools>\nTo call one, answer in this form:\n{}",
            String::from_iter(lines),
            self.inlined_calls.write(&[example])
        )
    }

    fn inline_calls(&self, message: &mut Value, inlined: &mut Vec<&'static str>) {
        let calls = message.as_object_mut().and_then(|message| message.shift_remove("tool_calls"));
        let Some(Value::Array(calls)) = calls else { return };
        let content = message["content"].as_str().unwrap_or_default();
        let gap = if content.is_empty() || content.ends_with('\n') { "" } else { "\n" };
        message["content"] = format!("{content}{gap}{}", self.inlined_calls.write(&calls)).into();
        inlined.push("tool_calls");
    }

    fn message(&self, turn: &Turn, inlined: &mut Vec<&'static str>) -> Value {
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
            if self.text_arguments && function["arguments"].is_object() {
                function["arguments"] = Dumps::default().text(&function["arguments"]).into();
            }
        }
        if !calls.is_empty() {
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

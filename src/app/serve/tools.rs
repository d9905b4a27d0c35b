//! A request's `tools`, and its `tool_choice`.

use serde_json::{Value, json};

use super::error::ApiError;
use super::fields::Fields;

const MOST_TOOLS: usize = 128;
const MOST_NAME_BYTES: usize = 128;

#[derive(Clone)]
pub(super) struct Tool {
    /// Its place in the request's list.
    pub index: usize,
    pub name: String,
    /// The JSON Schema of its arguments.
    pub parameters: Value,
    /// Whether every call must fit `parameters`, even one that the model chose to make.
    pub is_strict: bool,
    /// Whether the keywords of `parameters` that can't be enforced are left out.
    pub is_lenient: bool,
}

/// The tools of one request.
pub(super) struct Tools {
    /// All of them, as the chat template gets them. If none may be called, none is shown.
    pub shown: Vec<Value>,
    /// Those that the reply may call.
    pub callable: Vec<Tool>,
    /// Whether the reply must be a call.
    pub is_required: bool,
    /// Whether it may have several calls.
    pub is_parallel: bool,
}

impl Tools {
    /// Gives `None` if the request has no tools.
    pub fn read(fields: &mut Fields) -> Result<Option<Self>, ApiError> {
        let listed: Vec<Value> = fields.optional("tools")?.unwrap_or_default();
        if listed.len() > MOST_TOOLS {
            return Err(ApiError::invalid("tools", format!("`tools` takes at most {MOST_TOOLS} tools")));
        }
        let mut tools = Self {
            shown: Vec::new(),
            callable: Vec::new(),
            is_required: false,
            is_parallel: fields.optional("parallel_tool_calls")?.unwrap_or(true),
        };
        for (mut tool, shown) in fields.each("tools", listed, |tool| tool.function(function))? {
            tool.index = tools.callable.len();
            if tools.callable.iter().any(|other| other.name == tool.name) {
                let path = format!("tools[{}].function.name", tool.index);
                return Err(ApiError::invalid(
                    &path,
                    format!("two tools are named `{}`; rename one", tool.name),
                ));
            }
            tools.callable.push(tool);
            tools.shown.push(shown);
        }
        match fields.optional("tool_choice")?.unwrap_or(json!("auto")) {
            Value::String(mode) if mode == "none" => tools.callable.clear(),
            Value::String(mode) => tools.set_mode(&mode)?,
            choice => fields.within("tool_choice", choice, |choice| tools.choose(choice))?,
        }
        if tools.is_required && tools.callable.is_empty() {
            return Err(ApiError::invalid(
                "tool_choice",
                "`tool_choice` requires a call, but there is no tool to call",
            ));
        }
        if tools.shown.is_empty() {
            return Ok(None);
        }
        if tools.callable.is_empty() {
            tools.shown.clear();
        }
        Ok(Some(tools))
    }

    fn set_mode(&mut self, mode: &str) -> Result<(), ApiError> {
        self.is_required = mode == "required";
        if self.is_required || mode == "auto" {
            return Ok(());
        }
        let named = json!({"type": "function", "function": {"name": "NAME"}});
        let message = format!("`tool_choice` can't be `{mode}`; use none, auto, required or {named}");
        Err(ApiError::invalid("tool_choice", message))
    }

    /// Applies a `tool_choice` that is an object: one tool by name, or a list of the allowed ones.
    fn choose(&mut self, choice: &mut Fields) -> Result<(), ApiError> {
        let name = |named: &mut Fields| named.function(|function| function.required::<String>("name"));
        let names = if let Some(allowed) = choice.optional("allowed_tools")? {
            choice.ignore(&["type"]);
            choice.within("allowed_tools", allowed, |allowed| {
                self.set_mode(&allowed.required::<String>("mode")?)?;
                let listed = allowed.required("tools")?;
                allowed.each("tools", listed, name)
            })?
        } else {
            self.is_required = true;
            self.is_parallel = false;
            vec![name(choice)?]
        };
        if let Some(unknown) = names.iter().find(|&name| self.callable.iter().all(|tool| tool.name != *name))
        {
            let message = format!("`tool_choice` names `{unknown}`, which is not among `tools`");
            return Err(ApiError::invalid("tool_choice", message));
        }
        self.callable.retain(|tool| names.contains(&tool.name));
        Ok(())
    }
}

/// A tool, and what the model is shown of it.
fn function(fields: &mut Fields) -> Result<(Tool, Value), ApiError> {
    let name: String = fields.required("name")?;
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.:/".contains(&byte);
    if !(1..=MOST_NAME_BYTES).contains(&name.len()) || !name.bytes().all(is_plain) {
        let message =
            format!("a tool's name must be 1 to {MOST_NAME_BYTES} of the characters a-z A-Z 0-9 _ - . : /");
        return Err(ApiError::invalid(&fields.path("name"), message));
    }
    let description: String = fields.optional("description")?.unwrap_or_default();
    let parameters = fields.optional("parameters")?.unwrap_or(json!({"type": "object", "properties": {}}));
    if !parameters.as_object().is_some_and(|schema| schema.get("type").is_none_or(|kind| kind == "object")) {
        let path = fields.path("parameters");
        return Err(ApiError::invalid(&path, format!("`{path}` must be a JSON Schema of type `object`")));
    }
    let is_strict = fields.optional("strict")?.unwrap_or(false);
    let shown = json!({"name": name, "description": description, "parameters": parameters});
    Ok((
        Tool { index: 0, name, parameters, is_strict, is_lenient: false },
        json!({"type": "function", "function": shown}),
    ))
}

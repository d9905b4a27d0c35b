//! What a request wants its answer's text to fit: OpenAI's `response_format`, or vLLM's `structured_outputs`.

use serde_json::{Value, json};

use super::error::ApiError;
use super::fields::Fields;
use crate::infer::constraint::lark::{self, Purpose};

pub(super) struct Format {
    /// The parameter that asked for it.
    pub key: &'static str,
    /// An expression in llguidance's Lark syntax.
    pub rule: String,
}

impl Format {
    pub fn read(fields: &mut Fields) -> Result<Option<Self>, ApiError> {
        let mut formats = Vec::new();
        for (key, read) in
            [("response_format", openai_rule as fn(&mut _) -> _), ("structured_outputs", vllm_rule)]
        {
            let Some(value) = fields.optional(key)? else { continue };
            if let Some(rule) = fields.within(key, value, read)? {
                formats.push(Self { key, rule: rule.map_err(|error| ApiError::unenforceable(key, &error))? });
            }
        }
        if formats.len() > 1 {
            return Err(ApiError::invalid(
                "structured_outputs",
                "give `response_format` or `structured_outputs`, not both",
            ));
        }
        Ok(formats.pop())
    }
}

/// The rule that an object asks for, if any, or why it can't be enforced.
type Rule = Option<anyhow::Result<String>>;

fn any_object() -> Value {
    json!({"type": "object"})
}

fn openai_rule(fields: &mut Fields) -> Result<Rule, ApiError> {
    let schema = match &*fields.required::<String>("type")? {
        "text" => return Ok(None),
        "json_object" => any_object(),
        "json_schema" => {
            let described = fields.required("json_schema")?;
            fields.within("json_schema", described, |described| {
                // Every schema is enforced, strict or not.
                described.ignore(&["name", "description", "strict"]);
                described.required("schema")
            })?
        }
        other => {
            let message =
                format!("the format `{other}` is not supported; use text, json_object or json_schema");
            return Err(ApiError::invalid(&fields.path("type"), message));
        }
    };
    Ok(Some(lark::json(&schema, Purpose::Answer)))
}

fn vllm_rule(fields: &mut Fields) -> Result<Rule, ApiError> {
    let of_schema = |schema: Value| match schema {
        Value::String(text) => lark::json(&mila_nn::json::from_text(&text)?, Purpose::Answer),
        schema => lark::json(&schema, Purpose::Answer),
    };
    let mut rules = Vec::new();
    rules.extend(fields.optional("json")?.map(of_schema));
    rules.extend(
        fields.optional("json_object")?.filter(|&is_on: &bool| is_on).map(|_| of_schema(any_object())),
    );
    rules.extend(fields.optional::<String>("regex")?.map(|pattern| lark::pattern(&pattern)));
    rules.extend(fields.optional::<Vec<String>>("choice")?.map(|choices| lark::choices(&choices)));
    if rules.len() > 1 {
        let message = "`structured_outputs` takes only one of `json`, `json_object`, `regex` and `choice`";
        return Err(ApiError::invalid("structured_outputs", message));
    }
    Ok(rules.pop())
}

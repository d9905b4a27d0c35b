//! Reading a request's objects key by key, so that whatever is left unread can be refused.

use mila_nn::json;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::error::ApiError;

/// The keys of one object that have not been read yet. A key whose value is `null` counts as absent.
pub(super) struct Fields {
    /// The object's path, such as `messages[0].`, or empty for the body itself.
    prefix: String,
    unread: Map<String, Value>,
    known: Vec<&'static str>,
}

impl Fields {
    pub fn of_body(body: &[u8]) -> Result<Self, ApiError> {
        let invalid = |why: String| ApiError::bad_request("invalid_json", format!("the body is {why}"));
        let text = str::from_utf8(body).map_err(|error| invalid(format!("not UTF-8: {error}")))?;
        match json::from_text(text.trim_start_matches('\u{feff}')) {
            Ok(Value::Object(unread)) => Ok(Self { prefix: String::new(), unread, known: Vec::new() }),
            Ok(_) => Err(invalid("not a JSON object".into())),
            Err(error) => Err(invalid(error.to_string())),
        }
    }

    pub fn of(value: Value, path: &str) -> Result<Self, ApiError> {
        let Value::Object(unread) = value else {
            return Err(ApiError::invalid(path, format!("`{path}` must be an object")));
        };
        Ok(Self { prefix: format!("{path}."), unread, known: Vec::new() })
    }

    pub fn path(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    pub fn optional<T: DeserializeOwned>(&mut self, key: &'static str) -> Result<Option<T>, ApiError> {
        self.known.push(key);
        let value = self.unread.shift_remove(key).filter(|value| !value.is_null());
        let path = self.path(key);
        let read = value.map(|value| json::parse(&value)).transpose();
        read.map_err(|error| ApiError::invalid(&path, format!("`{path}`: {error}")))
    }

    pub fn required<T: DeserializeOwned>(&mut self, key: &'static str) -> Result<T, ApiError> {
        self.optional(key)?.ok_or_else(|| {
            let path = self.path(key);
            ApiError::bad_request("missing_required_parameter", format!("`{path}` is required")).at(&path)
        })
    }

    /// Refuses any key that was not read, unless its value asks for nothing.
    pub fn finish(self) -> Result<(), ApiError> {
        let Some(key) = self.unread.iter().find(|(key, value)| !is_off(key, value)).map(|entry| entry.0)
        else {
            return Ok(());
        };
        let path = self.path(key);
        let known = self.known.join(", ");
        let message = format!("`{path}` is not supported; leave it out (supported: {known})");
        Err(ApiError::bad_request("unsupported_parameter", message).at(&path))
    }
}

/// Whether `value` leaves an unsupported feature off. Clients send OpenAI's defaults for features that they don't use.
fn is_off(key: &str, value: &Value) -> bool {
    value.is_null()
        || match key {
            "frequency_penalty" | "presence_penalty" => value.as_f64() == Some(0.0),
            "best_of" => value.as_f64() == Some(1.0),
            "echo" | "store" | "include_obfuscation" => *value == false,
            "tools" | "functions" | "tool_calls" | "annotations" => *value == json!([]),
            // Tools themselves are refused, so there is none to choose.
            "tool_choice" | "function_call" => *value == "none" || *value == "auto",
            "parallel_tool_calls" => value.is_boolean(),
            "service_tier" => *value == "auto" || *value == "default",
            "logit_bias" | "metadata" => *value == json!({}),
            "suffix" => *value == "",
            "response_format" => *value == json!({"type": "text"}),
            "modalities" => *value == json!(["text"]),
            _ => false,
        }
}

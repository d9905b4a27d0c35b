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

    fn of(value: Value, path: &str) -> Result<Self, ApiError> {
        let Value::Object(unread) = value else {
            return Err(ApiError::invalid(path, format!("`{path}` must be an object")));
        };
        Ok(Self { prefix: format!("{path}."), unread, known: Vec::new() })
    }

    pub fn path(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    pub fn has(&self, key: &str) -> bool {
        self.unread.get(key).is_some_and(|value| !value.is_null())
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

    /// Accepts keys that can't change the answer, whatever their values.
    pub fn ignore(&mut self, keys: &[&str]) {
        for &key in keys {
            self.unread.shift_remove(key);
        }
    }

    /// Reads `value`, the object at `key`, and refuses what `read` leaves of it.
    pub fn within<T>(
        &self,
        key: &str,
        value: Value,
        read: impl FnOnce(&mut Self) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        let mut inner = Self::of(value, &self.path(key))?;
        let result = read(&mut inner)?;
        inner.finish()?;
        Ok(result)
    }

    /// Reads each of `values`, the list of objects at `key`.
    pub fn each<T>(
        &self,
        key: &str,
        values: Vec<Value>,
        read: impl Fn(&mut Self) -> Result<T, ApiError>,
    ) -> Result<Vec<T>, ApiError> {
        values
            .into_iter()
            .enumerate()
            .map(|(index, value)| self.within(&format!("{key}[{index}]"), value, &read))
            .collect()
    }

    /// Reads the inner object of `{"type": "function", "function": {...}}`, the form of tools and their calls.
    pub fn function<T>(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        if let Some(kind) = self.optional::<String>("type")?.filter(|kind| kind != "function") {
            let message = format!("a tool of type `{kind}` is not supported; use `function`");
            return Err(ApiError::invalid(&self.path("type"), message));
        }
        let function = self.required("function")?;
        self.within("function", function, read)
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
            "echo" | "continue_final_message" => *value == false,
            "tools" | "functions" | "tool_calls" => *value == json!([]),
            // These come here only where there is no tool to choose.
            "tool_choice" | "function_call" => *value == "none" || *value == "auto",
            "parallel_tool_calls" => value.is_boolean(),
            "suffix" => *value == "",
            "modalities" => *value == json!(["text"]),
            "verbosity" => *value == "medium",
            _ => false,
        }
}

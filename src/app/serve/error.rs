//! Errors in OpenAI's form.

use std::fmt::Display;

use hyper::StatusCode;
use serde_json::{Value, json};

/// Why a request gets no answer.
#[derive(Clone, Debug)]
pub(super) struct ApiError {
    pub status: StatusCode,
    pub message: String,
    code: &'static str,
    param: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        // A message may quote the request, which may be long.
        const MOST_CHARACTERS: usize = 1000;
        let message = format!("{message:#}").chars().take(MOST_CHARACTERS).collect();
        Self { status, message, code, param: None }
    }

    /// A parameter has a value that it can't have.
    pub fn invalid(param: &str, message: impl Display) -> Self {
        Self::bad_request("invalid_value", message).at(param)
    }

    /// A parameter has a schema or a pattern that can't be enforced.
    pub fn unenforceable(param: &str, why: &anyhow::Error) -> Self {
        Self::bad_request("invalid_schema", format!("`{param}`: {why:#}")).at(param)
    }

    pub fn bad_request(code: &'static str, message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, code, message)
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", message)
    }

    pub fn stopping() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "shutting_down", "the server is shutting down")
    }

    /// Names the parameter that caused the error.
    pub fn at(self, param: &str) -> Self {
        Self { param: Some(param.into()), ..self }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

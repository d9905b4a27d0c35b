//! `/tokenize` and `/detokenize`, as vLLM has them.

use serde_json::{Value, json};

use super::chat::Conversation;
use super::error::ApiError;
use super::request::RequestParser;

/// The ids that `/v1/completions` would give the model for a `prompt`, or `/v1/chat/completions` for `messages`.
pub(super) fn tokenize(parser: &RequestParser, body: &[u8]) -> Result<Value, ApiError> {
    let tokenizer = &parser.tokenizer;
    let mut fields = parser.fields(body)?;
    let adds_special_tokens = fields.optional("add_special_tokens")?;
    let wants_names = fields.optional("return_token_strs")?.unwrap_or(false);
    let ids = if let Some(prompt) = fields.optional::<String>("prompt")? {
        fields.finish()?;
        let ids = if adds_special_tokens.unwrap_or(true) {
            tokenizer.encode_prompt(&prompt)
        } else {
            tokenizer.encode(&prompt)
        };
        ids.map_err(|error| ApiError::invalid("prompt", error))?
    } else if fields.has("messages") {
        let renderer = parser.renderer()?;
        let conversation = Conversation::read(&mut fields, renderer.template())?;
        let open_reply = fields.optional("add_generation_prompt")?.unwrap_or(true);
        fields.finish()?;
        let ids = tokenizer.encode_rendered(&conversation.render(renderer, open_reply)?);
        let bos = if adds_special_tokens.unwrap_or(false) { &parser.bos[..] } else { &[] };
        [bos, &ids.map_err(|error| ApiError::invalid("messages", error))?].concat()
    } else {
        let message = "`prompt` or `messages` is required";
        return Err(ApiError::bad_request("missing_required_parameter", message).at("prompt"));
    };
    let names = wants_names.then(|| Vec::from_iter(ids.iter().map(|&id| tokenizer.token_name(id))));
    Ok(
        json!({"count": ids.len(), "max_model_len": parser.bounds.context, "tokens": ids, "token_strs": names}),
    )
}

pub(super) fn detokenize(parser: &RequestParser, body: &[u8]) -> Result<Value, ApiError> {
    let mut fields = parser.fields(body)?;
    let ids: Vec<u32> = fields.required("tokens")?;
    fields.finish()?;
    let vocab = parser.tokenizer.vocab();
    if let Some(id) = ids.iter().find(|&&id| id as usize >= vocab) {
        let message = format!("`tokens` has the id {id}, but the tokenizer has {vocab} ids, from 0");
        return Err(ApiError::invalid("tokens", message));
    }
    Ok(json!({"prompt": parser.tokenizer.decode(&ids)}))
}

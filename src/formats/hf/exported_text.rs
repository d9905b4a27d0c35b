//! The tokenizer's settings in an export, such that transformers gives our ids and our text.

use anyhow::Result;
use serde_json::{Value, json};

use crate::formats::export::Exporter;
use crate::tokenizer::files::{SOURCE_CONFIG, SPECIAL_TOKENS, TOKENIZER_CONFIG, TextFiles};
use crate::tokenizer::{ChatTemplate, Tokenizer, token_text};

/// With these, transformers would run code that is not exported, or change the rules of `tokenizer.json`.
const DROPPED: [&str; 3] = ["auto_map", "fix_mistral_regex", "split_special_tokens"];

impl Exporter<'_> {
    /// The tokenizer and its settings, the template and the generation settings, as transformers is to read them.
    pub(crate) fn exported_text(&self) -> Result<TextFiles> {
        let mut text = self.text.clone();
        text.companions.retain(|companion| companion.0 != SOURCE_CONFIG);
        let Some(tokenizer) = self.text.tokenizer.as_ref() else { return Ok(text) };

        let mut settings = self.text.companion_json(TOKENIZER_CONFIG)?;
        for (key, otherwise) in self.default_settings(tokenizer)? {
            if settings.get(key).is_none() && !otherwise.is_null() {
                settings[key] = otherwise;
            }
        }
        // Any other class may rebuild the tokenizer by its own rules, and so give other ids than ours.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast".into();
        settings["clean_up_tokenization_spaces"] = false.into();
        settings["add_prefix_space"] =
            (tokenizer.to_json()?["pre_tokenizer"]["add_prefix_space"] == true).into();
        if let Some(settings) = settings.as_object_mut() {
            settings.retain(|key, _| !DROPPED.contains(&key.as_str()));
        }
        drop_absent_tokens(&mut settings, tokenizer);
        text.set_companion(TOKENIZER_CONFIG, format!("{settings:#}\n"));

        let mut special = self.text.companion_json(SPECIAL_TOKENS)?;
        if drop_absent_tokens(&mut special, tokenizer) {
            text.set_companion(SPECIAL_TOKENS, format!("{special:#}\n"));
        }
        Ok(text)
    }

    fn default_settings(&self, tokenizer: &Tokenizer) -> Result<[(&'static str, Value); 4]> {
        let (template, named) = ChatTemplate::parts(self.text)?;
        // transformers matches a named token whole, even within a word. So an ordinary token is named only if a chat
        // template needs it.
        let name = |id: Option<u32>| {
            let id = id.filter(|&id| tokenizer.is_added(id) || template.is_some());
            json!(id.and_then(|id| tokenizer.token_name(id)))
        };
        let beginning = self.text.companion_json(SOURCE_CONFIG)?["bos_token_id"]
            .as_u64()
            .and_then(|id| id.try_into().ok());
        Ok([
            ("model_input_names", json!(["input_ids", "attention_mask"])),
            ("model_max_length", json!(self.model.config().context)),
            ("bos_token", named.get("bos_token").cloned().unwrap_or(name(beginning))),
            ("eos_token", name(self.text.declared_end())),
        ])
    }
}

/// Drops the tokens that `settings` list and that the model had no room for, which are text here. transformers would
/// give them ids beyond the model's. Returns whether there were any.
fn drop_absent_tokens(settings: &mut Value, tokenizer: &Tokenizer) -> bool {
    let is_kept = |token: &Value| token_text(token).is_none_or(|text| tokenizer.single_id(text).is_some());
    let Some(settings) = settings.as_object_mut() else { return false };
    let before = settings.clone();
    settings.retain(|key, token| !key.ends_with("_token") || is_kept(token));
    for (key, tokens) in settings.iter_mut() {
        match tokens {
            _ if key != "added_tokens_decoder" && !key.ends_with("_special_tokens") => {}
            Value::Array(tokens) => tokens.retain(is_kept),
            Value::Object(tokens) => tokens.retain(|_, token| is_kept(token)),
            _ => {}
        }
    }
    *settings != before
}

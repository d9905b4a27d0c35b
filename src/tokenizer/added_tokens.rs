//! The tokens that transformers adds to a `tokenizer.json` from the settings beside it.

use anyhow::Result;
use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::Tokenizer;

/// The settings that name one special token each, in the order in which transformers adds them.
const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const LISTS: [&str; 2] = ["additional_special_tokens", "extra_special_tokens"];

/// A token is a string, or an object that has it as `content`.
pub(crate) fn token_text(setting: &Value) -> Option<&str> {
    setting.get("content").unwrap_or(setting).as_str()
}

fn added_token(setting: &Value, is_special: bool) -> Option<AddedToken> {
    let flag = |key: &str, otherwise| setting[key].as_bool().unwrap_or(otherwise);
    let special = is_special || flag("special", false);
    let token = AddedToken::from(token_text(setting).filter(|text| !text.is_empty())?, special)
        .single_word(flag("single_word", false))
        .lstrip(flag("lstrip", false))
        .rstrip(flag("rstrip", false));
    Some(token.normalized(flag("normalized", !special)))
}

impl Tokenizer {
    /// Adds the missing tokens that `settings`, from `tokenizer_config.json`, lists. A token whose id would be beyond
    /// the model's `vocab` is not added.
    pub(crate) fn with_tokens_of(self, settings: &Map<String, Value>, vocab: usize) -> Result<Self> {
        let numbered = settings.get("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten();
        let mut numbered = Vec::from_iter(numbered);
        numbered.sort_by_key(|(id, _)| id.parse::<u64>().ok());
        let mut tokens =
            Vec::from_iter(numbered.into_iter().filter_map(|(_, token)| added_token(token, false)));
        let listed = LISTS.iter().filter_map(|&key| settings.get(key)?.as_array()).flatten();
        let named = ROLES.iter().filter_map(|&key| settings.get(key)).chain(listed);
        let named = named.filter_map(|token| added_token(token, true));
        tokens.extend(named.filter(|token| self.single_id(&token.content).is_none()));
        self.with_tokens(tokens, vocab)
    }
}

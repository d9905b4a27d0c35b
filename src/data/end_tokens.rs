//! The end tokens of records and chat turns, from which a fine-tuned model learns to stop.

use anyhow::Result;
use serde_json::json;

use crate::tokenizer::ChatTemplate;
use crate::tokenizer::files::{CHAT_TEMPLATE, TextFiles};

/// The chat template for a model that has none. `END` is replaced by its end token.
const PLAIN_TEMPLATE: &str = r#"{% for message in messages %}
{{ message.role }}:
{{ message.content }}{{ END if message.role == "assistant" else "" }}
{% endfor %}
{% if add_generation_prompt %}
assistant:
{% endif %}"#;

impl TextFiles {
    /// Makes generation stop at the token that ends a record. A tokenizer with no end token uses a character that no
    /// answer holds: the line feed if possible, and otherwise NUL.
    pub(super) fn end_records(&mut self, has_line_feeds: bool) {
        let spare = if has_line_feeds { "\0" } else { "\n" };
        self.add_end_tokens(self.declared_end().or_else(|| self.tokenizer.as_ref()?.single_id(spare)));
    }

    /// Makes generation stop where a turn ends. A model with no chat template first gets [`PLAIN_TEMPLATE`].
    pub(super) fn end_turns(&mut self) -> Result<()> {
        let Some(tokenizer) = self.tokenizer.clone() else { return Ok(()) };
        if !ChatTemplate::exists(self) {
            let literal = |ids: &[u32]| json!(tokenizer.decode(ids)).to_string();
            let mut template = PLAIN_TEMPLATE.replace("END", &literal(self.declared_end().as_slice()));
            if let bos_ids @ [_, ..] = &tokenizer.bos_ids()[..] {
                template.insert_str(0, &format!("{{{{ {} }}}}", literal(bos_ids)));
            }
            self.set_companion(CHAT_TEMPLATE, template);
        }
        self.add_end_tokens(ChatTemplate::of(self)?.turn_end(&tokenizer, &self.end_tokens).token);
        Ok(())
    }
}

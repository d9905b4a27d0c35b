//! How records end, so that a model that is trained on them learns to stop.

use anyhow::Result;
use serde_json::json;

use crate::tokenizer::ChatTemplate;
use crate::tokenizer::files::{CHAT_TEMPLATE, TextFiles};

const PLAIN_TEMPLATE: &str = r#"{% for message in messages %}
{{ message.role }}:
{{ message.content }}{{ END if message.role == "assistant" else "" }}
{% endfor %}
{% if add_generation_prompt %}
assistant:
{% endif %}"#;

impl TextFiles {
    /// Has generation stop at the token that ends a record. A tokenizer that has none gives up a character that no
    /// answer holds: the line feed if it is free, and otherwise NUL.
    pub(super) fn end_records(&mut self, has_line_feeds: bool) {
        let spare = if has_line_feeds { "\0" } else { "\n" };
        self.add_end_tokens(self.declared_end().or_else(|| self.tokenizer.as_ref()?.single_id(spare)));
    }

    /// Gives a model that has no chat template a plain one, and has generation stop where a turn ends.
    pub(super) fn end_turns(&mut self) -> Result<()> {
        let Some(tokenizer) = self.tokenizer.clone() else { return Ok(()) };
        if !ChatTemplate::exists(self) {
            let literal = |ids: &[u32]| json!(tokenizer.decode(ids)).to_string();
            let mut template = PLAIN_TEMPLATE.replace("END", &literal(self.declared_end().as_slice()));
            if let opening @ [_, ..] = &tokenizer.bos_ids()[..] {
                template.insert_str(0, &format!("{{{{ {} }}}}", literal(opening)));
            }
            self.set_companion(CHAT_TEMPLATE, template);
        }
        self.add_end_tokens(ChatTemplate::of(self)?.turn_end(&tokenizer, &self.end_tokens).token);
        Ok(())
    }
}

//! Finding the answers in the text that a chat template makes.

use std::ops::Range;

use anyhow::{Context, Result};
use serde_json::json;

use super::record::{ASSISTANT, is_answer};
use crate::Message;
use crate::store::folder::{CHAT_TEMPLATE, TextFiles};
use crate::text::ChatTemplate;

impl TextFiles {
    /// The token that ends an answer: one at which generation stops, and by preference the end of a document.
    pub(super) fn answer_end(&self) -> Option<u32> {
        let end = self.tokenizer.as_ref()?.end_token();
        end.filter(|end| self.end_tokens.contains(end)).or(self.end_tokens.first().copied()).or(end)
    }

    /// Gives a model that has no chat template a plain one, which is then saved with it.
    pub(super) fn ensure_chat_template(&mut self) {
        if ChatTemplate::exists(self) {
            return;
        }
        let end =
            self.answer_end().zip(self.tokenizer.as_ref()).map(|(end, tokenizer)| tokenizer.decode(&[end]));
        let template = r#"{% for message in messages %}
{{ message.role }}:
{{ message.content }}{{ END if message.role == "assistant" else "" }}
{% endfor %}
{% if add_generation_prompt %}
assistant:
{% endif %}"#;
        self.companions
            .push((CHAT_TEMPLATE, template.replace("END", &json!(end.unwrap_or_default()).to_string())));
    }
}

pub(super) struct Chats {
    template: ChatTemplate,
    /// The texts of the tokens that end a reply.
    stops: Vec<String>,
}

impl Chats {
    pub fn new(text: &TextFiles) -> Result<Self> {
        let template = ChatTemplate::of(text)?.undated();
        let known = text
            .tokenizer
            .iter()
            .flat_map(|tokenizer| text.end_tokens.iter().map(|&id| tokenizer.decode(&[id])));
        let stops =
            known.chain(template.end_token().map(String::from)).filter(|stop| !stop.is_empty()).collect();
        Ok(Self { template, stops })
    }

    /// The chat's text, and where in it the answers are. Each runs from where generation would start to the token
    /// at which it would stop.
    pub fn render(&self, messages: &[Message]) -> Result<(String, Vec<Range<usize>>)> {
        let (whole, mut answers) = (self.template.render(messages, false)?, Vec::<Range<usize>>::new());
        // Some templates write a turn differently once another follows it, so a part need not be a prefix.
        let prefix = |count, open_reply| {
            let part = self.template.render(&messages[..count], open_reply).ok()?;
            whole.starts_with(&part).then_some(part.len())
        };
        let mut from = 0;
        for (index, message) in messages.iter().enumerate() {
            let content = message.content.trim();
            let found = whole[from..].find(content).map(|at| from + at..from + at + content.len());
            if !is_answer(message) {
                from = found.filter(|_| message.role != "system").map_or(from, |found| found.end);
                continue;
            }
            let lost =
                || format!("message {}: the chat template hides where this {ASSISTANT}'s turn is", index + 1);
            let taken = answers.last().map_or(0, |last| last.end);
            let start = prefix(index, true).filter(|&start| start >= taken.max(1));
            let start = start.or(found.map(|found| found.start)).with_context(lost)?;
            let turn_end = prefix(index + 1, false).filter(|&end| end > start);
            let turn = &whole[start..turn_end.unwrap_or(whole.len())];
            let after = if turn.trim_start().starts_with(content) { content.len() } else { 0 };
            let stops = self.stops.iter().filter_map(|stop| {
                let mut places = turn.match_indices(stop.as_str());
                places.find(|&(at, _)| at >= after).map(|(at, _)| start + at + stop.len())
            });
            from = stops.min().or(turn_end).with_context(lost)?;
            answers.push(start..from);
        }
        Ok((whole, answers))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::folder::TOKENIZER_CONFIG;

    #[test]
    fn answers_are_found_however_a_template_treats_earlier_turns() {
        let turns = |body: &str, open: &str| {
            format!(
                "{{% for m in messages %}}{body}{{% endfor %}}{{{{ '{open}' if add_generation_prompt }}}}"
            )
        };
        let cases = [
            (turns("<{{ m.role[0] }}>{{ m.content }}$;", "<a>"), "<u>a$;<a>[a$];<u>b$;<a>[c$];"),
            (turns("{{ m.role[0] }}:{{ m.content }};", "a:"), "u:a;a:[a;]u:b;a:[c;]"),
            // Only the last turn thinks, as Qwen3's does.
            (
                turns("<{{ m.role[0] }}>{{ '?' if loop.last and m.role != 'user' }}{{ m.content }}$;", "<a>"),
                "<u>a$;<a>[a$];<u>b$;<a>[?c$];",
            ),
            // A reply opens with what the history never has.
            (turns("<>{{ m.content }}$", "<>?"), "<>a$<>[a$]<>b$<>[c$]"),
        ];
        let messages = [("user", "a"), (ASSISTANT, "a"), ("user", "b"), (ASSISTANT, "c")];
        for (template, expected) in cases {
            let companions =
                vec![(CHAT_TEMPLATE, template), (TOKENIZER_CONFIG, r#"{"eos_token": "$"}"#.into())];
            let chats = Chats::new(&TextFiles { companions, ..TextFiles::default() }).unwrap();
            let (mut text, answers) =
                chats.render(&messages.map(|(role, text)| Message::new(role, text))).unwrap();
            for answer in answers.iter().rev() {
                text.insert(answer.end, ']');
                text.insert(answer.start, '[');
            }
            assert_eq!(text, expected);
        }
    }
}

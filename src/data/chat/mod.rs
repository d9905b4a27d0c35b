//! Finding the answers in the text that a chat template makes. They are found by position, never by searching.

mod support;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use support::Arguments;
pub(super) use support::Support;

use super::record::{ASSISTANT, Chat};
use crate::store::folder::TextFiles;
use crate::text::{ChatTemplate, PLACEHOLDER, TurnEnd};

/// A chat as the model reads it.
pub(super) struct Rendered {
    pub text: String,
    /// The bytes that the loss covers, in order.
    pub answers: Vec<Range<usize>>,
    /// Whether the template closes a turn with no token at which generation could stop. The text then ends with its
    /// last answer.
    pub needs_end: bool,
}

pub(super) struct Chats {
    template: ChatTemplate,
    support: Support,
    turn_end: TurnEnd,
}

/// The bytes of the longest run of characters that both have.
fn shared_length(ours: impl Iterator<Item = char>, theirs: impl Iterator<Item = char>) -> usize {
    ours.zip(theirs).take_while(|(ours, theirs)| ours == theirs).map(|(ours, _)| ours.len_utf8()).sum()
}

impl Chats {
    pub fn new(text: &TextFiles) -> Result<Self> {
        let template = ChatTemplate::of(text)?.undated();
        let tokenizer = text.tokenizer.as_ref().context("chats need a tokenizer")?;
        Ok(Self {
            support: Support::of(&template),
            turn_end: template.turn_end(tokenizer, &text.end_tokens),
            template,
        })
    }

    /// `notes` gets what a person should know of how the template treats the chat.
    pub fn render(&self, chat: &Chat, notes: &mut BTreeSet<String>) -> Result<Rendered> {
        let arguments = self.support.arguments(chat)?;
        let Arguments { messages, is_learnt, variables, inlined } = &arguments;
        let mut text = self.template.render_with(messages, variables, false)?;
        for key in inlined {
            notes.insert(format!(
                "the chat template has no place for `{key}`, so they are written into the messages"
            ));
        }
        if chat.turns.iter().any(|turn| !text.contains(turn.reasoning.trim())) {
            notes.insert("the chat template leaves out the `reasoning_content` of earlier turns".into());
        }

        let mut answers = Vec::<Range<usize>>::new();
        for index in (0..messages.len()).filter(|&index| is_learnt[index]) {
            let answer = self.locate(&arguments, index, &text)?;
            ensure!(
                !answer.is_empty() && answers.last().is_none_or(|last| last.end <= answer.start),
                "message {}: the chat template hides where this {ASSISTANT}'s turn is",
                index + 1
            );
            answers.push(answer);
        }
        let needs_end = self.turn_end.token.is_none();
        if let Some(mut marked) = self.template.generation_spans(messages, variables, &text)? {
            marked.retain(|span| {
                answers.iter().any(|answer| span.start < answer.end && answer.start < span.end)
            });
            ensure!(
                !marked.is_empty(),
                "the chat template's `{{% generation %}}` blocks hold none of its answers"
            );
            if !needs_end && marked.last().map(|span| span.end) < answers.last().map(|answer| answer.end) {
                notes.insert(
                    "warning: the chat template's `{% generation %}` blocks stop before the end of a turn, so the model \
                     does not learn to end one"
                        .into(),
                );
            }
            answers = marked;
        }
        if needs_end {
            text.truncate(answers.last().map_or(0, |last| last.end));
        }
        Ok(Rendered { text, answers, needs_end })
    }

    /// An answer runs from where generation would start to the token at which it would stop.
    fn locate(
        &self,
        Arguments { messages, variables, .. }: &Arguments,
        index: usize,
        whole: &str,
    ) -> Result<Range<usize>> {
        // The message's own text is where the chat differs from one that has a placeholder for it.
        let mut others = messages.clone();
        others[index] = json!({"role": ASSISTANT, "content": PLACEHOLDER});
        let other = self.template.render_with(&others, variables, false)?;
        let start = shared_length(whole.chars(), other.chars());
        let end = whole.len() - shared_length(whole[start..].chars().rev(), other[start..].chars().rev());
        let closing =
            if whole[end..].starts_with(&self.turn_end.text) { self.turn_end.text.len() } else { 0 };
        // A template may open a reply with what the history never has, and then this is no prefix.
        let prompt = self.template.render_with(&messages[..index], variables, true).unwrap_or_default();
        let opens_reply = (1..=start).contains(&prompt.len()) && whole.starts_with(&prompt);
        Ok(if opens_reply { prompt.len() } else { start }..end + closing)
    }
}

//! Finds an assistant turn in a rendered chat, by rendering the chat again with that turn changed and comparing.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use crate::data::record::ASSISTANT;
use crate::tokenizer::{ChatTemplate, PLACEHOLDER};

/// Finds the answers of one chat. An answer runs from where generation would start to the token at which it would stop.
pub(super) struct AnswerLocator<'a> {
    pub template: &'a ChatTemplate,
    pub variables: &'a Map<String, Value>,
    /// What the template writes to close an answer.
    pub closing: &'a str,
}

/// The length in bytes of the common prefix of two character sequences.
fn shared_length(ours: impl Iterator<Item = char>, theirs: impl Iterator<Item = char>) -> usize {
    ours.zip(theirs).take_while(|(ours, theirs)| ours == theirs).map(|(ours, _)| ours.len_utf8()).sum()
}

/// An answer that has been located already.
#[derive(Clone, Copy)]
pub(super) struct PreviousAnswer {
    /// Its index among the messages.
    pub index: usize,
    /// The byte at which it ends in the rendered chat.
    pub end: usize,
}

impl AnswerLocator<'_> {
    fn render(&self, messages: &[Value]) -> Result<String> {
        self.template.render_with(messages, self.variables, false)
    }

    /// The byte range of `whole`, the rendering of `messages`, that differs once `change` is applied to message
    /// `index`.
    fn changed(
        &self,
        messages: &[Value],
        index: usize,
        whole: &str,
        change: fn(&mut Value),
    ) -> Result<Range<usize>> {
        let mut others = messages.to_vec();
        change(&mut others[index]);
        let other = self.render(&others)?;
        let start = shared_length(whole.chars(), other.chars());
        Ok(start..whole.len() - shared_length(whole[start..].chars().rev(), other[start..].chars().rev()))
    }

    /// The byte range of message `index` in `whole`, the rendering of `messages`.
    pub fn locate(&self, messages: &[Value], index: usize, whole: &str) -> Result<Range<usize>> {
        let has_result = messages.get(index + 1).is_some_and(|next| next["role"] == "tool");
        if !has_result || !messages[index]["tool_calls"].is_array() {
            return self.locate_by_replacing(messages, index, whole);
        }
        if let Some(answer) = self.locate_calls(messages, index, whole) {
            return Ok(answer);
        }
        let answer = self.locate_by_replacing(messages, index, whole)?;
        let result =
            self.changed(messages, index + 1, whole, |result| result["content"] = PLACEHOLDER.into())?;
        ensure!(
            answer.end <= result.start,
            "message {}: the chat template hides where these tool calls end, so their result would be learnt too",
            index + 1
        );
        Ok(answer)
    }

    /// Locates a message by replacing it with a placeholder: its text is where the two renderings differ.
    fn locate_by_replacing(&self, messages: &[Value], index: usize, whole: &str) -> Result<Range<usize>> {
        let replace = |message: &mut Value| *message = json!({"role": ASSISTANT, "content": PLACEHOLDER});
        let Range { start, end } = self.changed(messages, index, whole, replace)?;
        let closing = if whole[end..].starts_with(self.closing) { self.closing.len() } else { 0 };
        // A generation prompt may hold text that past turns lack, such as `<think>`. It is then no prefix of `whole`.
        let prompt = self.template.render_with(&messages[..index], self.variables, true).unwrap_or_default();
        let opens_reply = (1..=start).contains(&prompt.len()) && whole.starts_with(&prompt);
        Ok(if opens_reply { prompt.len() } else { start }..end + closing)
    }

    /// Locates tool calls that a tool result follows. Many templates refuse a result without a call, so the calls
    /// can't be replaced. They are found in the chat cut off after them, and then matched in `whole` by the text
    /// around their last arguments.
    fn locate_calls(&self, messages: &[Value], index: usize, whole: &str) -> Option<Range<usize>> {
        let replace_arguments = |message: &mut Value| {
            let Some(call) = message["tool_calls"].as_array_mut().and_then(|calls| calls.last_mut()) else {
                return;
            };
            let arguments = &mut call["function"]["arguments"];
            *arguments =
                if arguments.is_string() { PLACEHOLDER.into() } else { json!({PLACEHOLDER: PLACEHOLDER}) };
        };
        let place = self.changed(messages, index, whole, replace_arguments).ok()?;
        let around = |shorter: &[Value]| {
            let text = self.render(shorter).ok()?;
            let answer = self.locate_by_replacing(shorter, index, &text).ok()?;
            let arguments = self.changed(shorter, index, &text, replace_arguments).ok()?;
            let before = whole[..place.start].strip_suffix(text.get(answer.start..arguments.start)?)?;
            let after = whole[place.end..].strip_prefix(text.get(arguments.end..answer.end)?)?;
            Some(before.len()..whole.len() - after.len())
        };
        let mut shorter = messages[..=index].to_vec();
        around(&shorter).or_else(|| {
            // A template may keep only the last turn's reasoning.
            shorter[index] =
                json!({"role": ASSISTANT, "content": "", "tool_calls": shorter[index]["tool_calls"]});
            around(&shorter)
        })
    }

    /// Like [`locate`](Self::locate), but renders only an excerpt, so that the cost does not grow with the chat.
    /// Returns `None` if the text after the `previous` answer differs from the excerpt's, as when a template numbers
    /// its turns.
    pub fn locate_after(
        &self,
        previous: PreviousAnswer,
        messages: &[Value],
        index: usize,
        whole: &str,
    ) -> Option<Range<usize>> {
        let head = messages.iter().position(|message| message["role"] == ASSISTANT)?;
        // A template may write the last turns in another way, so two more follow.
        let excerpt = [&messages[..head], &messages[previous.index..messages.len().min(index + 3)]].concat();
        let text = self.render(&excerpt).ok()?;
        let from = self.locate(&excerpt, head, &text).ok()?.end;
        let answer = self.locate(&excerpt, head + index - previous.index, &text).ok()?;
        let start = previous.end + answer.start.checked_sub(from)?;
        whole[previous.end..].starts_with(&text[from..answer.end]).then_some(start..start + answer.len())
    }
}

//! Where an answer is in the text of its chat. It is found by rendering the chat with the answer changed.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use crate::data::record::ASSISTANT;
use crate::tokenizer::{ChatTemplate, PLACEHOLDER};

/// Finds the answers of one chat. An answer runs from where generation would start to the token at which it would stop.
pub(super) struct Locator<'a> {
    pub template: &'a ChatTemplate,
    pub variables: &'a Map<String, Value>,
    /// What the template writes to close an answer.
    pub closing: &'a str,
}

/// The bytes that two runs of characters start with in common.
fn shared_length(ours: impl Iterator<Item = char>, theirs: impl Iterator<Item = char>) -> usize {
    ours.zip(theirs).take_while(|(ours, theirs)| ours == theirs).map(|(ours, _)| ours.len_utf8()).sum()
}

impl Locator<'_> {
    fn render(&self, messages: &[Value]) -> Result<String> {
        self.template.render_with(messages, self.variables, false)
    }

    /// The part of `whole`, the text of `messages`, that `change` to the message `index` changes.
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

    /// Where the message `index` is in `whole`, the text of `messages`.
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

    /// The message's own text is where the chat differs from one that has a placeholder for it.
    fn locate_by_replacing(&self, messages: &[Value], index: usize, whole: &str) -> Result<Range<usize>> {
        let replace = |message: &mut Value| *message = json!({"role": ASSISTANT, "content": PLACEHOLDER});
        let Range { start, end } = self.changed(messages, index, whole, replace)?;
        let closing = if whole[end..].starts_with(self.closing) { self.closing.len() } else { 0 };
        // A template may open a reply with what the history never has, and then this is no prefix.
        let prompt = self.template.render_with(&messages[..index], self.variables, true).unwrap_or_default();
        let opens_reply = (1..=start).contains(&prompt.len()) && whole.starts_with(&prompt);
        Ok(if opens_reply { prompt.len() } else { start }..end + closing)
    }

    /// Many templates refuse a result that follows no call, or write it otherwise. So calls are found in the chat that
    /// ends with them, and then in `whole` as the same text around their last arguments.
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

    /// As [`locate`](Self::locate), from an excerpt of the chat, so that the cost does not grow with the chat.
    /// `previous` is the answer before this one, which ends at `known_end`. If the text from there on is not that of the
    /// excerpt, as with a template that numbers its turns, this gives nothing.
    pub fn locate_after(
        &self,
        (previous, known_end): (usize, usize),
        messages: &[Value],
        index: usize,
        whole: &str,
    ) -> Option<Range<usize>> {
        let head = messages.iter().position(|message| message["role"] == ASSISTANT)?;
        // A template may write the last turns in another way, so two more follow.
        let excerpt = [&messages[..head], &messages[previous..messages.len().min(index + 3)]].concat();
        let text = self.render(&excerpt).ok()?;
        let from = self.locate(&excerpt, head, &text).ok()?.end;
        let answer = self.locate(&excerpt, head + index - previous, &text).ok()?;
        let start = known_end + answer.start.checked_sub(from)?;
        whole[known_end..].starts_with(&text[from..answer.end]).then_some(start..start + answer.len())
    }
}

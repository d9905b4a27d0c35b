//! Renders a chat with its chat template, and finds the assistant turns that make the SFT loss mask. They are found
//! by position, never by searching for their text.

mod answers;
mod support;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ops::Range;

use answers::{AnswerLocator, PreviousAnswer};
use anyhow::{Context, Result, ensure};
use support::Arguments;
pub(super) use support::TemplateSupport;

use super::record::{ASSISTANT, Chat, Turn};
use crate::tokenizer::files::{CHAT_TEMPLATE, TextFiles};
use crate::tokenizer::{BREAK, ChatTemplate, SHORT_CHAT, TurnEnd};

/// A chat as the model reads it.
pub(super) struct Rendered {
    pub text: String,
    /// The byte ranges of `text` that the loss covers, in order.
    pub answers: Vec<Range<usize>>,
    /// Whether the template closes a turn with no token at which generation could stop. The text then ends with its
    /// last answer.
    pub needs_end: bool,
}

/// Renders chat records with a model's chat template.
pub(crate) struct ChatRenderer {
    template: ChatTemplate,
    support: TemplateSupport,
    turn_end: TurnEnd,
    reply_ends: Vec<u32>,
}

/// Whether `text` has the reasoning of each of `turns`, in order. That may be in `<think>` tags in the content.
fn shows_reasoning(turns: &[Turn], text: &str) -> bool {
    fn reasoning(turn: &Turn) -> &str {
        let in_content = turn.content.split_once("</think>").filter(|_| turn.role == ASSISTANT);
        let in_content = in_content.and_then(|(before, _)| before.rsplit("<think>").next());
        in_content.unwrap_or(&turn.reasoning).trim()
    }
    let text = text.replace(BREAK, "");
    turns
        .iter()
        .map(reasoning)
        .try_fold(&*text, |rest, reasoning| Some(rest.split_once(reasoning)?.1))
        .is_some()
}

impl ChatRenderer {
    /// A renderer for data, which gives the same text on any day.
    pub fn new(text: &TextFiles) -> Result<Self> {
        Self::with_template(ChatTemplate::of(text)?.undated(), text)
    }

    pub fn with_template(template: ChatTemplate, text: &TextFiles) -> Result<Self> {
        let tokenizer = text.tokenizer.as_ref().context("chats need a tokenizer")?;
        Ok(Self {
            support: TemplateSupport::of(&template),
            turn_end: template.turn_end(tokenizer, &text.end_tokens),
            reply_ends: template.reply_ends(tokenizer),
            template,
        })
    }

    /// What the template gets for `chat`, with the users' text kept as text.
    fn arguments(&self, chat: &Chat) -> Result<Arguments> {
        self.support.arguments(chat, &|value| self.template.make_literal(value))
    }

    /// Renders `chat` up to where the next reply begins.
    pub fn render_prompt(&self, chat: &Chat) -> Result<String> {
        self.render_text(chat, true)
    }

    /// Renders `chat`, and with `open_reply` the start of the next reply.
    pub fn render_text(&self, chat: &Chat, open_reply: bool) -> Result<String> {
        let Arguments { messages, variables, .. } = self.arguments(chat)?;
        self.template.render_with(&messages, &variables, open_reply)
    }

    #[cfg(feature = "serve")]
    pub fn template(&self) -> &ChatTemplate {
        &self.template
    }

    /// How the model writes tool calls, unless its template shows them in an unknown way.
    #[cfg(feature = "serve")]
    pub fn call_format(&self) -> Option<crate::tokenizer::CallFormat> {
        self.support.call_format(&self.template)
    }

    /// The tokens at which a reply ends, beside the model's own.
    pub fn reply_ends(&self) -> Vec<u32> {
        self.reply_ends.clone()
    }

    /// Renders `chat` and locates its answers. Notes for the user on how the template treats it are added to `notes`.
    pub(super) fn render(&self, chat: &Chat, notes: &mut BTreeSet<String>) -> Result<Rendered> {
        let arguments = self.arguments(chat)?;
        let Arguments { messages, is_learnt, variables, inlined } = &arguments;
        let mut text = self.template.render_with(messages, variables, false)?;
        for key in inlined {
            notes.insert(format!(
                "the chat template has no place for `{key}`, so they are written into the messages"
            ));
        }
        if !shows_reasoning(&chat.turns, &text) {
            ensure!(
                shows_reasoning(&chat.turns[chat.turns.len() - 1..], &text),
                "the chat template leaves out the reasoning of every answer, so it would not be learnt; put a \
                 {CHAT_TEMPLATE} that keeps it in the model's folder, or take it out of the records"
            );
            notes.insert("the chat template leaves out the reasoning of earlier turns".into());
        }

        let locator = AnswerLocator { template: &self.template, variables, closing: &self.turn_end.text };
        let mut answers = Vec::<Range<usize>>::new();
        let mut previous = None;
        for index in (0..messages.len()).filter(|&index| is_learnt[index]) {
            let nearby = previous.and_then(|previous| locator.locate_after(previous, messages, index, &text));
            let answer = match nearby {
                Some(answer) => answer,
                None => locator.locate(messages, index, &text)?,
            };
            previous =
                Some(PreviousAnswer { index, end: answer.end }).filter(|_| messages.len() > SHORT_CHAT);
            ensure!(
                !answer.is_empty() && answers.last().is_none_or(|last| last.end <= answer.start),
                "message {}: the chat template hides where this {ASSISTANT}'s turn is",
                index + 1
            );
            answers.push(answer);
        }
        let needs_end = self.turn_end.token.is_none();
        if let Some(mut blocks) = self.template.generation_spans(messages, variables, &text)? {
            blocks.retain(|span| {
                let next = answers.partition_point(|answer| answer.end <= span.start);
                answers.get(next).is_some_and(|answer| answer.start < span.end)
            });
            ensure!(
                !blocks.is_empty(),
                "the chat template's `{{% generation %}}` blocks hold none of its answers"
            );
            // A block that stops short of the token that closes its turn would leave the model unable to stop.
            for answer in answers.iter().filter(|_| !needs_end) {
                let begun = blocks.partition_point(|span| span.start < answer.end);
                if let Some(last) = blocks[..begun].last_mut().filter(|last| last.end > answer.start) {
                    last.end = last.end.max(answer.end);
                }
            }
            answers = blocks;
        }
        if needs_end {
            text.truncate(answers.last().map_or(0, |last| last.end));
        }
        Ok(Rendered { text, answers, needs_end })
    }
}

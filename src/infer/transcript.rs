//! Applying a chat template incrementally, so that a turn's rendering does not grow with the conversation.
//!
//! A template takes a whole conversation, but what a new turn adds hardly ever depends on the old ones. So a long
//! conversation is cut down to its first and last messages, that excerpt is rendered with and without the new turn,
//! and the difference is applied to the ids of the whole. If a check of this shortcut fails, the whole is rendered.

use anyhow::Result;

use crate::tokenizer::{ChatTemplate, Message, SHORT_CHAT};

/// How many messages of an excerpt come from the end of the conversation.
const RECENT: usize = 4;
/// The messages that a turn adds to a prompt: the reply to it, and the user's next message.
const TURN: usize = 2;

/// The last prompt of a conversation.
#[derive(Default)]
pub(super) struct Transcript {
    /// How many messages `ids` was made from.
    messages: usize,
    ids: Vec<u32>,
    /// The length of the conversation, in messages, on which [`excerpts_work`] was last tried.
    probed_messages: usize,
    /// The result of that try.
    can_extend: bool,
}

/// The length of the longest common prefix.
fn shared<'a>(ours: impl Iterator<Item = &'a u32>, theirs: impl Iterator<Item = &'a u32>) -> usize {
    ours.zip(theirs).take_while(|(ours, theirs)| ours == theirs).count()
}

/// Turns `ids`, the prompt for all `messages` but the last turn, into the prompt for all. Returns whether it could.
fn extend(ids: &mut Vec<u32>, template: &ChatTemplate, messages: &[Message]) -> bool {
    let start = messages.len() - TURN - RECENT;
    let Some(first) = messages[..start].iter().position(|message| message.role == messages[start - 1].role)
    else {
        return false;
    };
    let excerpt = [&messages[..=first], &messages[start..]].concat();
    let (Ok(before), Ok(after)) =
        (template.encode(&excerpt[..excerpt.len() - TURN]), template.encode(&excerpt))
    else {
        return false;
    };
    // The excerpt must be the whole less a part of its middle, and the new turn must change only what follows that.
    let head = shared(before.iter(), ids.iter());
    let tail = shared(before.iter().rev(), ids.iter().rev());
    let kept = shared(before.iter(), after.iter());
    if head + tail < before.len() || kept + tail < before.len() {
        return false;
    }
    ids.truncate(ids.len() - (before.len() - kept));
    ids.extend(&after[kept..]);
    true
}

/// Whether [`extend`] is right for a made-up conversation of about `count` messages. A template may treat a long one
/// in a way that no excerpt shows, as by leaving out all but the last few messages.
fn excerpts_work(template: &ChatTemplate, count: usize) -> bool {
    let message = |index: usize| Message::new(["user", "assistant"][index % 2], ["a", "s", "t"][index % 3]);
    let messages = Vec::from_iter((0..count | 1).map(message));
    let (Ok(mut ids), Ok(whole)) =
        (template.encode(&messages[..messages.len() - TURN]), template.encode(&messages))
    else {
        return false;
    };
    extend(&mut ids, template, &messages) && ids == whole
}

impl Transcript {
    /// Forgets the last prompt, whose messages may have been changed.
    pub fn reset(&mut self) {
        self.messages = 0;
    }

    /// The prompt for `messages`. Unless there was a `reset`, they must start with those of the last call.
    pub fn prompt(&mut self, template: &ChatTemplate, messages: &[Message]) -> Result<&[u32]> {
        let count = messages.len();
        let is_next_turn = count > SHORT_CHAT && count == std::mem::take(&mut self.messages) + TURN;
        if is_next_turn && count > self.probed_messages {
            self.probed_messages = 2 * count;
            self.can_extend = excerpts_work(template, self.probed_messages);
        }
        if !(is_next_turn && self.can_extend && extend(&mut self.ids, template, messages)) {
            self.ids = template.encode(messages)?;
        }
        self.messages = count;
        Ok(&self.ids)
    }
}

#[cfg(test)]
mod tests {
    use mila_core::Random;

    use super::*;
    use crate::tokenizer::files::{CHAT_TEMPLATE, TextFiles};
    use crate::tokenizer::{Tokenizer, TokenizerConfig};

    #[test]
    fn each_prompt_is_that_of_the_whole_conversation() {
        let turn = "<{{ m.role }}>{{ m.content }}<|endoftext|>";
        let table = [
            (format!("{{% for m in messages %}}{turn}{{% endfor %}}<assistant>"), true),
            (
                format!("{{% for m in messages %}}{{{{ '!' if loop.revindex < 3 }}}}{turn}{{% endfor %}}"),
                true,
            ),
            (
                format!(
                    "{{% for m in messages %}}{turn}{{% endfor %}}{{{{ messages|selectattr('content', 'eq', 'mat')|list != [] }}}}"
                ),
                true,
            ),
            (format!("{{% for m in messages %}}{{{{ loop.index }}}}{turn}{{% endfor %}}"), false),
            (format!("{{% for m in messages[-50:] %}}{turn}{{% endfor %}}"), false),
            (format!("{{{{ messages|length }}}}{{% for m in messages %}}{turn}{{% endfor %}}"), false),
        ];
        let words = ["the", " cat", "mat", "\n", "", "<|endoftext|>"];
        for (source, is_local) in table {
            for tokenizer in [
                Tokenizer::make(&TokenizerConfig::Bpe { vocab: 280 }, &["the cat sat on the mat\n\n"], &[]),
                Tokenizer::make(&TokenizerConfig::byte(), &[], &[]),
            ] {
                let mut text = TextFiles::of(Some(tokenizer.unwrap().with_end_token().unwrap()));
                text.set_companion(CHAT_TEMPLATE, source.clone());
                let template = ChatTemplate::of(&text).unwrap();
                let mut transcript = Transcript::default();
                let mut messages = vec![Message::new("system", "be")];
                for (index, random) in (0..70).map(Random::new).enumerate() {
                    let content = String::from_iter(
                        (0..=random.below(0, 3)).map(|at| words[random.below(1 + at, 6) as usize]),
                    );
                    messages.push(Message::new(["user", "assistant"][index % 2], content));
                    if index % 2 == 0 {
                        let prompt = transcript.prompt(&template, &messages).unwrap();
                        assert_eq!(prompt, template.encode(&messages).unwrap(), "{source} at {index}");
                    }
                }
                assert_eq!(transcript.can_extend, is_local, "{source}");
            }
        }
    }
}

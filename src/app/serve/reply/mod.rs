//! The form of a chat's reply: any reasoning, and then text or tool calls. `grammar.rs` keeps a model to that form, and
//! `reader.rs` takes its text apart.

mod arguments;
mod grammar;
mod reader;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use arguments::Spellings;
pub(super) use grammar::Grammars;
pub(super) use reader::{Call, Reader, Reply};

use crate::tokenizer::{CallFormat, ChatTemplate};

const THINK: &str = "<think>";
const END_THINK: &str = "</think>";

/// Whether a reply starts with reasoning.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reasoning {
    /// The prompt has opened it.
    Open,
    /// The model may open it.
    Possible,
    /// The template knows of none, or has closed it. A constrained answer then starts at once.
    Unexpected,
}

impl Reasoning {
    pub fn after(prompt: &str, template: &ChatTemplate) -> Self {
        let prompt = prompt.trim_end();
        if !template.mentions(THINK) && !template.mentions(END_THINK) || prompt.ends_with(END_THINK) {
            Self::Unexpected
        } else if prompt.ends_with(THINK) {
            Self::Open
        } else {
            Self::Possible
        }
    }
}

/// What a [`Reader`] must know of one request's replies.
pub(super) struct Layout {
    /// It is `None` if a reply is never taken to reason.
    reasoning: Option<Reasoning>,
    calls: Option<Calls>,
}

struct Calls {
    format: CallFormat,
    /// Whether text may come before the calls.
    may_follow_text: bool,
    /// For each tool, how the values of its arguments are written, if those are not JSON.
    spellings: HashMap<String, Spellings>,
}

/// The tag that a reply's calls start with, such as `<tool_call>`. Llama 3's calls are bare JSON, and have none.
fn opening_tag(format: &CallFormat) -> Option<&str> {
    let end = match format.open.chars().next()? {
        '<' => format.open.find('>')?,
        '[' => format.open.find(']')?,
        _ => return None,
    };
    Some(&format.open[..=end])
}

/// The texts from any of which on a reply is calls.
fn triggers(format: &CallFormat) -> Vec<&str> {
    [opening_tag(format).unwrap_or(&format.open)].into_iter().chain(format.other_tag).collect()
}

impl Calls {
    /// What stands between the trigger and the first call's name.
    fn after_trigger(&self) -> &str {
        &self.format.open[triggers(&self.format)[0].len()..]
    }
}

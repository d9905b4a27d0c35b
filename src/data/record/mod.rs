//! Turns a table's row into a record: a text, a prompt with its completion, a chat, or a preference pair.

mod cells;
mod layout;
mod preference;
mod prompts;
mod refusals;
#[cfg(test)]
mod tests;
mod turns;

use std::collections::{BTreeMap, BTreeSet};

pub(super) use cells::is_named;
pub(super) use prompts::Choice;
pub(super) use refusals::UnknownLayout;
use serde::Serialize;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

pub(super) const ROLES: [&str; 4] = ["system", "user", ASSISTANT, "tool"];
pub(super) const ASSISTANT: &str = "assistant";

#[derive(Debug, PartialEq, Serialize)]
pub(super) enum Record {
    Text(String),
    Pair {
        prompt: String,
        completion: String,
    },
    Chat(Chat),
    /// The chosen side and the rejected one, each with the prompt.
    Preference(Box<[Record; 2]>),
}

#[derive(Debug, Default, PartialEq, Serialize)]
pub(crate) struct Chat {
    pub turns: Vec<Turn>,
    /// What the template gets beside the messages, such as `tools`.
    pub variables: Map<String, Value>,
}

#[derive(Debug, Default, PartialEq, Serialize)]
pub(crate) struct Turn {
    pub role: String,
    pub content: String,
    pub reasoning: String,
    /// Each as `{"type": "function", "function": {"name": ..., "arguments": ...}}`.
    pub tool_calls: Vec<Value>,
    /// `name` and `tool_call_id`.
    pub labels: Map<String, Value>,
    /// Whether the loss covers it.
    pub is_learnt: bool,
}

impl Turn {
    pub fn new(role: &str, content: String) -> Self {
        let is_learnt = role == ASSISTANT && !content.trim().is_empty();
        Self { role: role.into(), content, is_learnt, ..Self::default() }
    }
}

/// Statistics from reading records, for the notes to the user.
#[derive(Default)]
pub(super) struct RecordStats {
    /// The keys that played no part.
    pub unused: BTreeSet<String>,
    /// The columns of `data.columns` that some record had.
    pub found_columns: BTreeSet<String>,
    /// The number of skipped records, for each reason.
    pub skipped: BTreeMap<String, usize>,
    /// The number of records whose answer follows an empty prompt.
    pub without_prompt: usize,
}

impl RecordStats {
    fn add_unused(&mut self, key: &str) {
        const MOST: usize = 100;
        if self.unused.len() < MOST && !self.unused.contains(key) {
            self.unused.insert(format!("{key:.80}"));
        }
    }
}

impl Record {
    pub fn texts(&self) -> Vec<&str> {
        match self {
            Self::Text(text) => vec![text],
            Self::Pair { prompt, completion } => vec![prompt, completion],
            Self::Chat(chat) => {
                chat.turns.iter().flat_map(|turn| [&*turn.reasoning, &turn.content]).collect()
            }
            Self::Preference(sides) => sides.iter().flat_map(Self::texts).collect(),
        }
    }

    /// The texts that the loss covers.
    pub fn learnt_texts(&self) -> Vec<&str> {
        match self {
            Self::Text(text) | Self::Pair { completion: text, .. } => {
                Vec::from_iter((!text.is_empty()).then_some(&**text))
            }
            Self::Chat(chat) => {
                chat.turns.iter().filter(|turn| turn.is_learnt).map(|turn| &*turn.content).collect()
            }
            Self::Preference(sides) => sides.iter().flat_map(Self::learnt_texts).collect(),
        }
    }

    /// The chats that it is or has.
    pub fn chats(&self) -> Vec<&Chat> {
        match self {
            Self::Chat(chat) => vec![chat],
            Self::Preference(sides) => sides.iter().flat_map(Self::chats).collect(),
            Self::Text(_) | Self::Pair { .. } => Vec::new(),
        }
    }

    fn lacks_prompt(&self) -> bool {
        match self {
            Self::Text(_) | Self::Preference(_) => false,
            Self::Pair { prompt, .. } => prompt.trim().is_empty(),
            Self::Chat(chat) => {
                chat.turns.iter().any(|turn| turn.role == "user" && turn.content.trim().is_empty())
            }
        }
    }

    /// A hash of the contents, whatever file and layout they came in. It decides the validation split, and covers the
    /// names of the fields and variants, so renaming one changes that split.
    pub fn key(&self) -> u64 {
        let hash = Sha256::digest(serde_json::to_vec(self).unwrap_or_default());
        u64::from_le_bytes(std::array::from_fn(|index| hash[index]))
    }
}

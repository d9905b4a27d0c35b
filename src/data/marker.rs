//! Turning text and records into marked tokens. Each thread has a marker of its own.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use super::chat::{Chats, Rendered};
use super::record::Record;
use super::tokens::{LAST, PROMPT};
use super::{Marked, Tokens};
use crate::tokenizer::{Encoder, Tokenizer};

pub(super) enum Work {
    /// A piece of a text file, and the end of the piece before it.
    Text {
        before: String,
        text: String,
    },
    Record(Record),
    Ids(Tokens),
    /// Ends a text file, because another document follows.
    Border,
}

/// What all markers share.
pub(super) struct Rules<'a> {
    pub tokenizer: &'a Tokenizer,
    /// The tokens that generation puts before a prompt.
    pub opening: Vec<u32>,
    /// The token between text files.
    pub file_end: Option<u32>,
    /// The token after each record.
    pub record_end: Option<u32>,
    pub chats: Option<Chats>,
}

pub(super) struct Marker<'a> {
    rules: &'a Rules<'a>,
    encoder: Encoder<'a>,
    /// The token that ends documents within texts and ids that were made elsewhere, beside `file_end`.
    usual_end: Option<u32>,
    /// What a person should know of how the chats were written out.
    pub notes: BTreeSet<String>,
}

impl<'a> Marker<'a> {
    pub fn new(rules: &'a Rules<'a>) -> Self {
        let usual_end = rules.tokenizer.end_token().or(rules.file_end);
        Self { rules, encoder: Encoder::new(rules.tokenizer), usual_end, notes: BTreeSet::new() }
    }

    pub fn append(&mut self, work: Work, out: &mut Marked) -> Result<()> {
        match work {
            Work::Text { before, text } => {
                self.encoder.append(&before, &text, &mut out.ids)?;
                let is_end = |id| [self.usual_end, self.rules.file_end].contains(&Some(id));
                let new = &out.ids[out.marks.len()..];
                out.marks.extend(new.iter().map(|&id| if is_end(id) { LAST } else { 0 }));
            }
            Work::Ids(ids) => ids.ending_at(self.usual_end).for_each_block(u8::MAX, |ids, marks| {
                out.ids.extend(ids.iter().map(|id| id.cast_unsigned()));
                out.marks.extend(marks);
            })?,
            Work::Border => {
                out.ids.extend(self.rules.file_end);
                out.mark_new(0);
                out.end_document();
            }
            Work::Record(record) => {
                self.record(record, out)?;
                out.end_document();
            }
        }
        Ok(())
    }

    fn record(&mut self, record: Record, out: &mut Marked) -> Result<()> {
        match record {
            Record::Text(text) => {
                self.open(&text, out)?;
                self.close(out)
            }
            Record::Pair { prompt, completion } => {
                // Apart, as the prompt is all that there is when the model is asked.
                self.open(&prompt, out)?;
                out.mark_new(PROMPT);
                self.encoder.append(&prompt, &completion, &mut out.ids)?;
                self.close(out)
            }
            Record::Chat(chat) => {
                let chats = self.rules.chats.as_ref().context("it became a chat while it was read")?;
                let Rendered { text, answers, needs_end } = chats.render(&chat, &mut self.notes)?;
                let is_learnt = self.encoder.append_located(&text, &answers, &mut out.ids)?;
                out.marks.extend(is_learnt.into_iter().map(|is_learnt| if is_learnt { 0 } else { PROMPT }));
                if needs_end { self.close(out) } else { Ok(()) }
            }
        }
    }

    /// Adds the ids of the text that starts a record, after the model's opening unless the text spells that.
    fn open(&mut self, text: &str, out: &mut Marked) -> Result<()> {
        let start = out.ids.len();
        let opening = &self.rules.opening;
        self.encoder.append("", text, &mut out.ids)?;
        if !out.ids[start..].starts_with(opening) {
            out.ids.splice(start..start, opening.iter().copied());
        }
        Ok(())
    }

    /// Adds the end token, unless the text spells it. Without one, a line feed ends the record.
    fn close(&mut self, out: &mut Marked) -> Result<()> {
        match self.rules.record_end {
            Some(end) if out.ids[out.marks.len()..].last() == Some(&end) => {}
            Some(end) => out.ids.push(end),
            None => self.encoder.append("\n", "\n", &mut out.ids)?,
        }
        out.mark_new(0);
        Ok(())
    }
}

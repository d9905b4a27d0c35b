//! Turns text and records into token ids, with their loss mask and document boundaries.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use super::chat::{ChatRenderer, Rendered};
use super::record::Record;
use super::tokens::{DOCUMENT_END, LOSS_MASKED};
use super::{FlaggedTokens, Tokens};
use crate::tokenizer::{Encoder, Tokenizer};

/// One item for a worker to tokenize.
pub(super) enum Work {
    /// A piece of a text file, and the end of the piece before it.
    Text {
        before: String,
        text: String,
    },
    Record(Record),
    Ids(Tokens),
    /// Ends a text file, because another document follows.
    EndOfFile,
}

/// The tokenizer and the special tokens, which all workers share.
pub(super) struct EncodeRules<'a> {
    pub tokenizer: &'a Tokenizer,
    /// The BOS tokens, which generation also puts before a prompt.
    pub bos_ids: Vec<u32>,
    /// The token between text files.
    pub file_end: Option<u32>,
    /// The token after each record.
    pub record_end: Option<u32>,
    pub chats: Option<ChatRenderer>,
}

/// The state of one tokenizing thread.
pub(super) struct EncodeWorker<'a> {
    rules: &'a EncodeRules<'a>,
    encoder: Encoder<'a>,
    /// A second token, beside `file_end`, that ends a document where a text or a file of ids contains it.
    usual_end: Option<u32>,
    /// Notes for the user on how the chat template treated the records.
    pub notes: BTreeSet<String>,
}

impl<'a> EncodeWorker<'a> {
    pub fn new(rules: &'a EncodeRules<'a>) -> Self {
        let usual_end = rules.tokenizer.end_token().or(rules.file_end);
        Self { rules, encoder: Encoder::new(rules.tokenizer), usual_end, notes: BTreeSet::new() }
    }

    pub fn append(&mut self, work: Work, out: &mut FlaggedTokens) -> Result<()> {
        match work {
            Work::Text { before, text } => {
                self.encoder.append(&before, &text, &mut out.ids)?;
                let is_end = |id| [self.usual_end, self.rules.file_end].contains(&Some(id));
                let new = &out.ids[out.flags.len()..];
                out.flags.extend(new.iter().map(|&id| if is_end(id) { DOCUMENT_END } else { 0 }));
            }
            Work::Ids(ids) => ids.ending_at(self.usual_end).for_each_block(u8::MAX, |ids, flags| {
                out.ids.extend(ids.iter().map(|id| id.cast_unsigned()));
                out.flags.extend(flags);
            })?,
            Work::EndOfFile => {
                out.ids.extend(self.rules.file_end);
                out.flag_new(0);
                out.end_document();
            }
            Work::Record(record) => {
                self.record(record, false, out)?;
                out.end_document();
            }
        }
        Ok(())
    }

    /// Appends a record. As in TRL, the answer of a pair's side runs to the end of the rendered chat.
    fn record(&mut self, record: Record, is_side: bool, out: &mut FlaggedTokens) -> Result<()> {
        match record {
            Record::Preference(sides) => {
                for side in *sides {
                    self.record(side, true, out)?;
                    out.end_document();
                }
                Ok(())
            }
            Record::Text(text) => {
                self.start_record(&text, out)?;
                self.end_record(out)
            }
            Record::Pair { prompt, completion } => {
                // The prompt is encoded by itself, as it will be at inference.
                self.start_record(&prompt, out)?;
                out.flag_new(LOSS_MASKED);
                self.encoder.append(&prompt, &completion, &mut out.ids)?;
                self.end_record(out)
            }
            Record::Chat(chat) => {
                let chats = self.rules.chats.as_ref().context("it became a chat while it was read")?;
                let Rendered { text, mut answers, needs_end } = chats.render(&chat, &mut self.notes)?;
                if is_side {
                    answers.truncate(1);
                    answers.iter_mut().for_each(|answer| answer.end = text.len());
                }
                let is_learnt = self.encoder.append_located(&text, &answers, &mut out.ids)?;
                out.flags
                    .extend(is_learnt.into_iter().map(|is_learnt| if is_learnt { 0 } else { LOSS_MASKED }));
                if needs_end {
                    self.end_record(out)?;
                }
                Ok(())
            }
        }
    }

    /// Appends the ids of a record's first text, after the BOS tokens unless the text starts with them.
    pub fn start_record(&mut self, text: &str, out: &mut FlaggedTokens) -> Result<()> {
        let start = out.ids.len();
        let bos_ids = &self.rules.bos_ids;
        self.encoder.append("", text, &mut out.ids)?;
        if !out.ids[start..].starts_with(bos_ids) {
            out.ids.splice(start..start, bos_ids.iter().copied());
        }
        Ok(())
    }

    /// Appends the end token, unless the text ends with it. If the tokenizer has none, a line feed ends the record.
    fn end_record(&mut self, out: &mut FlaggedTokens) -> Result<()> {
        match self.rules.record_end {
            Some(end) if out.ids[out.flags.len()..].last() == Some(&end) => {}
            Some(end) => out.ids.push(end),
            None => self.encoder.append("\n", "\n", &mut out.ids)?,
        }
        out.flag_new(0);
        Ok(())
    }
}

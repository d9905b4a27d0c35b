//! Turning text and records into marked tokens. Each thread has a packer of its own.

use anyhow::{Context, Result};

use super::chat::Chats;
use super::record::Record;
use super::tokens::{LAST, PROMPT};
use super::{Marked, Tokens};
use crate::Tokenizer;
use crate::text::Encoder;

pub(super) enum Work {
    /// A piece of a text file, and the end of the piece before it.
    Text {
        before: String,
        text: String,
    },
    Record(Record),
    Ids(Tokens),
    /// Ends a text file or, if true, a text record, because another document follows.
    Border(bool),
}

/// What all packers share.
pub(super) struct Rules<'a> {
    pub tokenizer: &'a Tokenizer,
    /// The tokens that generation puts before a prompt.
    pub opening: Vec<u32>,
    pub answer_end: Option<u32>,
    pub chats: Option<Chats>,
}

pub(super) struct Packer<'a> {
    rules: &'a Rules<'a>,
    encoder: Encoder<'a>,
    end: Option<u32>,
}

impl<'a> Packer<'a> {
    pub fn new(rules: &'a Rules<'a>) -> Self {
        Self { rules, encoder: Encoder::new(rules.tokenizer), end: rules.tokenizer.end_token() }
    }

    pub fn pack(&mut self, work: Work, out: &mut Marked) -> Result<()> {
        match work {
            Work::Text { before, text } => self.text(&before, &text, out),
            Work::Record(Record::Text(text)) => self.text("", &text, out),
            Work::Ids(ids) => {
                ids.ending_at(self.end).for_each_block(u8::MAX, |ids, marks| {
                    out.ids.extend(ids.iter().map(|id| id.cast_unsigned()));
                    out.marks.extend(marks);
                });
                Ok(())
            }
            Work::Border(is_record) => self.close(self.end, is_record, 0, out),
            Work::Record(Record::Pair { prompt, completion }) => {
                out.ids.extend(&self.rules.opening);
                self.part("", &prompt, PROMPT, out)?;
                self.part(&prompt, &completion, 0, out)?;
                self.close(self.rules.answer_end, true, 0, out)
            }
            Work::Record(Record::Chat(messages)) => {
                let chats = self.rules.chats.as_ref().context("it became a chat while it was read")?;
                let ((text, answers), mut done) = (chats.render(&messages)?, 0);
                for answer in answers {
                    self.part(&text[..done], &text[done..answer.start], PROMPT, out)?;
                    self.part(&text[..answer.start], &text[answer.clone()], 0, out)?;
                    done = answer.end;
                }
                self.part(&text[..done], &text[done..], PROMPT, out)?;
                let end = self.end.filter(|end| out.ids.last() != Some(end));
                self.close(end, self.end.is_none(), PROMPT, out)
            }
        }
    }

    fn part(&mut self, before: &str, text: &str, mark: u8, out: &mut Marked) -> Result<()> {
        self.encoder.append(before, text, &mut out.ids)?;
        out.marks.resize(out.ids.len(), mark);
        Ok(())
    }

    /// End tokens that are written out in a text end documents too.
    fn text(&mut self, before: &str, text: &str, out: &mut Marked) -> Result<()> {
        self.encoder.append(before, text, &mut out.ids)?;
        let new = &out.ids[out.marks.len()..];
        out.marks.extend(new.iter().map(|&id| if Some(id) == self.end { LAST } else { 0 }));
        Ok(())
    }

    /// Ends a document with `end`. Without one, a line feed keeps records from running together.
    fn close(&mut self, end: Option<u32>, is_record: bool, mark: u8, out: &mut Marked) -> Result<()> {
        out.ids.extend(end);
        self.part("\n", if is_record && end.is_none() { "\n" } else { "" }, mark, out)?;
        out.marks.last_mut().into_iter().for_each(|mark| *mark |= LAST);
        Ok(())
    }
}

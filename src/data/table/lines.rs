//! The lines of a JSON Lines file, or of a text file of prompts.

use anyhow::{Result, ensure};

use super::{LONGEST_RECORD, Place, Row, Rows};
use crate::io::files::TextReader;

/// Lines end with LF, CRLF or CR. Blank ones are counted and passed over.
pub(super) struct Lines {
    pub reader: TextReader,
    block: String,
    /// How much of `block` has been taken.
    taken: usize,
    after_return: bool,
    line: String,
    number: usize,
}

impl Lines {
    pub fn new(reader: TextReader) -> Self {
        Self { reader, block: String::new(), taken: 0, after_return: false, line: String::new(), number: 0 }
    }

    /// The next line, and its number from 1.
    pub fn next_line(&mut self) -> Result<Option<(&str, usize)>> {
        // Files that were joined have byte-order marks within them.
        let is_blank = |character: char| character.is_whitespace() || character == '\u{FEFF}';
        loop {
            let is_ended = self.read_line()?;
            if !self.line.chars().all(is_blank) {
                return Ok(Some((self.line.trim_matches(is_blank), self.number)));
            }
            if !is_ended {
                return Ok(None);
            }
        }
    }

    /// Reads the next line into `self.line`, and returns whether a line end followed it.
    fn read_line(&mut self) -> Result<bool> {
        self.line.clear();
        self.number += 1;
        loop {
            if self.taken == self.block.len() {
                let Some(block) = self.reader.next_block()? else { return Ok(false) };
                block.clone_into(&mut self.block);
                self.taken = 0;
            }
            if std::mem::take(&mut self.after_return) && self.block[self.taken..].starts_with('\n') {
                self.taken += 1;
            }
            let rest = &self.block[self.taken..];
            let end = rest.bytes().position(|byte| byte == b'\n' || byte == b'\r');
            self.line.push_str(&rest[..end.unwrap_or(rest.len())]);
            ensure!(
                self.line.len() <= LONGEST_RECORD,
                "line {} is over the limit of {} MiB; write one record a line, and divide one that is longer",
                self.number,
                LONGEST_RECORD >> 20
            );
            self.after_return = end.is_some_and(|end| rest.as_bytes()[end] == b'\r');
            self.taken += end.map_or(rest.len(), |end| end + 1);
            if end.is_some() {
                return Ok(true);
            }
        }
    }
}

/// A text file as a table with one column, `prompt`, and a row for each line that is not blank.
pub(in crate::data) struct LineRows(Lines);

impl LineRows {
    pub fn new(text: TextReader) -> Self {
        Self(Lines::new(text))
    }
}

impl Rows for LineRows {
    fn next_row(&mut self) -> Result<Option<(Row, Place)>> {
        Ok(self
            .0
            .next_line()?
            .map(|(line, number)| (vec![("prompt".into(), line.into())], Place::Line(number))))
    }

    fn position(&self) -> u64 {
        self.0.reader.position()
    }
}

//! Rows from JSON: one object a line, or a list of objects that is never held whole.

use std::fmt;
use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

use super::lines::Lines;
use super::{Bounded, Place, Row, Rows};
use crate::data::parts::is_part;
use crate::io::files::TextReader;

const NOT_AN_OBJECT: &str =
    "it is not a JSON object, such as {\"text\": \"...\"}; to train on the file as it is, name it .txt";

/// An object's entries in order, with any that a map would lose to a repeated key, and the indices of its numbers that
/// have become text.
struct Entries(Row, Vec<usize>);

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new(), Vec::new()))
    }
}

impl<'de> Visitor<'de> for Entries {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut object: A) -> Result<Self, A::Error> {
        while let Some((key, written)) = object.next_entry::<String, Box<RawValue>>()? {
            let written = written.get();
            let value =
                match serde_json::from_str(written).map_err(|error| A::Error::custom(cause(&error)))? {
                    // A number such as 1.50 is learnt as it was written.
                    Value::Number(number) if number.to_string() != written => {
                        self.1.push(self.0.len());
                        written.into()
                    }
                    value => value,
                };
            self.0.push((key, value));
        }
        Ok(self)
    }
}

/// The error's message without its line and column, which count from the start of the record and not of the file.
fn cause(error: &serde_json::Error) -> String {
    let message = error.to_string();
    message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause).into()
}

pub(in crate::data) fn parse_line(line: &str) -> Result<Row> {
    Ok(parse_entries(line)?.0)
}

fn parse_entries(line: &str) -> Result<Entries> {
    ensure!(line.trim_start().starts_with('{'), NOT_AN_OBJECT);
    match serde_json::from_str(line) {
        Ok(entries) => Ok(entries),
        Err(error) if error.is_eof() => {
            bail!("it ends within its object; keep each on one line, as `jq -c` does")
        }
        Err(error) => {
            bail!("it is not valid JSON at byte {} ({}); mend or remove it", error.column(), cause(&error))
        }
    }
}

pub(super) struct JsonLines {
    lines: Lines,
    numbers: Vec<usize>,
}

impl JsonLines {
    pub fn new(text: TextReader) -> Self {
        Self { lines: Lines::new(text), numbers: Vec::new() }
    }
}

impl Rows for JsonLines {
    fn next_row(&mut self) -> Result<Option<(Row, Place)>> {
        let Some((line, number)) = self.lines.next_line()? else { return Ok(None) };
        let place = Place::Line(number);
        let Entries(row, numbers) = parse_entries(line).context(place)?;
        self.numbers = numbers;
        Ok(Some((row, place)))
    }

    fn numbers_as_text(&self) -> &[usize] {
        &self.numbers
    }

    fn position(&self) -> u64 {
        self.lines.reader.position()
    }
}

/// The bytes before the list in a text that starts as `{"data": [{`, under any key that is no part of a record.
pub(super) fn wrapper_length(text: &str) -> Option<usize> {
    let (key, rest) = text.trim_start().strip_prefix('{')?.trim_start().strip_prefix('"')?.split_once('"')?;
    let list = rest.trim_start().strip_prefix(':')?.trim_start();
    let is_of_objects = list.strip_prefix('[')?.trim_start().starts_with('{');
    // In JSON Lines, another object follows the first on a line of its own.
    let has_more_lines = text.trim().split_once('\n').is_some_and(|(line, _)| parse_line(line).is_ok());
    (is_of_objects && !is_part(key) && !has_more_lines).then_some(text.len() - list.len())
}

/// A reader that counts the lines read from it.
struct Counted {
    text: BufReader<Bounded>,
    line: usize,
}

impl Read for Counted {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.text.read(out)?;
        self.line += out[..count].iter().filter(|&&byte| byte == b'\n').count();
        Ok(count)
    }
}

pub(super) struct JsonList {
    text: Counted,
    is_in_list: bool,
    /// Whether the list is the first value of an object.
    is_wrapped: bool,
    numbers: Vec<usize>,
}

impl JsonList {
    pub fn new(text: TextReader) -> Result<Self> {
        let mut text =
            Counted { text: BufReader::with_capacity(1 << 16, Bounded { text, since_record: 0 }), line: 1 };
        let wrapper = wrapper_length(&String::from_utf8_lossy(text.text.fill_buf()?));
        text.read_exact(&mut vec![0; wrapper.unwrap_or(0)])?;
        Ok(Self { text, is_in_list: false, is_wrapped: wrapper.is_some(), numbers: Vec::new() })
    }

    /// What follows a wrapped list may describe it, but must not be more records.
    fn finish_wrapper(&mut self) -> Result<()> {
        let mut rest = String::new();
        self.text.by_ref().take(1 << 16).read_to_string(&mut rest)?;
        ensure!(
            !rest.contains('[') && rest.trim_end().ends_with('}'),
            "more follows its first list of records; save each list as a file of its own"
        );
        Ok(())
    }
}

impl Rows for JsonList {
    fn next_row(&mut self) -> Result<Option<(Row, Place)>> {
        self.text.text.get_mut().since_record = 0;
        loop {
            let place = Place::Line(self.text.line);
            match (self.text.text.fill_buf()?.first().copied(), self.is_in_list) {
                (None, false) => return Ok(None),
                (None, true) => bail!("{place}: the file ends within its list; copy it again"),
                (Some(b'{'), _) => {
                    let entries =
                        Entries::deserialize(&mut serde_json::Deserializer::from_reader(&mut self.text));
                    let Entries(row, numbers) = entries.map_err(|error| match error {
                        _ if error.is_io() => anyhow!("{}", cause(&error)),
                        _ if error.is_eof() => {
                            anyhow!("{place}: the file ends within this record; copy it again")
                        }
                        _ => anyhow!(
                            "line {}: it is not valid JSON ({}); mend it",
                            self.text.line,
                            cause(&error)
                        ),
                    })?;
                    self.numbers = numbers;
                    return Ok(Some((row, place)));
                }
                (Some(b'['), false) => self.is_in_list = true,
                (Some(b']'), true) if self.is_wrapped => {
                    self.finish_wrapper()?;
                    return Ok(None);
                }
                (Some(b']'), true) => self.is_in_list = false,
                (Some(byte), _) if byte == b',' || byte.is_ascii_whitespace() => {}
                (Some(_), _) => bail!("{place}: {NOT_AN_OBJECT}"),
            }
            self.text.read_exact(&mut [0])?;
        }
    }

    fn numbers_as_text(&self) -> &[usize] {
        &self.numbers
    }

    fn position(&self) -> u64 {
        self.text.text.get_ref().text.position()
    }
}

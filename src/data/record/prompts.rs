//! Reading rows that are asked and not learnt: bare prompts, and multiple-choice questions.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::cells::{Cells, is_named};
use super::layout::Layout;
use super::refusals::listed;
use super::turns::{ChatReader, as_messages};
use super::{ASSISTANT, Record, RecordStats};
use crate::data::parts::{ANSWERS, CHOICES, CONVERSATIONS, PREFERENCES, QUESTIONS, RIGHT_CHOICE};
use crate::data::settings::{Settings, Task};
use crate::data::table::Row;

/// The columns of a quiz that has one for each choice.
const LETTERS: [&str; 10] = ["A", "B", "C", "D", "E", "F", "G", "H", "I", "J"];

/// A multiple-choice question.
pub(in crate::data) struct Choice {
    /// A text, or a chat whose reply is to come.
    pub prompt: Record,
    pub choices: Vec<String>,
    /// An index into `choices`.
    pub answer: usize,
}

/// The index that `answer` gives: as a number from 0, as one of `labels`, as a letter, or as a choice's own text.
fn answer_index(answer: &Value, choices: &[String], labels: &[String]) -> Result<usize> {
    let count = choices.len();
    let written = answer.as_str().map_or_else(|| answer.to_string(), |text| text.trim().into());
    if let Some(index) = labels.iter().position(|label| is_named(label, &written)) {
        return Ok(index);
    }
    // A spreadsheet may write 1 as 1.0.
    let number = written.parse::<f64>().ok().filter(|number| number.fract() == 0.0 && *number >= 0.0);
    let letter = <[u8; 1]>::try_from(written.as_bytes()).ok().filter(|[letter]| letter.is_ascii_uppercase());
    let by_place = number.map(|number| number as usize).or(letter.map(|[letter]| usize::from(letter - b'A')));
    // Where the choices have labels, a letter that is none of them names no choice.
    let by_place =
        by_place.filter(|_| number.is_some() || !labels.iter().any(|own| LETTERS.contains(&&**own)));
    let by_text = choices.iter().position(|choice| choice.trim() == written).filter(|_| answer.is_string());
    match (by_place.filter(|&index| index < count), by_text) {
        (Some(place), Some(text)) if place != text => bail!(
            "its answer {answer} is the text of one choice and the place of another; give its letter instead"
        ),
        (Some(index), _) | (_, Some(index)) => Ok(index),
        (None, None) => bail!(
            "its answer is {written:.40}, but it has {count} choices; give an index from 0 to {}, a letter, or a choice's text",
            count - 1
        ),
    }
}

/// The letters that name a filled column, if the columns start with `A` and `B`.
fn letters(cells: &Cells<'_>) -> Vec<&'static str> {
    let mut all = Vec::from_iter(LETTERS.into_iter().take_while(|letter| cells.has_column(letter)));
    if all.len() < 2 {
        all.clear();
    }
    all.retain(|letter| cells.is_filled(letter));
    all
}

/// Whether the row has a column for each choice, and names one of those as its answer.
fn is_lettered(cells: &Cells<'_>) -> bool {
    let answer = cells.first_filled(&RIGHT_CHOICE).and_then(|part| cells.clone().take_text(part).ok());
    answer.is_some_and(|answer| letters(cells).iter().any(|letter| is_named(&answer, letter)))
}

/// Takes the texts of the choices from `part`, or else from the lettered columns, and any labels that they have.
fn take_choices(cells: &mut Cells<'_>, part: Option<&str>) -> Result<(Vec<String>, Vec<String>)> {
    let Some(part) = part else {
        let letters = letters(cells);
        let texts = letters.iter().map(|letter| cells.take_text(letter)).collect::<Result<_>>()?;
        return Ok((texts, letters.into_iter().map(String::from).collect()));
    };
    let texts = |list: &Value| -> Result<Vec<String>> {
        let list = list
            .as_array()
            .context("its `choices` must be a list, written as JSON and not as Python prints one")?;
        let text = |own: &Value| own.as_str().map(String::from).or(own.is_number().then(|| own.to_string()));
        list.iter().map(|own| text(own).context("each of its `choices` must be a string")).collect()
    };
    let list = cells.take_nested(part)?;
    // ARC and its kin have the texts beside their labels.
    Ok((
        texts(list.get("text").unwrap_or(&list))?,
        list.get("label").map(texts).transpose()?.unwrap_or_default(),
    ))
}

/// Why a question has none of `parts`, which are the names of its `wanted` part.
fn lacks(cells: &Cells<'_>, parts: &[&str], wanted: &str) -> String {
    match parts.iter().find(|part| cells.has_column(part)) {
        Some(part) => format!("its `{part}` is empty; fill it in, or remove the record"),
        None => format!(
            "it has {}, but no `{wanted}`; name its column with `--set data.columns.{wanted}=COLUMN`",
            listed(cells.names())
        ),
    }
}

impl Settings {
    /// The task that `row` is for.
    pub(in crate::data) fn task_of(&self, row: Row) -> Task {
        let cells = Cells::of_row(row, &self.columns);
        if cells.first_filled(&CHOICES).is_some() || is_lettered(&cells) {
            Task::Choice
        } else if self.chosen_part().is_none() && PREFERENCES.iter().all(|part| cells.has_column(part)) {
            Task::Preference
        } else {
            Task::NextToken
        }
    }

    /// What `row` asks, as training would have read it: a text to continue, or a chat whose reply is to come. Any answer
    /// that it has is left out.
    pub(in crate::data) fn prompt(&self, row: Row) -> Result<Record> {
        let mut cells = Cells::of_row(row, &self.columns);
        self.refuse_unreadable(&cells)?;
        self.prompt_of(&mut cells)
    }

    fn prompt_of(&self, cells: &mut Cells<'_>) -> Result<Record> {
        let is_answer = |part: &&str| ANSWERS.contains(part);
        let chosen = self.chosen_part();
        let conversation = cells.first_filled(&["messages"]).or(cells.first_filled(&CONVERSATIONS));
        // A null is an empty cell, so a column that has one still holds the prompts.
        let empty_question = || {
            let has_no_other = !cells.has_column(chosen.unwrap_or("text")) && cells.absent_column().is_none();
            QUESTIONS.into_iter().find(|part| has_no_other && cells.has_column(part))
        };
        let layout = match (self.question_part(cells).or_else(empty_question), conversation) {
            (Some(question), None) => {
                // As in training, `prompt` is raw text unless a chat's answer goes with it.
                let is_chat = match chosen {
                    Some(part) => is_answer(&part),
                    None => {
                        !cells.has_column("completion") && ANSWERS.iter().any(|part| cells.has_column(part))
                    }
                };
                Layout::Exchange { question, answer: if is_chat { ASSISTANT } else { "completion" } }
            }
            (_, Some(part)) => Layout::Messages(part),
            (None, None) => {
                let part = chosen.filter(|part| !is_answer(part) && *part != "completion").unwrap_or("text");
                let absent = cells.absent_column().map(|column| format!(", not `{column}`"));
                ensure!(
                    cells.has_column(part),
                    "it has {}{}, and so no prompt; name its column with `--set data.columns.prompt=COLUMN`, or for a \
                     chat with `data.columns.user`",
                    listed(cells.names()),
                    absent.unwrap_or_default()
                );
                Layout::Text(part)
            }
        };
        let mut reader = ChatReader { cells, stats: &mut RecordStats::default(), unwanted: None };
        Ok(match self.read(layout, &mut reader)? {
            Record::Pair { prompt, .. } => Record::Text(prompt),
            Record::Chat(mut chat) => {
                while chat.turns.pop_if(|last| last.role == ASSISTANT).is_some() {}
                ensure!(!chat.turns.is_empty(), "it has no message to answer");
                Record::Chat(chat)
            }
            text => text,
        })
    }

    pub(in crate::data) fn choice(&self, row: Row) -> Result<Choice> {
        let mut cells = Cells::of_row(row, &self.columns);
        let filled = |part: Option<&'static str>, parts: &[&str], wanted| {
            part.with_context(|| lacks(&cells, parts, wanted))
        };
        let part = cells.first_filled(&CHOICES);
        if letters(&cells).is_empty() {
            filled(part, &CHOICES, "choices")?;
        }
        let right = filled(cells.first_filled(&RIGHT_CHOICE), &RIGHT_CHOICE, "answer")?;
        let question = self.question_part(&cells).or(cells.first_filled(&["messages", "context", "text"]));
        let question = filled(question, &QUESTIONS, "prompt")?;
        let (choices, labels) = take_choices(&mut cells, part)?;
        ensure!(choices.len() > 1, "it has only {} `choices`; give at least two", choices.len());
        ensure!(choices.iter().all(|choice| !choice.is_empty()), "one of its `choices` is empty");
        ensure!(labels.len() <= choices.len(), "its `choices` have more labels than texts");
        let answer = answer_index(&cells.take(right)?, &choices, &labels)?;

        let prompt = match as_messages(cells.take(question)?) {
            Value::Array(messages) => {
                let mut reader =
                    ChatReader { cells: &mut cells, stats: &mut RecordStats::default(), unwanted: None };
                let turns = reader.turns(messages)?;
                Record::Chat(reader.chat(turns)?)
            }
            text => {
                let mut text = cells.as_text(question, text)?;
                let context = cells.take_text("context")?;
                if !context.is_empty() {
                    text = format!("{context}\n\n{text}");
                }
                // A `prompt` is taken to the letter. A question gets the space that the harness puts before a choice.
                let is_apart = text.ends_with(char::is_whitespace)
                    || choices.iter().any(|choice| choice.starts_with(char::is_whitespace));
                if question != "prompt" && !is_apart && !text.is_empty() {
                    text.push(' ');
                }
                Record::Text(text)
            }
        };
        Ok(Choice { prompt, choices, answer })
    }
}

//! Detects a row's layout from its keys (text, prompt and completion, OpenAI, ShareGPT, Alpaca), and reads the row.

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::cells::{Cells, is_named, leave_out};
use super::refusals::{set_columns, unknown_layout};
use super::turns::{self, ChatReader};
use super::{ASSISTANT, Record, RecordStats, Turn};
use crate::data::parts::{
    ADDITIONS, ANSWERS, CHOICES, CONVERSATIONS, OF_CHATS, PREFERENCES, QUESTIONS, USUAL, WANTED,
};
use crate::data::settings::{Settings, Task};
use crate::data::table::Row;

/// The parts that make a record.
#[derive(Clone, Copy)]
pub(super) enum Layout<'a> {
    Text(&'a str),
    Messages(&'a str),
    /// `prompt` with `completion` is raw text, and any other two are the turns of a chat.
    Exchange {
        question: &'static str,
        answer: &'static str,
    },
}

impl Settings {
    fn is_given(&self, part: &str) -> bool {
        self.columns.get(part).is_some_and(Option::is_some)
    }

    /// The part that the user has said is to be learnt.
    pub(super) fn chosen_part(&self) -> Option<&str> {
        let mut learnt = USUAL.into_iter().chain(CONVERSATIONS).chain(ANSWERS);
        learnt.find(|part| self.is_given(part)).or(self.field.as_deref())
    }

    /// The part that holds what a row asks, where no answer helps to tell.
    pub(super) fn question_part(&self, cells: &Cells<'_>) -> Option<&'static str> {
        let given = QUESTIONS.into_iter().filter(|&part| part != "input").find(|part| self.is_given(part));
        match given {
            Some(part) => Some(part).filter(|part| cells.has_column(part)),
            None => ["prompt"].into_iter().chain(QUESTIONS).find(|part| cells.has(part)),
        }
    }

    /// The layout of a row. `has` says whether the row has a given part.
    fn layout(&self, has: impl Fn(&str) -> bool) -> Result<Option<Layout<'_>>> {
        let given_question =
            QUESTIONS.into_iter().filter(|&part| part != "input").find(|part| self.is_given(part));
        let exchange = |answer: &'static str| {
            let mut questions = (answer == "completion").then_some("prompt").into_iter().chain(QUESTIONS);
            // Beside any other answer, `user` is more likely a name.
            let is_asked = |part: &&str| has(part) && (*part != "user" || answer == ASSISTANT);
            let question = given_question.or_else(|| questions.find(is_asked));
            question.filter(|part| has(part)).map(|question| Layout::Exchange { question, answer })
        };
        let usual =
            USUAL.into_iter().filter(|&part| has(part) && (part == "completion" || given_question.is_none()));
        let usual = Vec::from_iter(usual);
        let learnt = match (self.chosen_part(), &usual[..]) {
            (Some(part), _) | (None, &[part]) => Some(part),
            (None, [one, other, ..]) => {
                bail!("it has both `{one}` and `{other}`; remove one, or choose with `data.field`")
            }
            (None, []) => CONVERSATIONS.into_iter().find(|part| has(part)),
        };
        let Some(learnt) = learnt else {
            return Ok(ANSWERS.into_iter().find(|part| has(part)).and_then(exchange));
        };
        Ok(match ANSWERS.into_iter().find(|&answer| answer == learnt && self.is_given(answer)) {
            _ if !has(learnt) => None,
            Some(answer) => exchange(answer),
            None if is_named(learnt, "completion") => exchange("completion"),
            None if CONVERSATIONS.iter().chain(&["messages"]).any(|part| is_named(learnt, part)) => {
                Some(Layout::Messages(learnt))
            }
            None => Some(Layout::Text(learnt)),
        })
    }

    fn cells_of_names(&self, names: &[String]) -> Cells<'_> {
        Cells::of_row(names.iter().map(|name| (name.clone(), "x".into())).collect(), &self.columns)
    }

    fn layout_of_names(&self, names: &[String]) -> Result<Option<Layout<'_>>> {
        let cells = self.cells_of_names(names);
        self.layout(|part| cells.has_column(part))
    }

    /// Whether a header of these names is that of preference pairs, of multiple choice, or of prompts if those are read.
    fn knows_questions_of(&self, names: &[String]) -> bool {
        let cells = self.cells_of_names(names);
        let is_asked = self.question_part(&cells).is_some();
        PREFERENCES.iter().all(|part| cells.has_column(part))
            || (is_asked && (self.task == Task::Prompt || cells.first_filled(&CHOICES).is_some()))
    }

    /// Whether a header of these names makes a layout, or several.
    pub(in crate::data) fn knows_layout_of(&self, names: &[String]) -> bool {
        !matches!(self.layout_of_names(names), Ok(None)) || self.knows_questions_of(names)
    }

    /// Whether a header of these names has a prompt and an answer, which a line of prose is unlikely to have.
    #[cfg(feature = "tables")]
    pub(in crate::data) fn knows_pairs_of(&self, names: &[String]) -> bool {
        matches!(self.layout_of_names(names), Ok(Some(Layout::Exchange { .. })))
            || self.knows_questions_of(names)
    }

    /// Whether a JSON object looks like a record, for a file whose name does not give its format.
    pub(in crate::data) fn resembles(&self, row: &Row) -> bool {
        let names = Vec::from_iter(row.iter().map(|cell| cell.0.clone()));
        let mut known_parts =
            USUAL.into_iter().chain(["conversations", "instruction"]).chain(self.field.as_deref());
        known_parts.any(|part| names.iter().any(|name| is_named(name, part)))
            || (!self.legacy
                && (self.knows_layout_of(&names) || names.iter().any(|name| is_named(name, "chosen"))))
    }

    /// Whether a JSON object over several lines is surely a record, and not some program's settings.
    pub(in crate::data) fn is_surely_a_record(&self, row: &Row) -> bool {
        let cells = Cells::of_row(row.clone(), &self.columns);
        match self.layout(|part| cells.is_filled(part)) {
            Ok(Some(Layout::Messages(part))) => cells.is_list(part),
            Ok(Some(Layout::Exchange { question, .. })) => question != "input" || self.is_given(question),
            Ok(Some(Layout::Text(_))) => self.chosen_part().is_some(),
            _ => false,
        }
    }

    /// The record in `row`, or `None` if it has nothing to train on. `stats` collects the unused keys and the reasons
    /// for skipping.
    pub(in crate::data) fn record(&self, row: Row, stats: &mut RecordStats) -> Result<Option<Record>> {
        let mut cells = Cells::of_row(row, &self.columns);
        for column in self.columns.values().flatten() {
            if !stats.found_columns.contains(column) && cells.names().any(|name| is_named(name, column)) {
                stats.found_columns.insert(column.clone());
            }
        }
        if self.task == Task::Preference {
            return self.preference(cells, stats);
        }
        // The usual copy of Alpaca has each record once more, written out as `text`.
        let repeats_as_text = !self.legacy
            && self.chosen_part().is_none()
            && cells.has_column("instruction")
            && cells.has_column("output");
        let counts = |part: &str| !(repeats_as_text && part == "text");
        let layout = match self.layout(|part| counts(part) && cells.is_filled(part))? {
            // Columns of several layouts that are all empty are as good as an empty text.
            None => self
                .layout(|part| counts(part) && cells.has_column(part))
                .unwrap_or(Some(Layout::Text("text"))),
            known => known,
        };
        if !self.legacy {
            self.refuse_other_tasks(&cells, matches!(layout, Some(Layout::Text(_))))?;
        }
        let layout = layout.ok_or_else(|| unknown_layout(&cells))?;
        // The label of a text is its class.
        let weight_keys = if matches!(layout, Layout::Text(_)) { &WANTED[1..] } else { &WANTED };
        let mut unwanted = match cells.take_unwanted(weight_keys) {
            Err(_) if self.legacy => None,
            outcome => outcome?,
        };
        let mut reader = ChatReader { cells: &mut cells, stats, unwanted: None };
        let record = self.read(layout, &mut reader)?;
        let has_targets = !record.learnt_texts().is_empty();
        unwanted = unwanted.or(reader.unwanted.filter(|_| !has_targets));
        let reason = match unwanted {
            Some(key) => format!("whose `{key}` marks them as unwanted"),
            None if !has_targets => "with no text or no answer".into(),
            None => {
                stats.without_prompt += usize::from(record.lacks_prompt());
                for key in cells.unused() {
                    stats.add_unused(key);
                }
                return Ok(Some(record));
            }
        };
        *stats.skipped.entry(reason).or_default() += 1;
        Ok(None)
    }

    pub(super) fn read(&self, layout: Layout<'_>, reader: &mut ChatReader<'_, '_>) -> Result<Record> {
        let turns = match layout {
            Layout::Text(part) => {
                return match reader.cells.take(part)? {
                    Value::Null => Ok(Record::Text(String::new())),
                    Value::String(text) => Ok(Record::Text(text)),
                    value if self.chosen_part().is_some() => {
                        reader.cells.as_text(part, value).map(Record::Text)
                    }
                    _ => bail!(
                        "its `{}` must be a string in quotes",
                        reader.cells.column(part).unwrap_or(part)
                    ),
                };
            }
            Layout::Messages(part) => {
                let messages = reader.cells.take_list(part)?;
                if reader.cells.is_filled("context") && !self.legacy {
                    bail!(
                        "a list of messages has no place for its `context`; write it into a message, or leave it out with {}",
                        leave_out("context")
                    );
                }
                let mut turns = reader.turns(messages)?;
                // The answer to the last message may stand beside them.
                if turns.last().is_some_and(|last| last.role != ASSISTANT)
                    && let Some(answer) = reader.cells.first_filled(&ANSWERS)
                {
                    turns.push(Turn::new(ASSISTANT, reader.cells.take_text(answer)?));
                }
                turns
            }
            Layout::Exchange { question, answer } => {
                let [asked, answered] =
                    [question, answer].map(|part| reader.cells.take(part).map(turns::as_messages));
                let asked = asked?;
                let answered = answered?;
                if (question, answer) == ("prompt", "completion") && !asked.is_array() && !answered.is_array()
                {
                    return self.pair(asked, answered, reader.cells);
                }
                let mut turns = match asked {
                    Value::Array(messages) => {
                        reader.turns(messages).with_context(|| format!("its `{question}` is a list"))?
                    }
                    text => vec![Turn::new("user", reader.cells.as_text(question, text)?)],
                };
                for turn in &mut turns {
                    turn.is_learnt = false;
                }
                if let Some(last) = turns.last_mut() {
                    add_context(&mut last.content, question, reader.cells)?;
                }
                turns.extend(match answered {
                    Value::Array(messages) => {
                        reader.turns(messages).with_context(|| format!("its `{answer}` is a list"))?
                    }
                    text => vec![Turn::new(ASSISTANT, reader.cells.as_text(answer, text)?)],
                });
                turns
            }
        };
        reader.chat(turns).map(Record::Chat)
    }

    fn pair(&self, prompt: Value, completion: Value, cells: &Cells<'_>) -> Result<Record> {
        if let Some(part) = cells.first_filled(&OF_CHATS).filter(|_| !self.legacy) {
            let columns = ["prompt", "completion"].map(|part| cells.column(part).unwrap_or(part));
            bail!(
                "`prompt` and `completion` are raw text, which has no place for its `{part}`; learn it as a chat with \
                 {}, or leave that out with {}",
                set_columns(["user", ASSISTANT], columns),
                leave_out(part)
            );
        }
        Ok(Record::Pair {
            prompt: cells.as_text("prompt", prompt)?,
            completion: cells.as_text("completion", completion)?,
        })
    }
}

/// Adds any input and context to the text of the part `asked`, each after a blank line. An instruction may be the
/// same in every record, with the question itself beside it.
pub(super) fn add_context(question: &mut String, asked: &str, cells: &mut Cells<'_>) -> Result<()> {
    let itself = cells.first_filled(&["question", "query", "problem"]).filter(|_| asked == "instruction");
    for part in itself.into_iter().chain(ADDITIONS) {
        let addition = cells.take_text(part)?;
        if !question.is_empty() && !addition.is_empty() {
            question.push_str("\n\n");
        }
        question.push_str(&addition);
    }
    Ok(())
}

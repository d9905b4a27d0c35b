//! Reading a preference pair: a prompt, an answer that was chosen, and one that was rejected.

use anyhow::{Context, Result, anyhow};
use serde_json::Value;

use super::cells::Cells;
use super::layout::add_context;
use super::refusals::{UnknownLayout, listed};
use super::turns::{ChatReader, as_messages};
use super::{ASSISTANT, Record, RecordStats, Turn};
use crate::data::parts::{CONVERSATIONS, OF_CHATS, PREFERENCES};
use crate::data::settings::Settings;

fn is_same(a: &Turn, b: &Turn) -> bool {
    (&a.role, &a.content, &a.reasoning, &a.tool_calls) == (&b.role, &b.content, &b.reasoning, &b.tool_calls)
}

/// Two whole texts as the words that they start with alike, and each one's rest.
fn with_shared_start(texts: [String; 2]) -> [Record; 2] {
    let pairs = texts[0].char_indices().zip(texts[1].chars());
    let shared = pairs.take_while(|((_, a), b)| a == b).filter(|((_, a), _)| a.is_whitespace());
    let end = shared.last().map_or(0, |((at, _), _)| at);
    texts.map(|text| Record::Pair { prompt: text[..end].into(), completion: text[end..].into() })
}

/// An answer as a list of messages, if it is one message or several.
fn as_turns(value: Value) -> Value {
    match as_messages(value) {
        message @ Value::Object(_) => Value::Array(vec![message]),
        other => other,
    }
}

impl Settings {
    /// The pair in `cells`, or `None` if one of its answers is empty.
    pub(super) fn preference(&self, mut cells: Cells<'_>, stats: &mut RecordStats) -> Result<Option<Record>> {
        if !PREFERENCES.iter().all(|part| cells.has_column(part)) {
            return Err(anyhow!(UnknownLayout(format!(
                "it has {}, but a preference pair needs `chosen` and `rejected`; name their columns, as in \
                 --set 'data.columns={{\"prompt\":\"asked\",\"chosen\":\"better\",\"rejected\":\"worse\"}}'",
                listed(cells.names())
            ))));
        }
        self.refuse_unreadable(&cells)?;
        let [chosen, rejected] = PREFERENCES.map(|part| cells.take(part).map(as_turns));
        let mut copy = cells.clone();
        let chosen =
            self.side(PREFERENCES[0], chosen?, &mut ChatReader { cells: &mut copy, stats, unwanted: None })?;
        let rejected = self.side(
            PREFERENCES[1],
            rejected?,
            &mut ChatReader { cells: &mut cells, stats, unwanted: None },
        )?;
        let sides = match [chosen, rejected] {
            [Record::Text(chosen), Record::Text(rejected)] => with_shared_start([chosen, rejected]),
            [Record::Chat(mut chosen), Record::Chat(mut rejected)] => {
                // The turns that both start with are the prompt. Each has a last turn of its own, even an equal one.
                let most = chosen.turns.len().min(rejected.turns.len()).saturating_sub(1);
                let both = chosen.turns.iter_mut().zip(&mut rejected.turns).take(most);
                for (a, b) in both.take_while(|(a, b)| is_same(a, b)) {
                    a.is_learnt = false;
                    b.is_learnt = false;
                }
                [chosen, rejected].map(Record::Chat)
            }
            sides @ [Record::Pair { .. }, Record::Pair { .. }] => sides,
            _ => {
                return Err(anyhow!(
                    "one of `chosen` and `rejected` is messages, and the other text; write both alike"
                ));
            }
        };
        if sides.iter().any(|side| side.learnt_texts().is_empty()) {
            *stats.skipped.entry("with an empty `chosen` or `rejected`".into()).or_default() += 1;
            return Ok(None);
        }
        stats.without_prompt += usize::from(sides[0].lacks_prompt());
        for key in cells.unused() {
            stats.add_unused(key);
        }
        Ok(Some(Record::Preference(Box::new(sides))))
    }

    /// The row's prompt with the `answer` of one side, whose part is `name`. With no prompt, a string is a whole text.
    fn side(&self, name: &str, answer: Value, reader: &mut ChatReader<'_, '_>) -> Result<Record> {
        // `messages` may be a copy of `chosen`, so it is the prompt only where nothing else is.
        let is_whole = |turns: &[Turn]| turns.first().is_some_and(|first| first.role != ASSISTANT);
        let question = self.question_part(reader.cells);
        let mut answer_turns = match &answer {
            Value::Array(messages) => {
                reader.turns(messages.clone()).with_context(|| format!("its `{name}`"))?
            }
            text => vec![Turn::new(ASSISTANT, reader.cells.as_text(name, text.clone())?)],
        };
        let history =
            || reader.cells.first_filled(&["messages"]).or(reader.cells.first_filled(&CONVERSATIONS));
        let Some(question) = question.or_else(|| history().filter(|_| !is_whole(&answer_turns))) else {
            if answer.is_array() {
                return reader.chat(answer_turns).map(Record::Chat);
            }
            return reader.cells.as_text(name, answer).map(Record::Text);
        };
        let asked = as_messages(reader.cells.take(question)?);
        let is_raw = question == "prompt" && !asked.is_array() && !answer.is_array();
        if is_raw && reader.cells.first_filled(&OF_CHATS).is_none() {
            let prompt = reader.cells.as_text(question, asked)?;
            return Ok(Record::Pair { prompt, completion: reader.cells.as_text(name, answer)? });
        }
        let mut turns = match asked {
            Value::Array(messages) => reader.turns(messages).with_context(|| format!("its `{question}`"))?,
            _ if is_whole(&answer_turns) => Vec::new(),
            text => vec![Turn::new("user", reader.cells.as_text(question, text)?)],
        };
        if turns.iter().zip(&answer_turns).all(|(a, b)| is_same(a, b)) && is_whole(&answer_turns) {
            turns.clear();
        }
        if let Some(last) = turns.last_mut() {
            add_context(&mut last.content, question, reader.cells)?;
        }
        turns.append(&mut answer_turns);
        reader.chat(turns).map(Record::Chat)
    }
}

//! The errors for rows that can't be trained on. Each gives the option that fixes it.

use std::fmt;

use anyhow::{Result, anyhow, bail};
use serde_json::json;

use super::ASSISTANT;
use super::cells::{Cells, is_named, leave_out};
use crate::data::parts::{ANSWERS, CLASSES, LABELS, PREFERENCES, QUESTIONS, UNREADABLE};
use crate::data::settings::Settings;

/// The error for a row whose keys match no layout. Callers downcast to it.
#[derive(Debug)]
pub(in crate::data) struct UnknownLayout(pub(super) String);

impl fmt::Display for UnknownLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for UnknownLayout {}

/// The option that gives two columns their parts, quoted for a shell.
pub(super) fn set_columns(parts: [&str; 2], columns: [&str; 2]) -> String {
    let [question, answer] = parts;
    let columns = json!({question: format!("{:.80}", columns[0]), answer: format!("{:.80}", columns[1])});
    format!("--set 'data.columns={}'", columns.to_string().replace('\'', r"\u0027"))
}

pub(super) fn listed<'a>(names: impl Iterator<Item = &'a str>) -> String {
    const MOST: usize = 24;
    let names = Vec::from_iter(names.filter(|name| !name.is_empty()));
    let shown = names
        .iter()
        .take(MOST)
        .map(|name| format!("`{}`", format!("{name:.40}").replace(char::is_control, " ")));
    match names.len() {
        0 => "nothing".into(),
        count if count > MOST => format!("{} and {} more", Vec::from_iter(shown).join(", "), count - MOST),
        _ => Vec::from_iter(shown).join(", "),
    }
}

pub(super) fn unknown_layout(cells: &Cells<'_>) -> anyhow::Error {
    if let Some(column) = cells.absent_column() {
        let names = listed(cells.names());
        return anyhow!(UnknownLayout(format!(
            "it has {names}, but not `{column}`, which `data.columns` names"
        )));
    }
    let advice = match cells.likely_pair() {
        Some(pair) => format!(
            "say which column is asked and which is learnt, as in {}. For a chat, write \"user\" and \"assistant\" \
             there, and for whole texts, {{\"text\": COLUMN}}",
            set_columns(["prompt", "completion"], pair)
        ),
        None => {
            "give `text`, `prompt` and `completion`, or `messages`, or name the column of whole texts with \
                 `--set data.columns.text=COLUMN`"
                .into()
        }
    };
    anyhow!(UnknownLayout(format!(
        "it has {}, which is no layout that mila knows; {advice}",
        listed(cells.names())
    )))
}

impl Settings {
    /// Refuses a row that no model could be shown as it is meant.
    pub(super) fn refuse_unreadable(&self, cells: &Cells<'_>) -> Result<()> {
        if cells.is_whole_table() {
            bail!(
                "it is a whole table in one object; save a list of records, as pandas does with `orient=\"records\"`"
            );
        }
        if let Some(part) = cells.first_filled(&UNREADABLE) {
            bail!(
                "mila can't show its `{part}` to a model, so the answer would be learnt without them; write them into \
                 the prompt, or leave them out with {}",
                leave_out(part)
            );
        }
        Ok(())
    }

    /// Refuses a row of which next-token training would learn something other than what was meant. `is_text`
    /// says whether its layout is a plain text.
    pub(super) fn refuse_other_tasks(&self, cells: &Cells<'_>, is_text: bool) -> Result<()> {
        self.refuse_unreadable(cells)?;
        if self.chosen_part().is_some() {
            return Ok(());
        }
        if cells.first_filled(&PREFERENCES).is_some() {
            let advice =
                match QUESTIONS.into_iter().find_map(|part| cells.column(part).filter(|_| cells.has(part))) {
                    Some(question) => set_columns(["user", ASSISTANT], [question, "chosen"]),
                    None => "`--set data.columns.messages=chosen`".into(),
                };
            bail!(
                "it has `chosen` and `rejected`, so it looks like preference data, but this run learns one answer for \
                 each prompt; to learn from both, add `--set train.objective=dpo`, or to learn the chosen ones, {advice}"
            );
        }
        // A corpus may have a `category` among much else.
        let has_little_else = cells.unused().filter(|name| !is_named(name, "id")).count() == 2;
        let label = cells.first_filled(&LABELS).or(cells.first_filled(&ANSWERS));
        let label = label.or(cells.first_filled(&CLASSES).filter(|_| has_little_else));
        if let Some(label) = label.filter(|_| is_text) {
            bail!(
                "it has `text` and `{label}`, so it looks like a labelled table; to learn the labels, add {}, or to \
                 learn the texts alone, `--set data.field=text`",
                set_columns(["prompt", "completion"], ["text", label])
            );
        }
        Ok(())
    }
}

//! Data that a trained model is run on. It is listed once, as a pipe can't be read twice, and read as often as needed.

use anyhow::{Context, Result, bail, ensure};
use serde_json::value::RawValue;

use super::chat::ChatRenderer;
use super::encode_worker::{EncodeRules, EncodeWorker, Work};
use super::input::{Input, Kind};
use super::listing::{Listing, Purpose};
use super::questions::{Fields, MultipleChoice, Origin, Question};
use super::reading::Plan;
use super::record::{Choice, Record, RecordStats, is_named};
use super::scan::unused_keys_note;
use super::settings::{Settings, Task};
use super::shards::Shards;
use super::table::{LineRows, Row, Rows};
use super::tokenizer_choice::TokenizerChoice;
use super::{Corpus, DataConfig, FlaggedTokens, Tokens};
use crate::io::progress::Progress;
use crate::tokenizer::files::TextFiles;

pub(crate) struct Dataset {
    settings: Settings,
    inputs: Vec<Input>,
    prepared: Vec<Shards>,
    /// The model's.
    text: TextFiles,
}

/// The cells of `row` by name, with its `numbers` as they were written. Of several cells with one name, the later ones
/// get their column's number.
fn fields(row: &Row, numbers: &[usize]) -> Result<Fields> {
    let mut fields = Fields::new();
    for (column, (name, value)) in row.iter().enumerate() {
        let name = if fields.contains_key(name) { format!("{name}.{column}") } else { name.clone() };
        let number = value.as_str().filter(|_| numbers.contains(&column));
        fields.insert(name, RawValue::from_string(number.map_or_else(|| value.to_string(), String::from))?);
    }
    Ok(fields)
}

impl Dataset {
    /// Lists `data.train` for the model whose tokenizer is in `text`. With no `task`, its first record says what it is for.
    ///
    /// If the columns are `inherited` from the model's run and that record has none of them, they do not apply.
    pub fn open(
        data: &DataConfig,
        inherited: bool,
        text: &TextFiles,
        task: Option<Task>,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Self> {
        let mut settings = Settings::of(data, 0)?.for_task(task.unwrap_or_default());
        let note = &mut |text: &str| observe(Progress::Note(text));
        let Listing { mut inputs, held_out, prepared } =
            Listing::of(&data.train, Purpose::Evaluation, &settings, note)?;
        inputs.extend(held_out);
        let first_row = |input: &Input| {
            let Kind::Records(format) = input.kind else { return None };
            Some(format.open(&input.file, &settings).ok()?.next_row().ok()??.0)
        };
        if let Some(row) = inputs.iter().find_map(first_row) {
            let mut named = settings.columns.values().flatten().peekable();
            let is_there = |column: &String| row.iter().any(|cell| is_named(&cell.0, column));
            if inherited && named.peek().is_some() && !named.any(is_there) {
                settings.columns.clear();
            }
            settings.task = task.unwrap_or_else(|| settings.task_of(row));
        } else if task.is_none() && prepared.iter().any(|shards| shards.summary.holds_pairs) {
            settings.task = Task::Preference;
        }
        Ok(Self { settings, inputs, prepared, text: text.clone() })
    }

    pub fn task(&self) -> Task {
        self.settings.task
    }

    /// All of it, as training would tokenize it.
    pub fn into_tokens(self, observe: &mut dyn FnMut(Progress<'_>)) -> Result<Tokens> {
        let plan = Plan::new([self.inputs, Vec::new()], &self.settings, 0.0);
        plan.expect_task(&self.prepared)?;
        let choice = TokenizerChoice::Given(&self.text).resolve(&plan, &self.prepared)?;
        Corpus::read_all(plan, choice, observe)
    }

    /// Calls `visit` with each row of `input`, and a worker to tokenize it. A text file has a row for each line.
    fn for_each_row(
        &self,
        input: &Input,
        visit: &mut dyn FnMut(Row, Origin, &mut RowEncoder<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut text = self.text.clone();
        text.end_records(false);
        let tokenizer =
            text.tokenizer.clone().context("the model has no tokenizer, so it can't read text")?;
        // Only a chat needs the template, so a fault in it waits for one.
        let (chats, fault) = match text.end_turns().and_then(|()| ChatRenderer::new(&text)) {
            Ok(chats) => (Some(chats), None),
            Err(fault) => (None, Some(format!("{fault:#}"))),
        };
        let record_end = self.text.declared_end().or(text.declared_end());
        let rules = EncodeRules {
            tokenizer: &tokenizer,
            bos_ids: tokenizer.bos_ids(),
            file_end: None,
            record_end,
            chats,
        };
        let mut encoder = RowEncoder { worker: EncodeWorker::new(&rules), rules: &rules, fault };

        let name = input.name.display();
        let failed = || format!("can't read {name}");
        let mut rows: Box<dyn Rows> = match input.kind {
            Kind::Records(format) => format.open(&input.file, &self.settings).with_context(failed)?,
            Kind::Text if self.task() == Task::Prompt => {
                Box::new(LineRows::new(self.settings.open_text(&input.file)?))
            }
            _ => bail!("{name} has no records, and so nothing to ask; give a table, as CSV, JSON or Parquet"),
        };
        while let Some((row, place)) = rows.next_row().with_context(failed)? {
            let origin =
                Origin { place: format!("{name}: {place}"), fields: fields(&row, rows.numbers_as_text())? };
            visit(row, origin, &mut encoder)?;
        }
        Ok(())
    }

    /// Calls `visit` with each record's prompt and its answer. Of a preference pair, that is the chosen one. It
    /// returns the notes on the records and the keys that it passed over.
    pub fn for_each_question(&self, visit: &mut dyn FnMut(Question) -> Result<()>) -> Result<Vec<String>> {
        let mut stats = RecordStats::default();
        let tokenizer =
            self.text.tokenizer.as_ref().context("the model has no tokenizer, so it writes no text")?;
        if !self.prepared.is_empty() {
            let plan = Plan::new([Vec::new(), Vec::new()], &self.settings, 0.0);
            TokenizerChoice::Given(&self.text).resolve(&plan, &self.prepared)?;
        }
        for input in &self.inputs {
            if let Some(tokens) = input.tokens().filter(|tokens| tokens.holds_examples()) {
                let tokens =
                    if self.task() == Task::Preference { tokens.chosen_sides()? } else { tokens.clone() };
                tokens.for_each_question(&input.name.display().to_string(), tokenizer, visit)?;
                continue;
            }
            self.for_each_row(input, &mut |row, origin, encoder| {
                let place = origin.place.clone();
                let question = || -> Result<_> {
                    let Some(record) = self.settings.record(row, &mut stats)? else {
                        return Ok(None);
                    };
                    let FlaggedTokens { ids, flags } = encoder.whole(record)?;
                    Question::of(origin, &ids, &flags, tokenizer).map(Some)
                };
                question().context(place)?.map_or(Ok(()), &mut *visit)
            })?;
        }
        let skipped = stats.skipped.iter().map(|(reason, count)| format!("skipped {count} records {reason}"));
        Ok(skipped.chain(unused_keys_note(&Vec::from_iter(stats.unused.iter().cloned()))).collect())
    }

    /// Calls `visit` with the prompt of each row, and whether that is a chat.
    pub fn for_each_prompt(&self, visit: &mut dyn FnMut(Question, bool) -> Result<()>) -> Result<()> {
        // A line is a `prompt`, whatever columns the model's run had.
        let mut lines = self.settings.clone();
        lines.columns.retain(|_, column| column.as_deref() == Some("prompt"));
        lines.field = None;
        for input in &self.inputs {
            let settings = if input.is_records() { &self.settings } else { &lines };
            self.for_each_row(input, &mut |row, origin, encoder| {
                let record = settings.prompt(row).with_context(|| origin.place.clone())?;
                let (prompt, end_tokens) = encoder.prompt(&record).with_context(|| origin.place.clone())?;
                visit(
                    Question { origin, prompt, end_tokens, expected: None },
                    matches!(record, Record::Chat(_)),
                )
            })?;
        }
        Ok(())
    }

    pub fn for_each_choice(&self, visit: &mut dyn FnMut(MultipleChoice) -> Result<()>) -> Result<()> {
        for input in &self.inputs {
            self.for_each_row(input, &mut |row, origin, encoder| {
                let place = origin.place.clone();
                let question = || encoder.multiple_choice(self.settings.choice(row)?, origin);
                visit(question().context(place)?)
            })?;
        }
        Ok(())
    }
}

/// Tokenizes one record at a time.
struct RowEncoder<'a> {
    worker: EncodeWorker<'a>,
    rules: &'a EncodeRules<'a>,
    /// Why the rules have no chat template.
    fault: Option<String>,
}

impl RowEncoder<'_> {
    fn chats(&self) -> Result<&ChatRenderer> {
        self.rules.chats.as_ref().with_context(|| self.fault.clone().unwrap_or_default())
    }

    /// A record as training sees it; of a preference pair, the chosen side.
    fn whole(&mut self, record: Record) -> Result<FlaggedTokens> {
        let record = match record {
            Record::Preference(sides) => <(Record, Record)>::from(*sides).0,
            other => other,
        };
        if let Record::Chat(_) = record {
            self.chats()?;
        }
        let mut tokens = FlaggedTokens::default();
        self.worker.append(Work::Record(record), &mut tokens)?;
        Ok(tokens)
    }

    /// The ids of a prompt, and the tokens that end a reply to it.
    fn prompt(&mut self, record: &Record) -> Result<(Vec<u32>, Vec<u32>)> {
        if let Record::Chat(chat) = record {
            let chats = self.chats()?;
            let tokenizer = self.rules.tokenizer;
            return Ok((tokenizer.encode_rendered(&chats.render_prompt(chat)?)?, chats.reply_ends()));
        }
        let mut tokens = FlaggedTokens::default();
        self.worker.start_record(&record.texts().concat(), &mut tokens)?;
        Ok((tokens.ids, Vec::new()))
    }

    /// Tokenizes as lm-evaluation-harness does. The prompt's trailing whitespace belongs to the choices, whose tokens are
    /// those of the joined text that follow the prompt's own.
    fn multiple_choice(&mut self, question: Choice, origin: Origin) -> Result<MultipleChoice> {
        let (text, is_rendered) = match &question.prompt {
            Record::Chat(chat) => (self.chats()?.render_prompt(chat)?, true),
            other => (other.texts().concat(), false),
        };
        let mut encode = |text: &str| -> Result<Vec<u32>> {
            if is_rendered {
                return self.rules.tokenizer.encode_rendered(text);
            }
            Ok(self.prompt(&Record::Text(text.into()))?.0)
        };
        let stem = text.trim_end();
        let is_word = |choice: &String| choice.starts_with(char::is_alphanumeric);
        let runs_together =
            !is_rendered && !text.is_empty() && stem == text && question.choices.iter().all(is_word);
        let mut prompt = encode(stem)?;
        let mut choices = Vec::new();
        for choice in question.choices {
            let ids = encode(&format!("{text}{choice}"))?.get(prompt.len()..).unwrap_or_default().to_vec();
            choices.push((choice, ids));
        }
        for (choice, ids) in choices.iter_mut().filter(|(_, ids)| ids.is_empty()) {
            // It has merged into the prompt's last token.
            *ids = self.rules.tokenizer.encode(&format!("{}{choice}", &text[stem.len()..]))?;
            ensure!(!ids.is_empty(), "its choice {choice:?} has no tokens");
        }
        if prompt.is_empty() {
            prompt.push(self.rules.record_end.context("its prompt is empty")?);
        }
        Ok(MultipleChoice { origin, prompt, choices, answer: question.answer, runs_together })
    }
}

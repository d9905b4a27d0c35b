//! Running a whole table of prompts through the batch.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::ser::{Error, SerializeMap};

use super::in_order::{InOrder, Meter};
use super::{Bounds, Completion, EngineOptions, Sampling};
use crate::data::{DataConfig, Fields, Task};
use crate::io::progress::Progress;
use crate::model::LanguageModel;
use crate::tokenizer::ChatTemplate;

/// The keys of a completion in JSON.
const RESULT_KEYS: [&str; 5] = ["text", "ids", "logprobs", "alternatives", "finish"];
/// What goes before such a key if a record has it too.
const PREFIX: &str = "generated_";

/// How [`LanguageModel::generate_table`] runs.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TableOptions {
    /// How each prompt is continued.
    pub sampling: Sampling,
    /// Whether each record samples with a seed of its own, which follows from `sampling.seed` and its number. Otherwise a
    /// prompt gets the tokens that it would get alone.
    pub seed_each: bool,
    /// The sizes of the engine. The default runs up to 64 prompts at once.
    pub engine: Option<EngineOptions>,
}

/// A record with what the model wrote for it. It serializes as the record's own fields, and then those of the completion.
/// If any record of the table has a key such as `text` itself, the completion's becomes `generated_text`.
#[derive(Debug)]
pub struct Answered<'a> {
    /// What the model wrote.
    pub completion: Completion,
    fields: Fields,
    /// The name of each of [`RESULT_KEYS`].
    names: &'a [String],
    is_brief: bool,
}

impl Answered<'_> {
    /// Leaves the token ids and their log-probabilities out of its JSON.
    pub fn brief(self) -> Self {
        Self { is_brief: true, ..self }
    }
}

impl Serialize for Answered<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Completion { text, ids, logprobs, alternatives, finish, .. } = &self.completion;
        let [of_text, of_ids, of_logprobs, of_alternatives, of_finish] = self.names else {
            return Err(S::Error::custom("the result's keys are not named"));
        };
        let mut map = serializer.serialize_map(None)?;
        for (name, value) in &self.fields {
            map.serialize_entry(name, value)?;
        }
        map.serialize_entry(of_text, text)?;
        if !self.is_brief {
            map.serialize_entry(of_ids, ids)?;
            map.serialize_entry(of_logprobs, logprobs)?;
        }
        if !alternatives.is_empty() {
            map.serialize_entry(of_alternatives, alternatives)?;
        }
        map.serialize_entry(of_finish, finish)?;
        map.end()
    }
}

impl LanguageModel {
    pub(crate) fn generate_table_observed(
        &mut self,
        data: &DataConfig,
        options: &TableOptions,
        on_answer: &mut dyn FnMut(Answered<'_>) -> Result<()>,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<()> {
        let table = self.open_data(data, Some(Task::Prompt), observe)?;
        let bounds = Bounds::of(self);
        options.sampling.check(bounds)?;
        // A first pass finds any fault before the long work.
        let mut total = 0;
        let mut has_raw_text = false;
        let mut taken = HashSet::new();
        table.for_each_prompt(&mut |question, is_chat| {
            total += 1;
            has_raw_text |= !is_chat;
            let could_clash = |name: &String| RESULT_KEYS.contains(&name.trim_start_matches(PREFIX));
            taken.extend(question.origin.fields.into_keys().filter(could_clash));
            bounds.check(&question.prompt, &options.sampling).context(question.origin.place)
        })?;
        ensure!(total > 0, "there is no prompt to continue");
        if has_raw_text && ChatTemplate::exists(&self.text) && !data.columns.contains_key("completion") {
            observe(Progress::Note(
                "the prompts are continued as raw text; to ask them in a chat, add `--set data.columns.user=prompt`",
            ));
        }
        let names = RESULT_KEYS.map(|key| {
            let mut name = key.to_owned();
            while taken.contains(&name) {
                name.insert_str(0, PREFIX);
            }
            name
        });
        if names[0] != RESULT_KEYS[0] {
            observe(Progress::Note(&format!(
                "the records have a `text` of their own, so the model's is `{}`",
                names[0]
            )));
        }

        let mut emit =
            |fields, completion| on_answer(Answered { completion, fields, names: &names, is_brief: false });
        let mut engine = options.engine.clone().unwrap_or(EngineOptions::for_prompts(total));
        engine.batch = engine.batch.min(total);
        let mut batch =
            InOrder::new(self, &engine, &mut emit, Meter { task: "answering prompts", total, observe })?;
        let mut number = 0;
        table.for_each_prompt(&mut |question, _| {
            let mut sampling = if options.seed_each {
                options.sampling.with_seed_of(number)
            } else {
                options.sampling.clone()
            };
            sampling.end_with_turn(&question.end_tokens);
            number += 1;
            batch.push(question.origin.fields, &question.prompt, &sampling)
        })?;
        batch.finish()
    }
}

//! `mila generate`

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{ArgMatches, Args, FromArgMatches};
use mila_core::Device;
use serde::Serialize;

use super::Weights;
use super::output::{Output, note, print};
use super::progress::Progress;
use super::reading::Reading;
use super::sampling::{Cache, ConstraintFlags, SamplingFlags, Speculation};
use crate::infer::table::{Answered, TableOptions};
use crate::infer::{Completion, Engine, EngineOptions, Finish, Generation, Sampling};

#[derive(Args)]
pub(super) struct Generate {
    /// A run or checkpoint folder, a Hugging Face or PEFT folder, a GGUF file or a hub name
    model: PathBuf,
    #[command(flatten)]
    prompts: Prompts,
    #[command(flatten)]
    reading: Reading,
    #[command(flatten)]
    weights: Weights,
    #[command(flatten)]
    cache: Cache,
    #[command(flatten)]
    sampling: SamplingFlags,
    /// Emit the model's end tokens and carry on
    #[arg(long)]
    ignore_eos: bool,
    /// With --json, also give this many of the most likely tokens at each step
    #[arg(long, value_name = "N", default_value_t = 0)]
    alternatives: usize,
    #[command(flatten)]
    constraint: ConstraintFlags,
    #[command(flatten)]
    speculation: Speculation,
}

#[derive(Args)]
#[group(required = true, multiple = true)]
struct PromptFlags {
    /// Text to continue; several prompts run as one batch
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// Token ids to continue, as in 1,2,3
    #[arg(long, value_name = "IDS")]
    prompt_ids: Vec<String>,
    /// A table of prompts, or a text file with one a line; it prints each record with its result, as JSON Lines
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "prompt_ids"])]
    prompts: Vec<PathBuf>,
}

enum Prompt {
    Text(String),
    Ids(String),
}

struct Prompts {
    /// Those of both flags, in the order in which they were typed.
    typed: Vec<Prompt>,
    files: Vec<PathBuf>,
}

impl FromArgMatches for Prompts {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let PromptFlags { prompt, prompt_ids, prompts } = PromptFlags::from_arg_matches(matches)?;
        let places = |flag| matches.indices_of(flag).into_iter().flatten();
        let texts = places("prompt").zip(prompt.into_iter().map(Prompt::Text));
        let mut all: Vec<_> =
            texts.chain(places("prompt_ids").zip(prompt_ids.into_iter().map(Prompt::Ids))).collect();
        all.sort_by_key(|prompt| prompt.0);
        Ok(Self { typed: all.into_iter().map(|prompt| prompt.1).collect(), files: prompts })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

impl Args for Prompts {
    fn augment_args(command: clap::Command) -> clap::Command {
        PromptFlags::augment_args(command)
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        PromptFlags::augment_args_for_update(command)
    }
}

fn parse_ids(list: &str) -> Result<Vec<u32>> {
    let parse = |id: &str| {
        id.trim()
            .parse()
            .ok()
            .with_context(|| format!("`{id}` is not a token id; write `--prompt-ids 1,2,3`"))
    };
    list.split(',').map(parse).collect()
}

#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    completion: &'a Completion,
    prefill_s: f64,
    decode_s: f64,
    guessed: usize,
    accepted: usize,
}

impl Generate {
    pub fn run(self, device: &Device, output: Output) -> Result<()> {
        let Self { ignore_eos, alternatives, .. } = self;
        self.reading.check("generate")?;
        ensure!(
            self.reading.is_unset() || !self.prompts.files.is_empty(),
            "`--set` and `--field` say how `--prompts` is read; leave them out"
        );
        let seed_each = !self.sampling.has_seed();
        let mut model = self.speculation.open(&self.model, &self.weights, device)?;
        let constraint = self.constraint.compile(&model)?;
        let sampling =
            Sampling { ignore_eos, alternatives, constraint, ..self.sampling.resolve(Sampling::default()) };
        let engine = |count| EngineOptions {
            cache: self.cache.cache,
            draft_tokens: self.speculation.draft_tokens,
            ..EngineOptions::for_prompts(count)
        };
        if !self.prompts.files.is_empty() {
            let data = self.reading.config(&model, self.prompts.files)?;
            let options = TableOptions { sampling, seed_each, engine: Some(engine(usize::MAX)) };
            let print = |answered: Answered<'_>| {
                Output { json: true }
                    .result(&if output.json { answered } else { answered.brief() }, String::new)
            };
            let mut progress = Progress::default();
            return model.generate_table(&data, &options, print, move |event| progress.observe(event));
        }
        let encode = |prompt: &Prompt| match prompt {
            Prompt::Text(text) => model.encode(text),
            Prompt::Ids(list) => parse_ids(list),
        };
        let prompts = self.prompts.typed.iter().map(encode).collect::<Result<Vec<_>>>()?;
        let tokenizer = model.tokenizer().cloned();
        let mut shown: Vec<String> = (self.prompts.typed.iter().zip(&prompts))
            .map(|(prompt, ids)| match (prompt, &tokenizer) {
                (Prompt::Ids(_), Some(tokenizer)) => tokenizer.decode(ids),
                (Prompt::Text(typed) | Prompt::Ids(typed), _) => typed.clone(),
            })
            .collect();

        // The first prompt streams; the others of a batch follow it whole.
        let streams = !output.json && tokenizer.is_some();
        let generation = Engine::new(&mut model, &engine(prompts.len()))?.generate_with(
            &prompts,
            &sampling,
            seed_each,
            |index, text| {
                if streams && index == 0 { print(&(std::mem::take(&mut shown[0]) + text)) } else { Ok(()) }
            },
            || Ok(()),
        )?;
        let Generation { prefill_s, decode_s, guessed, accepted, .. } = generation;
        for (index, completion) in generation.completions.iter().enumerate() {
            output.result(&Line { completion, prefill_s, decode_s, guessed, accepted }, || {
                let new = match (streams, index) {
                    (true, 0) => String::new(),
                    (true, _) => completion.text.clone(),
                    (false, _) => completion.ids.iter().map(|id| format!(",{id}")).collect(),
                };
                format!("{}{}{new}", if index > 0 { "\n" } else { "" }, shown[index])
            })?;
            if completion.finish == Finish::Length && sampling.constraint.is_some() {
                note("the text was cut at `--max-tokens`, so it may not fit its constraint");
            }
            if completion.finish == Finish::Context {
                note(&format!(
                    "stopped at the end of the model's context of {} tokens; `--slide` carries on",
                    model.model().config().context
                ));
            }
        }
        Ok(())
    }
}

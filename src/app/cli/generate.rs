//! `mila generate`

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{ArgMatches, Args, FromArgMatches};
use mila_core::Device;
use serde::Serialize;

use super::Weights;
use super::output::{Output, note, print};
use super::sampling::{Cache, SamplingFlags, Speculation};
use crate::infer::{Completion, Engine, EngineOptions, Finish, Generation, Sampling};

#[derive(Args)]
pub(super) struct Generate {
    /// A run or checkpoint folder, a Hugging Face or PEFT folder, a GGUF file or a hub name
    model: PathBuf,
    #[command(flatten)]
    prompts: Prompts,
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
}

enum Prompt {
    Text(String),
    Ids(String),
}

/// The prompts of both flags, in the order in which they were typed.
struct Prompts(Vec<Prompt>);

impl FromArgMatches for Prompts {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let PromptFlags { prompt, prompt_ids } = PromptFlags::from_arg_matches(matches)?;
        let places = |flag| matches.indices_of(flag).into_iter().flatten();
        let texts = places("prompt").zip(prompt.into_iter().map(Prompt::Text));
        let mut all: Vec<_> =
            texts.chain(places("prompt_ids").zip(prompt_ids.into_iter().map(Prompt::Ids))).collect();
        all.sort_by_key(|prompt| prompt.0);
        Ok(Self(all.into_iter().map(|prompt| prompt.1).collect()))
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
        let sampling = Sampling { ignore_eos, alternatives, ..self.sampling.resolve(Sampling::default()) };
        let mut model = self.speculation.open(&self.model, &self.weights, device)?;
        let encode = |prompt: &Prompt| match prompt {
            Prompt::Text(text) => model.encode(text),
            Prompt::Ids(list) => parse_ids(list),
        };
        let prompts = self.prompts.0.iter().map(encode).collect::<Result<Vec<_>>>()?;
        let tokenizer = model.tokenizer().cloned();
        let mut shown: Vec<String> = (self.prompts.0.iter().zip(&prompts))
            .map(|(prompt, ids)| match (prompt, &tokenizer) {
                (Prompt::Ids(_), Some(tokenizer)) => tokenizer.decode(ids),
                (Prompt::Text(typed) | Prompt::Ids(typed), _) => typed.clone(),
            })
            .collect();

        // The first prompt streams; the others of a batch follow it whole.
        let streams = !output.json && tokenizer.is_some();
        let options = EngineOptions {
            cache: self.cache.cache,
            draft_tokens: self.speculation.draft_tokens,
            ..EngineOptions::for_prompts(prompts.len())
        };
        let generation =
            Engine::new(&mut model, &options)?.generate(&prompts, &sampling, |index, text| {
                if streams && index == 0 { print(&(std::mem::take(&mut shown[0]) + text)) } else { Ok(()) }
            })?;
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

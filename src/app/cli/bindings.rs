//! What the Python package shares with the command, so that both give the same results. It may change freely.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;

pub use super::export::better_checkpoint;
pub use super::output::safe;
use super::reading::Reading;
use crate::app::config::Config;
use crate::data::DataConfig;
use crate::infer::{Bounds, Engine, EngineOptions, Generation, Sampling, Update};
use crate::model::LanguageModel;
use crate::tokenizer::ChatTemplate;

/// Runs the command in `arguments`, the first of which is the program's name, and gives its status.
pub fn command(arguments: Vec<OsString>) -> u8 {
    super::status_of(arguments)
}

/// Checks a number of threads, and gives it to the tokenizers if they have none yet.
pub fn start_tokenizer_threads(threads: Option<usize>) -> Result<()> {
    crate::device::start_tokenizer_threads(threads)
}

/// Like [`Config::load`], for JSON text whose paths count from the current folder.
pub fn load_config(text: &str, changes: &[&str]) -> Result<Config> {
    Config::resolve(text, Some(Path::new("")), changes)
}

/// How `command` reads data for `model`, with these `--field` and `--set`. It has no sources yet.
pub fn data_config(
    model: &LanguageModel,
    command: &str,
    field: Option<String>,
    set: Vec<String>,
) -> Result<DataConfig> {
    let reading = Reading { field, set };
    reading.check(command)?;
    reading.config(model, Vec::new())
}

/// A seed that differs at every call.
pub fn new_seed() -> u64 {
    crate::infer::new_seed()
}

/// Makes `sampling` also end where the model's chat template ends a turn.
pub fn end_with_turn(model: &LanguageModel, sampling: &mut Sampling) -> Result<()> {
    sampling.end_with_turn(&model.reply_ends(&ChatTemplate::of(&model.text)?));
    Ok(())
}

/// Refuses a prompt that is empty, is longer than the context, or has an id that the model lacks.
pub fn check_prompt(model: &LanguageModel, prompt: &[u32]) -> Result<()> {
    Bounds::of(model).check(prompt, &Sampling::default())
}

/// The options with which `mila generate` runs `count` prompts.
pub fn engine_options(count: usize) -> EngineOptions {
    EngineOptions::for_prompts(count)
}

/// Like [`LanguageModel::generate`], on an idle `engine`. An error from `after_step` ends the call.
pub fn generate(
    engine: &mut Engine,
    prompts: &[Vec<u32>],
    sampling: &Sampling,
    seed_each: bool,
    after_step: impl FnMut() -> Result<()>,
) -> Result<Generation> {
    engine.generate_with(prompts, sampling, seed_each, |_, _| Ok(()), after_step)
}

/// An update's text, or an error if its constraint can't be followed.
pub fn checked_text(update: Update<'_>) -> Result<&str> {
    update.checked_text()
}

/// The type that `--cache` names.
pub fn cache_type(name: &str) -> Result<mila_core::DType> {
    super::sampling::cache_type(name)
}

//! From a config to a trainer that is ready to step. Bad input is refused before any folder is made.

use anyhow::{Context, Result, bail, ensure};
use mila_core::Device;
use mila_nn::{Component, InitSpec, Model, ModelConfig, ModuleExt, Optimizer, Residency};
use serde_json::Value;

use super::checkpoint::{self, Progress};
use super::run_folder::RunFolder;
use super::trainer::Trainer;
use super::{Event, TrainOptions};
use crate::data::{Corpus, TokenizerChoice, Windows};
use crate::eval::expect_within;
use crate::inspect::show_bytes;
use crate::store::folder;
use crate::{Config, Footprint, LanguageModel};

pub(super) fn prepare(
    config: &Config,
    options: &TrainOptions,
    device: &Device,
    observe: &mut dyn FnMut(Event<'_>),
) -> Result<Trainer> {
    config.train.check()?;
    config.train.build(device)?;
    let existing = RunFolder::existing(options)?;
    let latest = existing
        .as_ref()
        .map(|run| folder::checkpoints(&run.path))
        .transpose()?
        .and_then(|mut all| all.pop());
    let masters = |model: ModelConfig, _| match &options.init {
        Some(init) => Model::declare(config.tuned(model, init)?, device),
        None => Model::declare(model, device),
    };
    let open = |source| {
        let folder = LanguageModel::locate(source, |download| observe(Event::Download(download)))?;
        LanguageModel::load(folder, Residency::OnDisk, device, masters)
    };
    let given = latest.as_ref().or(options.init.as_ref()).map(open).transpose()?;
    ensure!(
        given.is_some() || config.model.lora.is_none(),
        "`model.lora` adapts a trained model; name one with `--init`"
    );
    let note = &mut |text: &str| observe(Event::Note(text));
    given.iter().flat_map(|given| &given.training_notes).for_each(|text| note(text));

    let choice = given.as_ref().map_or(TokenizerChoice::Make(&config.tokenizer), |given| {
        TokenizerChoice::Given(given.tokenizer().cloned())
    });
    let corpus = Corpus::load(&config.data, choice, note)?;
    let windows = Windows::new(corpus.train.len(), config.train.sequence, config.train.seed)?;
    if corpus.validation.len() == 1 {
        note("the validation split is a single token, so there will be no validation loss");
    }

    let mut config = config.clone();
    config.model = match &given {
        Some(given) if options.init.is_some() => given.model.config().clone(),
        _ => config.sized_model(vocabulary(&config, &corpus)?),
    };
    let mut progress = Progress { step: 0, elapsed_s: 0.0, data_sha256: corpus.train.fingerprint() };
    let saved = latest.as_ref().map(|latest| checkpoint::read(latest, device)).transpose()?;
    if let (Some((earlier, _)), Some(LanguageModel { run: Some(before), .. })) = (&saved, &given) {
        expect_same_run(before, &config)?;
        ensure!(
            earlier.data_sha256 == progress.data_sha256,
            "the training data has changed since the checkpoint; restore it, or start a new run with `--init`"
        );
        ensure!(
            earlier.step <= config.train.steps,
            "the run is already at step {}; raise `train.steps` to carry it on",
            earlier.step
        );
        progress = earlier.clone();
    }

    let mut model = match given {
        Some(given) => given,
        None => LanguageModel::new(Model::declare(config.model.clone(), device)?, corpus.tokenizer.clone()),
    };
    [&corpus.train, &corpus.validation]
        .into_iter()
        .try_for_each(|tokens| expect_within(tokens, config.model.vocab))?;
    config.train.freeze(&model.model)?;
    expect_to_fit(&Footprint::of(&model.model, &config.train)?, device)?;
    model.model.init_weights(&InitSpec::new(config.train.seed))?;
    model.model.prefetch_weights()?;
    model.run = Some(config.clone());
    let mut optimizer = Optimizer::new(&config.train.optimizer, &model.model)
        .context("`train.optimizer`")?
        .with_clip(config.train.clip)?;
    if let Some((_, state)) = &saved {
        optimizer.load_state_dict(state).context("can't restore the optimizer from the checkpoint")?;
    }

    let mut run = existing.map_or_else(|| RunFolder::create(options), Ok)?;
    run.rewind_log(progress.step)?;
    folder::describe(&run.path, &config, &model.text)?;
    Trainer::new(config, model, optimizer, (corpus, windows), run, (progress, saved.is_some()))
}

/// The ids that the model must cover.
fn vocabulary(config: &Config, corpus: &Corpus) -> Result<usize> {
    let (declared, needed) = (config.model.vocab, corpus.vocab());
    ensure!(
        declared == 0 || declared >= needed,
        "`model.vocab` is {declared}, but the data needs {needed} ids (up to id {}); raise it, or set it to 0 to follow the data",
        needed - 1
    );
    Ok(needed)
}

/// Refuses to resume with a config that would have trained the steps so far differently.
fn expect_same_run(before: &Config, now: &Config) -> Result<()> {
    fn difference(path: &str, before: &Value, now: &Value) -> Option<String> {
        const FREE: [&str; 7] = [
            "steps",
            "eval_every",
            "eval_tokens",
            "checkpoint_every",
            "keep_checkpoints",
            "precision",
            "recompute",
        ];
        match (before, now) {
            _ if path.strip_prefix("train.").is_some_and(|key| FREE.contains(&key)) => None,
            (Value::Object(old), Value::Object(new)) => old
                .keys()
                .chain(new.keys())
                .find_map(|key| difference(&format!("{path}.{key}"), &before[key], &now[key])),
            _ => (before != now).then(|| format!("`{path}` was {before} and is now {now}")),
        }
    }
    let (before, now) = (serde_json::to_value(before)?, serde_json::to_value(now)?);
    let kind = difference("tokenizer.type", &before["tokenizer"]["type"], &now["tokenizer"]["type"]);
    let size = difference("tokenizer.vocab", &before["tokenizer"]["vocab"], &now["tokenizer"]["vocab"]);
    match ["model", "train"]
        .iter()
        .find_map(|section| difference(section, &before[section], &now[section]))
        .or(kind)
        .or(size)
    {
        Some(change) => bail!("can't resume: {change}; change it back, or start a new run with `--init`"),
        None => Ok(()),
    }
}

/// The host would grant the memory and kill the process later, so the estimate is checked first.
pub(crate) fn expect_to_fit(footprint: &Footprint, device: &Device) -> Result<()> {
    let Some(free) = device.backend().free_memory() else { return Ok(()) };
    ensure!(
        footprint.train_bytes <= free,
        "training needs about {} of memory ({} of it for activations), and {} is free on {device}; lower `train.batch` and raise \
         `train.accumulate`, set `train.recompute`, shorten `train.sequence`, or shrink the model",
        show_bytes(footprint.train_bytes),
        show_bytes(footprint.workspace_bytes),
        show_bytes(free)
    );
    Ok(())
}

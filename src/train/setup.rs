//! From a config to a trainer that is ready to step. Bad input is refused before any folder is made.

use anyhow::{Context, Result, ensure};
use mila_core::Device;
use mila_nn::{Component, InitSpec, Model, ModelConfig, ModuleExt, Optimizer, Residency};

use super::checkpoint::{self, Progress};
use super::run_folder::RunFolder;
use super::trainer::Trainer;
use super::{Event, TrainOptions, expect_to_fit, resume};
use crate::data::{Corpus, Order, TokenizerChoice};
use crate::eval::expect_within;
use crate::store::folder;
use crate::{Config, Footprint, LanguageModel, Ranks, TrainConfig};

pub(super) fn prepare(
    config: &Config,
    options: &TrainOptions,
    device: &Device,
    observe: &mut dyn FnMut(Event<'_>),
) -> Result<Trainer> {
    config.check()?;
    config.train.build(device)?;
    let (ranks, share) = (&options.ranks, own_share(&config.train, &options.ranks)?);
    let existing = if ranks.leads() { RunFolder::existing(options)? } else { None };
    let latest = match (&existing, &options.out) {
        (Some(run), _) => checkpoint::latest_sound(&run.path, &mut |text| observe(Event::Note(text)))?,
        // Rank 0 has checked it, and has set any later one aside.
        (None, Some(out)) if options.resume && !ranks.leads() => folder::checkpoints(out)?.pop(),
        (None, _) => None,
    };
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
    given.iter().flat_map(|given| &given.training_notes).for_each(|text| observe(Event::Note(text)));

    let choice = given
        .as_ref()
        .map_or(TokenizerChoice::Make(&config.tokenizer), |given| TokenizerChoice::Given(&given.text));
    let corpus = Corpus::load(&config.data, choice, observe)?;
    let note = &mut |text: &str| observe(Event::Note(text));
    let order = Order::new(&corpus.train, &config.train)?;
    if config.train.mask_documents && !corpus.train.knows_borders() {
        note(
            "warning: `train.mask_documents` finds no borders among bare ids; name a tokenizer that has their end token",
        );
    }
    let has_no_end = corpus.text.tokenizer.is_some() && corpus.text.end_tokens.is_empty();
    if has_no_end && corpus.train.has_prompts() {
        note(
            "warning: the tokenizer has no end token, so the model can't learn to end an answer; `bpe` has one",
        );
    }
    let mut shape = config.model.clone();
    (shape.lora, shape.quantization, shape.dropout, shape.block.dropout) = Default::default();
    if options.init.is_some() && shape != Config::default().model {
        note(
            "the model is that of `--init`; of the config's `model`, only `dropout`, `lora` and `quantization` apply",
        );
    }
    if corpus.validation.len() == 1 {
        note("the validation split is a single token, so there will be no validation loss");
    }

    let mut config = config.clone();
    config.model = match &given {
        Some(given) if options.init.is_some() => given.model.config().clone(),
        _ => config.sized_model(vocabulary(&config, &corpus)?),
    };
    let (data_sha256, validation_sha256) = (corpus.train.fingerprint(), corpus.validation.fingerprint());
    let mut progress = Progress { data_sha256, validation_sha256, ..Progress::default() };
    let saved = latest.as_ref().map(|latest| checkpoint::read(latest, device)).transpose()?;
    if let (Some((earlier, _)), Some(LanguageModel { run: Some(before), .. })) = (&saved, &given) {
        progress = resume::carry_on((before, earlier), (&config, progress), note)?;
    }

    let mut model = match given {
        Some(given) => given,
        None => LanguageModel::new(Model::declare(config.model.clone(), device)?, None),
    };
    model.text = corpus.text.clone();
    [&corpus.train, &corpus.validation]
        .into_iter()
        .try_for_each(|tokens| expect_within(tokens, config.model.vocab))?;
    config.train.freeze(&model.model)?;
    // When the other ranks come to ask, some of their neighbours have taken their memory already.
    let copies = if ranks.leads() { ranks.on_this_machine() } else { 1 };
    expect_to_fit(&Footprint::of(&model.model, &share)?, copies, device)?;
    model.model.init_weights(&InitSpec::new(config.train.seed))?;
    model.model.prefetch_weights()?;
    model.run = Some(config.clone());
    let mut optimizer = Optimizer::new(&config.train.optimizer, &model.model)
        .context("`train.optimizer`")?
        .with_clip(config.train.clip)?;
    if let Some((_, state)) = &saved {
        optimizer.load_state_dict(state).context("can't restore the optimizer from the checkpoint")?;
    }

    let mut run =
        ranks.leads().then(|| existing.map_or_else(|| RunFolder::create(options), Ok)).transpose()?;
    if let Some(run) = &mut run {
        latest.map_or(Ok(()), |latest| checkpoint::set_damaged_aside(&run.path, &latest))?;
        run.rewind(progress.step)?;
        folder::describe(&run.path, &config, &model.text)?;
    }
    Trainer::new(
        (config, share),
        options,
        model,
        optimizer,
        (corpus, order),
        run,
        (progress, saved.is_some()),
    )
}

/// `train` with the fewest and smallest batches that hold this rank's sequences. The last may not be full.
fn own_share(train: &TrainConfig, ranks: &Ranks) -> Result<TrainConfig> {
    let (sequences, count) = (train.sequences(), ranks.count());
    ensure!(
        sequences >= count as u64,
        "a step has {sequences} sequences, which is too few for {count} ranks; raise `train.batch` or \
         `train.accumulate`, or start fewer"
    );
    let own = ranks.share(sequences).count();
    let accumulate = own.div_ceil(train.batch);
    Ok(TrainConfig { batch: own.div_ceil(accumulate), accumulate, ..train.clone() })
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

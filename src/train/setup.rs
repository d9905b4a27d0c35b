//! From a config to a trainer that is ready to step. Bad input is refused before any folder is made.

use anyhow::{Context, Result, ensure};
use mila_core::Device;
use mila_nn::{Component, InitSpec, Model, ModuleExt, Optimizer};

use super::checkpoint::{self, Progress};
use super::course::{self, Course};
use super::origin::{Origin, architecture};
use super::run_folder::Claim;
use super::trainer::{Parts, Trainer};
use super::{Event, TrainOptions, resume};
use crate::data::{Corpus, Lengths, Settings, TokenizerChoice};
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
    let ranks = &options.ranks;
    let share = own_share(&config.train, ranks)?;
    let existing = if ranks.leads() { Claim::existing(options)? } else { None };
    let latest = match (&existing, &options.out) {
        (Some(run), _) => checkpoint::latest_sound(&run.path, &mut |text| observe(Event::Note(text)))?,
        // Rank 0 has checked it, and has set any later one aside.
        (None, Some(out)) if options.resume && !ranks.leads() => folder::checkpoints(out)?.pop(),
        (None, _) => None,
    };
    let init = options.init.as_deref();
    let open = |source| config.open_for_training(source, init, device, observe);
    let given = latest.as_deref().or(init).map(open).transpose()?;
    ensure!(
        given.is_some() || config.model.lora.is_none(),
        "`model.lora` adapts a trained model; name one with `--init`"
    );
    given.iter().flat_map(|given| &given.training_notes).for_each(|text| observe(Event::Note(text)));

    // When the other ranks come to ask, some of their neighbours have taken their memory already.
    let copies = if ranks.leads() { ranks.on_this_machine() } else { 1 };
    // Reading the data can take long. A fault in the config is reported after it, when the config is complete.
    if let Ok(least) =
        config.least_footprint(given.as_ref().map(|given| given.model.config()), &share, device)
    {
        least.expect_room(copies, device)?;
    }

    let saved = latest.as_ref().map(|latest| checkpoint::read(latest, device)).transpose()?;
    let earlier = saved.as_ref().map(|(progress, _)| progress);
    let resumed = earlier.zip(given.as_ref().and_then(|given| given.run.as_ref()));
    if let (Some((earlier, before)), Some(init)) = (resumed, init) {
        Origin::expect(earlier.origin.as_ref(), init, &before.model, device)?;
    }
    let corpus = load_corpus(config, given.as_ref(), earlier, observe)?;

    let note = &mut |text: &str| observe(Event::Note(text));
    if init.is_some() && architecture(&config.model) != Config::default().model {
        note(
            "the model is that of `--init`; of the config's `model`, only `dropout`, `lora` and `quantization` apply",
        );
    }
    let mut config = config.clone();
    if config.train.steps_as_read.take().is_some_and(|steps| steps != config.train.steps) {
        config.train.epochs = None;
    }
    let mut progress = Progress {
        data_sha256: corpus.train.fingerprint()?,
        validation_sha256: corpus.validation.fingerprint()?,
        began_with_examples: true,
        origin: earlier.is_none().then(|| Origin::of(init)).transpose()?,
        ..Progress::default()
    };
    let tuned = given.as_ref().filter(|_| init.is_some()).map(|given| given.model.config().clone());
    let settle_model = |config: &mut Config| -> Result<()> {
        config.model = match &tuned {
            Some(tuned) => tuned.clone(),
            None => config.sized_model(vocabulary(config, &corpus)?),
        };
        Ok(())
    };
    if let Some((earlier, before)) = resumed {
        resume::keep_settled(&mut config.train, &before.train, earlier, note);
        settle_model(&mut config)?;
        resume::expect_same_run(before, &config, earlier, note)?;
        progress = resume::carry_on(earlier, progress, &corpus, [&before.data, &config.data], note)?;
    }
    let fit =
        course::fit(&mut config, &corpus, tuned.as_ref().map(|tuned| tuned.context), &mut progress, note)?;
    settle_model(&mut config)?;
    let course = Course::new(&mut config, &corpus, fit, &mut progress, note)?;
    config.check()?;
    ensure!(
        progress.step <= config.train.steps,
        "the run is already at step {}; raise `train.{}` to carry it on",
        progress.step,
        if config.train.epochs.is_some() { "epochs" } else { "steps" }
    );
    let share = own_share(&config.train, ranks)?;
    if let (Some((earlier, before)), Some(out)) = (resumed, &options.out)
        && (earlier.validation_sha256 != progress.validation_sha256
            || before.train.eval_tokens != config.train.eval_tokens)
    {
        progress.best = resume::score_best_again(out, progress.best, &course, &config.train, device, note);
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
    Footprint::of(&model.model, &share)?.expect_room(copies, device)?;
    model.model.init_weights(&InitSpec::new(config.train.seed))?;
    model.model.prefetch_weights()?;
    model.run = Some(config.clone());
    let mut optimizer = Optimizer::new(&config.train.optimizer, &model.model)
        .context("`train.optimizer`")?
        .with_clip(config.train.clip)?;
    if let Some((_, state)) = &saved {
        optimizer.load_state_dict(state).context("can't restore the optimizer from the checkpoint")?;
    }

    let claim =
        ranks.leads().then(|| existing.map_or_else(|| Claim::create(options, &config), Ok)).transpose()?;
    let begin = |claim: Claim| claim.begin(latest.as_deref(), &config, &model.model, &progress, note);
    let run = claim.map(begin).transpose()?;
    let saved = saved.is_some();
    let on_chats = corpus.has_chats();
    Trainer::new(Parts {
        config,
        share,
        options: options.clone(),
        model,
        optimizer,
        course,
        run,
        progress,
        saved,
        on_chats,
    })
}

/// The run's data, with the tokenizer and the template that go with it. `earlier` is how far a resumed run is.
fn load_corpus(
    config: &Config,
    given: Option<&LanguageModel>,
    earlier: Option<&Progress>,
    observe: &mut dyn FnMut(Event<'_>),
) -> Result<Corpus> {
    let as_released = earlier.is_some_and(Progress::began_as_released);
    let settings = Settings::of(&config.data, config.train.seed)?.released(as_released);
    let new_template =
        given.filter(|_| earlier.is_none()).map(|given| given.with_learnable_turn_end(&config.train));
    let new_template = new_template.transpose()?.flatten();
    let text = new_template.as_ref().map(|(text, _)| text).or(given.map(|given| &given.text));
    let choice = text.map_or(TokenizerChoice::Make(&config.tokenizer), TokenizerChoice::Given);
    let mut corpus = Corpus::load(&config.data, &settings, choice, observe)?;
    match new_template.zip(given) {
        Some(((_, note), _)) if corpus.has_chats() => observe(Event::Note(&note)),
        Some((_, given)) => corpus.text.companions.clone_from(&given.text.companions),
        None => {}
    }
    if config.train.mask_documents && !corpus.train.knows_borders() {
        observe(Event::Note(
            "warning: `train.mask_documents` finds no borders among bare ids; name a tokenizer that has their end token",
        ));
    }
    let can_stop = !corpus.text.end_tokens.is_empty() || !corpus.read_records || as_released;
    ensure!(
        can_stop || Lengths::of(&[&corpus.train])?.prompted == 0,
        "the model's tokenizer has no end token, and answers hold the line feed that would stand in for one, so the \
         model could not learn to stop; put each answer on one line, or start from a model with a `byte` or `bpe` tokenizer"
    );
    Ok(corpus)
}

/// `train` with the fewest and smallest batches that hold this rank's sequences. The last may not be full.
fn own_share(train: &TrainConfig, ranks: &Ranks) -> Result<TrainConfig> {
    let sequences = train.sequences();
    let count = ranks.count();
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
    let declared = config.model.vocab;
    let needed = corpus.vocab()?;
    ensure!(
        declared == 0 || declared >= needed,
        "`model.vocab` is {declared}, but the data needs {needed} ids (up to id {}); raise it, or set it to 0 to follow the data",
        needed - 1
    );
    Ok(needed)
}

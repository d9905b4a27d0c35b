//! From a config to an objective that is ready to step. Bad input is refused before any folder is made.

use anyhow::{Context, Result, ensure};
use mila_core::Device;
use mila_nn::{Component, InitSpec, Model, ModuleExt};

use super::origin::Origin;
use super::state::LanguageRunState;
use super::{fit, resume};
use crate::app::config::Config;
use crate::app::tuning::architecture;
use crate::data::{Corpus, Lengths, Order, TokenizerChoice};
use crate::formats::folder::Wanted;
use crate::formats::locate::locate;
use crate::infer::eval::expect_id_within;
use crate::io::progress::Progress;
use crate::model::LanguageModel;
use crate::train::sample::Opening;
use crate::train::scored::Score;
use crate::train::session::{Common, RunSpec, Session, StartingPoint};
use crate::train::{Footprint, LanguageObjective, LanguageTask, TrainOptions};

/// A run before its first step.
pub(super) struct Ready {
    pub objective: LanguageObjective,
    pub session: Session,
    /// With all that it left open settled.
    pub config: Config,
    pub opening: Opening,
    /// The passes over the training data that all its steps come to.
    pub epochs: f64,
    pub on_chats: bool,
}

pub(super) fn prepare(
    config: &Config,
    options: &TrainOptions,
    device: &Device,
    observe: &mut dyn FnMut(Progress<'_>),
) -> Result<Ready> {
    config.check()?;
    config.train.build(device)?;
    let ranks = &options.ranks;
    let share = config.train.share_of(ranks)?;
    let start = StartingPoint::find(options, &mut |text| observe(Progress::Note(text)))?;
    let earlier = start.state()?.map(LanguageRunState::of).transpose()?;
    let earlier = earlier.as_ref();
    let init = options.init.as_deref();
    let open = |source| config.open_for_training(source, init, device, observe);
    let given = start.checkpoint.as_deref().or(init).map(open).transpose()?;
    ensure!(
        given.is_some() || config.model.lora.is_none(),
        "`model.lora` adapts a trained model; name one with `--init`"
    );
    for text in given.iter().flat_map(|given| given.notes().iter().chain(&given.training_notes)) {
        observe(Progress::Note(text));
    }

    // A teacher may have to be downloaded, or may not exist.
    for other in
        [config.train.objective.teacher(), config.train.score.as_ref().and_then(|own| own.against.as_deref())]
            .into_iter()
            .flatten()
    {
        locate(other, Wanted::Everything, observe)?;
    }

    // Rank 0 checks the memory of every rank on its machine. The others come later, and check only their own.
    let copies = if ranks.leads() { ranks.on_this_machine() } else { 1 };
    // Reading the data can take long. A fault in the config is reported after it, when the config is complete.
    if let Ok(least) =
        config.least_footprint(given.as_ref().map(|given| given.model.config()), &share, device)
    {
        least.expect_room(copies, device)?;
    }

    let before = given.as_ref().filter(|_| earlier.is_some()).map(Config::of_run).transpose()?.flatten();
    let resumed = earlier.zip(before.as_ref());
    if let (Some((earlier, before)), Some(init)) = (resumed, init) {
        Origin::expect(earlier.origin.as_ref(), init, &before.model, device)?;
    }
    let corpus = load_corpus(config, given.as_ref(), earlier, observe)?;

    let note = &mut |text: &str| observe(Progress::Note(text));
    if init.is_some() && architecture(&config.model) != Config::default().model {
        note(
            "the model is that of `--init`; of the config's `model`, only `dropout`, `lora` and `quantization` apply",
        );
    }
    let mut config = config.clone();
    config.train.prefer_changed_steps();
    let mut state = LanguageRunState {
        data_sha256: corpus.train.fingerprint()?,
        validation_sha256: corpus.validation.fingerprint()?,
        began_with_examples: true,
        origin: earlier.is_none().then(|| Origin::of(init)).transpose()?,
        ..LanguageRunState::default()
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
        state = resume::carry_on(earlier, state, &corpus, &before.data, &config.data, note)?;
    }
    let fit =
        fit::fit_sequence(&mut config, &corpus, tuned.as_ref().map(|tuned| tuned.context), &mut state, note)?;
    settle_model(&mut config)?;
    let data = fit::token_data(&mut config, &corpus, fit, device, &mut state, note)?;
    config.check()?;
    let share = config.train.share_of(ranks)?;
    if let (Some((earlier, before)), Some(out)) = (resumed, &options.out)
        && (earlier.validation_sha256 != state.validation_sha256
            || before.train.eval_tokens != config.train.eval_tokens)
    {
        resume::score_best_again(out, &mut state.trainer, &data, device, note);
    }

    let mut model = match given {
        Some(given) => given,
        None => LanguageModel::new(Model::declare(config.model.clone(), device)?, None),
    };
    model.text = corpus.text.clone();
    expect_id_within(data.largest_id, config.model.vocab)?;
    config.train.freeze(&model.model)?;
    Footprint::of(&model.model, &share)?.expect_room(copies, device)?;
    model.model.init_weights(&InitSpec::new(config.train.seed))?;
    model.model.prefetch_weights()?;
    let saved_config = serde_json::to_value(&config)?;
    model.run = Some(saved_config.clone());

    let train = &config.train;
    let epochs = train.epochs.unwrap_or(train.steps as f64 / data.order.steps_per_epoch(train.sequences()));
    let on_examples = !matches!(data.order, Order::Stream { .. });
    let opening = Opening { ids: data.order.sample_prompt()?, on_examples, seed: train.seed };
    let score = train.score.as_ref().map(|score| Score::new(score, &model, (&config.data, &data), observe));
    let score = score.transpose().context("`train.score`")?;
    let spec = RunSpec {
        train: train.clone(),
        report: config.report.clone(),
        config: saved_config,
        device: device.clone(),
        opening: opening.clone(),
        score_data: score.as_ref().map(Score::fingerprint),
        common: Common {
            what: "their data",
            value: format!("{} {}", state.data_sha256, state.validation_sha256),
            advice: "give all the same files",
        },
    };
    let reopen = {
        let (origin, init, config, device) =
            (state.origin.clone(), options.init.clone(), config.clone(), device.clone());
        Box::new(move || Origin::reopen(origin.as_ref(), init.as_deref(), &config, &device))
    };
    let mut objective = train.objective.make(LanguageTask::new(model, data, reopen))?;
    if let Some(score) = score {
        objective = score.beside(objective);
    }
    let note = &mut |text: &str| observe(Progress::Note(text));
    let session =
        Session::begin(start, spec, state.into_run_state()?, objective.module().model(), options, note)?;
    Ok(Ready { objective, session, config, opening, epochs, on_chats: corpus.has_chats() })
}

/// The run's data, with the tokenizer and the template that go with it. `earlier` is how far a resumed run is.
fn load_corpus(
    config: &Config,
    given: Option<&LanguageModel>,
    earlier: Option<&LanguageRunState>,
    observe: &mut dyn FnMut(Progress<'_>),
) -> Result<Corpus> {
    let is_legacy = earlier.is_some_and(LanguageRunState::is_legacy);
    let settings = config.data_settings()?.with_legacy(is_legacy);
    let new_template =
        given.filter(|_| earlier.is_none()).map(|given| given.with_learnable_turn_end(&config.train));
    let new_template = new_template.transpose()?.flatten();
    let text = new_template.as_ref().map(|(text, _)| text).or(given.map(|given| &given.text));
    let choice = text.map_or(TokenizerChoice::Make(&config.tokenizer), TokenizerChoice::Given);
    let mut corpus = Corpus::load(&config.data, &settings, choice, observe)?;
    match new_template.zip(given) {
        Some(((_, note), _)) if corpus.has_chats() => observe(Progress::Note(&note)),
        Some((_, given)) => corpus.text.companions.clone_from(&given.text.companions),
        None => {}
    }
    if config.train.mask_documents && !corpus.train.has_document_boundaries() {
        observe(Progress::Note(
            "warning: `train.mask_documents` finds no document boundaries among bare ids; name a tokenizer that has their end token",
        ));
    }
    let can_stop = !corpus.text.end_tokens.is_empty() || !corpus.read_records || is_legacy;
    ensure!(
        can_stop || Lengths::of(&[&corpus.train])?.prompted == 0,
        "the model's tokenizer has no end token, and answers hold the line feed that would stand in for one, so the \
         model could not learn to stop; put each answer on one line, or start from a model with a `byte` or `bpe` tokenizer"
    );
    Ok(corpus)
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

//! The text to calibrate on: the user's, and what the model samples itself.

use anyhow::{Result, ensure};
use mila_core::Random;
use mila_core::quantize::Format;
use mila_nn::Batch;

use super::QuantizeOptions;
use crate::data::Task;
use crate::formats::trained_on::TooLong;
use crate::infer::eval::EvalOptions;
use crate::infer::{Engine, EngineOptions, Sampling};
use crate::io::progress::Progress;
use crate::io::show::grouped;
use crate::model::LanguageModel;
use crate::tokenizer::{ChatTemplate, Message, PLACEHOLDER};

/// The tokens of a batch, which is also a step of distillation.
const BATCH_TOKENS: usize = 512;
/// The tokens of a window. Many short texts vary more than a few long ones, and are sampled faster.
const WINDOW: usize = 256;
/// One batch is held out for this many that are calibrated on.
const BATCHES_PER_HELD_OUT: usize = 8;

pub(super) struct Text {
    pub calibration: Vec<Batch>,
    pub held_out: Vec<Batch>,
    /// The most sequences in a batch, and the most tokens in a sequence.
    pub shape: [usize; 2],
}

impl Text {
    pub fn gather(
        model: &LanguageModel,
        options: &QuantizeOptions,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Self> {
        let wanted = options.tokens.div_ceil(BATCH_TOKENS);
        let to_hold_out = wanted.div_ceil(BATCHES_PER_HELD_OUT);
        let mut text = Self { calibration: Vec::new(), held_out: Vec::new(), shape: [1, 1] };
        if !options.data.train.is_empty() {
            let tokens = (wanted + to_hold_out) * BATCH_TOKENS;
            for (index, batch) in read(model, options, tokens, observe)?.into_iter().enumerate() {
                text.add(batch, index % (BATCHES_PER_HELD_OUT + 1) == 1);
            }
        }
        let given: usize = text.calibration.iter().map(|batch| batch.ids().shape().elements()).sum();
        // A little less than was asked for is not worth sampling.
        let lacking =
            if 4 * given < 3 * options.tokens { (options.tokens - given).div_ceil(BATCH_TOKENS) } else { 0 };
        if given > 0 && lacking > 0 {
            let given = grouped(given);
            observe(Progress::Note(&format!(
                "the data has {given} tokens to calibrate on, and the model samples the rest"
            )));
        }
        let to_hold_out = if text.held_out.is_empty() { to_hold_out } else { 0 };
        for (index, batch) in
            sample(model, lacking + to_hold_out, options.seed, observe)?.into_iter().enumerate()
        {
            text.add(batch, index < to_hold_out);
        }
        Ok(text)
    }

    fn add(&mut self, batch: Batch, is_held_out: bool) {
        let shape = batch.ids().shape();
        self.shape = [self.shape[0].max(shape[0]), self.shape[1].max(shape[1])];
        if is_held_out { &mut self.held_out } else { &mut self.calibration }.push(batch);
    }
}

/// About `tokens` from all over the user's data.
fn read(
    model: &LanguageModel,
    options: &QuantizeOptions,
    tokens: usize,
    observe: &mut dyn FnMut(Progress<'_>),
) -> Result<Vec<Batch>> {
    let dataset = model.open_data(&options.data, None, observe)?;
    ensure!(
        dataset.task() != Task::Choice,
        "multiple-choice records are no text to calibrate on; give text or answers, or leave `--data` out"
    );
    let all = dataset.into_tokens(observe)?;
    let longest = if all.holds_examples() { 4 * BATCH_TOKENS } else { WINDOW };
    let sequence = Some(longest.min(model.model.config().context));
    let set =
        model.eval_set(&all, &EvalOptions { sequence, too_long: Some(TooLong::Truncate) }, None, observe)?;
    let mut batches = set.batches(tokens, BATCH_TOKENS);
    let device = model.device()?;
    let mut filled = Vec::new();
    for index in 0..batches.count() {
        let mut batch = batches.new_batch(&device)?;
        batches.fill(index, &mut batch)?;
        filled.push(batch);
    }
    Ok(filled)
}

/// A chat up to where the user's first message starts, if the model has a template. It then writes both sides.
fn chat_opening(model: &LanguageModel) -> Option<Vec<u32>> {
    let rendered =
        ChatTemplate::of(&model.text).ok()?.undated().prompt(&[Message::new("user", PLACEHOLDER)]).ok()?;
    model.tokenizer()?.encode_rendered(rendered.split_once(PLACEHOLDER)?.0).ok()
}

/// `count` batches that the model writes at a temperature of 1, so that they follow its own distribution.
fn sample(
    model: &LanguageModel,
    count: usize,
    seed: u64,
    observe: &mut dyn FnMut(Progress<'_>),
) -> Result<Vec<Batch>> {
    if count == 0 {
        return Ok(Vec::new());
    }
    let window = WINDOW.min(model.model.config().context);
    let rows = (BATCH_TOKENS / window).max(1);
    let random = Random::new(seed).fork_named("calibration");
    let bos = model.tokenizer().map(|tokenizer| tokenizer.bos_ids()).unwrap_or_default();
    let chat = chat_opening(model).filter(|ids| (1..window / 2).contains(&ids.len()));
    let vocab = model.real_vocab() as u64;
    let openings = Vec::from_iter((0..(count * rows) as u64).map(|number| match &chat {
        Some(chat) if number % 2 == 1 => chat.clone(),
        // A random first token leads to more kinds of text than the model would choose by itself.
        _ => bos.iter().copied().take(window - 1).chain([random.below(number, vocab) as u32]).collect(),
    }));

    // Eight bits change the text little, and write it faster.
    let options = EngineOptions { draft_tokens: Some(0), ..EngineOptions::for_prompts(openings.len()) };
    let mut engine = Engine::new(model.merged(Some(Format::INT8))?, &options)?;
    let mut sequences = Vec::new();
    let total = (openings.len() * window) as u64;
    for together in openings.chunks(openings.len().div_ceil(openings.len().div_ceil(options.batch))) {
        let mut running = Vec::new();
        for (opening, number) in together.iter().zip(sequences.len() as u64..) {
            let max_tokens = window + 1 - opening.len();
            let seed = random.fork(number).key();
            running.push(
                engine
                    .add(opening, &Sampling { max_tokens, seed, ignore_eos: true, ..Sampling::default() })?,
            );
        }
        let mut done = (sequences.len() * window) as u64;
        while !engine.is_idle() {
            observe(Progress::Working { task: "sampling tokens", done, total });
            done = (done + engine.step()?.count() as u64).min(total - 1);
        }
        for (opening, id) in together.iter().zip(running) {
            sequences
                .push([opening.clone(), engine.remove(id).map(|own| own.ids).unwrap_or_default()].concat());
        }
    }
    observe(Progress::Working { task: "sampling tokens", done: total, total });
    to_batches(&sequences, rows, window, model)
}

/// `sequences` of up to `window + 1` ids, in batches of `rows`.
fn to_batches(
    sequences: &[Vec<u32>],
    rows: usize,
    window: usize,
    model: &LanguageModel,
) -> Result<Vec<Batch>> {
    let device = model.device()?;
    let batch = |sequences: &[Vec<u32>]| {
        let from = |first: usize, padding: i32| {
            let id = |ids: &[u32], at: usize| ids.get(at).map_or(padding, |&id| id as i32);
            Vec::from_iter(
                sequences.iter().flat_map(|ids| (first..first + window).map(move |at| id(ids, at))),
            )
        };
        Batch::new(&from(0, 0), &from(1, Batch::IGNORE), window, &device)
    };
    sequences.chunks(rows).map(batch).collect()
}

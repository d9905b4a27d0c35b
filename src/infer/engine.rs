//! A running batch, which sequences join and leave.

use std::borrow::BorrowMut;
use std::fmt;

use anyhow::{Result, ensure};
use mila_core::memory::total;
use mila_core::{DType, KvCache};
use mila_nn::{Build, Depth, ModuleExt, limits};

use super::feed::Feed;
use super::sampler::Sampler;
use super::sequence::Sequence;
use super::{Bounds, Completion, Sampling, SequenceId, Update};
use crate::model::LanguageModel;

/// About what the sampler and the feed set aside for each sequence of the batch, beside its logits.
const SEQUENCE_BYTES: usize = 256;

/// How many ids the two start with in common. Each turn of a chat compares all of it, so this goes in blocks.
fn common_prefix(ours: &[u32], theirs: &[u32]) -> usize {
    const BLOCK: usize = 256;
    let blocks = ours.chunks_exact(BLOCK).zip(theirs.chunks_exact(BLOCK));
    let start = BLOCK * blocks.take_while(|(ours, theirs)| ours == theirs).count();
    start + ours[start..].iter().zip(&theirs[start..]).take_while(|(ours, theirs)| ours == theirs).count()
}

/// The sizes of an [`Engine`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The most sequences that run at once. Later ones wait their turn.
    pub batch: usize,
    /// The most tokens in one step, or `batch` if that is more. A longer prompt takes several steps.
    pub chunk: usize,
    /// The type of keys and values. By default it is that of the weights if they are f32, and otherwise 16 bits.
    pub cache: Option<DType>,
    /// A shorter context than the model's.
    pub context: Option<usize>,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self { batch: 32, chunk: 512, cache: None, context: None }
    }
}

/// Continues any number of sequences together, a token at a time. It owns its model, or borrows it.
///
/// A sequence's tokens do not depend on what it is batched with: bit for bit on the CPU, and up to rounding on
/// CUDA. A step allocates only for text, unless a sequence has joined or has outgrown the room it was given.
///
/// ```
/// use mila::{Engine, EngineOptions, LanguageModel, Sampling};
///
/// # let folder = "tests/fixtures/formats/version-1-moe";
/// let model = LanguageModel::open(folder, &mila::default_device()?)?;
/// let mut engine = Engine::new(model, &EngineOptions::default())?;
/// let story = engine.add(&engine.model().encode("the cat")?, &Sampling::default())?;
/// engine.add(&engine.model().encode("a dog")?, &Sampling::greedy(20))?;
/// while !engine.is_idle() {
///     for update in engine.step()? {
///         println!("{:?}: {}", update.sequence, update.text);
///     }
/// }
/// println!("{}", engine.remove(story).unwrap().text);
/// # Ok::<(), mila::Error>(())
/// ```
pub struct Engine<M = LanguageModel> {
    model: M,
    cache: KvCache,
    feed: Feed,
    sampler: Sampler,
    batch: usize,
    bounds: Bounds,
    /// In the order in which they joined.
    sequences: Vec<Sequence>,
    joined: u64,
    /// The sequences of the cache that were used and are free again.
    free_slots: Vec<usize>,
    /// Those that the current step gives a token, and then those that it reports on.
    stepped: Vec<usize>,
}

impl<M> fmt::Debug for Engine<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut engine = f.debug_struct("Engine");
        engine.field("batch", &self.batch).field("sequences", &self.sequences.len()).finish_non_exhaustive()
    }
}

impl<M: BorrowMut<LanguageModel>> Engine<M> {
    /// Builds the model for decoding, and packs its weights if they are not packed yet.
    pub fn new(mut model: M, options: &EngineOptions) -> Result<Self> {
        let real = model.borrow().real_vocab();
        let mut bounds = Bounds::of(model.borrow());
        let &EngineOptions { batch, chunk, .. } = options;
        let most = bounds.context;
        let context = options.context.unwrap_or(most);
        limits::sizes(&[("batch", batch), ("chunk", chunk)])?;
        ensure!(
            (1..=most).contains(&context),
            "`context` must be from 1 to the model's {most}, got {context}"
        );
        bounds.context = context;
        let build = Build::evaluation([chunk.max(batch), 1]);
        let estimate = model.borrow_mut().model.estimate(build.clone())?;
        let logits = batch.saturating_mul(estimate.output.width() * estimate.dtype.bytes());
        model.borrow().expect_room_to_run(
            total([estimate.workspace_bytes, logits, batch * SEQUENCE_BYTES]),
            &format!("decoding with a batch of {batch}"),
            "lower the batch, as with `--batch`, or take a smaller model",
        )?;
        let network = &mut model.borrow_mut().model;
        let plan = network.build(build)?;
        network.pack_weights()?;
        // Weights that gave up bits for speed are matched by a cache that does.
        let bytes: usize =
            network.named_parameters(Depth::All).iter().map(|slot| slot.1.spec().bytes()).sum();
        let narrow = plan.dtype == DType::F32 && bytes < 3 * network.parameter_count();
        let feed = Feed::new(&plan, batch)?;
        Ok(Self {
            cache: plan.new_cache_as(options.cache.unwrap_or(if narrow {
                DType::F16
            } else {
                plan.dtype
            }))?,
            sampler: Sampler::new(&feed.logits, real)?,
            feed,
            model,
            batch,
            bounds,
            sequences: Vec::new(),
            joined: 0,
            free_slots: Vec::new(),
            stepped: Vec::new(),
        })
    }

    /// The model, for its tokenizer and its config.
    pub fn model(&self) -> &LanguageModel {
        self.model.borrow()
    }

    /// The keys and values, for their type and their size.
    pub fn cache(&self) -> &KvCache {
        &self.cache
    }

    /// Lets a sequence join, from the next step that has room for it.
    ///
    /// It shares the longest start that it has in common with a sequence in the engine, as far as that has been
    /// computed. So to keep a conversation's or a system prompt's cache, remove the old sequence after this call.
    pub fn add(&mut self, prompt: &[u32], sampling: &Sampling) -> Result<SequenceId> {
        self.bounds.check(prompt, sampling)?;
        let longest = prompt.len().saturating_add(sampling.max_tokens).min(self.bounds.context);
        self.cache.expect_room(
            1,
            longest,
            "lower `--max-tokens`, shorten the prompt, or use `--cache f16`",
        )?;
        let id = SequenceId(self.joined);
        let slot = *self.free_slots.last().unwrap_or(&self.sequences.len());
        let mut sequence = Sequence::new((id, slot), prompt, sampling, self.model(), self.bounds.context);
        if sequence.finish.is_none() {
            self.prepare(&mut sequence).inspect_err(|_| self.cache.rewind(slot, 0))?;
        }
        self.free_slots.pop();
        self.joined += 1;
        self.sequences.push(sequence);
        self.stepped.clear();
        self.stepped.reserve(self.sequences.len());
        Ok(id)
    }

    /// Gives a new sequence what others have computed of it and, unless it has to wait, room to run.
    fn prepare(&mut self, sequence: &mut Sequence) -> Result<()> {
        // The last token is always fed, for its logits.
        let wanted = &sequence.window()[..sequence.window().len() - 1];
        let common = |other: &Sequence| {
            let computed = &other.window()[..self.cache.tokens(other.slot)];
            (self.cache.separable(other.slot, common_prefix(computed, wanted)), other.slot)
        };
        if let Some((tokens, source)) = self.sequences.iter().map(common).max() {
            self.cache.fork(source, sequence.slot, tokens)?;
            sequence.reused = tokens;
        }
        let running = self.sequences.iter().filter(|other| other.finish.is_none() && !other.paused).count();
        self.cache.reserve(sequence.slot, if running < self.batch { sequence.reservation() } else { 0 })
    }

    /// Takes a sequence out, whether or not it has ended, and frees its cache. Until then, one that has ended
    /// keeps that. It gives nothing for a sequence that was removed before.
    pub fn remove(&mut self, id: SequenceId) -> Option<Completion> {
        let sequence =
            self.sequences.remove(self.sequences.binary_search_by_key(&id, |other| other.id).ok()?);
        self.cache.rewind(sequence.slot, 0);
        self.free_slots.push(sequence.slot);
        Some(sequence.complete())
    }

    /// Whether every sequence has ended, and a step has said so.
    pub fn is_idle(&self) -> bool {
        self.sequences.iter().all(|sequence| sequence.finish.is_some() && !sequence.pending)
    }

    /// Gives each running sequence a token, and uses the rest of the chunk for prompts, in the order of their
    /// arrival. A prompt that is not through yet has no update. After an error, no sequence has moved on.
    pub fn step(&mut self) -> Result<impl Iterator<Item = Update<'_>>> {
        self.step_of(|_| true)
    }

    pub(super) fn step_of(
        &mut self,
        wanted: fn(&Sequence) -> bool,
    ) -> Result<impl Iterator<Item = Update<'_>>> {
        let Self { model, cache, feed, sampler, sequences, stepped, .. } = self;
        feed.clear();
        stepped.clear();
        // Single tokens go first, so that no prompt holds them up.
        for single in [true, false] {
            let running = sequences
                .iter()
                .enumerate()
                .filter(|(_, sequence)| sequence.finish.is_none() && !sequence.paused);
            for (index, sequence) in running.take(self.batch).filter(|(_, sequence)| wanted(sequence)) {
                let waiting = &sequence.window()[cache.tokens(sequence.slot)..];
                if single == (waiting.len() == 1) && feed.take(sequence.slot, waiting) {
                    stepped.push(index);
                }
            }
        }
        let requests = stepped.iter().map(|&index| sequences[index].request());
        let picks =
            feed.run(&mut model.borrow_mut().model, cache, |logits| sampler.choose(logits, requests))?;
        for (&index, picks) in stepped.iter().zip(picks) {
            let sequence = &mut sequences[index];
            sequence.accept(picks);
            if sequence.finish.is_some() {
                // This frees the pages that were set aside for it.
                cache.rewind(sequence.slot, cache.tokens(sequence.slot));
            } else if sequence.slide() {
                cache.rewind(sequence.slot, 0);
            }
        }
        stepped.clear();
        stepped.extend((0..sequences.len()).filter(|&index| std::mem::take(&mut sequences[index].pending)));
        Ok(stepped.iter().map(|&index| sequences[index].update()))
    }

    pub(super) fn batch(&self) -> usize {
        self.batch
    }

    /// While a sequence is paused it gets no token, and another takes its place in the batch.
    #[cfg(feature = "serve")]
    pub(crate) fn set_paused(&mut self, id: SequenceId, paused: bool) {
        if let Ok(index) = self.sequences.binary_search_by_key(&id, |sequence| sequence.id) {
            self.sequences[index].paused = paused;
        }
    }

    /// Frees a sequence's keys and values. They are computed again when it next runs.
    #[cfg(feature = "serve")]
    pub(crate) fn evict(&mut self, id: SequenceId) {
        if let Ok(index) = self.sequences.binary_search_by_key(&id, |sequence| sequence.id) {
            self.cache.rewind(self.sequences[index].slot, 0);
        }
    }

    pub(crate) fn bounds(&self) -> Bounds {
        self.bounds
    }

    /// The tokens that a sequence took from another's cache.
    pub(crate) fn reused(&self, id: SequenceId) -> usize {
        self.sequences.iter().find(|sequence| sequence.id == id).map_or(0, |sequence| sequence.reused)
    }

    /// Whether a prompt still waits for its first token.
    pub(super) fn is_prefilling(&self) -> bool {
        let mut running = self.sequences.iter().filter(|sequence| sequence.finish.is_none()).take(self.batch);
        running.any(|sequence| !sequence.has_begun())
    }
}

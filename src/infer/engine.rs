//! The scheduler: continuous batching, chunked prefill and prefix caching.

use std::borrow::BorrowMut;
use std::fmt;

use anyhow::{Result, ensure};
use mila_core::memory::total;
use mila_core::{DType, KvCache};
use mila_nn::{Build, Depth, ModuleExt, limits};

use super::ragged_batch::RaggedBatch;
use super::sampler::Sampler;
use super::sequence::Sequence;
use super::{Bounds, Completion, Sampling, SequenceId, Update};
use crate::model::LanguageModel;

/// Roughly the bytes that the sampler and the ragged batch reserve for each sequence of the batch, beside its logits.
const SEQUENCE_BYTES: usize = 256;

/// The length of the longest common prefix. Each turn of a chat compares the whole conversation, so for speed this
/// compares blocks first.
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
    /// The most sequences that run at once, like vLLM's `max_num_seqs`. Later ones wait their turn.
    pub batch: usize,
    /// The token budget of one step, like vLLM's `max_num_batched_tokens`. It is raised to `batch` if that is more.
    /// A longer prompt is prefilled in chunks, over several steps.
    pub chunk: usize,
    /// The dtype of the KV cache. By default it is f32 if the weights are f32, and otherwise 16 bits.
    pub cache: Option<DType>,
    /// The most tokens in a sequence, if that is to be less than the model's context.
    pub context: Option<usize>,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self { batch: 32, chunk: 512, cache: None, context: None }
    }
}

/// An inference engine, which generates tokens for any number of sequences together. It owns its model, or borrows it.
///
/// - **Continuous batching.** Sequences are [added](Self::add) and [removed](Self::remove) between any two steps.
/// - **Chunked prefill.** A [step](Self::step) decodes one token for each running sequence, and spends the rest of
///   [its token budget](EngineOptions::chunk) on prompts, in the same forward pass.
/// - **A paged KV cache.** Keys and values lie in pages of 64 tokens, which are added as sequences grow.
/// - **Prefix caching.** A new prompt shares the cached pages of a sequence that starts with the same tokens and is
///   still in the engine. Nothing is kept of a sequence once it is removed.
///
/// A sequence's tokens do not depend on what it is batched with: bit for bit on the CPU, and up to rounding on
/// CUDA. A step allocates only for text, unless a sequence was just added or has outgrown its reserved pages.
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
    inputs: RaggedBatch,
    sampler: Sampler,
    batch: usize,
    bounds: Bounds,
    /// Waiting, running and finished sequences, oldest first, and so sorted by id.
    sequences: Vec<Sequence>,
    next_id: u64,
    /// The KV cache's sequence ids that removed sequences have left free.
    free_cache_ids: Vec<usize>,
    /// Indices into `sequences`: first those that the current step samples a token for, and then those that it
    /// reports on. It is a field so that a step does not allocate it.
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
        let real_vocab = model.borrow().real_vocab();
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
        // Weights of 16 bits or fewer get a 16-bit KV cache, even if activations are f32.
        let parameters = network.named_parameters(Depth::All);
        let weight_bytes: usize = parameters.iter().map(|(_, parameter)| parameter.spec().bytes()).sum();
        let has_narrow_weights = plan.dtype == DType::F32 && weight_bytes < 3 * network.parameter_count();
        let default_dtype = if has_narrow_weights { DType::F16 } else { plan.dtype };
        let inputs = RaggedBatch::new(&plan, batch)?;
        Ok(Self {
            cache: plan.new_cache_as(options.cache.unwrap_or(default_dtype))?,
            sampler: Sampler::new(&inputs.logits, real_vocab)?,
            inputs,
            model,
            batch,
            bounds,
            sequences: Vec::new(),
            next_id: 0,
            free_cache_ids: Vec::new(),
            stepped: Vec::new(),
        })
    }

    /// The model, for its tokenizer and its config.
    pub fn model(&self) -> &LanguageModel {
        self.model.borrow()
    }

    /// The paged KV cache, for its dtype and its size.
    pub fn cache(&self) -> &KvCache {
        &self.cache
    }

    /// Adds a sequence, which runs from the next step that has room for it.
    ///
    /// Prefix caching happens here, and only here. Of all sequences in the engine, finished ones included, it finds
    /// the one whose cached tokens have the longest prefix in common with `prompt`, and shares those keys and values.
    /// The match is by token, not by page. The prompt's last token is always computed, for its logits. If a layer has
    /// a recurrent state, another sequence's cached tokens are shared either all or not at all.
    ///
    /// So to keep a conversation or a system prompt cached, remove the old sequence after this call.
    pub fn add(&mut self, prompt: &[u32], sampling: &Sampling) -> Result<SequenceId> {
        self.bounds.check(prompt, sampling)?;
        let longest = prompt.len().saturating_add(sampling.max_tokens).min(self.bounds.context);
        self.cache.expect_room(
            1,
            longest,
            "lower `--max-tokens`, shorten the prompt, or use `--cache f16`",
        )?;
        let id = SequenceId(self.next_id);
        let cache_id = *self.free_cache_ids.last().unwrap_or(&self.sequences.len());
        let mut sequence = Sequence::new(id, cache_id, prompt, sampling, self.model(), self.bounds.context);
        if sequence.finish.is_none() {
            self.allocate_cache(&mut sequence).inspect_err(|_| self.cache.rewind(cache_id, 0))?;
        }
        self.free_cache_ids.pop();
        self.next_id += 1;
        self.sequences.push(sequence);
        self.stepped.clear();
        self.stepped.reserve(self.sequences.len());
        Ok(id)
    }

    /// Forks the longest cached prefix for a new sequence and, unless it has to wait, reserves its pages.
    fn allocate_cache(&mut self, sequence: &mut Sequence) -> Result<()> {
        // The last token always goes through the model, for its logits.
        let reusable = &sequence.window()[..sequence.window().len() - 1];
        let cached_prefix = |other: &Sequence| {
            let cached = &other.window()[..self.cache.tokens(other.cache_id)];
            (self.cache.separable(other.cache_id, common_prefix(cached, reusable)), other.cache_id)
        };
        if let Some((tokens, source)) = self.sequences.iter().map(cached_prefix).max() {
            self.cache.fork(source, sequence.cache_id, tokens)?;
            sequence.reused = tokens;
        }
        let running = self.sequences.iter().filter(|other| other.is_runnable()).count();
        self.cache.reserve(sequence.cache_id, if running < self.batch { sequence.reservation() } else { 0 })
    }

    /// Removes a sequence, finished or not, and frees the pages that no other shares. Until this call a finished
    /// sequence keeps its pages, for prefix caching. Returns `None` if the sequence was already removed.
    pub fn remove(&mut self, id: SequenceId) -> Option<Completion> {
        let sequence =
            self.sequences.remove(self.sequences.binary_search_by_key(&id, |other| other.id).ok()?);
        self.cache.rewind(sequence.cache_id, 0);
        self.free_cache_ids.push(sequence.cache_id);
        Some(sequence.complete())
    }

    /// Whether every sequence has finished, and a step has reported that.
    pub fn is_idle(&self) -> bool {
        self.sequences.iter().all(|sequence| sequence.finish.is_some() && !sequence.pending)
    }

    /// Runs one forward pass. It decodes a token for each running sequence, and spends the rest of the token budget
    /// on prefill, oldest prompt first.
    ///
    /// A sequence gets no update until its whole prompt is prefilled. After an error, no sequence has advanced.
    pub fn step(&mut self) -> Result<impl Iterator<Item = Update<'_>>> {
        self.step_where(|_| true)
    }

    /// Like [`step`](Self::step), for only those running sequences that are `wanted`.
    pub(super) fn step_where(
        &mut self,
        wanted: fn(&Sequence) -> bool,
    ) -> Result<impl Iterator<Item = Update<'_>>> {
        let Self { model, cache, inputs, sampler, sequences, stepped, .. } = self;
        inputs.clear();
        stepped.clear();
        // Decodes are scheduled before prefills, so that a long prompt holds up no running sequence.
        for decodes in [true, false] {
            let runnable = sequences.iter().enumerate().filter(|(_, sequence)| sequence.is_runnable());
            for (index, sequence) in runnable.take(self.batch).filter(|(_, sequence)| wanted(sequence)) {
                let uncached = &sequence.window()[cache.tokens(sequence.cache_id)..];
                let is_decode = uncached.len() == 1;
                if is_decode == decodes && inputs.add(sequence.cache_id, uncached) {
                    stepped.push(index);
                }
            }
        }
        let rows = stepped.iter().map(|&index| sequences[index].sampler_row());
        let picks =
            inputs.run(&mut model.borrow_mut().model, cache, |logits| sampler.choose(logits, rows))?;
        for (&index, picks) in stepped.iter().zip(picks) {
            let sequence = &mut sequences[index];
            sequence.accept(picks);
            if sequence.finish.is_some() {
                // This frees the pages that were reserved and never filled.
                cache.rewind(sequence.cache_id, cache.tokens(sequence.cache_id));
            } else if sequence.slide() {
                // The tokens that remain have new positions, so they are prefilled again.
                cache.rewind(sequence.cache_id, 0);
            }
        }
        stepped.clear();
        for (index, sequence) in sequences.iter_mut().enumerate() {
            if sequence.pending {
                sequence.pending = false;
                stepped.push(index);
            }
        }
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

    /// Preempts a sequence by recomputation: its pages are freed, and it is prefilled again when it next runs.
    #[cfg(feature = "serve")]
    pub(crate) fn evict(&mut self, id: SequenceId) {
        if let Ok(index) = self.sequences.binary_search_by_key(&id, |sequence| sequence.id) {
            self.cache.rewind(self.sequences[index].cache_id, 0);
        }
    }

    pub(crate) fn bounds(&self) -> Bounds {
        self.bounds
    }

    /// How many of a sequence's prompt tokens were prefix cache hits.
    pub(crate) fn reused(&self, id: SequenceId) -> usize {
        self.sequences.iter().find(|sequence| sequence.id == id).map_or(0, |sequence| sequence.reused)
    }

    /// Whether any sequence of the batch is still in prefill.
    pub(super) fn is_prefilling(&self) -> bool {
        let mut running = self.sequences.iter().filter(|sequence| sequence.finish.is_none()).take(self.batch);
        running.any(Sequence::is_in_prefill)
    }
}

//! The scheduler: continuous batching, chunked prefill and prefix caching.

use std::borrow::BorrowMut;
use std::fmt;

use anyhow::{Result, ensure};
use mila_core::KvCache;
use mila_nn::limits;
use parking_lot::Mutex;

use super::checkpoint::Checkpoint;
use super::decoder::Decoder;
use super::options::EngineOptions;
use super::prefixes::{self, CacheIds, checkpoint_place};
use super::sequence::Sequence;
use super::speculation::DraftModel;
use super::{Bounds, Completion, Sampling, SequenceId, Update};
use crate::model::LanguageModel;

/// The default of [`EngineOptions::draft_tokens`], where it is on.
const DRAFT_TOKENS: usize = 7;
const MOST_DRAFT_TOKENS: usize = 64;

/// An inference engine, which generates tokens for any number of sequences together. It owns its model, or borrows it.
///
/// - **Continuous batching.** Sequences are [added](Self::add) and [removed](Self::remove) between any two steps.
/// - **Chunked prefill.** A [step](Self::step) decodes one token for each running sequence, and spends the rest of
///   [its token budget](EngineOptions::chunk) on prompts, in the same forward pass.
/// - **A paged KV cache.** Keys and values lie in pages of 64 tokens, which are added as sequences grow. Layers with a
///   sliding window give back those that have left it.
/// - **Prefix caching.** A new prompt shares the cached pages of a sequence that starts with the same tokens and is
///   still in the engine. Nothing is kept of a sequence once it is removed.
/// - **Speculative decoding.** A forward pass also verifies [guesses](EngineOptions::draft_tokens) at the tokens to
///   come. Those that were right are given out by the next steps, which need no forward pass for that sequence.
///
/// A sequence's tokens depend neither on what it is batched with nor on guesses: bit for bit on the CPU, and up to rounding on
/// CUDA. A step allocates only for text, constraints and biases, unless a sequence was just added or has outgrown its
/// reserved pages.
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
    decoder: Decoder,
    draft: Option<DraftModel>,
    /// The most guesses that a step verifies.
    draft_tokens: usize,
    /// How many guesses have been verified, and how many of them accepted.
    pub(crate) guessed: usize,
    pub(crate) accepted: usize,
    batch: usize,
    bounds: Bounds,
    /// Waiting, running and finished sequences, oldest first, and so sorted by id.
    sequences: Vec<Sequence>,
    next_id: u64,
    cache_ids: CacheIds,
    keeps_checkpoints: bool,
    /// Indices into `sequences`: first those that the current step runs, and then those that it reports on. It is a
    /// field, like the next, so that a step does not allocate it.
    stepped: Vec<usize>,
    /// Those of `stepped` that get rows of logits, in the order of the rows.
    sampled: Vec<usize>,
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
        let language_model = model.borrow_mut();
        let mut bounds = Bounds::of(language_model);
        let &EngineOptions { batch, chunk, .. } = options;
        let most = bounds.context;
        let context = options.context.unwrap_or(most);
        limits::sizes(&[("batch", batch), ("chunk", chunk)])?;
        ensure!(
            (1..=most).contains(&context),
            "`context` must be from 1 to the model's {most}, got {context}"
        );
        bounds.context = context;
        let has_draft = language_model.draft.is_some();
        // On a GPU, more rows would round differently, so guessing there is left to those who ask for it.
        let guesses_by_default = has_draft || language_model.device()?.backend().is_host();
        let draft_tokens = options.draft_tokens.unwrap_or(if guesses_by_default { DRAFT_TOKENS } else { 0 });
        ensure!(
            draft_tokens <= MOST_DRAFT_TOKENS,
            "`draft_tokens` must be from 0 to {MOST_DRAFT_TOKENS}, got {draft_tokens}"
        );
        let real_vocab = language_model.real_vocab();
        let rows = batch.max(1 + draft_tokens) + options.prompt_rows;
        let decoder = Decoder::new(language_model, options, rows, real_vocab)?;
        ensure!(
            decoder.cache.can_take_back() || !has_draft,
            "the model has a layer with a recurrent state, which can't take a wrong guess back; leave the draft out"
        );
        let draft_tokens = if decoder.cache.can_take_back() { draft_tokens } else { 0 };
        let draft = if draft_tokens > 0 { DraftModel::of(language_model, options)? } else { None };
        Ok(Self {
            decoder,
            draft,
            draft_tokens,
            guessed: 0,
            accepted: 0,
            model,
            batch,
            bounds,
            sequences: Vec::new(),
            next_id: 0,
            cache_ids: CacheIds::default(),
            keeps_checkpoints: options.checkpoints,
            stepped: Vec::new(),
            sampled: Vec::new(),
        })
    }

    /// The model, for its tokenizer and its config.
    pub fn model(&self) -> &LanguageModel {
        self.model.borrow()
    }

    /// The paged KV cache, for its dtype and its size.
    pub fn cache(&self) -> &KvCache {
        &self.decoder.cache
    }

    /// Adds a sequence, which runs from the next step that has room for it.
    ///
    /// Prefix caching happens here, and only here. Of all sequences in the engine, finished ones included, it finds
    /// the one whose cached tokens have the longest prefix in common with `prompt`, and shares those keys and values.
    /// The match is by token, not by page. The prompt's last token is always computed, for its logits. A recurrent state
    /// or a sliding window can't go back far, so such a model shares all of a sequence's cached tokens, or those up to
    /// its [checkpoint](EngineOptions::checkpoints).
    ///
    /// So to keep a conversation or a system prompt cached, remove the old sequence after this call.
    pub fn add(&mut self, prompt: &[u32], sampling: &Sampling) -> Result<SequenceId> {
        self.bounds.check(prompt, sampling)?;
        if let Some(constraint) = &sampling.constraint {
            constraint.expect_model(self.model())?;
        }
        let longest = prompt.len().saturating_add(sampling.max_tokens).min(self.bounds.context);
        self.decoder.cache.expect_room(
            1,
            longest,
            "lower `--max-tokens`, shorten the prompt, or use `--cache f16`",
        )?;
        let id = SequenceId(self.next_id);
        let cache_id = self.cache_ids.take();
        let mut sequence = Sequence::new(
            id,
            cache_id,
            prompt,
            sampling,
            self.model(),
            self.bounds.context,
            self.draft_tokens,
        );
        if sequence.finish.is_none() {
            self.allocate_cache(&mut sequence).inspect_err(|_| self.give_back(&sequence))?;
        }
        self.next_id += 1;
        self.sequences.push(sequence);
        for list in [&mut self.stepped, &mut self.sampled] {
            list.clear();
            list.reserve(self.sequences.len());
        }
        Ok(id)
    }

    /// Forks the longest cached prefix for a new sequence and, unless it has to wait, reserves its pages.
    fn allocate_cache(&mut self, sequence: &mut Sequence) -> Result<()> {
        // The last token always goes through the model, for its logits. So do all of a prompt that is scored.
        let reusable = if sequence.is_scoring_prompt() { 0 } else { sequence.window().len() - 1 };
        let reusable = &sequence.window()[..reusable];
        let cache = &mut self.decoder.cache;
        if let Some((tokens, source)) = prefixes::longest_cached(reusable, &self.sequences, cache) {
            cache.fork(source, sequence.cache_id, tokens)?;
            sequence.reused = tokens;
            if let Some(cache) = self.draft.as_mut().map(DraftModel::cache_mut) {
                cache.fork(
                    source,
                    sequence.cache_id,
                    cache.separable(source, tokens.min(cache.tokens(source))),
                )?;
            }
        }
        if let Some(tokens) = checkpoint_place(sequence, cache).filter(|_| self.keeps_checkpoints) {
            let checkpoint =
                sequence.checkpoint.insert(Checkpoint { cache_id: self.cache_ids.take(), tokens });
            cache.reserve(checkpoint.cache_id, 0)?;
            checkpoint.make_if_due(sequence.cache_id, cache)?;
        }
        let running = self.sequences.iter().filter(|other| other.is_runnable()).count();
        let tokens = if running < self.batch { sequence.reservation() } else { 0 };
        cache.reserve(sequence.cache_id, tokens)?;
        if let Some(draft) = &mut self.draft {
            draft.reserve(sequence.cache_id, tokens)?;
        }
        Ok(())
    }

    /// The model's KV cache, and the draft's.
    fn caches(&mut self) -> impl Iterator<Item = &mut KvCache> {
        [&mut self.decoder.cache].into_iter().chain(self.draft.as_mut().map(DraftModel::cache_mut))
    }

    fn free_cache(&mut self, cache_ids: impl Iterator<Item = usize>) {
        for cache_id in cache_ids {
            self.caches().for_each(|cache| cache.rewind(cache_id, 0));
        }
    }

    /// Frees a sequence's pages and its ids in the KV cache.
    fn give_back(&mut self, sequence: &Sequence) {
        self.free_cache(sequence.cache_ids());
        self.cache_ids.give_back(sequence.cache_ids());
    }

    /// Removes a sequence, finished or not, and frees the pages that no other shares. Until this call a finished
    /// sequence keeps its pages, for prefix caching. Returns `None` if the sequence was already removed.
    pub fn remove(&mut self, id: SequenceId) -> Option<Completion> {
        let sequence =
            self.sequences.remove(self.sequences.binary_search_by_key(&id, |other| other.id).ok()?);
        self.give_back(&sequence);
        Some(sequence.complete())
    }

    /// Whether every sequence has finished, and a step has reported that.
    pub fn is_idle(&self) -> bool {
        self.sequences.iter().all(|sequence| sequence.finish.is_some() && !sequence.pending)
    }

    /// Gives each running sequence a token, with at most one forward pass of the model. That spends the rest of the token budget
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
        let runnable = self.sequences.iter().enumerate().filter(|(_, sequence)| sequence.is_runnable());
        self.stepped.clear();
        self.stepped.extend(
            runnable.take(self.batch).filter(|(_, sequence)| wanted(sequence)).map(|(index, _)| index),
        );
        self.schedule()?;
        self.sample()?;
        self.follow_constraints();
        for position in 0..self.stepped.len() {
            self.advance(self.stepped[position]);
        }
        let Self { sequences, stepped, .. } = self;
        stepped.clear();
        for (index, sequence) in sequences.iter_mut().enumerate() {
            if sequence.pending {
                sequence.pending = false;
                stepped.push(index);
            }
        }
        Ok(stepped.iter().map(|&index| sequences[index].update()))
    }

    /// Fills the ragged batch with the tokens of the `stepped` sequences that need the model.
    fn schedule(&mut self) -> Result<()> {
        let Self { model, decoder: Decoder { cache, inputs, .. }, sequences, .. } = self;
        inputs.clear();
        self.sampled.clear();
        let needing_the_model =
            self.stepped.iter().map(|&index| &sequences[index]).filter(|sequence| !sequence.has_sampled());
        // Each of them can count on one row of logits.
        let mut promised_rows = needing_the_model.clone().count();
        let rows: usize =
            needing_the_model.map(|sequence| sequence.window().len() - cache.tokens(sequence.cache_id)).sum();
        // Guesses are cheap only while the step is bound by memory, so they get the rows that it has to spare.
        let mut spare_rows = (1 + self.draft_tokens).min(inputs.room()).saturating_sub(rows);
        // Decodes are scheduled before prefills, so that a long prompt holds up no running sequence.
        for decodes in [true, false] {
            for &index in &self.stepped {
                let sequence = &mut sequences[index];
                let cached = cache.tokens(sequence.cache_id);
                if sequence.has_sampled() || (sequence.window().len() == cached + 1) != decodes {
                    continue;
                }
                sequence.guesses.clear();
                promised_rows -= 1;
                if decodes && !sequence.is_scoring_prompt() {
                    let draft = self.draft.as_mut().zip(model.borrow_mut().draft.as_deref_mut());
                    sequence.guess(spare_rows, draft)?;
                    spare_rows -= sequence.guesses.to_verify().len();
                }
                if sequence.join_step(inputs, cached, promised_rows) {
                    self.sampled.push(index);
                }
            }
        }
        Ok(())
    }

    /// Runs the ragged batch, and gives the `sampled` sequences their tokens. The caches forget the wrong guesses.
    fn sample(&mut self) -> Result<()> {
        let Self { model, decoder: Decoder { cache, inputs, sampler }, sequences, .. } = self;
        let rows = self.sampled.iter().flat_map(|&index| sequences[index].sampler_rows());
        let mut picks =
            inputs.run(&mut model.borrow_mut().model, cache, |logits| sampler.choose(logits, rows))?;
        for &index in &self.sampled {
            let sequence = &mut sequences[index];
            let guessed = sequence.guesses.to_verify().len();
            let rows = sequence.rows();
            let accepted = sequence.keep_samples(picks.clone().take(rows));
            picks.nth(rows - 1);
            self.guessed += guessed;
            self.accepted += accepted;
            let kept = sequence.window().len() + accepted;
            cache.take_back(sequence.cache_id, kept);
            if let Some(draft) = &mut self.draft {
                draft.cache_mut().take_back(sequence.cache_id, kept);
            }
        }
        for sequence in self.stepped.iter().map(|&index| &sequences[index]) {
            if let Some(checkpoint) = sequence.checkpoint {
                checkpoint.make_if_due(sequence.cache_id, cache)?;
            }
        }
        Ok(())
    }

    /// Finds the next masks of the constrained sequences, on all of the device's threads.
    fn follow_constraints(&mut self) {
        let Self { decoder, sequences, stepped, .. } = self;
        let count = stepped.iter().filter(|&&index| sequences[index].has_token_to_follow()).count();
        if count == 0 {
            return;
        }
        let is_due = |(index, sequence): &(usize, &mut Sequence)| {
            sequence.has_token_to_follow() && stepped.binary_search(index).is_ok()
        };
        let due = Mutex::new(sequences.iter_mut().enumerate().filter(is_due));
        decoder.inputs.logits.device().backend().run_on_host(count, &|| {
            let next = due.lock().next();
            if let Some((_, sequence)) = next {
                sequence.follow_constraint();
            }
        });
    }

    /// Appends the next sampled token of a sequence, unless it is still in prefill.
    fn advance(&mut self, index: usize) {
        let sequence = &mut self.sequences[index];
        if !sequence.has_sampled() {
            return;
        }
        let cache_id = sequence.cache_id;
        let before = sequence.window().len();
        sequence.advance();
        if sequence.finish.is_some() {
            // This frees the pages that were reserved and never filled.
            self.caches().for_each(|cache| cache.rewind(cache_id, before.min(cache.tokens(cache_id))));
        } else if sequence.slide() {
            // The tokens that remain have new positions, so they are prefilled again.
            let cache_ids = sequence.cache_ids();
            self.free_cache(cache_ids);
        }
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
            self.free_cache(self.sequences[index].cache_ids());
        }
    }

    /// How many of a sequence's tokens are in the KV cache.
    #[cfg(feature = "serve")]
    pub(crate) fn cached_tokens(&self, id: SequenceId) -> usize {
        let index = self.sequences.binary_search_by_key(&id, |sequence| sequence.id);
        index.map_or(0, |index| self.decoder.cache.tokens(self.sequences[index].cache_id))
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

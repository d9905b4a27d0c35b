//! The paged KV cache: the keys and values of the sequences being decoded.

mod pages;
mod position;
mod states;
mod upload;

use std::fmt;

use anyhow::{Result, ensure};
use pages::Pages;
pub use position::{CacheView, Position};
use states::States;
pub use states::{SequenceState, StateView};
use upload::Upload;

use crate::memory::{Need, total};
use crate::{DType, Device};

/// The tokens in one page of the cache.
pub const PAGE: usize = 64;

/// What a built module needs of a [`KvCache`].
#[derive(Clone, Debug)]
pub struct CacheLayout {
    device: Device,
    dtype: DType,
    layers: Vec<AttentionLayer>,
    /// For each layer with a state of its own, the elements of one sequence's and their type.
    states: Vec<(usize, DType)>,
    context: usize,
}

#[derive(Clone, Copy, Debug)]
struct AttentionLayer {
    /// The elements of one token's keys and values.
    width: usize,
    window: Option<usize>,
    /// Its index among the layers that have this window.
    pool: usize,
}

impl CacheLayout {
    /// A layout with no layers yet, for keys and values of `dtype`.
    pub fn new(device: &Device, dtype: DType) -> Self {
        Self {
            device: device.clone(),
            dtype,
            layers: Vec::new(),
            states: Vec::new(),
            context: i32::MAX as usize,
        }
    }

    /// Adds an attention layer and gives its index.
    pub fn add_layer(&mut self, width: usize, window: Option<usize>) -> usize {
        let pool = self.layers.iter().filter(|layer| layer.window == window).count();
        self.layers.push(AttentionLayer { width, window, pool });
        self.layers.len() - 1
    }

    /// Refuses sequences that are longer than this.
    pub fn limit_context(&mut self, context: usize) {
        self.context = self.context.min(context);
    }

    /// This layout, with keys and values rounded to `dtype`.
    pub fn stored_as(&self, dtype: DType) -> Result<Self> {
        let narrow = matches!(dtype, DType::BF16 | DType::F16);
        ensure!(
            narrow || dtype == self.dtype || (dtype == DType::F32 && self.dtype != DType::F64),
            "beside {} activations the cache can't hold {dtype}; use {}, f16 or bf16",
            self.dtype,
            if self.dtype == DType::F64 { "f64" } else { "f32" }
        );
        Ok(Self { dtype, ..self.clone() })
    }
}

/// A paged KV cache: keys and values for any number of sequences, numbered from 0, in pages that are added as needed.
///
/// Sequences may share pages, which is what prefix caching builds on. A shared page is copied on write.
///
/// The cache also holds each layer's [`SequenceState`], if any. Such a state sums up a whole sequence, so a sequence
/// that has one can't be cut short.
///
/// Make one with `Plan::new_cache`. It takes memory only as tokens arrive.
///
/// ```
/// use mila::nn::{Attention, AttentionConfig};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let mut attention = Attention::new(AttentionConfig::new(8, 2), &device)?;
/// let plan = attention.build(Build::evaluation([1, 4, 8]))?; // up to 4 tokens in a step
/// let (mut cache, mut out) = (plan.new_cache()?, plan.new_output()?);
/// let tokens = |count| Tensor::from_fn([1, count, 8], DType::F32, &device, |i| (i as f64).sin());
///
/// attention.decode(&tokens(3)?, &mut out, cache.advance(&[(0, 3)])?)?; // a prompt
/// cache.fork(0, 1, 3)?; // sequence 1 shares it
/// attention.decode(&tokens(2)?, &mut out, cache.advance(&[(0, 1), (1, 1)])?)?; // a token for each
/// assert_eq!((cache.tokens(0), cache.tokens(1)), (4, 4));
/// # Ok::<(), mila::Error>(())
/// ```
pub struct KvCache {
    layout: CacheLayout,
    /// The tokens that each sequence holds.
    tokens: Vec<usize>,
    /// One for each sliding window that the layers have, or lack.
    groups: Vec<Pages>,
    states: States,
    /// The most tokens that a step is expected to give a sequence, if pages are given back as they leave a window.
    sliding_step: Option<usize>,
    /// Each sequence of the current step, with the tokens that it had before.
    step: Vec<(usize, usize)>,
    /// The position and the sequence id of each row of the current step: `[rows, 1]` each.
    row_positions: Upload,
    row_sequences: Upload,
    /// The first row of each sequence of the current step, and then the number of rows.
    starts: Upload,
    /// The most tokens that one sequence gets in the current step.
    longest: usize,
}

impl KvCache {
    /// An empty cache.
    #[doc(hidden)]
    pub fn new(layout: &CacheLayout) -> Result<Self> {
        let firsts = layout.layers.iter().filter(|layer| layer.pool == 0);
        Ok(Self {
            layout: layout.clone(),
            tokens: Vec::new(),
            groups: firsts.map(|layer| Pages::new(layout, layer.window)).collect::<Result<_>>()?,
            states: States::new(layout)?,
            sliding_step: None,
            step: Vec::new(),
            row_positions: Upload::new(&layout.device)?,
            row_sequences: Upload::new(&layout.device)?,
            starts: Upload::new(&layout.device)?,
            longest: 0,
        })
    }

    /// From now on, layers with a sliding window give back the pages that have left it, so their memory stops growing.
    /// `step` is the most tokens that a sequence gets at once, for which [`reserve`](Self::reserve) leaves room.
    ///
    /// A sequence can then always be cut short by 64 tokens, but by more only while it has the pages for that.
    pub fn slide_windows(&mut self, step: usize) {
        self.sliding_step = Some(step.min(self.layout.context));
    }

    /// The shortest window whose pages are given back.
    #[doc(hidden)]
    pub fn shortest_window(&self) -> Option<usize> {
        self.sliding_step.and(self.groups.iter().filter_map(Pages::window).min())
    }

    /// The tokens that `sequence` holds, which is the position of its next one.
    pub fn tokens(&self, sequence: usize) -> usize {
        self.tokens.get(sequence).copied().unwrap_or(0)
    }

    /// The memory of all pages and states, used or free.
    pub fn bytes(&self) -> usize {
        self.groups.iter().map(Pages::bytes).sum::<usize>() + self.states.bytes()
    }

    /// The memory that one token takes.
    pub fn token_bytes(&self) -> usize {
        self.groups.iter().map(Pages::page_bytes).sum::<usize>() / PAGE
    }

    /// The bytes that decoding reads for a token that has this many before it.
    #[doc(hidden)]
    pub fn bytes_read(&self, tokens: usize) -> usize {
        let seen = |pages: &Pages| tokens.min(pages.window().unwrap_or(tokens)) * pages.page_bytes() / PAGE;
        self.groups.iter().map(seen).sum::<usize>() + self.states.sequence_bytes()
    }

    /// The type that keys and values are held in.
    pub fn dtype(&self) -> DType {
        self.layout.dtype
    }

    /// Forgets every sequence, and keeps the memory for new ones.
    pub fn reset(&mut self) {
        for sequence in 0..self.tokens.len() {
            self.rewind(sequence, 0);
        }
    }

    /// How much of a prefix of `tokens` can be kept without the rest of `sequence`: all, or none if a layer has a state
    /// or has given back pages that the prefix needs.
    #[doc(hidden)]
    pub fn separable(&self, sequence: usize, tokens: usize) -> usize {
        let can_cut = || {
            self.states.is_empty() && self.groups.iter().all(|pages| pages.can_go_on_from(sequence, tokens))
        };
        if tokens >= self.tokens(sequence) || can_cut() { tokens } else { 0 }
    }

    /// Forgets all but the first `tokens` of `sequence`, and frees their pages for others. If a layer has a
    /// [`SequenceState`], to forget any token is to forget all. So it is if the rest needs pages that
    /// [were given back](Self::slide_windows).
    pub fn rewind(&mut self, sequence: usize, tokens: usize) {
        let tokens = self.separable(sequence, tokens);
        let Some(held) = self.tokens.get_mut(sequence).filter(|held| tokens <= **held) else { return };
        *held = tokens;
        for pages in &mut self.groups {
            pages.truncate(sequence, tokens);
        }
    }

    /// Whether a sequence can be cut short, which it can't if a layer has a [`SequenceState`].
    #[doc(hidden)]
    pub fn can_take_back(&self) -> bool {
        self.states.is_empty()
    }

    /// Like [`rewind`](Self::rewind), but the sequence keeps the pages that are its own, for the tokens to come.
    #[doc(hidden)]
    pub fn take_back(&mut self, sequence: usize, tokens: usize) {
        if tokens >= self.tokens(sequence) {
            return;
        }
        let can_cut = tokens > 0 && self.separable(sequence, tokens) == tokens;
        if can_cut && self.groups.iter().all(|pages| pages.owns_pages_after(sequence, tokens)) {
            self.tokens[sequence] = tokens;
        } else {
            self.rewind(sequence, tokens);
        }
    }

    /// Replaces sequence `to` with the first `tokens` of sequence `from`. They share those pages.
    pub fn fork(&mut self, from: usize, to: usize, tokens: usize) -> Result<()> {
        let held = self.tokens(from);
        ensure!(tokens <= held, "can't fork {tokens} tokens of sequence {from}, which holds {held}");
        ensure!(
            self.separable(from, tokens) == tokens,
            "{}, so fork all {held} tokens of sequence {from}, or none",
            if self.can_take_back() {
                "a sliding window has left those tokens"
            } else {
                "a layer keeps a state for each sequence"
            }
        );
        self.open(to)?;
        if from == to {
            self.rewind(to, tokens);
            return Ok(());
        }
        if tokens > 0 {
            self.states.copy(from, to)?;
        }
        self.rewind(to, 0);
        for pages in &mut self.groups {
            pages.share(from, to, tokens);
        }
        self.tokens[to] = tokens;
        Ok(())
    }

    /// Makes room for `sequence` to reach `tokens`, so that the steps up to there allocate nothing.
    pub fn reserve(&mut self, sequence: usize, tokens: usize) -> Result<()> {
        self.make_room(sequence, tokens, self.sliding_step)
    }

    /// With a `sliding_step`, a window gets only the pages that it holds at once, which it then uses in turn.
    fn make_room(&mut self, sequence: usize, tokens: usize, sliding_step: Option<usize>) -> Result<()> {
        let context = self.layout.context;
        ensure!(tokens <= context, "{tokens} tokens do not fit in the context of {context}");
        self.open(sequence)?;
        let held = self.tokens[sequence];
        for pages in &mut self.groups {
            if self.sliding_step.is_some() {
                pages.release(sequence, held);
            }
            pages.reserve(sequence, held, tokens, pages.most_held(sliding_step))?;
        }
        Ok(())
    }

    fn open(&mut self, sequence: usize) -> Result<()> {
        const MOST_SEQUENCES: usize = 1 << 16;
        ensure!(sequence < MOST_SEQUENCES, "sequences are numbered below {MOST_SEQUENCES}, got {sequence}");
        self.tokens.resize(self.tokens.len().max(sequence + 1), 0);
        for pages in &mut self.groups {
            pages.open(sequence);
        }
        self.states.open(sequence)
    }

    /// Fails unless there is the memory to hold this many sequences of this many tokens.
    #[doc(hidden)]
    pub fn expect_room(&self, sequences: usize, tokens: usize, fix: &str) -> Result<()> {
        let held = |pages: &Pages| {
            tokens.div_ceil(PAGE).min(pages.most_held(self.sliding_step)).saturating_mul(pages.page_bytes())
        };
        let each = total(self.groups.iter().map(held).chain([self.states.sequence_bytes()]));
        let need = Need::new(each.saturating_mul(sequences)).holding(self.bytes());
        need.expect_on(&self.layout.device, format_args!("a KV cache of {sequences} x {tokens} tokens"), fix)
    }

    /// Starts a step in which each `(sequence, tokens)` gets that many more tokens, and gives the
    /// position to decode at. The step's input has their rows one after another, in this order. If `decode`
    /// fails, the sequences are rewound to where they were.
    pub fn advance(&mut self, additions: &[(usize, usize)]) -> Result<Position<'_>> {
        for (index, &(sequence, tokens)) in additions.iter().enumerate() {
            let repeated = additions[..index].iter().any(|earlier| earlier.0 == sequence);
            ensure!(!repeated, "sequence {sequence} is in the step twice; give its tokens together");
            self.make_room(sequence, self.tokens(sequence).saturating_add(tokens), None)?;
            if self.tokens(sequence) == 0 {
                self.states.clear(sequence)?;
            }
        }
        self.step.clear();
        self.longest = additions.iter().map(|&(_, tokens)| tokens).max().unwrap_or(0);
        self.starts.host.push(0);
        for &(sequence, tokens) in additions {
            let start = self.tokens[sequence];
            self.step.push((sequence, start));
            self.row_positions.host.extend(start as i32..(start + tokens) as i32);
            self.row_sequences.host.extend(std::iter::repeat_n(sequence as i32, tokens));
            self.starts.host.push(self.row_positions.host.len() as i32);
            self.tokens[sequence] += tokens;
        }
        self.row_positions.send(1)?;
        self.row_sequences.send(1)?;
        self.starts.send(1)?;
        for pages in &mut self.groups {
            pages.send_table()?;
        }
        Ok(Position { start: 0, cache: Some(self) })
    }

    /// Undoes the last `advance`, whose keys and values may never have been written.
    #[doc(hidden)]
    pub fn take_back_step(&mut self) {
        while let Some((sequence, tokens)) = self.step.pop() {
            self.rewind(sequence, tokens);
        }
    }
}

impl fmt::Debug for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KvCache")
            .field("dtype", &self.dtype())
            .field("tokens", &self.tokens)
            .finish_non_exhaustive()
    }
}

//! The paged KV cache: the keys and values of the sequences being decoded.

mod position;
mod states;

use std::fmt;

use anyhow::{Result, ensure};
pub use position::{CacheView, Position};
use states::States;
pub use states::{SequenceState, StateView};

use crate::memory::Need;
use crate::{DType, Device, Tensor};

/// The tokens in one page of the cache.
pub const PAGE: usize = 64;

/// What a built module needs of a [`KvCache`].
#[derive(Clone, Debug)]
pub struct CacheLayout {
    device: Device,
    dtype: DType,
    /// For each attention layer, the elements of one token's keys and values.
    widths: Vec<usize>,
    /// For each layer with a state of its own, the elements of one sequence's and their type.
    states: Vec<(usize, DType)>,
    context: usize,
}

impl CacheLayout {
    /// A layout with no layers yet, for keys and values of `dtype`.
    pub fn new(device: &Device, dtype: DType) -> Self {
        Self {
            device: device.clone(),
            dtype,
            widths: Vec::new(),
            states: Vec::new(),
            context: i32::MAX as usize,
        }
    }

    /// Adds a layer and gives its index.
    pub fn add_layer(&mut self, width: usize) -> usize {
        self.widths.push(width);
        self.widths.len() - 1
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

#[derive(Default)]
struct Sequence {
    tokens: usize,
    pages: Vec<i32>,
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
    sequences: Vec<Sequence>,
    /// One for each layer: `[pages, PAGE * width]`. The order within a page is the back end's.
    pools: Vec<Tensor>,
    states: States,
    /// The reference count of each page: how many sequences hold it.
    holders: Vec<u32>,
    /// The pages that no sequence holds.
    free: Vec<i32>,
    /// Each sequence of the current step, with the tokens that it had before.
    step: Vec<(usize, usize)>,
    /// The position and the sequence id of each row of the current step: `[rows, 1]` each.
    row_positions: Upload,
    row_sequences: Upload,
    /// The first row of each sequence of the current step, and then the number of rows.
    starts: Upload,
    /// The most tokens that one sequence gets in the current step.
    longest: usize,
    /// The page table: `[sequences, pages of the longest]`, padded with -1.
    table: Upload,
}

/// Indices on the device, and the host's staging buffer for them.
struct Upload {
    host: Vec<i32>,
    device: Tensor,
}

impl Upload {
    fn new(device: &Device) -> Result<Self> {
        const INITIAL_CAPACITY: usize = 1024;
        Ok(Self {
            host: Vec::with_capacity(INITIAL_CAPACITY),
            device: Tensor::zeros([INITIAL_CAPACITY], DType::I32, device)?,
        })
    }

    fn send(&mut self, width: usize) -> Result<()> {
        let shape = [self.host.len() / width, width];
        if self.host.len() * size_of::<i32>() > self.device.capacity() {
            self.device = Tensor::zeros([self.host.capacity()], DType::I32, self.device.device())?;
        }
        self.device.fit(shape)?;
        self.device.write(&self.host)?;
        self.host.clear();
        Ok(())
    }
}

impl KvCache {
    /// An empty cache.
    #[doc(hidden)]
    pub fn new(layout: &CacheLayout) -> Result<Self> {
        let empty = |&width| Tensor::zeros([0, PAGE * width], layout.dtype, &layout.device);
        Ok(Self {
            layout: layout.clone(),
            sequences: Vec::new(),
            pools: layout.widths.iter().map(empty).collect::<Result<_>>()?,
            states: States::new(layout)?,
            holders: Vec::new(),
            free: Vec::new(),
            step: Vec::new(),
            row_positions: Upload::new(&layout.device)?,
            row_sequences: Upload::new(&layout.device)?,
            starts: Upload::new(&layout.device)?,
            longest: 0,
            table: Upload::new(&layout.device)?,
        })
    }

    /// The tokens that `sequence` holds, which is the position of its next one.
    pub fn tokens(&self, sequence: usize) -> usize {
        self.sequences.get(sequence).map_or(0, |sequence| sequence.tokens)
    }

    /// The memory of all pages and states, used or free.
    pub fn bytes(&self) -> usize {
        self.pools.iter().map(Tensor::bytes).sum::<usize>() + self.states.bytes()
    }

    /// The memory that one token takes.
    pub fn token_bytes(&self) -> usize {
        self.layout.widths.iter().sum::<usize>() * self.layout.dtype.bytes()
    }

    /// The type that keys and values are held in.
    pub fn dtype(&self) -> DType {
        self.layout.dtype
    }

    /// Forgets every sequence, and keeps the memory for new ones.
    pub fn reset(&mut self) {
        for sequence in 0..self.sequences.len() {
            self.rewind(sequence, 0);
        }
    }

    /// How much of a prefix of `tokens` can be kept without the rest of `sequence`: all, or none if a layer has a state.
    #[doc(hidden)]
    pub fn separable(&self, sequence: usize, tokens: usize) -> usize {
        if self.states.is_empty() || tokens >= self.tokens(sequence) { tokens } else { 0 }
    }

    /// Forgets all but the first `tokens` of `sequence`, and frees their pages for others. If a layer has a
    /// [`SequenceState`], to forget any token is to forget all.
    pub fn rewind(&mut self, sequence: usize, tokens: usize) {
        let tokens = self.separable(sequence, tokens);
        let Some(sequence) = self.sequences.get_mut(sequence).filter(|sequence| tokens <= sequence.tokens)
        else {
            return;
        };
        sequence.tokens = tokens;
        for page in sequence.pages.drain(tokens.div_ceil(PAGE)..).rev() {
            self.holders[page as usize] -= 1;
            if self.holders[page as usize] == 0 {
                self.free.push(page);
            }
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
        let Some(held) = self.sequences.get(sequence).filter(|held| tokens < held.tokens) else { return };
        let mut later_pages = held.pages.iter().skip(tokens.div_ceil(PAGE));
        if self.can_take_back() && later_pages.all(|&page| self.holders[page as usize] == 1) {
            self.sequences[sequence].tokens = tokens;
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
            "a layer keeps a state for each sequence, so fork all {held} tokens of sequence {from}, or none"
        );
        self.open(to)?;
        if from != to && tokens > 0 {
            self.states.copy(from, to)?;
        }
        self.rewind(to, if from == to { tokens } else { 0 });
        for index in self.sequences[to].pages.len()..tokens.div_ceil(PAGE) {
            let page = self.sequences[from].pages[index];
            self.holders[page as usize] += 1;
            self.sequences[to].pages.push(page);
        }
        self.sequences[to].tokens = tokens;
        Ok(())
    }

    /// Makes room for `sequence` to reach `tokens`, so that the steps up to there allocate nothing.
    pub fn reserve(&mut self, sequence: usize, tokens: usize) -> Result<()> {
        let context = self.layout.context;
        ensure!(tokens <= context, "{tokens} tokens do not fit in the context of {context}");
        self.open(sequence)?;
        let Sequence { tokens: held, ref pages } = self.sequences[sequence];
        // Only the page that the next token falls in can be both shared and written to.
        let shared = pages.get(held / PAGE).filter(|&&page| tokens > held && self.holders[page as usize] > 1);
        let shared = shared.copied();
        let added = tokens.div_ceil(PAGE).saturating_sub(pages.len());
        let missing = (added + usize::from(shared.is_some())).saturating_sub(self.free.len());
        if missing > 0 {
            self.grow(missing)?;
        }
        if let Some(shared) = shared {
            let copy = self.free[self.free.len() - 1];
            for pool in &mut self.pools {
                pool.copy_row(shared as usize, copy as usize)?;
            }
            self.free.pop();
            self.holders[shared as usize] -= 1;
            self.holders[copy as usize] = 1;
            self.sequences[sequence].pages[held / PAGE] = copy;
        }
        for page in self.free.drain(self.free.len() - added..).rev() {
            self.holders[page as usize] = 1;
            self.sequences[sequence].pages.push(page);
        }
        Ok(())
    }

    fn open(&mut self, sequence: usize) -> Result<()> {
        const MOST_SEQUENCES: usize = 1 << 16;
        ensure!(sequence < MOST_SEQUENCES, "sequences are numbered below {MOST_SEQUENCES}, got {sequence}");
        self.sequences.resize_with(self.sequences.len().max(sequence + 1), Sequence::default);
        self.states.open(sequence)
    }

    /// Fails unless there is the memory to hold this many sequences of this many tokens.
    #[doc(hidden)]
    pub fn expect_room(&self, sequences: usize, tokens: usize, fix: &str) -> Result<()> {
        let pages = tokens.div_ceil(PAGE).saturating_mul(sequences);
        let need = Need::new(pages.saturating_mul(PAGE * self.token_bytes())).holding(self.bytes());
        need.expect_on(&self.layout.device, format_args!("a KV cache of {sequences} x {tokens} tokens"), fix)
    }

    /// Adds at least `missing` pages. It doubles them where memory allows, so that copies are rare.
    fn grow(&mut self, missing: usize) -> Result<()> {
        let held = self.holders.len();
        let fits = |pages: usize| {
            // While a layer's pool is copied, the old one is there too.
            let copied = self.pools.iter().map(Tensor::bytes).max().unwrap_or(0);
            let bytes = pages.saturating_mul(PAGE * self.token_bytes()).saturating_add(copied);
            Need::new(bytes).holding(self.bytes()).expect_on(
                &self.layout.device,
                format_args!("a KV cache of {} tokens", pages * PAGE),
                "run fewer sequences at once, shorten them, or use `--cache f16`",
            )
        };
        let mut added = missing.max(held);
        while added > missing && fits(held + added).is_err() {
            added = missing.max(added / 2);
        }
        let pages = held + added;
        fits(pages)?;
        // Some pools are larger already if memory ran out halfway before.
        for pool in &mut self.pools {
            if pool.shape().rows() < pages {
                pool.grow_rows(pages)?;
            }
        }
        self.free.extend((self.holders.len() as i32..pages as i32).rev());
        self.holders.resize(pages, 0);
        Ok(())
    }

    /// Starts a step in which each `(sequence, tokens)` gets that many more tokens, and gives the
    /// position to decode at. The step's input has their rows one after another, in this order. If `decode`
    /// fails, the sequences are rewound to where they were.
    pub fn advance(&mut self, additions: &[(usize, usize)]) -> Result<Position<'_>> {
        for (index, &(sequence, tokens)) in additions.iter().enumerate() {
            let repeated = additions[..index].iter().any(|earlier| earlier.0 == sequence);
            ensure!(!repeated, "sequence {sequence} is in the step twice; give its tokens together");
            self.reserve(sequence, self.tokens(sequence).saturating_add(tokens))?;
            if self.tokens(sequence) == 0 {
                self.states.clear(sequence)?;
            }
        }
        self.step.clear();
        self.longest = additions.iter().map(|&(_, tokens)| tokens).max().unwrap_or(0);
        self.starts.host.push(0);
        for &(sequence, tokens) in additions {
            let start = self.sequences[sequence].tokens;
            self.step.push((sequence, start));
            self.row_positions.host.extend(start as i32..(start + tokens) as i32);
            self.row_sequences.host.extend(std::iter::repeat_n(sequence as i32, tokens));
            self.starts.host.push(self.row_positions.host.len() as i32);
            self.sequences[sequence].tokens += tokens;
        }
        let width = self.sequences.iter().map(|sequence| sequence.pages.len()).max().unwrap_or(0).max(1);
        for sequence in &self.sequences {
            self.table.host.extend(sequence.pages.iter().copied().chain(std::iter::repeat(-1)).take(width));
        }
        self.row_positions.send(1)?;
        self.row_sequences.send(1)?;
        self.starts.send(1)?;
        self.table.send(width)?;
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
        let tokens = Vec::from_iter(self.sequences.iter().map(|sequence| sequence.tokens));
        f.debug_struct("KvCache")
            .field("dtype", &self.dtype())
            .field("tokens", &tokens)
            .finish_non_exhaustive()
    }
}

//! The keys and values of the sequences being decoded.

use anyhow::{Context, Result, ensure};

use crate::ops::Positions;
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
    context: usize,
}

impl CacheLayout {
    #[doc(hidden)]
    pub fn new(device: &Device, dtype: DType) -> Self {
        Self { device: device.clone(), dtype, widths: Vec::new(), context: i32::MAX as usize }
    }

    /// Adds a layer and gives its index.
    #[doc(hidden)]
    pub fn add_layer(&mut self, width: usize) -> usize {
        self.widths.push(width);
        self.widths.len() - 1
    }

    #[doc(hidden)]
    pub fn limit_context(&mut self, context: usize) {
        self.context = self.context.min(context);
    }
}

#[derive(Default)]
struct Sequence {
    tokens: usize,
    pages: Vec<i32>,
}

/// Keys and values for any number of sequences, numbered from 0, in pages that are added as needed.
pub struct KvCache {
    layout: CacheLayout,
    sequences: Vec<Sequence>,
    /// One for each layer: `[pages, PAGE * width]`. The order within a page is the back end's.
    pools: Vec<Tensor>,
    pages: usize,
    free: Vec<i32>,
    /// The rows of the current step: `[rows]` each.
    row_positions: Upload,
    row_sequences: Upload,
    /// `[sequences, pages of the longest]`
    table: Upload,
}

/// Indices on the device, and the host's copy that they are made in.
struct Upload {
    host: Vec<i32>,
    device: Tensor,
}

impl Upload {
    fn new(device: &Device) -> Result<Self> {
        const FIRST: usize = 1024;
        Ok(Self { host: Vec::with_capacity(FIRST), device: Tensor::zeros([FIRST], DType::I32, device)? })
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
    /// An empty cache. It takes memory only as tokens arrive.
    pub fn new(layout: &CacheLayout) -> Result<Self> {
        let empty = |&width| Tensor::zeros([0, PAGE * width], layout.dtype, &layout.device);
        Ok(Self {
            layout: layout.clone(),
            sequences: Vec::new(),
            pools: layout.widths.iter().map(empty).collect::<Result<_>>()?,
            pages: 0,
            free: Vec::new(),
            row_positions: Upload::new(&layout.device)?,
            row_sequences: Upload::new(&layout.device)?,
            table: Upload::new(&layout.device)?,
        })
    }

    /// The tokens that `sequence` holds, which is the position of its next one.
    pub fn tokens(&self, sequence: usize) -> usize {
        self.sequences.get(sequence).map_or(0, |sequence| sequence.tokens)
    }

    /// The memory of all pages, used or free.
    pub fn bytes(&self) -> usize {
        self.pools.iter().map(Tensor::bytes).sum()
    }

    /// Forgets all but the first `tokens` of `sequence`, and frees their pages for others.
    pub fn rewind(&mut self, sequence: usize, tokens: usize) {
        if let Some(sequence) = self.sequences.get_mut(sequence).filter(|sequence| tokens <= sequence.tokens)
        {
            sequence.tokens = tokens;
            self.free.extend(sequence.pages.drain(tokens.div_ceil(PAGE)..));
        }
    }

    /// Makes room for `sequence` to reach `tokens`, so that the steps up to there allocate nothing.
    pub fn reserve(&mut self, sequence: usize, tokens: usize) -> Result<()> {
        const MOST_SEQUENCES: usize = 1 << 16;
        let context = self.layout.context;
        ensure!(tokens <= context, "{tokens} tokens do not fit in the context of {context}");
        ensure!(sequence < MOST_SEQUENCES, "sequences are numbered below {MOST_SEQUENCES}, got {sequence}");
        if sequence >= self.sequences.len() {
            self.sequences.resize_with(sequence + 1, Sequence::default);
        }
        let missing = tokens.div_ceil(PAGE).saturating_sub(self.sequences[sequence].pages.len());
        if missing > self.free.len() {
            self.grow((self.pages + missing - self.free.len()).max(2 * self.pages))?;
        }
        let taken = self.free.drain(self.free.len() - missing..);
        self.sequences[sequence].pages.extend(taken.rev());
        Ok(())
    }

    fn grow(&mut self, pages: usize) -> Result<()> {
        for pool in &mut self.pools {
            let mut grown = Tensor::zeros([pages, pool.shape().width()], pool.dtype(), pool.device())?;
            pool.device().backend().copy(pool, &mut grown)?;
            *pool = grown;
        }
        self.free.extend((self.pages as i32..pages as i32).rev());
        self.pages = pages;
        Ok(())
    }

    /// Starts a step in which each `(sequence, tokens)` gets that many more tokens, and gives the
    /// position to decode at. The step's input has their rows one after another, in this order.
    pub fn advance(&mut self, additions: &[(usize, usize)]) -> Result<Position<'_>> {
        for (index, &(sequence, tokens)) in additions.iter().enumerate() {
            let repeated = additions[..index].iter().any(|earlier| earlier.0 == sequence);
            ensure!(!repeated, "sequence {sequence} is in the step twice; give its tokens together");
            self.reserve(sequence, self.tokens(sequence).saturating_add(tokens))?;
        }
        for &(sequence, tokens) in additions {
            let start = self.sequences[sequence].tokens;
            self.row_positions.host.extend(start as i32..(start + tokens) as i32);
            self.row_sequences.host.extend(std::iter::repeat_n(sequence as i32, tokens));
            self.sequences[sequence].tokens += tokens;
        }
        let width = self.sequences.iter().map(|sequence| sequence.pages.len()).max().unwrap_or(0).max(1);
        for sequence in &self.sequences {
            self.table.host.extend(sequence.pages.iter().copied().chain(std::iter::repeat(-1)).take(width));
        }
        self.row_positions.send(1)?;
        self.row_sequences.send(1)?;
        self.table.send(width)?;
        Ok(Position { start: 0, cache: Some(self) })
    }
}

/// Where the tokens given to `decode` stand.
///
/// A plain `usize` converts to one: every sequence of the batch then starts at that position. Attention
/// also needs the earlier tokens, so it takes the position that [`KvCache::advance`] gives.
pub struct Position<'a> {
    start: usize,
    cache: Option<&'a mut KvCache>,
}

impl From<usize> for Position<'_> {
    fn from(start: usize) -> Self {
        Self { start, cache: None }
    }
}

/// One layer's part of the cache, for one step.
pub struct CacheView<'a> {
    /// `[rows, 1]`: a sequence's rows are adjacent, in rising order.
    pub positions: &'a Tensor,
    /// `[rows, 1]`
    pub sequences: &'a Tensor,
    /// `[sequences, pages of the longest]`: indices into `pool`.
    pub table: &'a Tensor,
    /// `[pages, PAGE * width]`
    pub pool: &'a mut Tensor,
}

impl Position<'_> {
    #[doc(hidden)]
    pub fn positions(&self) -> Positions<'_> {
        self.cache
            .as_ref()
            .map_or(Positions::From(self.start), |cache| Positions::Rows(&cache.row_positions.device))
    }

    #[doc(hidden)]
    pub fn cache(&mut self, layer: usize, width: usize) -> Result<CacheView<'_>> {
        let cache =
            self.cache.as_mut().context("attention decodes with a cache; pass `cache.advance(..)`")?;
        ensure!(cache.layout.widths.get(layer) == Some(&width), "the cache was made for another model");
        Ok(CacheView {
            positions: &cache.row_positions.device,
            sequences: &cache.row_sequences.device,
            table: &cache.table.device,
            pool: &mut cache.pools[layer],
        })
    }
}

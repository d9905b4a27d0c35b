//! The pages of the attention layers that have one sliding window, or none. Those layers share a page table.

use anyhow::Result;

use super::upload::Upload;
use super::{CacheLayout, PAGE};
use crate::Tensor;
use crate::memory::Need;

/// Kernels read keys in blocks of up to this many pages, and mask those before the window.
const BLOCK: usize = 2;
/// A page is kept for this many tokens after it has left the window, so that they can be taken back.
const SLACK: usize = PAGE;
/// The entry of the page table where there is no page.
const NO_PAGE: i32 = -1;

/// One sequence's pages.
#[derive(Default)]
struct List {
    pages: Vec<i32>,
    /// How many of the first have left the window, and are [`NO_PAGE`].
    released: usize,
}

pub(super) struct Pages {
    window: Option<usize>,
    /// One for each layer: `[pages, PAGE * width]`. The order within a page is the back end's.
    pub pools: Vec<Tensor>,
    /// The reference count of each page: how many sequences hold it.
    holders: Vec<u32>,
    /// The pages that no sequence holds.
    free: Vec<i32>,
    lists: Vec<List>,
    /// The page table: `[sequences, pages of the longest]`.
    pub table: Upload,
}

impl Pages {
    /// The pages of the layers that have this `window`.
    pub fn new(layout: &CacheLayout, window: Option<usize>) -> Result<Self> {
        let own = layout.layers.iter().filter(|layer| layer.window == window);
        let pools = own.map(|layer| Tensor::zeros([0, PAGE * layer.width], layout.dtype, &layout.device));
        Ok(Self {
            window,
            pools: pools.collect::<Result<_>>()?,
            holders: Vec::new(),
            free: Vec::new(),
            lists: Vec::new(),
            table: Upload::new(&layout.device)?,
        })
    }

    pub fn window(&self) -> Option<usize> {
        self.window
    }

    /// The memory of all pages, used or free.
    pub fn bytes(&self) -> usize {
        self.pools.iter().map(Tensor::bytes).sum()
    }

    /// The memory of one page of every layer.
    pub fn page_bytes(&self) -> usize {
        self.pools.iter().map(|pool| pool.shape().width() * pool.dtype().bytes()).sum()
    }

    /// The most pages that a sequence holds at once, if it releases them and gets at most `step` tokens at a time.
    pub fn most_held(&self, step: Option<usize>) -> usize {
        let sliding = self.window.zip(step);
        sliding.map_or(usize::MAX, |(window, step)| (window + SLACK + step).div_ceil(PAGE) + BLOCK)
    }

    /// The first page that the token at `position` may read.
    fn first_read(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window) / (BLOCK * PAGE) * BLOCK)
    }

    /// Makes room for `sequence`.
    pub fn open(&mut self, sequence: usize) {
        self.lists.resize_with(self.lists.len().max(sequence + 1), List::default);
    }

    /// Whether a sequence still has all that it needs to go on from its first `tokens`.
    pub fn can_go_on_from(&self, sequence: usize, tokens: usize) -> bool {
        self.lists[sequence].released <= self.first_read(tokens)
    }

    /// Whether no other sequence holds any of the pages after those of the first `tokens`.
    pub fn owns_pages_after(&self, sequence: usize, tokens: usize) -> bool {
        let mut later = self.lists[sequence].pages.iter().skip(tokens.div_ceil(PAGE));
        later.all(|&page| self.holders[page as usize] == 1)
    }

    fn let_go(&mut self, page: i32) {
        if page != NO_PAGE {
            self.holders[page as usize] -= 1;
            if self.holders[page as usize] == 0 {
                self.free.push(page);
            }
        }
    }

    /// Lets go of the pages after those of the first `tokens`.
    pub fn truncate(&mut self, sequence: usize, tokens: usize) {
        let kept = tokens.div_ceil(PAGE);
        while self.lists[sequence].pages.len() > kept
            && let Some(page) = self.lists[sequence].pages.pop()
        {
            self.let_go(page);
        }
        self.lists[sequence].released = self.lists[sequence].released.min(kept);
    }

    /// Lets go of the pages that have left the window of a sequence with this many `tokens`.
    pub fn release(&mut self, sequence: usize, tokens: usize) {
        for index in self.lists[sequence].released..self.first_read(tokens.saturating_sub(SLACK)) {
            let page = std::mem::replace(&mut self.lists[sequence].pages[index], NO_PAGE);
            self.lists[sequence].released += 1;
            self.let_go(page);
        }
    }

    /// Gives `to`, which has no pages, those of the first `tokens` of `from`.
    pub fn share(&mut self, from: usize, to: usize, tokens: usize) {
        for index in 0..tokens.div_ceil(PAGE) {
            let page = self.lists[from].pages[index];
            self.lists[to].pages.push(page);
            match page {
                NO_PAGE => self.lists[to].released += 1,
                _ => self.holders[page as usize] += 1,
            }
        }
    }

    /// Gives a sequence that has `held` tokens pages of its own up to `tokens`, as far as it then holds at most `most`.
    pub fn reserve(&mut self, sequence: usize, held: usize, tokens: usize, most: usize) -> Result<()> {
        let List { pages, released } = &mut self.lists[sequence];
        pages.reserve(tokens.div_ceil(PAGE).saturating_sub(pages.len()));
        // Only the page that the next token falls in can be both shared and written to.
        let shared =
            pages.get(held / PAGE).copied().filter(|&page| tokens > held && self.holders[page as usize] > 1);
        let added = tokens.div_ceil(PAGE).min(released.saturating_add(most)).saturating_sub(pages.len());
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
            self.lists[sequence].pages[held / PAGE] = copy;
        }
        for page in self.free.drain(self.free.len() - added..).rev() {
            self.holders[page as usize] = 1;
            self.lists[sequence].pages.push(page);
        }
        Ok(())
    }

    /// Adds at least `missing` pages. It doubles them where memory allows, so that copies are rare.
    fn grow(&mut self, missing: usize) -> Result<()> {
        let held = self.holders.len();
        let fits = |pages: usize| {
            // While a layer's pool is copied, the old one is there too.
            let copied = self.pools.iter().map(Tensor::bytes).max().unwrap_or(0);
            let bytes = pages.saturating_mul(self.page_bytes()).saturating_add(copied);
            Need::new(bytes).holding(self.bytes()).expect_on(
                self.table.device.device(),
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
        self.free.reserve(pages - self.free.len());
        self.free.extend((held as i32..pages as i32).rev());
        self.holders.resize(pages, 0);
        Ok(())
    }

    /// Writes the page table to the device.
    pub fn send_table(&mut self) -> Result<()> {
        let width = self.lists.iter().map(|list| list.pages.len()).max().unwrap_or(0).max(1);
        for list in &self.lists {
            self.table.host.extend(list.pages.iter().copied().chain(std::iter::repeat(NO_PAGE)).take(width));
        }
        self.table.send(width)
    }
}

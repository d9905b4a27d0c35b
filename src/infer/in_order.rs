//! Running any number of prompts through the batch, in bounded memory, with their results in the prompts' order.

use std::collections::VecDeque;

use anyhow::Result;

use super::{Completion, Engine, EngineOptions, Sampling, SequenceId};
use crate::io::progress::Progress;
use crate::model::LanguageModel;

/// For each place in the batch, how many results may wait for an earlier one that is slow.
const WAITING_PER_PLACE: usize = 16;

/// Where a run's progress goes. It is told after every step, so that a caller can stop the run between any two.
pub(super) struct Meter<'a> {
    pub task: &'a str,
    /// How many prompts there will be.
    pub total: usize,
    pub observe: &'a mut dyn FnMut(Progress<'_>),
}

/// Each prompt carries an item `T`, which `emit` gets back with its completion.
pub(super) struct InOrder<'a, T> {
    engine: Engine<&'a mut LanguageModel>,
    /// Sorted by id. A completion is there once its sequence has left the engine.
    queue: VecDeque<(SequenceId, T, Option<Completion>)>,
    running: usize,
    /// They stay in the engine until the next step, so that new prompts can share their cached prefixes.
    finished: Vec<SequenceId>,
    emit: &'a mut dyn FnMut(T, Completion) -> Result<()>,
    emitted: usize,
    meter: Meter<'a>,
}

impl<'a, T> InOrder<'a, T> {
    pub fn new(
        model: &'a mut LanguageModel,
        options: &EngineOptions,
        emit: &'a mut dyn FnMut(T, Completion) -> Result<()>,
        meter: Meter<'a>,
    ) -> Result<Self> {
        let engine = Engine::new(model, options)?;
        Ok(Self { engine, queue: VecDeque::new(), running: 0, finished: Vec::new(), emit, emitted: 0, meter })
    }

    /// Steps until there is room for `prompt`, and adds it.
    pub fn push(&mut self, item: T, prompt: &[u32], sampling: &Sampling) -> Result<()> {
        let batch = self.engine.batch();
        while self.running >= batch || self.queue.len() >= WAITING_PER_PLACE * batch {
            self.step()?;
        }
        self.queue.push_back((self.engine.add(prompt, sampling)?, item, None));
        self.running += 1;
        // The first prompt goes alone, so that the others find what they share with it in the cache.
        while self.queue.len() == 1 && self.engine.is_prefilling() {
            self.step()?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        while !self.queue.is_empty() {
            self.step()?;
        }
        Ok(())
    }

    fn step(&mut self) -> Result<()> {
        for id in self.finished.drain(..) {
            if let Ok(place) = self.queue.binary_search_by_key(&id, |entry| entry.0) {
                self.queue[place].2 = self.engine.remove(id);
            }
        }
        while self.queue.front().is_some_and(|entry| entry.2.is_some()) {
            if let Some((_, item, Some(completion))) = self.queue.pop_front() {
                (self.emit)(item, completion)?;
                self.emitted += 1;
            }
        }
        let Meter { task, total, ref mut observe } = self.meter;
        observe(Progress::Working { task, done: self.emitted as u64, total: total as u64 });
        let updates = self.engine.step()?;
        self.finished.extend(updates.filter(|update| update.finish.is_some()).map(|update| update.sequence));
        self.running -= self.finished.len();
        Ok(())
    }
}

//! Ranks as threads of one process.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

use anyhow::Context;
use mila::nn::{Depth, ModuleExt};
use mila::{Collective, Ranks, Result, Trained};

use super::assert_close;
use super::runs::Scratch;

/// A [`Collective`] made of a channel to and from every rank. When a rank's end is dropped, the others' next call fails.
struct Channels {
    rank: usize,
    to: Vec<Sender<Vec<u8>>>,
    from: Mutex<Vec<Receiver<Vec<u8>>>>,
    on_sum: Arc<dyn Fn(usize) + Send + Sync>,
}

impl Collective for Channels {
    fn rank(&self) -> usize {
        self.rank
    }

    fn count(&self) -> usize {
        self.to.len()
    }

    fn sum(&self, own: &[f32], total: &mut [f32]) -> Result<()> {
        let mut all = own.repeat(self.count());
        self.gather(bytemuck::cast_slice(own), bytemuck::cast_slice_mut(&mut all))?;
        for (at, total) in total.iter_mut().enumerate() {
            *total = all[at..].iter().step_by(own.len()).sum();
        }
        (self.on_sum)(own.len());
        Ok(())
    }

    fn gather(&self, own: &[u8], all: &mut [u8]) -> Result<()> {
        let from = self.from.try_lock().expect("calls must come one at a time");
        for to in &self.to {
            // A lost rank is reported below, when nothing comes from it.
            let _ = to.send(own.to_vec());
        }
        for (rank, (from, part)) in from.iter().zip(all.chunks_exact_mut(own.len())).enumerate() {
            part.copy_from_slice(&from.recv().with_context(|| format!("rank {rank} is lost"))?);
        }
        Ok(())
    }
}

/// Runs `work` as `count` ranks, and gives each one's result. `on_sum` gets the length of each finished all-reduce.
pub fn watched<T: Send>(
    count: usize,
    on_sum: impl Fn(usize) + Send + Sync + 'static,
    work: impl Fn(Ranks) -> T + Sync,
) -> Vec<T> {
    let (mut to, mut from): (Vec<_>, Vec<_>) = (0..count).map(|_| (Vec::new(), Vec::new())).unzip();
    for pair in 0..count * count {
        let (sender, receiver) = channel();
        to[pair / count].push(sender);
        from[pair % count].push(receiver);
    }
    let on_sum = Arc::new(on_sum);
    let work = &work;
    std::thread::scope(|scope| {
        let start = |(rank, (to, from))| {
            let ranks = Ranks::new(Channels { rank, to, from: Mutex::new(from), on_sum: on_sum.clone() });
            scope.spawn(move || work(ranks))
        };
        let threads: Vec<_> = to.into_iter().zip(from).enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn as_ranks<T: Send>(count: usize, work: impl Fn(Ranks) -> T + Sync) -> Vec<T> {
    watched(count, |_| {}, work)
}

pub fn weights(trained: &Trained) -> Vec<Vec<f32>> {
    let parameters = trained.model.model().named_parameters(Depth::All);
    parameters.iter().map(|(_, parameter)| parameter.to_tensor().unwrap().to_vec().unwrap()).collect()
}

/// Every metric that `run` logged, the clock aside, is within 1e-4 of that of `alone`.
#[track_caller]
pub fn assert_follows(scratch: &Scratch, run: &str, alone: &str) {
    let lines = scratch.metrics(run);
    let expected = scratch.metrics(alone);
    assert_eq!(lines.len(), expected.len(), "{run}");
    for (line, expected) in lines.iter().zip(&expected) {
        for (key, expected) in expected.as_object().unwrap().iter().filter(|(key, _)| *key != "elapsed_s") {
            let label = format!("{run}: `{key}` at step {}", line["step"]);
            if let Some(expected) = expected.as_f64() {
                assert!(
                    (line[key].as_f64().unwrap() - expected).abs() < 1e-4,
                    "{label}: {line}, not {expected}"
                );
            } else {
                let [loads, expected] = [&line[key], expected]
                    .map(|loads| serde_json::from_value::<Vec<Vec<f64>>>(loads.clone()).unwrap().concat());
                assert_close(&loads, &expected, 1e-4, &label);
            }
        }
    }
}

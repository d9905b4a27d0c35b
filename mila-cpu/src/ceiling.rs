//! Measures this machine's peak FLOP/s, with FMAs on registers.

use std::hint::black_box;
use std::time::Instant;

use crate::engine::Engine;
use crate::simd::{Simd, Vector};

/// Independent sums: enough to hide an instruction's latency, and few enough for 16 registers.
const CHAINS: usize = 12;
const ROUNDS: usize = 400_000;

/// Floating-point operations a second on all threads, from registers: the best of some tries of a few milliseconds.
pub fn flops<S: Simd>(engine: &Engine<S>) -> f64 {
    let s = engine.simd;
    let tasks = 8 * engine.pool.threads();
    let seconds = |_| {
        let start = Instant::now();
        engine.tasks(
            tasks,
            #[inline(always)]
            |_, _| {
                let factor = s.constant(black_box(1e-3));
                let mut sums = [s.zero(); CHAINS];
                for sum in &mut sums {
                    *sum = black_box(factor);
                }
                for _ in 0..ROUNDS {
                    for sum in &mut sums {
                        *sum = sum.mul_add(factor, factor);
                    }
                }
                for sum in sums {
                    black_box(sum);
                }
            },
        );
        start.elapsed().as_secs_f64()
    };
    (2 * tasks * ROUNDS * CHAINS * S::LANES) as f64 / (0..12).map(seconds).fold(f64::INFINITY, f64::min)
}

//! The bandwidth probe: reading memory with nothing else to do. Its rate is the limit of decoding speed.

use crate::engine::Engine;
use crate::simd::{Simd, Vector, prefetch};

/// A core keeps more reads in flight on several streams than on one.
const STREAMS: usize = 4;
/// The values of one stream of a task. It is no power of two, so the streams fall in different cache sets.
const STREAM: usize = 65 << 10 | 256;
/// The f32 values of a cache line.
const LINE: usize = 16;

/// Reads nearly all of `values` on every thread, and gives the bytes read.
pub fn read<S: Simd<T = f32>>(engine: &Engine<S>, values: &[f32]) -> usize {
    let s = engine.simd;
    let tasks = values.len() / (STREAMS * STREAM);
    engine.tasks(
        tasks,
        #[inline(always)]
        |task, _| {
            let own = &values[task * STREAMS * STREAM..][..STREAMS * STREAM];
            let mut sums = [s.zero(); STREAMS];
            for at in (0..STREAM).step_by(LINE) {
                for (stream, sum) in sums.iter_mut().enumerate() {
                    let line = &own[stream * STREAM + at..][..LINE];
                    prefetch(line.as_ptr().wrapping_byte_add(S::PREFETCH_BYTES.max(1024)));
                    for i in s.steps(LINE) {
                        *sum = *sum + s.load(line, i);
                    }
                }
            }
            std::hint::black_box((sums[0] + sums[1] + sums[2] + sums[3]).sum());
        },
    );
    tasks * STREAMS * STREAM * size_of::<f32>()
}

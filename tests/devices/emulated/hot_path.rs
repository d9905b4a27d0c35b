//! A steady step neither waits nor allocates, and a decoding step is one graph.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use cudarc::driver::sys;
use mila::nn::*;
use mila::prelude::*;
use mila::{CudaOptions, Engine, EngineOptions, LanguageModel, Result, Sampling};

use super::count;
use crate::models::architectures;
use crate::support::{CUDA, open_gpu};

thread_local!(static HEAP_ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_ALLOCATIONS.set(HEAP_ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the system's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the pointer came from the system's allocator, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[derive(Debug, Default, PartialEq)]
struct Calls {
    waits: u64,
    /// GPU allocations, heap allocations and NVRTC compilations.
    allocations: u64,
    launches: u64,
    graphs: u64,
}

/// What this thread asks of the driver during `work`.
fn calls(work: impl FnOnce() -> Result<()>) -> Result<Calls> {
    let names = [c"waits", c"allocations", c"compiles", c"launches", c"matmuls", c"graph_launches"];
    let before = names.map(count);
    let heap = HEAP_ALLOCATIONS.get();
    work()?;
    let [waits, on_gpu, compiles, kernels, matmuls, graphs] =
        std::array::from_fn(|i| count(names[i]) - before[i]);
    let allocations = on_gpu + compiles + HEAP_ALLOCATIONS.get() - heap;
    Ok(Calls { waits, allocations, launches: kernels + matmuls, graphs })
}

fn model(mut config: serde_json::Value, device: &Device) -> Result<Model> {
    config["vocab"] = 19.into();
    Model::new(serde_json::from_value(config)?, device)
}

#[test]
#[ignore = "needs the emulator"]
fn a_training_step_never_waits() -> Result<()> {
    let cases = |(name, config): (_, serde_json::Value)| {
        [(name, config.clone(), OptimizerConfig::adamw(0.01)), (name, config, OptimizerConfig::muon(0.01))]
    };
    for (name, config, rule) in architectures().into_iter().flat_map(cases) {
        let device = open_gpu();
        let mut model = model(config, &device)?;
        let ids = [3, 1, 4, 1, 5, 9];
        model.build(Build::training([2, 3]).dtype(DType::BF16))?;
        let mut optimizer = Optimizer::new(&rule, &model)?;
        let mut batch = [Batch::new(&ids, &ids, 3, &device)?];
        let mut step = || {
            batch[0].fill(&ids, &ids, 3)?;
            model.backpropagate(&batch)?;
            optimizer.step()
        };
        for _ in 0..5 {
            step()?;
        }
        let Calls { waits, allocations, .. } = calls(step)?;
        assert_eq!((waits, allocations), (0, 0), "{name}, {rule:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs the emulator"]
fn a_decoding_step_is_one_graph_until_something_moves() -> Result<()> {
    for (name, config) in architectures() {
        let device = open_gpu();
        let mut model = model(config, &device)?;
        let plan = model.build(Build::evaluation([1, 1]))?;
        let mut cache = plan.new_cache()?;
        let mut logits = plan.new_output()?;
        let id = Tensor::from_slice(&[7], [1, 1], &device)?;
        let mut steps = Vec::new();
        for _ in 0..67 {
            steps.push(calls(|| model.decode(&id, &mut logits, cache.advance(&[(0, 1)])?))?);
        }
        // The first step is remembered and the second captured; at 64 tokens the cache grows, and moves.
        let replayed = Calls { graphs: 1, ..Calls::default() };
        let others: Vec<usize> = (0..67).filter(|&step| steps[step] != replayed).collect();
        assert_eq!((others, steps[64].graphs), (vec![0, 1, 64, 65], 0), "{name}: {:?}", steps[2]);
    }
    Ok(())
}

#[test]
#[ignore = "needs the emulator"]
fn an_engines_step_is_a_graph_for_the_model_and_one_for_the_sampler() -> Result<()> {
    for (name, config) in architectures() {
        let mut options = EngineOptions::default();
        let mut sampling = Sampling::default();
        options.cache = Some(DType::F16);
        options.chunk = 8;
        options.batch = 2;
        sampling.max_tokens = 12;
        sampling.repetition_penalty = 1.2;
        sampling.alternatives = 2;
        let mut engine = Engine::new(LanguageModel::new(model(config, &open_gpu())?, None), &options)?;
        engine.add(&[1; 60], &sampling)?;
        engine.add(&[2], &Sampling::greedy(20))?;
        let mut step = || {
            calls(|| {
                for _update in engine.step()? {}
                Ok(())
            })
        };
        // The prompt takes nine steps. The steady ones then cross into a second page.
        for _ in 0..11 {
            step()?;
        }
        for _ in 0..8 {
            assert_eq!(step()?, Calls { graphs: 2, launches: 0, waits: 1, allocations: 0 }, "{name}");
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs the emulator"]
fn a_norm_takes_over_the_residual_add_before_it() -> Result<()> {
    let device = open_gpu();
    let [_, (_, llama), _] = architectures();
    let mut model = model(llama, &device)?;
    let ids = Tensor::from_slice(&[1; 9], [1, 9], &device)?;
    let mut logits = model.build(Build::evaluation([1, 9]))?.new_output()?;
    // A block is two norms, four matmuls, RoPE, attention and the gate; then come a norm and the head.
    assert_eq!(calls(|| model.forward(&ids, &mut logits))?.launches, 1 + 2 * 9 + 2);
    Ok(())
}

/// A device whose graphs have been checked, as a model's build does.
fn device_with_graphs() -> Result<Device> {
    let device = open_gpu();
    Linear::new(LinearConfig::new(8, 8), &device)?.build([1, 8])?;
    Ok(device)
}

/// Runs a pass with a copy often enough to capture it, and gives the copy's source and target.
fn capture_a_copy(device: &Device) -> Result<[Tensor; 2]> {
    let [source, mut target] =
        [Tensor::zeros([8], DType::F32, device)?, Tensor::zeros([8], DType::F32, device)?];
    for _ in 0..2 {
        device.backend().as_one_pass(&mut || target.copy_from(&source).and_then(|()| target.clear()))?;
    }
    Ok([source, target])
}

/// A graph's copies are bound to the allocations that they were captured with, whatever has those addresses later.
#[test]
#[ignore = "needs the emulator"]
fn a_graph_goes_with_the_memory_that_it_copies() -> Result<()> {
    let device = device_with_graphs()?;
    let live = || count(c"graphs_made") - count(c"graphs_destroyed");
    let [source, _target] = capture_a_copy(&device)?;
    let with_the_graph = live();
    drop(Tensor::zeros([8], DType::F32, &device)?);
    assert_eq!(live(), with_the_graph);
    drop(source);
    assert_eq!(live() + 1, with_the_graph);
    Ok(())
}

/// Closing a GPU waits for the whole context, which would spoil another thread's capture.
#[test]
#[ignore = "needs the emulator"]
fn closing_one_device_spoils_no_capture_of_another() -> Result<()> {
    let device = device_with_graphs()?;
    let before = count(c"graphs_made");
    let mut captures = 0;
    std::thread::scope(|scope| {
        let closing = scope.spawn(|| (0..100).for_each(|_| drop(open_gpu())));
        while !closing.is_finished() {
            capture_a_copy(&device)?;
            captures += 1;
        }
        Result::<()>::Ok(())
    })?;
    assert_eq!(count(c"graphs_made") - before, captures);
    Ok(())
}

/// The emulator runs a stream's work only when that stream is waited for.
#[test]
#[ignore = "needs the emulator"]
fn work_goes_to_the_callers_stream() -> Result<()> {
    let mut stream = std::ptr::null_mut();
    let mut seen = [0f32; 2];
    CUDA.synchronize()?;
    // SAFETY: the stream is of the primary context, and is never destroyed; the copy is waited for.
    unsafe {
        sys::cuStreamCreate(&mut stream, 1).result()?;
        let mut tensor =
            Tensor::from_slice(&[1f32, 2.0], [2], &CudaOptions::default().stream(stream.cast()).open()?)?;
        tensor.scale(3.0)?;
        sys::cuMemcpyDtoHAsync_v2(seen.as_mut_ptr().cast(), tensor.address(), 8, stream).result()?;
        sys::cuStreamSynchronize(stream).result()?;
    }
    assert_eq!(seen, [3.0, 6.0]);
    Ok(())
}

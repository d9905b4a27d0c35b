//! Steady training and decoding steps allocate nothing, on any thread, and the heap does not grow with the data.
//!
//! The count is the whole process's, so this binary holds a single test.
#![cfg(feature = "cli")]

mod common;
#[allow(dead_code, reason = "only its layer is used")]
#[path = "../examples/custom_layer.rs"]
mod example;
#[path = "traced/formulas.rs"]
mod formulas;
#[allow(dead_code, reason = "only its layer is used")]
#[path = "../examples/hand_written_layer.rs"]
mod hand_written;
#[path = "traced/random_graph.rs"]
mod random_graph;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use common::runs::{Scratch, TEXT};
use mila::{Event, LanguageModel, Sampling};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
/// The bytes in use, and the most that have been.
static HELD: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged. `realloc` and `alloc_zeroed` call `alloc`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        PEAK.fetch_max(HELD.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// `counts` holds the total before anything ran, and then after each step.
fn assert_steady(counts: &[usize], warm_up: usize, steps: usize, label: &str) {
    let each: Vec<usize> = counts.windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert!(each.len() == steps && each[0] > 0, "{label}: nothing was counted");
    assert!(each[warm_up..].iter().all(|&count| count == 0), "{label}: {each:?}");
}

#[test]
fn the_heap_is_left_alone() {
    // Each tokenizing thread has a few jobs in hand, so with many threads small data would not fill them.
    rayon::ThreadPoolBuilder::new().num_threads(1).build_global().unwrap();
    steady_steps_allocate_nothing();
    log_probs_and_hidden_states_allocate_nothing().unwrap();
    traced_layers_allocate_nothing_for_any_smaller_input().unwrap();
    ten_times_the_data_takes_no_more_heap();
    #[cfg(feature = "serve")]
    good_and_bad_requests_leave_nothing_behind();
}

#[cfg(feature = "serve")]
fn good_and_bad_requests_leave_nothing_behind() {
    use common::http::{COMPLETIONS, Served};
    use serde_json::json;

    let Served { client, server: _server, .. } = Served::start(|options| {
        options.max_body = 4096;
        options.engine.context = Some(64);
    });
    let good = |stream| json!({"prompt": "the", "max_tokens": 60, "n": 2, "logprobs": 3, "stream": stream});
    let hundred_requests = || {
        for round in 0..20 {
            let abandoned = client.begin(COMPLETIONS, &good(round % 2 == 0));
            let large = json!("x".repeat(5000));
            for (body, status) in [(json!({"prompt": 1}), 400), (large, 413), (good(true), 200)] {
                assert_eq!(client.post(COMPLETIONS, &body).status, status);
            }
            drop((abandoned, client.begin(COMPLETIONS, &good(round % 2 == 0))));
            client.await_sequences(0);
        }
        // The least of several, as a connection may not be gone yet.
        (0..20).map(|_| client.get("/health").status).map(|_| HELD.load(Relaxed)).min().unwrap()
    };
    // The cache grows to what runs at once, so it is given more than any round needs.
    client.post(COMPLETIONS, &json!({"prompt": "a", "n": 32, "max_tokens": 60})).json();
    let held = [(); 5].map(|()| hundred_requests());
    // A sequence or a connection that stayed would be several kB.
    assert!(held[4] < held[0] + 40_000, "{held:?}");
}

fn ten_times_the_data_takes_no_more_heap() {
    for unit in [TEXT.into(), format!("{}\n", serde_json::json!({"prompt": TEXT, "completion": TEXT}))] {
        let [small, large] = [1 << 20, 10 << 20].map(|bytes| {
            let scratch = Scratch::new();
            let mut options = mila::PrepareOptions::default();
            scratch.write("text.txt", unit.repeat(bytes / unit.len()));
            options.out = Some(scratch.path("tokens"));
            let data = format!("data.train={}", serde_json::json!(options.out));
            let before = HELD.load(Relaxed);
            PEAK.store(before, Relaxed);
            mila::prepare(&scratch.config(&["data.validation=0.001"]), &options, |_| {}).unwrap();
            scratch.train("run", &[&data, "train.sequence=auto"]).unwrap();
            PEAK.load(Relaxed) - before
        });
        assert!(2 * large < 3 * small, "{small} bytes, and then {large}");
    }
}

fn log_probs_and_hidden_states_allocate_nothing() -> mila::Result<()> {
    use mila::nn::{Batch, Build};
    use mila::prelude::*;
    use serde_json::json;

    let moe = json!({"vocab": common::VOCAB, "context": 70, "width": 24, "layers": 2, "dropout": 0.1,
        "head": {"scale": 0.7}, "block": {"mlp": {"type": "moe", "hidden": 9}}});
    let mut lora = moe.clone();
    lora["head"]["soft_cap"] = 3.into();
    lora["lora"] = json!({"rank": 2, "dropout": 0.1, "targets": ["*"]});
    for (label, config, recompute, threads) in [("moe", moe, false, 1), ("lora", lora, true, 3)] {
        let device = common::threads(threads);
        let mut counts = Vec::with_capacity(16);
        counts.push(ALLOCATIONS.load(Relaxed));
        let mut model = common::model(&config, DType::F32, &device);
        model.build(Build::training([2, 70]).recompute(recompute))?;
        let ids = common::random_ids("ids", 141, common::VOCAB);
        let boundaries = Vec::from_iter((0..140).map(|token| token % 33 == 0));
        let mut batch = Batch::with_capacity(2, 70, &device)?;
        let mut log_probs = Tensor::zeros([2, 70], DType::F32, &device)?;
        let mut hidden = Tensor::zeros([2, 70, 24], DType::F32, &device)?;
        for _ in 0..4 {
            batch.fill(&ids[..140], &ids[1..], 70)?;
            batch.separate_examples(&boundaries)?;
            batch.set_lengths(&[70, 70])?;
            // Each output serves as its own gradient.
            model.log_probs(&batch, &mut log_probs)?;
            model.log_probs_backward(&batch, &log_probs)?;
            model.hidden_states(&batch, &mut hidden)?;
            model.hidden_states_backward(&batch, &hidden)?;
            model.log_probs_and_hidden_states(&batch, &mut log_probs, &mut hidden)?;
            model.log_probs_and_hidden_states_backward(&batch, &log_probs, &hidden)?;
            model.take_metrics()?;
            counts.push(ALLOCATIONS.load(Relaxed));
        }
        assert_steady(&counts, 1, 4, label);
    }
    Ok(())
}

/// After one pass on the largest input, in which the weights settle, no other shape allocates even once.
fn traced_layers_allocate_nothing_for_any_smaller_input() -> mila::Result<()> {
    use mila::nn::{LayerConfig, Sequential, Site, Traced};
    use mila::prelude::*;
    use random_graph::{GraphConfig, RandomGraph, WIDTH};

    let device = common::threads(3);
    let mut cases: Vec<(Box<dyn Layer>, Vec<Shape>)> = Vec::new();
    for seed in 0..60 {
        let config = GraphConfig::default().with_seed(seed).with_mixes(seed % 2 == 0).with_portable(true);
        let shapes = [[3, 40], [2, 33], [1, 1], [3, 40]].map(|[batch, time]| [batch, time, WIDTH].into());
        cases.push((Box::new(Traced::<RandomGraph>::declare(config, &device)?), shapes.into()));
    }
    let mut network = Sequential::new();
    for layer in [
        r#"{"type": "conv2d", "in_channels": 2, "out_channels": 4, "kernel_size": 3, "padding_mode": "reflect", "padding": 1}"#,
        r#"{"type": "batch_norm", "num_features": 4}"#,
        r#"{"type": "max_pool2d", "kernel_size": 2, "ceil_mode": true}"#,
        r#"{"type": "conv_transpose2d", "in_channels": 4, "out_channels": 4, "kernel_size": 2, "stride": 2}"#,
        r#"{"type": "upsample", "scale_factor": 1.5, "mode": "bicubic"}"#,
        r#"{"type": "adaptive_avg_pool2d", "output_size": 3}"#,
    ] {
        network.push(serde_json::from_str::<LayerConfig>(layer)?.declare(&Site::default(), &device)?);
    }
    cases.push((
        Box::new(network),
        [[8, 2, 30, 30], [3, 2, 30, 30], [8, 2, 9, 21], [1, 2, 2, 2]].map(Shape::from).into(),
    ));

    for (index, (mut layer, shapes)) in cases.into_iter().enumerate() {
        let mut counts = Vec::with_capacity(8);
        counts.push(ALLOCATIONS.load(Relaxed));
        common::randomise(&layer, DType::F32);
        let mut y = layer.build(shapes[0])?.new_output()?;
        let mut x = Tensor::from_fn(shapes[0], DType::F32, &device, |i| (i as f64).sin())?;
        let mut x_grad = Tensor::zeros(shapes[0], DType::F32, &device)?;
        for shape in shapes {
            x.fit(shape)?;
            layer.forward(&x, &mut y)?;
            layer.backward(&x, &y, Gradient::Overwrite(&mut x_grad))?;
            counts.push(ALLOCATIONS.load(Relaxed));
        }
        assert_steady(&counts, 1, 4, &format!("case {index}"));
    }
    Ok(())
}

fn steady_steps_allocate_nothing() {
    let scratch = Scratch::new();
    scratch.write("text.txt", TEXT.repeat(20));
    let sizes = [
        "model.width=48",
        "model.context=160",
        "train.sequence=70",
        "train.accumulate=2",
        "train.eval_every=0",
        "report.every_s=0",
    ];
    scratch.write("pairs.jsonl", "{\"prompt\": \"a b\", \"completion\": \"c d\"}\n".repeat(40));
    let pairs = format!("data.train={}", serde_json::json!(scratch.path("pairs.jsonl")));
    let preference =
        |index| serde_json::json!({"prompt": "a".repeat(index), "chosen": "c d", "rejected": "d"});
    scratch.write(
        "preferences.jsonl",
        String::from_iter((1..9).map(|index| format!("{}\n", preference(index)))),
    );
    let preferences = format!("data.train={}", serde_json::json!(scratch.path("preferences.jsonl")));
    scratch.train("teacher", &["train.steps=0", "model.context=70"]).unwrap();
    let distill = format!(
        "train.objective={}",
        serde_json::json!({"type": "distill", "teacher": scratch.path("teacher")})
    );
    let dense = ["model.dropout=0.1", "model.block.mlp.hidden=200"];
    let sparse = [
        "tokenizer=bpe",
        "train.optimizer={\"type\": \"sgd\", \"momentum\": 0.9}",
        "model.embedding=embedding",
        r#"model.block={"norm": "rms_norm", "mlp": {"type": "moe", "shared_hidden": 9, "z_loss": 0.01},
                        "attention": {"kv_heads": 2, "rope": true, "qk_norm": true, "window": 20}}"#,
    ];
    let muon =
        [&sparse[..], &["train.optimizer=muon", "train.recompute=true", "model.head.soft_cap=9"]].concat();
    let integers =
        [&sparse[..], &[r#"model.quantization={"all": "int8", "weight_storage": "int4"}"#]].concat();
    let hybrid = [
        r#"model.block={"norm_placement": "both", "attention": {"type": "gated_delta_net"}}"#,
        r#"model.overrides=[{"layers": [0], "parallel": true, "attention": {"type": "short_conv"}}]"#,
    ];
    mila::nn::register::<hand_written::Conv>("conv").unwrap();
    let custom = [r#"model.block.attention={"type": "conv", "taps": 3}"#];
    formulas::hybrid(common::VOCAB);
    let traced = [r#"model.block.attention={"type": "mixer", "dropout": 0.1}"#, "train.recompute=true"];
    for (name, changes, threads) in [
        ("dense", &dense[..], 1),
        ("dense", &dense, 3),
        ("pairs", &[&*pairs], 3),
        ("dpo", &[&*preferences, "train.objective=dpo"], 3),
        ("distill", &[&*distill], 3),
        ("moe", &sparse, 3),
        ("muon", &muon, 3),
        ("integers", &integers, 3),
        ("hybrid", &hybrid, 3),
        ("custom", &custom, 1),
        ("traced", &traced, 3),
    ] {
        let label = format!("{name}-{threads}");
        let config = scratch.config(&[&sizes, changes].concat());
        let mut options = scratch.options(&label);
        let mut counts = Vec::with_capacity(1024);
        // The last step of a whole run also validates, which builds.
        options.stop_after = Some(8);
        counts.push(ALLOCATIONS.load(Relaxed));
        let trained = mila::train(&config, &options, &common::threads(threads), |event| {
            counts.extend(matches!(event, Event::Step(_)).then(|| ALLOCATIONS.load(Relaxed)));
        });
        assert_steady(&counts, 1, 8, &label);

        // Far enough to start two more pages of the cache.
        // It has no tokenizer, as `tokenizers` allocates when it decodes.
        let mut model = LanguageModel::new(trained.unwrap().model.model().clone(), None);
        let mut sampling = Sampling::default();
        sampling.max_tokens = 140;
        sampling.top_k = 9;
        sampling.top_p = 0.9;
        sampling.ignore_eos = true;
        sampling.repetition_penalty = 1.1;
        sampling.alternatives = 2;
        counts.splice(.., [ALLOCATIONS.load(Relaxed)]);
        let count = |_, _: &str| {
            counts.push(ALLOCATIONS.load(Relaxed));
            Ok(())
        };
        model.generate(&[vec![1, 2, 3], vec![4]], &sampling, count).unwrap();
        assert_steady(&counts, 1, 2 * 140, &label);
    }
}

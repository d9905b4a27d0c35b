//! Every built-in layer, run against the reference, on each instruction set and at each thread count.

use mila::Mode::{Evaluation, Training};
use mila::gradcheck::built_in_samples;
use mila::nn::{Activation, ActivationConfig, ActivationFunction, Build, Dropout, DropoutConfig};
use mila::prelude::*;
use serde_json::{Value, json};

use crate::common::*;
use crate::subject::Subject;

/// Each built-in layer's sample configs, so that a new layer needs no row here, and then the edge cases.
fn subjects() -> Vec<Subject> {
    let mut subjects = Vec::new();
    for sample in built_in_samples() {
        // A width of 10 is less than one AVX-512 vector, and 130 is several with a remainder.
        subjects.extend([1, 13].map(|times| Subject::from_sample(&sample, times)));
    }
    for ([batch, sequence, width], config) in edge_cases() {
        subjects.push(Subject::new(config, batch, sequence, width));
    }
    subjects
}

/// Configs with their input's `[batch, sequence, width]`. The larger sizes cross the kernels' edges: a microkernel of
/// 6 x 64, a KC block of 384, MC blocks of 32 to 192 rows, pages of 64 keys and spans of 256.
fn edge_cases() -> Vec<([usize; 3], Value)> {
    let llama3 = json!({
        "type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_context": 64
    });
    let mut table: Vec<([usize; 3], Value)> = vec![
        ([3, 7, 0], json!({"type": "lpe", "vocab": 11, "context": 9, "width": 5})),
        ([2, 71, 0], json!({"type": "lpe", "vocab": 53, "context": 71, "width": 131})),
        ([3, 45, 0], json!({"type": "embedding", "vocab": 13, "width": 197})),
        ([1, 1, 1], json!({"type": "linear", "inputs": 1, "outputs": 1})),
        ([1, 1, 397], json!({"type": "linear", "inputs": 397, "outputs": 403})),
        ([1, 5, 17], json!({"type": "linear", "inputs": 17, "outputs": 67, "bias": false})),
        ([1, 49, 389], json!({"type": "linear", "inputs": 389, "outputs": 391})),
        ([3, 131, 35], json!({"type": "linear", "inputs": 35, "outputs": 133})),
        ([3, 7, 3], json!({"type": "layer_norm", "width": 3, "epsilon": 0.3, "gain": false, "bias": false})),
        ([3, 47, 131], json!({"type": "layer_norm", "width": 131})),
        ([3, 7, 17], json!({"type": "rms_norm", "width": 17, "epsilon": 0.3, "gain": false})),
        ([3, 47, 131], json!({"type": "rms_norm", "width": 131})),
        ([3, 43, 131], json!({"type": "dropout", "rate": 0.3})),
        ([3, 7, 3], json!({"type": "softmax"})),
        ([3, 47, 131], json!({"type": "softmax"})),
        ([3, 47, 131], json!({"type": "log_softmax"})),
        ([3, 23, 21], json!({"type": "mlp", "width": 21, "hidden": 397})),
        ([1, 1, 67], json!({"type": "mlp", "width": 67, "hidden": 263, "gated": true})),
        ([2, 101, 19], json!({"type": "mlp", "width": 19, "hidden": 263, "gated": true, "bias": false})),
        ([3, 7, 10], json!({"type": "attention", "width": 10, "heads": 2, "scale": 0.9})),
        ([2, 1, 5], json!({"type": "attention", "width": 5, "heads": 5, "window": 1})),
        ([2, 77, 9], json!({"type": "attention", "width": 9, "heads": 6, "kv_heads": 2, "head_size": 7})),
        ([1, 67, 9], json!({"type": "attention", "width": 9, "heads": 1, "head_size": 134, "rope": true})),
        (
            [1, 397, 13],
            json!({"type": "attention", "width": 13, "heads": 3, "kv_heads": 1, "head_size": 18,
                   "rope": {"theta": 500}, "qk_norm": true}),
        ),
        (
            [2, 331, 7],
            json!({"type": "attention", "width": 7, "heads": 2, "head_size": 10, "window": 69,
                   "rope": {"scaling": llama3}, "qk_norm": {"epsilon": 0.2}}),
        ),
        (
            [1, 19, 12],
            json!({"type": "attention", "width": 12, "heads": 2, "window": 4,
                   "rope": {"scaling": {"type": "linear", "factor": 3}}}),
        ),
        (
            [2, 19, 12],
            json!({"type": "attention", "width": 12, "heads": 3, "head_size": 41, "output_gate": true, "qk_norm": true,
                   "rope": {"size": 6, "scaling": {"type": "per_pair", "factors": [1, 2.5, 7], "magnitude": 1.3}}}),
        ),
        ([2, 1, 3], json!({"type": "short_conv", "width": 3})),
        ([2, 9, 531], json!({"type": "short_conv", "width": 531, "kernel": 5})),
        // A chunk of the delta rule has 32 tokens.
        ([2, 1, 4], json!({"type": "gated_delta_net", "width": 4})),
        ([1, 64, 9], json!({"type": "gated_delta_net", "width": 9, "heads": 3, "kernel": 2})),
        (
            [3, 101, 11],
            json!({"type": "gated_delta_net", "width": 11, "heads": 4, "key_heads": 2, "head_size": 71, "key_size": 37}),
        ),
        ([1, 1, 11], json!({"type": "moe", "width": 11, "hidden": 5, "experts": 19, "top_k": 3})),
        ([3, 91, 35], json!({"type": "moe", "width": 35, "hidden": 67, "experts": 5, "z_loss": 0.3})),
        (
            [2, 9, 7],
            json!({"type": "moe", "width": 7, "hidden": 5, "experts": 3, "top_k": 1, "gated": false}),
        ),
        (
            [2, 33, 9],
            json!({"type": "moe", "width": 9, "hidden": 17, "experts": 3, "top_k": 3, "normalize": false,
                   "shared_hidden": 21, "balance_loss": 0.7}),
        ),
        (
            [2, 21, 0],
            json!({"type": "model", "vocab": 71, "context": 23, "width": 12, "layers": 4,
                   "embedding_scale": 1.7, "head": {"tied": false, "scale": 0.6},
                   "block": {"norm": "rms_norm", "attention": {"window": 5}, "residual_scale": 0.8},
                   "overrides": [{"layers": {"every": 2}, "mlp": {"type": "moe", "hidden": 7}},
                                 {"layers": [2], "attention": null}]}),
        ),
        (
            [3, 47, 0],
            json!({"type": "model", "vocab": 71, "context": 47, "width": 12, "layers": 1,
                   "head": {"scale": 1.9, "soft_cap": 1.5}}),
        ),
        (
            [2, 37, 0],
            json!({"type": "model", "vocab": 71, "context": 37, "width": 12, "layers": 6,
                   "block": {"norm": "rms_norm", "norm_placement": "both"},
                   "overrides": [{"layers": [1, 2, 3], "parallel": true},
                                 {"layers": [2, 4], "norm_placement": "after", "attention": "short_conv"},
                                 {"layers": [3], "norm_placement": "before", "attention": "gated_delta_net"},
                                 {"layers": [4, 5], "residual_scale": 0.8}]}),
        ),
    ];
    for function in ["gelu", "gelu_tanh", "relu", "relu_squared", "silu", "sigmoid", "tanh"] {
        table.push(([3, 43, 67], json!({"type": "activation", "function": function})));
        table.push(([1, 5, 526], json!({"type": "activation", "function": function, "gated": true})));
        table.push(([2, 5, 7], json!({"type": "mlp", "width": 7, "hidden": 21, "activation": function})));
    }
    for (_, recipe) in recipes() {
        let mut config = small(&recipe, 13);
        config["type"] = "model".into();
        table.push(([2, 11, 0], config));
    }
    table
}

#[test]
fn f64_forward_matches_the_reference() {
    let device = cpu();
    for subject in subjects().into_iter().filter(|subject| !subject.is_random()) {
        let expected = subject.expected(&device);
        for mode in [Training, Evaluation] {
            assert_close(&subject.run(mode, DType::F64, &device)[0].1, &expected, 1e-12, &subject.label());
        }
    }
}

#[test]
fn f32_matches_f64_on_every_instruction_set() {
    let exact = cpu();
    let devices = Vec::from_iter(every_isa());
    for subject in subjects() {
        for mode in [Training, Evaluation] {
            let expected = subject.run(mode, DType::F64, &exact);
            for (isa, device) in &devices {
                let label = format!("{isa}, {mode:?}, {}", subject.label());
                assert_all_close(&subject.run(mode, DType::F32, device), &expected, 2e-5, &label);
            }
        }
    }
}

#[test]
fn the_thread_count_changes_no_bit() {
    let devices = [1, 2, 3, 7].map(threads);
    for subject in subjects() {
        for mode in [Training, Evaluation] {
            let [first, others @ ..] = devices.each_ref().map(|device| subject.run(mode, DType::F32, device));
            for other in &others {
                assert_all_close(other, &first, 0.0, &subject.label());
            }
        }
    }
}

#[test]
fn activations_keep_their_limits_far_from_zero() {
    // The values and then the slopes, as x goes far below and far above zero.
    type Limits = fn(f64) -> [f64; 4];
    let table: [(ActivationFunction, Limits); 5] = [
        (ActivationFunction::Gelu, |x| [0.0, x, 0.0, 1.0]),
        (ActivationFunction::GeluTanh, |x| [0.0, x, 0.0, 1.0]),
        (ActivationFunction::Silu, |x| [0.0, x, 0.0, 1.0]),
        (ActivationFunction::Sigmoid, |_| [0.0, 1.0, 0.0, 0.0]),
        (ActivationFunction::Tanh, |_| [-1.0, 1.0, 0.0, 0.0]),
    ];
    for (isa, device) in every_isa() {
        for ((function, limits), far) in
            table.into_iter().flat_map(|row| [20.0, 100.0, 1e4, 1e9].map(|x| (row, x)))
        {
            for dtype in [DType::F32, DType::F64] {
                let mut layer = Activation::new(ActivationConfig::new(function), &device).unwrap();
                let mut output =
                    layer.build(Build::training([2]).dtype(dtype)).unwrap().new_output().unwrap();
                let [input, ones, mut slopes] =
                    [[-far, far], [1.0; 2], [f64::NAN; 2]].map(|values| tensor(&values, [2], dtype, &device));
                layer.forward(&input, &mut output).unwrap();
                layer.backward(&input, &ones, Gradient::Overwrite(&mut slopes)).unwrap();
                let got = [output.to_vec::<f64>().unwrap(), slopes.to_vec().unwrap()].concat();
                let close = got.iter().zip(limits(far)).all(|(got, limit)| (got - limit).abs() < 1e-7);
                assert!(close, "{function:?} at {far} in {dtype} on {isa}: {got:?}");
            }
        }
    }
}

#[test]
fn dropout_zeroes_its_share_in_training_and_nothing_in_evaluation() {
    let device = cpu();
    let shape = [5, 41, 97];
    let mut dropout = Dropout::new(DropoutConfig::new(0.25), &device).unwrap();
    let threes = Tensor::from_fn(shape, DType::F32, &device, |_| 3.0).unwrap();
    let mut twice = |build: Build| {
        let mut output = dropout.build(build).unwrap().new_output().unwrap();
        [(); 2].map(|()| dropout.forward(&threes, &mut output).and_then(|()| output.to_vec::<f32>()).unwrap())
    };
    let [first, second] = twice(Build::training(shape).seed(1));
    let zeros = first.iter().filter(|&&value| value == 0.0).count();
    assert!(first.iter().all(|&value| value == 0.0 || value == 4.0));
    assert!((zeros as f64 / first.len() as f64 - 0.25).abs() < 0.01, "{zeros}");
    assert_ne!(first, second);
    assert_eq!(twice(Build::training(shape).seed(1))[0], first);
    assert_ne!(twice(Build::training(shape).seed(2))[0], first);
    assert_eq!(twice(Build::evaluation(shape))[0], threes.to_vec::<f32>().unwrap());
}

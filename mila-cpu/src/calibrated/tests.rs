use mila_core::quantize::{Blocks, Format, Layout};
use mila_core::{DType, Device, Random, Tensor};

use crate::{CpuOptions, Isa};

/// Weights, and the Hessian of correlated inputs of which a few are large.
fn problem(rows: usize, cols: usize, device: &Device) -> (Tensor, Tensor) {
    let random = Random::new(cols as u64);
    let weights = Tensor::from_fn([rows, cols], DType::F32, device, |at| random.normal(at as u64)).unwrap();
    let sources = cols / 3 + 1;
    let mix = Vec::from_iter(
        (0..sources * cols)
            .map(|at| random.fork(1).normal(at as u64) * if at % cols % 23 == 5 { 10.0 } else { 1.0 }),
    );
    let entry = |at: usize| {
        let shared: f64 = mix.chunks(cols).map(|source| source[at / cols] * source[at % cols]).sum();
        shared + if at / cols == at % cols { 0.05 * sources as f64 } else { 0.0 }
    };
    (weights, Tensor::from_fn([cols, cols], DType::F32, device, entry).unwrap())
}

fn row_losses(weights: &Tensor, rounded: &Tensor, hessian: &Tensor) -> Vec<f64> {
    let cols = weights.shape().width();
    let [weights, rounded, hessian] =
        [weights, rounded, hessian].map(|tensor| tensor.to_vec::<f64>().unwrap());
    let errors = Vec::from_iter(weights.iter().zip(rounded).map(|(weight, rounded)| weight - rounded));
    let loss =
        |error: &[f64]| (0..cols * cols).map(|at| error[at / cols] * hessian[at] * error[at % cols]).sum();
    errors.chunks(cols).map(loss).collect()
}

#[test]
fn it_reports_its_true_loss_which_is_under_half_that_of_plain_rounding() {
    let q4_0 = Blocks { size: 32, has_offsets: false, is_half: true };
    let cases =
        [(5, 45, 4, None), (33, 208, 4, None), (7, 130, 3, None), (9, 70, 8, None), (40, 224, 4, Some(q4_0))];
    for isa in Isa::available() {
        let device = CpuOptions::default().isa(isa).threads(2).open().unwrap();
        for (rows, cols, bits, blocks) in cases {
            let (weights, hessian) = problem(rows, cols, &device);
            let layout = Layout { bits, cols, blocks };
            let made = device.backend().quantize_calibrated(&weights, &hessian, layout).unwrap();
            made.codes.check().unwrap();
            let losses = row_losses(&weights, &made.codes.to_tensor(&device).unwrap(), &hessian);
            for (&reported, loss) in made.losses.iter().zip(&losses) {
                assert!(
                    (f64::from(reported) / loss - 1.0).abs() < 2e-3,
                    "{isa} {layout:?}: {reported}, {loss}"
                );
            }
            let integers = format!("int{bits}").parse::<Format>().unwrap().integers().unwrap();
            let plain = device.backend().quantize(&weights, integers).unwrap().to_tensor(&device).unwrap();
            let plain: f64 = row_losses(&weights, &plain, &hessian).iter().sum();
            let total: f64 = losses.iter().sum();
            assert!(total < 0.5 * plain, "{isa} {layout:?}: {total}, and plainly {plain}");
        }
    }
}

#[test]
fn the_threads_change_no_code_and_zeros_stay_zeros() {
    let codes = [1, 3].map(|threads| {
        let device = CpuOptions::default().threads(threads).open().unwrap();
        let (mut weights, hessian) = problem(100, 150, &device);
        weights.as_mut_slice::<f32>().unwrap()[..150].fill(0.0);
        let codes = device.backend().quantize_calibrated(&weights, &hessian, Layout::new(4, 150).unwrap());
        let codes = codes.unwrap().codes;
        assert_eq!(codes.to_tensor(&device).unwrap().to_vec::<f32>().unwrap()[..150], [0.0; 150]);
        codes
    });
    assert_eq!(codes[0], codes[1]);
}

//! Gradients that are summed over many rows, which the CPU may do in halves.

use mila::nn::*;
use mila::prelude::*;
use ndarray::{Array2, Axis};

use crate::common::*;

#[test]
fn a_linear_layers_gradients_add_every_row_once_at_any_thread_count() {
    for [rows, inputs, outputs] in [[255, 37, 19], [256, 37, 19], [777, 21, 401], [301, 400, 331]] {
        let x = noise("x", rows * inputs, 1.0);
        let dy = noise("dy", rows * outputs, 1.0);
        let twice = |device: Device| {
            let mut layer = Linear::new(LinearConfig::new(inputs, outputs), &device).unwrap();
            let mut output =
                layer.build(Build::training([rows, inputs]).poisoned()).unwrap().new_output().unwrap();
            let [input, mut input_grad] = [0, 1].map(|_| tensor(&x, [rows, inputs], DType::F32, &device));
            for _ in 0..2 {
                layer.forward(&input, &mut output).unwrap();
                let output_grad = tensor(&dy, [rows, outputs], DType::F32, &device);
                layer.backward(&input, &output_grad, Gradient::Overwrite(&mut input_grad)).unwrap();
            }
            gradients(&layer)
        };
        let got = twice(threads(1));
        let label = format!("{rows} x {inputs} to {outputs}");
        assert!(got == twice(threads(2)) && got == twice(threads(7)), "{label}");
        let x = Array2::from_shape_vec((rows, inputs), x).unwrap();
        let dy = 2.0 * Array2::from_shape_vec((rows, outputs), dy).unwrap();
        assert_close(&got[0].1, &Vec::from_iter(dy.t().dot(&x)), 2e-6, &label);
        assert_close(&got[1].1, &dy.sum_axis(Axis(0)).to_vec(), 2e-6, &label);
    }
}

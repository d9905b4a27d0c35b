//! The integer GEMM against its definition, in wide integers.

use mila_core::Random;
use mila_core::quantize::Rounding;

use super::super::tests::{on_every_instruction_set, view};
use super::*;
use crate::engine::Engine;
use crate::matrix::MatrixMut;

/// A line's integers and their scale.
pub fn rounded(line: impl Iterator<Item = f32> + Clone, largest: usize) -> (Vec<i64>, f64) {
    let largest = largest as f32;
    let peak = line.clone().fold(1e-30, |peak, x| x.abs().max(peak));
    (
        line.map(|x| (x * (largest / peak)).round_ties_even() as i64).collect(),
        f64::from(peak) / f64::from(largest),
    )
}

/// The GEMM with KC blocks of `kc`. `left` gives a row of A in one block, and `right` a column of B.
pub fn by_definition(
    rows: usize,
    cols: usize,
    depth: usize,
    kc: usize,
    left: impl Fn(usize, std::ops::Range<usize>) -> (Vec<i64>, f64),
    right: impl Fn(usize, std::ops::Range<usize>) -> (Vec<i64>, f64),
) -> Vec<f64> {
    let mut sums = vec![0.0; rows * cols];
    for k_block in pieces(0..depth, kc) {
        let columns: Vec<_> = (0..cols).map(|col| right(col, k_block.clone())).collect();
        for (row, sums) in sums.chunks_exact_mut(cols).enumerate() {
            let (a, scale) = left(row, k_block.clone());
            for (sum, (b, own)) in sums.iter_mut().zip(&columns) {
                *sum += a.iter().zip(b).map(|(a, b)| a * b).sum::<i64>() as f64 * scale * own;
            }
        }
    }
    sums
}

/// Runs on both engines, which must agree to the bit, and adds to an output of ones.
pub fn run<S: Simd<T = f32>>(engines: &[Engine<S>; 2], gemm: Gemm<'_, f32>, cols: usize) -> Vec<f32> {
    let [first, second] = engines.each_ref().map(|engine| {
        let mut c = vec![1.0; gemm.a.rows() * cols];
        engine.gemm(gemm, MatrixMut::new(&mut c, gemm.a.rows(), cols), None);
        c
    });
    assert!(
        first.iter().map(|x| x.to_bits()).eq(second.iter().map(|x| x.to_bits())),
        "the threads changed the bits"
    );
    first
}

pub fn assert_near(got: &[f32], expected: &[f64], case: &str) {
    let largest = expected.iter().fold(1f64, |largest, x| x.abs().max(largest));
    for (at, (&got, expected)) in got.iter().zip(expected).enumerate() {
        assert!(
            (f64::from(got) - 1.0 - expected).abs() <= 3e-6 * largest,
            "{case}: {got} at {at}, not 1 + {expected}"
        );
    }
}

pub fn sizes(random: Random, case: u64) -> [usize; 3] {
    [(0, 400), (1, 1200), (2, 1300)]
        .map(|(axis, large)| 1 + random.below(axis, if case % 4 == axis { large } else { 40 }) as usize)
}

pub fn noise(random: Random, len: usize) -> Vec<f32> {
    (0..len as u64).map(|i| random.normal(i) as f32).collect()
}

fn check_rounded<S: Simd<T = f32>>(engines: &[Engine<S>; 2]) {
    for case in 0..60 {
        let random = Random::new(case);
        let [rows, cols, depth] = sizes(random, case);
        // Whole vectors of depth take Winograd's inner product, where there is one.
        let depth = if case % 3 == 0 { depth.next_multiple_of(32) } else { depth };
        let bits = [2, 8, 12, 12, 13, 14, 16][case as usize % 7];
        let transpose_a = random.below(3, 2) == 1;
        let transpose_b = random.below(4, 2) == 1;
        let integers = Integers::new(bits, Rounding::Nearest).unwrap();
        let mut a = noise(random.fork(1), rows * depth);
        let mut b = noise(random.fork(2), depth * cols);
        if case % 5 == 2 {
            // Every term is then the largest that there is.
            a.fill(-3.0);
            b.fill(0.7);
        }
        let expected = by_definition(
            rows,
            cols,
            depth,
            kc_for(depth, integers),
            |i, k_block| {
                rounded(
                    k_block.map(|k| a[if transpose_a { k * rows + i } else { i * depth + k }]),
                    (1 << (bits - 1)) - 1,
                )
            },
            |j, k_block| {
                rounded(
                    k_block.map(|k| b[if transpose_b { j * depth + k } else { k * cols + j }]),
                    (1 << (bits - 1)) - 1,
                )
            },
        );
        let gemm = Gemm::dense(view(&a, rows, depth, transpose_a), view(&b, depth, cols, transpose_b), true);
        if bits < 16 || depth < 100 {
            assert_near(
                &run(engines, gemm.in_math(Some(integers)), cols),
                &expected,
                &format!("case {case}"),
            );
        }
    }
}

fn check_stochastic<S: Simd<T = f32>>(engines: &[Engine<S>; 2]) {
    // With 3 bits and a peak of 3, 0.3 is 0 to the nearest, and 1 three times in ten stochastically.
    let rows = 210;
    let depth = 500;
    for transposed in [false, true] {
        let a: Vec<f32> = (0..rows * depth)
            .map(|at| if (if transposed { at / rows } else { at % depth }) == 0 { 3.0 } else { 0.3 })
            .collect();
        let sums = |rounding| {
            let gemm =
                Gemm::dense(view(&a, rows, depth, transposed), Matrix::new(&[3.0; 1000], depth, 2), false);
            run(engines, gemm.in_math(Some(Integers::new(3, rounding).unwrap())), 2)
        };
        let first = sums(Rounding::Stochastic(1));
        let second = sums(Rounding::Stochastic(2));
        let mean = first.iter().sum::<f32>() / first.len() as f32;
        assert!(
            (mean / 3.0 - (3.0 + 499.0 * 0.3)).abs() < 3.0 && first != second && first[0] != first[2],
            "{mean}"
        );
        assert!(sums(Rounding::Nearest).iter().all(|sum| (sum - 9.0).abs() < 1e-5));
    }
}

fn check_non_finite<S: Simd<T = f32>>(engines: &[Engine<S>; 2]) {
    for (bad, transposed, at) in
        [(f32::NAN, false, 0), (f32::NAN, true, 50), (f32::INFINITY, false, 98), (f32::NEG_INFINITY, true, 3)]
    {
        let mut a = vec![1.0; 99];
        let math = Some(Integers::new(12, Rounding::Nearest).unwrap());
        a[at] = bad;
        let gemm = Gemm::dense(view(&a, 3, 33, transposed), Matrix::new(&[1.0; 66], 33, 2), false);
        assert_eq!(run(engines, gemm.in_math(math), 2).iter().filter(|sum| sum.is_nan()).count(), 2);
    }
}

on_every_instruction_set! {
    rounded_gemm_equals_its_definition_and_never_overflows: check_rounded;
    stochastic_rounding_is_right_on_average: check_stochastic;
    a_value_that_is_not_finite_spoils_its_row: check_non_finite;
}

use std::sync::Arc;

use mila_core::{DType, Packed, Random, Tensor};

use super::*;
use crate::CpuOptions;
use crate::pool::Pool;

pub fn engine<S: Simd>(simd: S, threads: usize) -> Engine<S> {
    let pool = Arc::new(Pool::new(threads).unwrap());
    pool.reserve(SCRATCH_BYTES).unwrap();
    Engine { simd, pool }
}

/// Makes each check a test, which runs it on one thread and on five, with and without the fused dot product.
macro_rules! on_every_instruction_set {
    ($($test:ident: $check:ident;)*) => {$(
        #[test]
        fn $test() {
            use $crate::gemm::tests::engine;
            for token in $crate::simd::Token::all_variants() {
                $crate::simd::with_simd!(token, simd => $check(&[engine(simd, 1), engine(simd, 5)]));
            }
        }
    )*};
}
pub(super) use on_every_instruction_set;

/// Multiples of 1/64 below 1: exact in every storage type.
fn values(random: Random, len: usize) -> Vec<f32> {
    (0..len as u64).map(|i| (random.below(i, 127) as f32 - 63.0) / 64.0).collect()
}

pub fn view(values: &[f32], rows: usize, cols: usize, transposed: bool) -> Matrix<'_, f32> {
    if transposed { Matrix::new(values, cols, rows).transposed() } else { Matrix::new(values, rows, cols) }
}

/// Every sum of these values is exact, so the naive reference must be matched to the bit.
fn check_against_naive<S: Simd<T = f32>>(engines: &[Engine<S>; 2]) {
    let device = CpuOptions::default().threads(1).open().unwrap();
    for case in 0..120 {
        let random = Random::new(case);
        let size = |axis, large| 1 + random.below(axis, if case % 4 == axis { large } else { 70 }) as usize;
        let rows = size(0, 500);
        let cols = size(1, 1200).next_multiple_of(if case % 3 == 0 { 8 } else { 1 });
        let depth = size(2, 900);
        let transpose_a = random.below(3, 2) == 1;
        let transpose_b = random.below(4, 2) == 1;
        let add = random.below(5, 3);
        // A few rows against packed weights take kernels of their own.
        let (rows, transpose_a, transpose_b) = if case % 5 == 0 {
            (1 + case as usize / 5 % 13, false, true)
        } else {
            (rows, transpose_a, transpose_b)
        };
        let a = values(random.fork(1), rows * depth);
        let b = values(random.fork(2), depth * cols);
        let before = values(random.fork(3), rows * cols);
        let bias = values(random.fork(4), cols);
        let expected: Vec<f32> = (0..rows * cols)
            .map(|at| {
                let i = at / cols;
                let j = at % cols;
                let term = |k: usize| {
                    a[if transpose_a { k * rows + i } else { i * depth + k }]
                        * b[if transpose_b { j * depth + k } else { k * cols + j }]
                };
                (0..depth).map(term).sum::<f32>() + [0.0, before[at], bias[j]][add as usize] + at as f32 % 3.0
            })
            .collect();

        let engine = &engines[case as usize % 3 % 2];
        let dtype = [DType::F32, DType::BF16, DType::F16][random.below(6, 3) as usize];
        let shape = if transpose_b { [cols, depth] } else { [depth, cols] };
        let dense = Tensor::from_slice(&b, shape, &device).unwrap().to(&device, dtype).unwrap();
        let packed = PackedMatrices::new(&dense, S::NR, &engine.pool).unwrap();
        assert_eq!(packed.unpack().unwrap().as_bytes().unwrap(), dense.as_bytes().unwrap());
        let packed = if transpose_b { Rhs::Packed(&packed, 0) } else { Rhs::PackedRows(&packed, 0) };
        let rights = [Rhs::Dense(view(&b, depth, cols, transpose_b)), packed];
        let rounding = if case % 2 == 0 { Rounding::Stochastic(case) } else { Rounding::Nearest };
        let [of_dense, of_packed] = rights.map(|b| {
            let math = Integers::new(12, rounding).ok();
            let gemm = Gemm { a: view(&a, rows, depth, transpose_a), b, addend: Addend::Zero, math };
            let mut c = before.clone();
            engine.gemm(gemm, MatrixMut::new(&mut c, rows, cols), None);
            c
        });
        assert!(of_dense == of_packed, "case {case}: packed weights round differently");
        for b in rights {
            let addend =
                [Addend::Zero, Addend::Output, Addend::Matrix(Matrix::repeat(&bias, rows))][add as usize];
            let mut c = before.clone();
            let epilogue =
                |block_rows: Range<usize>, block_cols: Range<usize>, mut block: MatrixMut<'_, f32>| {
                    for (within, i) in block_rows.enumerate() {
                        for (value, j) in block.row(within).iter_mut().zip(block_cols.clone()) {
                            *value += (i * cols + j) as f32 % 3.0;
                        }
                    }
                };
            let gemm = Gemm { a: view(&a, rows, depth, transpose_a), b, addend, math: None };
            engine.gemm(gemm, MatrixMut::new(&mut c, rows, cols), Some(&epilogue));
            assert!(c == expected, "case {case}: {rows} x {cols} x {depth}");
        }
    }
}

/// These are too long for a thread to keep either packed operand, or too deep.
fn check_large<S: Simd<T = f32>>(engines: &[Engine<S>; 2]) {
    for (rows, cols, depth) in [(4100, 4110, 241), (60, 130, 17_000), (130, 60, 17_000)] {
        if rows * cols > 1 << 20 && !(S::IS_TUNED && cfg!(target_arch = "x86_64")) {
            continue;
        }
        let a = values(Random::new(1), rows * depth);
        let b = values(Random::new(2), cols * depth);
        for engine in engines {
            let mut c = vec![f32::NAN; rows * cols];
            let gemm = Gemm::dense(view(&a, rows, depth, false), view(&b, depth, cols, true), false);
            engine.gemm(gemm, MatrixMut::new(&mut c, rows, cols), None);
            for at in (0..rows * cols).step_by(rows * cols / 500 + 1).chain([rows * cols - 1]) {
                let row = &a[at / cols * depth..][..depth];
                let expected: f32 = row.iter().zip(&b[at % cols * depth..]).map(|(a, b)| a * b).sum();
                assert_eq!(c[at], expected, "{rows} x {cols} x {depth}, at {at}");
            }
        }
    }
}

/// Each way round that an adapter has its operands, at sizes that are thin and at some that just miss.
fn check_thin<S: Simd<T = f32>>(engines: &[Engine<S>; 2]) {
    for case in 0..48 {
        let random = Random::new(case);
        let rank = 1 + random.below(0, 34) as usize;
        let width = [128, 192, 832, 130][random.below(1, 4) as usize];
        let tokens = 1 + random.below(2, 60) as usize;
        let ([rows, cols, depth], transpose_a, transpose_b, add) = [
            ([tokens, rank, width], false, true, false),
            ([tokens, rank, width], false, false, false),
            ([tokens, width, rank], false, true, true),
            ([tokens, width, rank], false, false, true),
            ([rank, width, tokens], true, false, true),
            ([width, rank, tokens], true, false, true),
        ][case as usize % 6];
        let a = values(random.fork(1), rows * depth);
        let b = values(random.fork(2), depth * cols);
        let before = values(random.fork(3), rows * cols);
        let expected = Vec::from_iter((0..rows * cols).map(|at| {
            let (i, j) = (at / cols, at % cols);
            let term = |k: usize| {
                a[if transpose_a { k * rows + i } else { i * depth + k }]
                    * b[if transpose_b { j * depth + k } else { k * cols + j }]
            };
            (0..depth).map(term).sum::<f32>() + if add { before[at] } else { 0.0 }
        }));
        let product = |engine: &Engine<S>, a: &[f32]| {
            let mut c = before.clone();
            let gemm =
                Gemm::dense(view(a, rows, depth, transpose_a), view(&b, depth, cols, transpose_b), add);
            engine.thin_gemm(gemm, MatrixMut::new(&mut c, rows, cols));
            c
        };
        assert!(product(&engines[1], &a) == expected, "case {case}: {rows} x {cols} x {depth}");
        let inexact = Vec::from_iter(a.iter().map(|value| value / 3.0));
        assert!(product(&engines[0], &inexact) == product(&engines[1], &inexact), "case {case}: threads");
    }
}

on_every_instruction_set! {
    thin_gemm_equals_a_naive_reference: check_thin;
    gemm_equals_a_naive_reference: check_against_naive;
    gemm_larger_than_the_scratch_equals_a_naive_reference: check_large;
}

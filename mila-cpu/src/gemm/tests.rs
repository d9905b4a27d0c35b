use std::sync::Arc;

use mila_core::{DType, Packed, Random, Tensor};

use super::*;
use crate::pool::Pool;
use crate::simd::{Token, with_simd};
use crate::{CpuOptions, Isa};

pub fn engine<S: Simd>(simd: S, threads: usize) -> Engine<S> {
    let pool = Arc::new(Pool::new(threads).unwrap());
    pool.reserve(scratch_bytes::<S::T>()).unwrap();
    Engine { simd, pool }
}

/// Multiples of 1/64 below 1: exact in every storage type.
fn values(random: Random, len: usize) -> Vec<f32> {
    (0..len as u64).map(|i| (random.below(i, 127) as f32 - 63.0) / 64.0).collect()
}

pub fn view(values: &[f32], rows: usize, cols: usize, transposed: bool) -> Matrix<'_, f32> {
    if transposed { Matrix::new(values, cols, rows).transposed() } else { Matrix::new(values, rows, cols) }
}

/// Every sum of these values is exact, so the naive reference must be matched to the bit.
fn check_against_naive<S: Simd<T = f32>>(simd: S) {
    let device = CpuOptions::default().threads(1).open().unwrap();
    let engines = [engine(simd, 1), engine(simd, 5)];
    for case in 0..120 {
        let random = Random::new(case);
        let size = |axis, large| 1 + random.below(axis, if case % 4 == axis { large } else { 70 }) as usize;
        let rows = size(0, 500);
        let cols = size(1, 1200);
        let depth = size(2, 900);
        let transpose_a = random.below(3, 2) == 1;
        let transpose_b = random.below(4, 2) == 1;
        let add = random.below(5, 3);
        // A single row against packed weights takes the GEMV.
        let (rows, transpose_a, transpose_b) =
            if case % 5 == 0 { (1, false, true) } else { (rows, transpose_a, transpose_b) };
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
        let dense = Tensor::from_slice(&b, [cols, depth], &device).unwrap().to(&device, dtype).unwrap();
        let packed = PackedMatrices::new(&dense, S::NR, &engine.pool).unwrap();
        assert_eq!(packed.unpack().unwrap().as_bytes().unwrap(), dense.as_bytes().unwrap());
        let rights = [Rhs::Dense(view(&b, depth, cols, transpose_b)), Rhs::Packed(&packed, 0)];
        for &b in &rights[..1 + usize::from(transpose_b)] {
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

#[test]
fn gemm_equals_a_naive_reference_on_every_instruction_set() {
    for isa in Isa::available() {
        with_simd!(Token::detect(isa).unwrap(), simd => check_against_naive(simd));
    }
}

//! The GEMM with quantized weights against its definition, in wide integers.

use mila_core::quantize::{Blocks, Codes, Integers, Rounding};
use mila_core::{Packed, Random};

use super::super::integer::tests::{assert_near, by_definition, noise, rounded, run, sizes};
use super::super::tests::on_every_instruction_set;
use super::super::{Addend, Rhs};
use super::*;
use crate::CpuOptions;
use crate::engine::Engine;
use crate::matrix::{Matrix, MatrixMut};

/// Each group of 16 is bytes times the least power of two that holds its values. That is 16 for the largest value.
fn rounded_to_shifted_bytes(values: &[f32]) -> (Vec<i64>, f64) {
    let peak = |values: &[f32]| values.iter().fold(1e-30_f32, |peak, value| peak.max(value.abs()));
    let inverse = 2032.0 / peak(values);
    let whole = values.chunks(16).flat_map(|group| {
        let step = [1.0, 2.0, 4.0, 8.0]
            .into_iter()
            .find(|step| peak(group) * inverse <= 127.0 * step)
            .unwrap_or(16.0);
        group.iter().map(move |value| ((value * inverse / step).round_ties_even() * step) as i64)
    });
    (whole.collect(), f64::from(peak(values)) / 2032.0)
}

fn check_quantized<S: Simd<T = f32>>(engines: &[Engine<S>; 2]) {
    let device = CpuOptions::default().threads(1).open().unwrap();
    for case in 0..60 {
        let random = Random::new(case);
        let [rows, cols, depth] = sizes(random, case);
        let depth = if case % 7 < 3 { depth.next_multiple_of(32) } else { depth };
        let bits = if case % 3 == 0 { 8 } else { 4 };
        let math = (case % 3 == 1).then(|| Integers::new(16, Rounding::Nearest).unwrap());
        let mut codes = Codes::new([2, cols, depth].into(), DType::F32, bits).unwrap();
        let mut a = noise(random.fork(1), rows * depth);
        // The groups differ in size, so that each shift occurs.
        for (value, at) in a.iter_mut().zip(0..) {
            *value /= (1 << (at % depth / 16 % 7)) as f32;
        }
        let layout = codes.layout;
        let top = i64::from(codes.layout.top());
        let extreme = case % 5 == 2;
        for (code, i) in codes.codes.iter_mut().zip(0..) {
            *code = if extreme { 0x80 | (0x80 >> (bits % 8)) } else { random.bits(i) as u8 };
        }
        for (m, i) in codes.multipliers.iter_mut().zip(0..) {
            *m = (if extreme { 0 } else { random.below(i, 2 * top as u64 + 1) as i64 } - top) as i8;
        }
        codes.scales = noise(random.fork(2), 2 * cols).iter().map(|scale| scale / 1000.0).collect();
        if extreme {
            a.fill(5.0);
        }
        let packed = PackedCodes::new(&codes, S::NR, &device, &engines[1].pool).unwrap();
        assert!(packed.read_codes().unwrap() == codes);
        assert!(
            packed
                .row(cols)
                .eq(codes.to_tensor(&device).unwrap().to_vec::<f32>().unwrap()[cols * depth..][..depth]
                    .iter()
                    .copied())
        );

        let weights = |col, k_block: std::ops::Range<usize>| {
            let (own, multipliers) = codes.row(cols + col);
            let whole =
                k_block.map(|k| i64::from(layout.code(own, k)) * i64::from(multipliers[k / layout.group()]));
            (whole.collect(), f64::from(codes.scales[cols + col]))
        };
        let activations = |row, k_block: std::ops::Range<usize>| {
            let values = &a[row * depth..][k_block];
            match (bits, math) {
                (4, None) => rounded_to_shifted_bytes(values),
                _ => rounded(values.iter().copied(), (i32::MAX as usize / (1024 * kc_for(depth))).min(8191)),
            }
        };
        let expected = by_definition(rows, cols, depth, kc_for(depth), activations, weights);
        let gemm = |a| Gemm { a, b: Rhs::Quantized(&packed, 1), addend: Addend::Output, math };
        let all = run(engines, gemm(Matrix::new(&a, rows, depth)), cols);
        let whole = Matrix::new(&a, rows, depth);
        assert_near(&all, &expected, &format!("case {case}"));
        for first in rows.saturating_sub(13)..rows {
            let few = run(engines, gemm(whole.row_block(first..rows)), cols);
            assert!(few == all[first * cols..], "case {case}: a row depends on its batch");
        }
        // Groups as experts have them: single rows, none, and several.
        let starts = [0, 1, 1, 2, 5, 20, usize::MAX].map(|start| start.min(rows));
        for engine in engines {
            let mut together = vec![0.5; rows * cols];
            let mut grouped = together.clone();
            engine.gemm(gemm(whole), MatrixMut::new(&mut together, rows, cols), None);
            let part = |group: usize| gemm(whole.row_block(starts[group]..starts[group + 1]));
            engine.grouped_gemm(
                6,
                &|group| starts[group],
                &part,
                MatrixMut::new(&mut grouped, rows, cols),
                None,
            );
            assert!(grouped == together, "case {case}: a row depends on its group");
        }

        // A backward pass multiplies with the values that the codes stand for.
        let dense = codes.to_tensor(&device).unwrap().to_vec::<f32>().unwrap();
        let grad = noise(random.fork(3), rows * cols);
        let math = (case % 2 == 0).then(|| Integers::new(12, Rounding::Nearest).unwrap());
        let backward = |b| {
            run(engines, Gemm { a: Matrix::new(&grad, rows, cols), b, addend: Addend::Output, math }, depth)
        };
        let dense = Rhs::Dense(Matrix::new(&dense[cols * depth..], cols, depth));
        assert!(backward(Rhs::QuantizedRows(&packed, 1)) == backward(dense), "case {case}: backward");
    }
}

fn check_non_finite<S: Simd<T = f32>>(engines: &[Engine<S>; 2]) {
    let device = CpuOptions::default().threads(1).open().unwrap();
    for (bits, rows, bad) in
        [(4, 1, f32::NAN), (4, 3, f32::INFINITY), (4, 20, f32::NAN), (8, 2, f32::NEG_INFINITY)]
    {
        let codes = Codes::new([5, 40].into(), DType::F32, bits).unwrap();
        let packed = PackedCodes::new(&codes, S::NR, &device, &engines[0].pool).unwrap();
        let mut a = vec![1.0; rows * 40];
        a[37] = bad;
        let gemm = Gemm {
            a: Matrix::new(&a, rows, 40),
            b: Rhs::Quantized(&packed, 0),
            addend: Addend::Zero,
            math: None,
        };
        let spoiled = Vec::from_iter(run(engines, gemm, 5).iter().map(|sum| sum.is_nan()));
        assert_eq!(spoiled, Vec::from_iter((0..rows * 5).map(|at| at < 5)), "{bits} bits, {rows} rows");
    }
}

/// Every layout of blocks: the bits of a code, the size, offsets, and f16 scales.
fn layouts_of_blocks(cols: usize) -> impl Iterator<Item = Layout> {
    (0..16).map(move |case| {
        let blocks = Blocks { size: 16 << (case & 1), has_offsets: case & 2 > 0, is_half: case & 4 > 0 };
        Layout::new(if case & 8 > 0 { 8 } else { 4 }, cols).unwrap().in_blocks(blocks).unwrap()
    })
}

fn check_blocks<S: Simd<T = f32>>(engines: &[Engine<S>; 2]) {
    let device = CpuOptions::default().threads(1).open().unwrap();
    for case in 0..48 {
        let random = Random::new(case);
        let [rows, cols, depth] = sizes(random, case);
        let depth = depth.next_multiple_of(32);
        let layout = layouts_of_blocks(depth).nth(case as usize % 16).unwrap();
        let math = (case >= 32).then(|| Integers::new(16, Rounding::Nearest).unwrap());
        let mut codes = Codes::with_layout([2, cols, depth].into(), DType::F32, layout).unwrap();
        for (code, i) in codes.codes.iter_mut().zip(0..) {
            *code = random.bits(i) as u8;
        }
        let floats = noise(random.fork(2), codes.scales.len());
        codes.scales = floats.iter().map(|&float| half::f16::from_f32(float / 50.0).to_f32()).collect();
        let packed = PackedCodes::new(&codes, S::NR, &device, &engines[1].pool).unwrap();
        assert!(packed.read_codes().unwrap() == codes);
        let dense = &codes.to_tensor(&device).unwrap().to_vec::<f32>().unwrap()[cols * depth..];
        assert!(packed.row(cols).eq(dense[..depth].iter().copied()));
        for other in layouts_of_blocks(depth).skip(case as usize % 5).step_by(5) {
            let wide = codes.clone().widened(layout.common(other).unwrap()).unwrap();
            assert!(wide.to_tensor(&device).unwrap().to_vec::<f32>().unwrap()[cols * depth..] == *dense);
        }

        // Integers up to 127, each group's largest among them, are what both kinds of lanes round to themselves.
        let on_bytes = layout.cell() == 4 && math.is_none();
        let mut a = noise(random.fork(1), rows * depth);
        if on_bytes {
            a = Vec::from_iter((0..a.len()).map(|at| match at % 16 {
                0 => 127.0,
                _ => random.below(at as u64, 255) as f32 - 127.0,
            }));
        }
        let whole = Matrix::new(&a, rows, depth);
        let gemm = |a| Gemm { a, b: Rhs::Quantized(&packed, 1), addend: Addend::Zero, math };
        let all = run(engines, gemm(whole), cols);
        for (at, &got) in all.iter().enumerate() {
            let pairs = whole.row(at / cols).iter().zip(&dense[at % cols * depth..]);
            let terms = pairs.map(|(&a, &b)| f64::from(a) * f64::from(b));
            let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
            let error = (f64::from(got) - sum).abs();
            assert!(error <= size * if on_bytes { 1e-6 } else { 1e-4 }, "case {case}: {got} is not {sum}");
        }
        for first in rows.saturating_sub(13)..rows {
            let few = run(engines, gemm(whole.row_block(first..rows)), cols);
            assert!(few == all[first * cols..], "case {case}: a row depends on its batch");
        }

        let grad = noise(random.fork(3), rows * cols);
        let backward = |b| {
            run(
                engines,
                Gemm { a: Matrix::new(&grad, rows, cols), b, addend: Addend::Zero, math: None },
                depth,
            )
        };
        let dense = Rhs::Dense(Matrix::new(dense, cols, depth));
        assert!(backward(Rhs::QuantizedRows(&packed, 1)) == backward(dense), "case {case}: backward");
    }
}

on_every_instruction_set! {
    gemm_with_blocks_equals_that_with_their_values: check_blocks;
    gemm_with_quantized_weights_equals_its_definition: check_quantized;
    an_activation_that_is_not_finite_spoils_its_row: check_non_finite;
}

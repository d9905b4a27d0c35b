//! Each inline-PTX wrapper against the PTX manual. The emulator passes the same tests, so on a GPU this shows
//! that the two agree.

use std::ffi::{CStr, c_void};

use cudarc::driver::sys;
use mila::prelude::*;
use mila::{Random, bf16, f16};
use mila_cuda::compile::{Unit, Variant};

use crate::support::CUDA;

/// Runs one warp on buffers of 32-bit words, and gives the last buffer back. `count` follows them, if there is one.
fn probe(kernel: &CStr, buffers: &[&[u32]], count: Option<i32>) -> Vec<u32> {
    let upload = |words: &&[u32]| {
        Tensor::from_slice::<i32>(bytemuck::cast_slice(words), [words.len()], &CUDA).unwrap()
    };
    let tensors: Vec<Tensor> = buffers.iter().map(upload).collect();
    let architecture = CUDA.backend().flavour()["sm_".len()..].parse().unwrap();
    let cubin = Unit { file: "ptx_probe.cu", dtype: DType::F32, variant: Variant::Plain }
        .compile(architecture, &[])
        .unwrap();
    let mut values: Vec<u64> =
        tensors.iter().map(Tensor::address).chain(count.map(|count| count as u64)).collect();
    let mut arguments: Vec<*mut c_void> =
        values.iter_mut().map(|value| std::ptr::from_mut(value).cast()).collect();
    // This also makes the GPU's context current on this thread.
    CUDA.synchronize().unwrap();
    let mut module = std::ptr::null_mut();
    let mut function = std::ptr::null_mut();
    let mut stream = std::ptr::null_mut();
    // SAFETY: the arguments are those of ptx_probe.cu, and the tensors outlive the wait.
    unsafe {
        sys::cuModuleLoadData(&mut module, cubin.as_ptr().cast()).result().unwrap();
        sys::cuModuleGetFunction(&mut function, module, kernel.as_ptr()).result().unwrap();
        sys::cuStreamCreate(&mut stream, 1).result().unwrap();
        sys::cuLaunchKernel(
            function,
            1,
            1,
            1,
            32,
            1,
            1,
            1024,
            stream,
            arguments.as_mut_ptr(),
            std::ptr::null_mut(),
        )
        .result()
        .unwrap();
        sys::cuStreamSynchronize(stream).result().unwrap();
    }
    tensors[tensors.len() - 1].to_vec::<i32>().unwrap().into_iter().map(i32::cast_unsigned).collect()
}

fn pair(low: u16, high: u16) -> u32 {
    u32::from(low) | u32::from(high) << 16
}

#[test]
#[ignore = "needs CUDA"]
fn conversions_round_to_nearest_even() {
    // Ties in bf16 and in f16, f16's subnormals and overflow, and ordinary numbers.
    let edges = [1.003_906_25, 1.011_718_75, 1.000_488_281_25, 1.001_464_843_75, 3e-6, 0.0, -65_520.0, -0.0];
    let values: Vec<f32> = edges
        .into_iter()
        .chain((0..24).map(|i| 9.0 * Random::new(1).normal(i)))
        .map(|value| value as f32)
        .collect();
    let got = probe(c"probe_scalars", &[bytemuck::cast_slice(&values), &[0; 8 * 32]], Some(32));
    for (at, (&value, got)) in values.iter().zip(got.chunks(8)).enumerate() {
        let both = [value, values[(at + 1) % 32]];
        let [own, next] = both.map(|value| bf16::from_f32(value).to_bits());
        assert_eq!(got[..2], [own.into(), pair(own, next)], "{value}");
        let [own, next] = both.map(|value| f16::from_f32(value).to_bits());
        assert_eq!(got[2..4], [own.into(), pair(own, next)], "{value}");
        assert_eq!(got[6..], [both[0].to_bits() & both[1].to_bits() ^ 0x1234_5678, at as u32], "{value}");
        let widened = f16::from_bits(value.to_bits() as u16).to_f32();
        assert!(
            got[4] == widened.to_bits() || widened.is_nan() && f32::from_bits(got[4]).is_nan(),
            "{value}"
        );
        assert!(got[5].abs_diff(value.exp2().to_bits()) <= 3, "2^{value}");
    }
}

/// The bits of a value in bf16 or, with `in_f16`, in f16.
fn narrowed(value: f32, in_f16: bool) -> u16 {
    if in_f16 { f16::from_f32(value).to_bits() } else { bf16::from_f32(value).to_bits() }
}

#[test]
#[ignore = "needs CUDA"]
fn paired_fma_rounds_once() {
    // Whole numbers that both types hold. Most of their products don't fit either.
    let term = |at: usize| Random::new(4).below(at as u64, 255) as f32 - 127.0;
    for in_f16 in [false, true] {
        let word = |value: &dyn Fn(usize) -> f32, at: usize| {
            pair(narrowed(value(at), in_f16), narrowed(value(at + 96), in_f16))
        };
        let words = Vec::from_iter((0..96).map(|at| word(&term, at)));
        let expected = (0..32).map(|lane| word(&|at| term(at) * term(at + 1) + term(at + 2), 3 * lane));
        assert_eq!(
            probe(c"probe_fma_pairs", &[&words, &[0; 32]], Some(in_f16.into())),
            Vec::from_iter(expected)
        );
    }
}

/// Lane `l` has, of each 8 x 8 block, the two elements of row `l / 4` from column `2 * (l % 4)`.
fn place(lane: usize) -> (usize, usize) {
    (lane / 4, 2 * (lane % 4))
}

#[test]
#[ignore = "needs CUDA"]
fn mma_multiplies_the_documented_fragments() {
    check_mma(false);
    check_mma(true);
}

fn check_mma(in_f16: bool) {
    let small =
        |seed, row: usize, col: usize| Random::new(seed).below((16 * row + col) as u64, 9) as f32 - 4.0;
    let two = |seed, row, col| {
        pair(narrowed(small(seed, row, col), in_f16), narrowed(small(seed, row, col + 1), in_f16))
    };
    let lanes = || (0..32).map(place);
    // A is 16 x 16 and B, held transposed, is 8 x 16.
    let a: Vec<u32> = lanes()
        .flat_map(|(row, col)| [(0, 0), (8, 0), (0, 8), (8, 8)].map(|by| two(1, row + by.0, col + by.1)))
        .collect();
    let b: Vec<u32> = lanes().flat_map(|(row, col)| [two(2, row, col), two(2, row, col + 8)]).collect();
    let cells =
        || lanes().flat_map(|(row, col)| [(row, col), (row, col + 1), (row + 8, col), (row + 8, col + 1)]);
    let before: Vec<u32> = cells().map(|(row, col)| small(3, row, col).to_bits()).collect();
    let sum =
        |(row, col)| small(3, row, col) + (0..16).map(|k| small(1, row, k) * small(2, col, k)).sum::<f32>();
    let got: Vec<f32> = probe(c"probe_mma", &[&a, &b, &before], Some(in_f16.into()))
        .into_iter()
        .map(f32::from_bits)
        .collect();
    assert_eq!(got, cells().map(sum).collect::<Vec<_>>());
}

#[test]
#[ignore = "needs CUDA"]
fn ldmatrix_distributes_rows_and_columns() {
    let element = |matrix: usize, row: usize, col: usize| (64 * matrix + 8 * row + col) as u16;
    let rows: Vec<u32> = (0..128).map(|word| pair(2 * word, 2 * word + 1)).collect();
    let registers = |(row, col)| {
        let plain = (0..4).map(move |matrix| pair(element(matrix, row, col), element(matrix, row, col + 1)));
        plain.chain((0..4).map(move |matrix| pair(element(matrix, col, row), element(matrix, col + 1, row))))
    };
    assert_eq!(
        probe(c"probe_load_matrices", &[&rows, &[0; 256]], None),
        (0..32).map(place).flat_map(registers).collect::<Vec<_>>()
    );
}

#[test]
#[ignore = "needs CUDA"]
fn cp_async_copies_or_fills_with_zeros() {
    let rows: Vec<u32> = (100..356).collect();
    let expected: Vec<u32> = (0..256).map(|word| if word / 4 % 3 == 0 { 0 } else { rows[word] }).collect();
    assert_eq!(probe(c"probe_copy_async", &[&rows, &[7; 256]], None), expected);
}

//! The values of lazy tensors, and what they refuse.

use mila::lazy::{self, LazyTensor};
use mila::{DType, Result, bf16};

use crate::common::{assert_refused, cpu, every_isa, threads};
use crate::graphs;

#[test]
fn random_graphs_match_ndarray() -> Result<()> {
    graphs::check(
        0..1500,
        &[DType::F32, DType::F32, DType::I32, DType::BF16, DType::F16, DType::F64],
        &cpu(),
    )?;
    for (_, device) in every_isa() {
        graphs::check(2000..2200, &[DType::F32], &device)?;
    }
    Ok(())
}

#[test]
fn extremes_follow_rust() -> Result<()> {
    for (_, device) in every_isa() {
        graphs::check_extremes(&device)?;
    }
    Ok(())
}

#[test]
fn long_axes_match_ndarray_on_several_threads() -> Result<()> {
    graphs::check_long(1003, &threads(3))
}

#[test]
fn every_source_reads_back_from_the_default_device() -> Result<()> {
    let bytes = [&[9][..], &1.5f32.to_le_bytes(), &(-2f32).to_le_bytes()].concat();
    let x = lazy::from_bytes(&bytes[1..], [2], DType::F32)?;
    assert_eq!((x.to_vec::<f32>()?, x.to_bytes()?), (vec![1.5, -2.0], bytes[1..].to_vec()));
    assert_eq!(
        x.cast(DType::BF16).to_bytes()?,
        [1.5, -2.0].map(|x| bf16::from_f32(x).to_le_bytes()).concat()
    );
    assert_eq!(*x.device(), mila::default_device()?);

    let array = ndarray::array![[1, 2, 3], [4, 5, 6]];
    assert_eq!(lazy::from_array(&array.t())?.to_vec::<i32>()?, [1, 4, 2, 5, 3, 6]);
    assert_eq!(lazy::from_slice(&[1, 2, 3, 4, 5, 6], [2, 3])?.to_array::<i32>()?, array.into_dyn());
    assert_eq!(lazy::from_slice(&[7f32], [])?.item::<f32>()?, 7.0);
    Ok(())
}

#[test]
fn types_are_promoted_to_the_widest() -> Result<()> {
    use DType::*;
    let of = |dtype| LazyTensor::from_slice(&[3], [1], &cpu()).unwrap().cast(dtype);
    let table = [
        (of(I32) / 2, I32, 1.0),
        (of(I32) / 2.0, F32, 1.5),
        (0.1 * of(F64), F64, 0.1 * 3.0),
        (of(BF16) + of(F16), F32, 6.0),
        (of(I32) - of(F64), F64, 0.0),
        (of(F64).gt(2), I32, 1.0),
        (of(I32).where_(1, 0.5), F32, 1.0),
        (of(I32).mean(0), F32, 3.0),
        (of(I32).log_softmax(0), F32, 0.0),
        (of(I32).matmul(&of(BF16)), F32, 9.0),
    ];
    for (row, (result, dtype, value)) in table.into_iter().enumerate() {
        let result = result?;
        assert_eq!((result.dtype(), result.item::<f64>()?), (dtype, value), "row {row}");
    }
    Ok(())
}

#[test]
fn vectors_and_empty_tensors_follow_numpy() -> Result<()> {
    let matrix = LazyTensor::from_slice(&[1f32, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3], &cpu())?;
    let row = matrix.slice(0, ..1)?.reshape([3])?;
    let none = matrix.slice(1, 3..)?;
    let table: [(_, &[usize], &[f32]); 9] = [
        (matrix.matmul(&row), &[2], &[14.0, 32.0]),
        (row.matmul(&matrix.transpose(0, 1)?.broadcast([2, 3, 2])?), &[2, 2], &[14.0, 32.0, 14.0, 32.0]),
        (row.matmul(&row), &[], &[14.0]),
        (none.sum(1), &[2], &[0.0; 2]),
        (none.exp().softmax(0), &[2, 0], &[]),
        (none.matmul(&none.transpose(0, 1)?), &[2, 2], &[0.0; 4]),
        (LazyTensor::concatenate([&none, &matrix.slice(1, 1..=1)?], 1), &[2, 1], &[2.0, 5.0]),
        (none.masked_select(&none, 2, 9.0), &[2], &[9.0; 2]),
        (matrix.gt(9)?.nonzero(None, 0), &[0, 2], &[]),
    ];
    for (row, (result, shape, values)) in table.into_iter().enumerate() {
        let result = result?;
        assert_eq!((&*result.shape(), &*result.to_vec::<f32>()?), (shape, values), "row {row}");
    }
    Ok(())
}

#[test]
fn a_wrong_shape_is_refused_at_once() -> Result<()> {
    let x = LazyTensor::from_slice(&[0f32; 6], [2, 3], &cpu())?;
    let turned = x.transpose(0, 1)?;
    let before = lazy::counters();
    let table = [
        (lazy::from_slice(&[1f32; 5], [2, 3]), "[2, 3] has 6 elements of f32, but 5 (20 bytes)"),
        (lazy::from_bytes(&[0; 7], [2], DType::I32), "(7 bytes)"),
        (lazy::from_bytes(&[], [1 << 62, 4], DType::F32), "(0 bytes)"),
        (&x + &turned, "can't broadcast [[2, 3], [3, 2]]"),
        (x.where_(&turned, 0), "can't broadcast"),
        (x.broadcast([3]), "can't broadcast [2, 3] to [3]"),
        (x.reshape([4]), "can't reshape [2, 3] to [4]"),
        (x.permute(&[1, -1]), "name each axis once"),
        (x.sum(2), "[2, 3] has no axis 2"),
        (x.softmax(isize::MIN), "has no axis"),
        (x.unsqueeze(-4), "an axis -4"),
        (x.reshape([1, 1, 1, 1, 2, 3])?.unsqueeze(0), "at most 6 dimensions"),
        (x.slice(1, 2..=3), "2..4 is not within axis 1"),
        (x.slice(1, ..0)?.argmax(1), "is empty"),
        (x.matmul(&x), "the left has 3 columns, and the right 2 rows"),
        (x.sum(None)?.matmul(&x), "a scalar is not a matrix"),
        (x.gather(0, &x), "must be i32"),
        (x.gather(0, &turned.cast(DType::I32)), "can't gather [3, 2] from [2, 3]"),
        (x.masked_select(&turned, None, 0.0), "can't broadcast"),
        (LazyTensor::concatenate([&x, &turned], 0), "may differ only in the size of axis 0"),
        (LazyTensor::concatenate([&x, &x.cast(DType::I32)], 0), "may differ only"),
        (LazyTensor::concatenate([], 0), "nothing to concatenate"),
    ];
    for (result, cause) in table {
        assert_refused(result, cause);
    }
    assert_refused(x.clone().assign(&turned), "can't broadcast [3, 2] to [2, 3]");
    assert_refused(x.item::<f32>(), "needs one element");
    assert_refused(x.broadcast([1 << 40, 1 << 40, 2, 3])?.exp().realize(), "out of memory");
    assert_eq!(lazy::counters(), before);
    Ok(())
}

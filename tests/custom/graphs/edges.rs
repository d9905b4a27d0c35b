//! Lazy tensors at the ends of their types, and at sizes that are cut into parts.

use mila::lazy::LazyTensor;
use mila::{DType, Device, Result};
use ndarray::Axis;

/// Values at the edges of each type, against Rust's own arithmetic.
pub fn check_extremes(device: &Device) -> Result<()> {
    let floats =
        [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -1.5, 88.5, 100.0, -80.0, -200.0, 3e9, -3e9];
    let x = LazyTensor::from_slice(&floats, [floats.len()], device)?;
    let count = floats.len();
    let column = x.unsqueeze(1)?;
    let grid = |f: fn(f32, f32) -> f32| floats.map(|a| floats.map(|b| f(a, b))).concat();
    let table = [
        ("exp", x.exp(), floats.map(f32::exp).to_vec()),
        ("ln", x.ln(), floats.map(f32::ln).to_vec()),
        ("tanh", x.tanh(), floats.map(f32::tanh).to_vec()),
        ("sigmoid", x.sigmoid(), floats.map(|x| 1.0 / (1.0 + (-x).exp())).to_vec()),
        ("cast", x.cast(DType::I32), floats.map(|x| x as i32 as f32).to_vec()),
        ("div", (&column / &x)?, grid(|a, b| a / b)),
        ("ne", column.ne(&x)?, grid(|a, b| f32::from(a != b))),
        ("ge", column.ge(&x)?, grid(|a, b| f32::from(a >= b))),
        (
            "maximum",
            column.maximum(&x)?,
            grid(|a, b| if a.is_nan() || b.is_nan() { f32::NAN } else { a.max(b) }),
        ),
        ("min", x.min(0)?, vec![f32::NAN]),
        (
            "argmax",
            LazyTensor::concatenate([&x.slice(0, 1..)?, &x, &x], 0)?.argmax(0)?,
            vec![count as f32 - 1.0],
        ),
    ];
    for (name, lazy, expected) in table {
        let same =
            |(a, b): (&f32, &f32)| a == b || a.is_nan() && b.is_nan() || (a - b).abs() / b.abs() <= 1e-6;
        let got = lazy.to_vec::<f32>()?;
        assert!(
            got.len() == expected.len() && got.iter().zip(&expected).all(same),
            "{name}: {got:?}, not {expected:?}"
        );
    }

    let whole = [i32::MIN, -7, -1, 0, 2, 16_777_217, i32::MAX];
    let n = LazyTensor::from_slice(&whole, [whole.len()], device)?;
    let column = n.unsqueeze(1)?;
    let grid = |f: fn(i32, i32) -> i32| whole.map(|a| whole.map(|b| f(a, b))).concat();
    assert_eq!((&column * &n)?.to_vec::<i32>()?, grid(i32::wrapping_mul));
    assert_eq!((&column / &n)?.to_vec::<i32>()?, grid(|a, b| if b == 0 { 0 } else { a.wrapping_div(b) }));
    assert_eq!((&column % &n)?.to_vec::<i32>()?, grid(|a, b| if b == 0 { 0 } else { a.wrapping_rem(b) }));
    assert_eq!(n.abs().to_vec::<i32>()?, whole.map(i32::wrapping_abs));
    assert_eq!(
        n.slice(0, 1..)?.sum(0)?.item::<i32>()?,
        whole[1..].iter().copied().fold(0, i32::wrapping_add)
    );

    for index in [-1, 7] {
        let error =
            n.gather(0, &LazyTensor::from_slice(&[1, index, 99], [3], device)?)?.realize().unwrap_err();
        assert!(
            error.to_string().contains(&format!("index {index} is out of range: the axis has 7")),
            "{error}"
        );
    }
    Ok(())
}

/// Sizes that span many blocks, tasks and chunks.
pub fn check_long(rows: usize, device: &Device) -> Result<()> {
    let array = ndarray::Array::from_shape_fn((rows, 131), |(row, col)| {
        ((row * 7919 + col * 31) % 1009) as f32 - 500.0
    });
    let x = LazyTensor::from_array(&array, device)?;
    assert_eq!((x.transpose(0, 1)? * 2)?.to_array::<f32>()?, (&array.t() * 2.0).into_dyn());
    for axis in [0, 1] {
        assert_eq!(x.sum(axis as isize)?.to_array::<f32>()?, array.sum_axis(Axis(axis)).into_dyn());
        let largest = array.fold_axis(Axis(axis), f32::MIN, |best, x| x.max(*best));
        assert_eq!(x.max(axis as isize)?.to_array::<f32>()?, largest.into_dyn());
    }
    assert_eq!(x.argmax(None)?.item::<i32>()? as usize, array.iter().position(|&x| x == 508.0).unwrap());
    let high = Vec::from_iter(array.iter().copied().filter(|&x| x > 400.0));
    assert_eq!(x.masked_select(&x.gt(400)?, None, 0.0)?.to_vec::<f32>()?, high);
    Ok(())
}

//! Runs `mila_core`'s quantizer on all cores.

use anyhow::{Result, ensure};
use mila_core::quantize::{Codes, Format, Integers, Layout, RowCodes, quantize_row};
use mila_core::{DType, Element, Tensor, with_element};
use parking_lot::Mutex;

use crate::engine::{Engine, rows_per_task};
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::Simd;

#[inline(never)]
fn quantize_one<S: Simd, W: Element>(s: S, integers: Integers, index: usize, row: &[W], to: RowCodes<'_, W>) {
    s.run(
        #[inline(always)]
        || quantize_row(integers, index, row, to),
    );
}

pub fn quantize<S: Simd>(engine: &Engine<S>, dense: &Tensor, integers: Integers) -> Result<Codes> {
    let mut all = Codes::new(dense.shape(), dense.dtype(), integers.bits())?;
    let layout = all.layout;
    let grain = rows_per_task(dense.shape().width());
    let parts = all
        .codes
        .chunks_mut(grain * layout.row_bytes())
        .zip(all.multipliers.chunks_mut(grain * layout.groups()));
    let parts = parts.zip(all.scales.chunks_mut(grain)).enumerate();
    let tasks = parts.len();
    let parts = Mutex::new(parts);
    with_element!(dense.dtype(), W => {
        let dense = Matrix::<W>::of(dense)?;
        engine.pool.run(tasks, &|_, _| {
            let Some((part, ((codes, multipliers), scales))) = parts.lock().next() else { return };
            let rows = codes.chunks_mut(layout.row_bytes()).zip(multipliers.chunks_mut(layout.groups())).zip(scales);
            for (((codes, multipliers), scale), row) in rows.zip(part * grain..) {
                quantize_one(engine.simd, integers, row, dense.row(row), RowCodes::Packed(codes, multipliers, scale));
            }
        });
    });
    Ok(all)
}

/// Fake quantization, for QAT: writes `dense`, rounded to `format` but still in its own dtype, to `rounded`.
pub fn round<S: Simd>(
    engine: &Engine<S>,
    dense: &Tensor,
    format: Format,
    rounded: &mut Tensor,
) -> Result<()> {
    ensure!(
        (dense.shape(), dense.dtype()) == (rounded.shape(), rounded.dtype()),
        "{dense:?} can't be rounded into {rounded:?}"
    );
    if let Some(integers) = format.integers() {
        // Refuses a width that can't be stored.
        Layout::new(integers.bits(), 0)?;
    }
    with_element!(dense.dtype(), W => {
        let dense = Matrix::<W>::of(dense)?;
        let narrow = |to: &mut [W], row: usize, through: fn(f64) -> f64| {
            for (to, from) in to.iter_mut().zip(dense.row(row)) {
                *to = W::from_f64(through(from.into_f64()));
            }
        };
        engine.rows(MatrixMut::of(rounded)?, |row, to| match format {
            Format::Integer(integers) => quantize_one(engine.simd, integers, row, dense.row(row), RowCodes::Rounded(to)),
            Format::Float(DType::BF16) => narrow(to, row, |x| half::bf16::from_f32(x as f32).into()),
            Format::Float(DType::F16) => narrow(to, row, |x| half::f16::from_f32(x as f32).into()),
            _ => narrow(to, row, |x| (x as f32).into()),
        });
    });
    Ok(())
}

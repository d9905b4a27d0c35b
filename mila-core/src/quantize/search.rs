//! Choosing a row's codes. kernels/cuda/quantize.cu does the same arithmetic in the same order, bit for bit.

use super::{Integers, Layout};
use crate::{DType, Element, bf16};

/// The candidate scales: each maps a group's largest weight this far past the last negative or positive code.
/// Clipping it a little, or leaving it short, often puts the others nearer to whole codes.
const PAST_NEGATIVE: [f32; 9] = [0.0, 0.25, 0.5, 0.75, 1.0, -0.25, -0.5, -0.75, -1.0];
const PAST_POSITIVE: [f32; 4] = [-0.3, 0.0, 0.3, 0.6];

/// Noise in `[-0.5, 0.5)` that makes rounding stochastic. It depends on the value, so it is fresh whenever that
/// changes, with no counter to keep or restore.
#[inline(always)]
pub fn dither(key: u32, index: u32, value: f32) -> f32 {
    let mut bits = (value.to_bits() ^ key).wrapping_add(index.wrapping_mul(0x9e37_79b9));
    bits = (bits ^ bits >> 16).wrapping_mul(0x85eb_ca6b);
    bits = (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35);
    (bits >> 8) as i32 as f32 / (1 << 24) as f32 - 0.5
}

/// The nearest code. Adding 1.5 * 2^23 rounds to a whole number, and vectorises where `round` does not.
#[inline(always)]
fn nearest(value: f32, half: f32) -> f32 {
    let low = if value > -half { value } else { -half };
    (if low < half - 1.0 { low } else { half - 1.0 }) + 12_582_912.0 - 12_582_912.0
}

#[inline(always)]
fn widen<W: Element>(value: W) -> f32 {
    match W::DTYPE {
        DType::BF16 => f32::from_bits(u32::from(bytemuck::cast::<W, bf16>(value).to_bits()) << 16),
        _ => value.into_f64() as f32,
    }
}

/// The multiplier with the least squared error. The candidates lie side by side, so that they fill a vector.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn search<const GROUP: usize>(group: &[f32; GROUP], scale: f32, half: f32, top: f32) -> f32 {
    const TRIED: usize = PAST_NEGATIVE.len() + PAST_POSITIVE.len();
    const LANES: usize = TRIED.next_power_of_two();
    let peak = group.iter().map(|x| x.abs().to_bits()).fold(0, u32::max);
    let units =
        group.iter().find(|x| x.abs().to_bits() == peak).filter(|_| peak > 0).map_or(0.0, |x| x / scale);
    let mut reaches = [1f32; LANES];
    for lane in 0..TRIED {
        reaches[lane] = match lane.checked_sub(PAST_NEGATIVE.len()) {
            None => -(half + PAST_NEGATIVE[lane]),
            Some(index) => half - 1.0 + PAST_POSITIVE[index],
        };
    }
    let mut multipliers = [0f32; LANES];
    let mut steps = [0f32; LANES];
    let mut inverses = [0f32; LANES];
    for lane in 0..LANES {
        let exact = units / reaches[lane];
        multipliers[lane] = exact.abs().ceil().max(1.0).min(top).copysign(exact);
        steps[lane] = multipliers[lane] * scale;
        inverses[lane] = 1.0 / steps[lane];
    }
    let mut errors = [[0f32; LANES]; 8];
    for run in group.chunks_exact(8) {
        for (errors, &x) in errors.iter_mut().zip(run) {
            // Without `black_box`, the compiler would vectorise the outer loop, with gathers.
            let x = std::hint::black_box(x);
            for lane in 0..LANES {
                let off = x - nearest(x * inverses[lane], half) * steps[lane];
                errors[lane] += off * off;
            }
        }
    }
    let mut totals = [0f32; LANES];
    for lane in 0..LANES {
        let pair = |first: usize| errors[first][lane] + errors[first + 4][lane];
        totals[lane] = (pair(0) + pair(2)) + (pair(1) + pair(3));
    }
    let better = |best: (f32, f32), lane: usize| {
        if totals[lane] < best.1 { (multipliers[lane], totals[lane]) } else { best }
    };
    (0..TRIED).fold((0.0, f32::INFINITY), better).0
}

/// Where a quantized row goes.
pub enum RowCodes<'a, W> {
    /// Its codes, its multipliers and its scale.
    Packed(&'a mut [u8], &'a mut [i8], &'a mut f32),
    /// The weights that they stand for.
    Rounded(&'a mut [W]),
}

/// Quantizes row number `index` of a tensor. A row that is not finite becomes NaN throughout.
#[inline(always)]
pub fn quantize_row<W: Element>(format: Integers, index: usize, row: &[W], to: RowCodes<'_, W>) {
    let layout = Layout { bits: format.bits(), cols: row.len(), blocks: None };
    let first_element = (index * row.len()) as u32;
    if layout.group() == 16 {
        in_groups::<W, 16>(layout, format.key(), first_element, row, to)
    } else {
        in_groups::<W, 32>(layout, format.key(), first_element, row, to)
    }
}

#[inline(always)]
fn in_groups<W: Element, const GROUP: usize>(
    layout: Layout,
    key: Option<u32>,
    first: u32,
    row: &[W],
    mut to: RowCodes<'_, W>,
) {
    let half = (1 << (layout.bits - 1)) as f32;
    let top = layout.top() as f32;
    // As integers, magnitudes keep their order and NaN is the largest.
    let peak = f32::from_bits(row.iter().map(|&x| widen(x).abs().to_bits()).fold(0, u32::max));
    let scale = if peak.is_finite() { (peak / ((half - 1.0) * top)).max(1e-30) } else { f32::NAN };
    for (number, given) in row.chunks(GROUP).enumerate() {
        let mut group = [0f32; GROUP];
        group.iter_mut().zip(given).for_each(|(x, &value)| *x = widen(value));
        let multiplier = if scale.is_nan() { 0.0 } else { search(&group, scale, half, top) };
        let inverse = 1.0 / (multiplier * scale);
        let first = first.wrapping_add((number * GROUP) as u32);
        for (col, x) in group.iter_mut().enumerate() {
            let noise = key.map_or(0.0, |key| dither(key, first.wrapping_add(col as u32), *x));
            *x = if col < given.len() { nearest(*x * inverse + noise, half) } else { 0.0 };
        }
        match &mut to {
            RowCodes::Rounded(rounded) => {
                for (to, code) in rounded[number * GROUP..].iter_mut().zip(group) {
                    *to = W::from_f64((code * multiplier * scale).into());
                }
            }
            RowCodes::Packed(codes, multipliers, own_scale) => {
                multipliers[number] = multiplier as i8;
                **own_scale = scale;
                let cells = group.map(|code| (code + 12_582_912.0).to_bits() as u8);
                if GROUP == 32 {
                    codes[number * 32..][..32].copy_from_slice(&cells);
                } else {
                    for (to, pair) in codes[number * 8..].iter_mut().zip(cells.chunks_exact(2)) {
                        *to = pair[0] & 0xf | pair[1] << 4;
                    }
                }
            }
        }
    }
}

//! Sliding windows against their definition, on seeded sizes on both sides of a vector's length.

use mila::lazy::{LazyTensor, Window};
use mila::{Random, Result, prelude::*};

use crate::common::{assert_close, assert_refused, every_isa, random_ids, tensor};
use crate::values;

const VOLUMES: usize = 3;
const FILL: f64 = -7.0;

/// The sizes of one to three axes, and a window that fits each.
fn random_windows(seed: u64) -> (Vec<usize>, Vec<Window>) {
    let mut draws = 0..;
    let mut below = |bound: usize| Random::new(seed).below(draws.next().unwrap(), bound as u64) as usize;
    let longest: &[usize] = [&[150][..], &[40, 70], &[5, 20, 20]][seed as usize % 3];
    let axes = longest.iter().map(|&longest| {
        loop {
            let length = 1 + below(longest);
            let mut window = Window::new(1 + below(3));
            window.stride = 1 + below(3);
            window.dilation = [1, 1, 2, 19][below(4)];
            window.padding = [(); 2].map(|()| [0, 0, 1, 2, -1, 18][below(6)]);
            if window.positions(length).is_ok_and(|positions| positions <= longest) {
                break (length, window);
            }
        }
    });
    axes.unzip()
}

/// For each element of `[VOLUMES, taps, positions]`, the one of `[VOLUMES, ..size]` that it is, unless it is padding.
fn sources(size: &[usize], windows: &[Window]) -> Result<Vec<Option<usize>>> {
    // By tap, and then by position, over the axes so far.
    let mut places = vec![vec![Some(0)]];
    for (&length, window) in size.iter().zip(windows) {
        let positions = window.positions(length)?;
        let extended = |outer: Option<usize>, tap: usize, position: usize| {
            let at =
                (position * window.stride + tap * window.dilation).checked_add_signed(-window.padding[0]);
            Some(outer? * length + at.filter(|&at| at < length)?)
        };
        let mut longer = Vec::new();
        for row in &places {
            for tap in 0..window.size {
                let along = |&outer| (0..positions).map(move |position| extended(outer, tap, position));
                longer.push(row.iter().flat_map(along).collect());
            }
        }
        places = longer;
    }
    let volume_size: usize = size.iter().product();
    let of_volume = |volume| places.iter().flatten().map(move |&place| Some(volume * volume_size + place?));
    Ok((0..VOLUMES).flat_map(of_volume).collect())
}

#[test]
fn windows_move_each_element_to_its_place() -> Result<()> {
    let devices = Vec::from_iter(every_isa());
    for seed in 0..450 {
        let (size, windows) = random_windows(seed);
        let sources = sources(&size, &windows)?;
        let dtype = [DType::F32, DType::F64][seed as usize % 2];
        for (isa, device) in &devices {
            let label = format!("{windows:?} over {size:?} in {dtype} on {}", isa.name());
            let x = LazyTensor::from(values("x", Shape::joined(&[&[VOLUMES], &size])?, dtype, device));
            let elements = x.to_vec::<f64>()?;
            let unfolded = x.unfold(&windows, FILL)?;
            let expected = sources.iter().map(|source| source.map_or(FILL, |at| elements[at]));
            assert!(unfolded.to_vec::<f64>()?.into_iter().eq(expected), "unfolding {label}");

            let columns = LazyTensor::from(values("columns", unfolded.shape(), dtype, device));
            let mut sums = vec![0.0; elements.len()];
            for (source, value) in sources.iter().zip(columns.to_vec::<f64>()?) {
                if let Some(at) = *source {
                    sums[at] += value;
                }
            }
            assert_close(&columns.fold(&windows, &size)?.to_vec()?, &sums, 1e-6, &format!("folding {label}"));
        }
    }
    Ok(())
}

#[test]
fn the_first_largest_element_of_each_window_is_found() -> Result<()> {
    let devices = Vec::from_iter(every_isa());
    // So few values that ties are common.
    let choices =
        [f64::NEG_INFINITY, f64::NEG_INFINITY, -1.0, -1.0, 0.0, 0.0, 2.0, 2.0, f64::INFINITY, f64::NAN];
    let mut compared = 0;
    for seed in 0..900 {
        let (size, windows) = random_windows(seed);
        let shape = Shape::joined(&[&[VOLUMES], &size])?;
        let picks = random_ids("x", shape.elements(), choices.len());
        let elements = Vec::from_iter(picks.iter().map(|&pick| choices[pick as usize]));
        let sources = sources(&size, &windows)?;
        let taps: usize = windows.iter().map(|window| window.size).product();
        let positions = sources.len() / VOLUMES / taps;
        let largest = |at: usize| {
            let own = sources[at / positions * positions * taps + at % positions..].iter().step_by(positions);
            let keeps =
                |best: usize, next: usize| elements[best].is_nan() || elements[best] >= elements[next];
            let best = own
                .take(taps)
                .flatten()
                .copied()
                .reduce(|best, next| if keeps(best, next) { best } else { next })?;
            Some((best % (elements.len() / VOLUMES)) as i32)
        };
        let expected: Option<Vec<i32>> = (0..VOLUMES * positions).map(largest).collect();
        compared += usize::from(expected.is_some());
        for (isa, device) in &devices {
            let dtype = [DType::F32, DType::F64][seed as usize % 2];
            let places = LazyTensor::from(tensor(&elements, shape, dtype, device)).argmax_windows(&windows);
            let Some(expected) = &expected else {
                assert_refused(places, "has only padding");
                continue;
            };
            assert!(
                places?.to_vec::<i32>()? == *expected,
                "{windows:?} over {size:?} in {dtype} on {}",
                isa.name()
            );
        }
    }
    assert!(compared > 100, "only {compared} cases have no window that is all padding");
    Ok(())
}

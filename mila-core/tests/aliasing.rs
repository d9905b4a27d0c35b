//! No safe use of tensors, workspace buffers and caches aliases memory, or reads what was never written.
//!
//! These tests start no thread pool, read no file and map no memory, so that a memory checker can run them.

use mila::{CpuOptions, DType, Device, Isa, KvCache, Mode, Random, Result, Tensor};
use mila_core::backend::Workspace;
use mila_core::{CacheLayout, Slot};

const LENGTH: usize = 4;

fn cpu() -> Device {
    CpuOptions::default().isa(Isa::Portable).threads(1).open().unwrap()
}

/// A saved buffer, and then two of scratch that overlap each other.
fn buffers(device: &Device) -> [Slot; 3] {
    let mut workspace = Workspace::new(device, DType::F32, Mode::Training, true);
    let saved = workspace.saved(DType::F32, [LENGTH]);
    let [first, second] = [(); 2].map(|()| {
        workspace.enter();
        let buffer = workspace.scratch(DType::F32, [LENGTH]);
        workspace.leave();
        buffer
    });
    workspace.finish(false).unwrap();
    [saved, first, second]
}

fn filled(buffer: &Slot, value: f32) -> Result<Tensor> {
    let mut tensor = buffer.fresh([LENGTH])?;
    tensor.as_mut_slice()?.fill(value);
    Ok(tensor)
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, cause: &str) {
    let Err(error) = result else { panic!("it was accepted; expected: {cause}") };
    assert!(format!("{error:#}").contains(cause), "expected `{cause}` in: {error:#}");
}

#[test]
fn a_clone_is_a_snapshot_after_the_workspace_is_gone() -> Result<()> {
    for keeps_only_a_clone in [false, true] {
        let buffers = buffers(&cpu());
        let mut original = filled(&buffers[0], 1.0)?;
        if keeps_only_a_clone {
            original = original.clone();
        }
        drop(buffers);
        let mut copy = original.clone();
        let seen = original.as_slice::<f32>()?;
        copy.as_mut_slice::<f32>()?.fill(2.0);
        assert_eq!(seen, [1.0; LENGTH]);
        assert_eq!(copy.as_slice::<f32>()?, [2.0; LENGTH]);
    }
    Ok(())
}

#[test]
fn clones_on_other_threads_write_apart_while_the_workspace_goes() -> Result<()> {
    let buffers = buffers(&cpu());
    let original = filled(&buffers[1], 1.0)?;
    let threads = [2f32, 3.0].map(|value| {
        let mut clone = original.clone();
        std::thread::spawn(move || -> Result<Vec<f32>> {
            clone.as_mut_slice::<f32>()?[0] = value;
            clone.to_vec()
        })
    });
    drop(original);
    assert_eq!(filled(&buffers[2], 4.0)?.to_vec::<f32>()?, [4.0; LENGTH]);
    drop(buffers);
    let [first, second] = threads.map(|thread| thread.join().unwrap());
    assert_eq!([first?, second?], [[2.0, 1.0, 1.0, 1.0], [3.0, 1.0, 1.0, 1.0]]);
    Ok(())
}

#[test]
fn overlapping_buffers_are_never_lent_at_once() -> Result<()> {
    let [saved, first, second] = buffers(&cpu());
    let address = {
        let taken = filled(&first, 1.0)?;
        assert_refused(first.fresh([LENGTH]), "still in use");
        assert_refused(first.kept(), "still in use");
        assert_refused(second.fresh([LENGTH]), "still in use");
        assert_ne!(filled(&saved, 2.0)?.address(), taken.address());
        taken.address()
    };
    assert_eq!(filled(&second, 3.0)?.address(), address);
    Ok(())
}

#[test]
fn what_was_never_written_is_never_read() -> Result<()> {
    let [saved, first, second] = buffers(&cpu());
    assert_refused(saved.kept(), "nothing was saved");
    filled(&first, 7.0)?;

    let mut tensor = second.fresh([2])?;
    assert_refused(tensor.to_vec::<f32>(), "before it was written");
    assert_refused(tensor.read(&mut [0f32; 2]), "before it was written");
    assert_refused(tensor.scale(2.0), "before it was written");
    assert_refused(tensor.clone().as_slice::<f32>(), "before it was written");
    assert_eq!(tensor.clone().as_mut_slice::<f32>()?, [0.0; 2]);
    tensor.write(&[1f32, 2.0])?;
    tensor.fit([LENGTH])?;
    assert_refused(tensor.to_vec::<f32>(), "before it was written");
    assert_eq!(tensor.as_mut_slice::<f32>()?, [1.0, 2.0, 0.0, 0.0]);
    drop(tensor);

    filled(&first, 7.0)?;
    let mut tensor = second.fresh([LENGTH])?;
    tensor.address_mut()?;
    assert_eq!(tensor.to_vec::<f32>()?, [0.0; LENGTH]);
    drop(tensor);

    assert_refused(first.kept(), "another layer has used its memory");
    filled(&saved, 1.0)?;
    saved.fresh([LENGTH])?;
    assert_refused(saved.kept(), "before it was written");
    Ok(())
}

#[test]
fn a_state_that_is_a_part_of_a_workspace_is_cleared_in_its_own_place() -> Result<()> {
    let device = cpu();
    let [saved, scratch, _] = buffers(&device);
    let mut layout = CacheLayout::new(&device, DType::F32);
    let claim = layout.add_state(LENGTH, DType::F32);
    let mut cache = KvCache::new(&layout)?;
    let mut state = filled(&scratch, 2.0)?;
    state.fit([1, LENGTH])?;
    *cache.advance(&[(0, 1)])?.state(&claim)?.state = state;

    let bystander = filled(&saved, 1.0)?;
    let seen = bystander.as_slice::<f32>()?;
    cache.reset();
    assert_eq!(cache.advance(&[(0, 1)])?.state(&claim)?.state.to_vec::<f32>()?, [0.0; LENGTH]);
    assert_eq!(seen, [1.0; LENGTH]);
    Ok(())
}

#[test]
fn a_state_that_has_lost_rows_is_not_read_past_its_end() -> Result<()> {
    let device = cpu();
    let mut layout = CacheLayout::new(&device, DType::F32);
    let claim = layout.add_state(LENGTH, DType::F32);
    let mut cache = KvCache::new(&layout)?;
    *cache.advance(&[(1, 1)])?.state(&claim)?.state = Tensor::zeros([1, LENGTH], DType::F32, &device)?;
    assert_refused(cache.fork(1, 0, 1), "a row for each sequence");
    Ok(())
}

/// A tensor, the value that all its elements must have, and the buffer that lent it.
struct Tracked {
    tensor: Tensor,
    value: f32,
    lender: Option<usize>,
}

/// The reference is that every tensor and every buffer has a value of its own, as if memory were never shared.
#[test]
fn any_series_of_safe_calls_keeps_each_value_apart() -> Result<()> {
    let device = cpu();
    for seed in 0..500 {
        let mut buffers = Some(buffers(&device));
        let mut held: Vec<Tracked> = Vec::new();
        let mut kept = [None; 3];
        for step in 0..60 {
            let random = Random::new(seed).fork(step);
            let which = random.below(0, 3) as usize;
            let index = random.below(1, held.len().max(1) as u64) as usize;
            let value = step as f32;
            let is_lent = held.iter().filter_map(|held| held.lender).any(|lent| (lent == 0) == (which == 0));
            match (random.below(2, 7), &buffers) {
                (0, Some(buffers)) if !is_lent => {
                    held.push(Tracked {
                        tensor: filled(&buffers[which], value)?,
                        value,
                        lender: Some(which),
                    });
                    if which > 0 {
                        kept[3 - which] = None;
                    }
                }
                (1, Some(buffers)) if !is_lent => match kept[which] {
                    Some(value) => {
                        held.push(Tracked { tensor: buffers[which].kept()?, value, lender: Some(which) })
                    }
                    None => assert!(buffers[which].kept().is_err(), "seed {seed}, step {step}"),
                },
                (2, _) if !held.is_empty() => {
                    held.push(Tracked {
                        tensor: held[index].tensor.clone(),
                        value: held[index].value,
                        lender: None,
                    });
                }
                (3, _) if !held.is_empty() => {
                    held[index].tensor.as_mut_slice()?.fill(value);
                    held[index].value = value;
                }
                (4 | 5, _) if !held.is_empty() => {
                    let dropped = held.swap_remove(index);
                    if let Some(which) = dropped.lender {
                        kept[which] = Some(dropped.value);
                    }
                }
                (6, _) if step > 45 => buffers = None,
                _ => {}
            }
            for Tracked { tensor, value, .. } in &held {
                assert_eq!(tensor.as_slice::<f32>()?, [*value; LENGTH], "seed {seed}, step {step}");
            }
        }
    }
    Ok(())
}

//! What lazy tensors run, when, and in which memory.

use std::sync::Mutex;

use mila::lazy::{LazyTensor, counters, live_buffers, realize_many};
use mila::{DType, Result, Tensor};

use crate::common::{assert_refused, cpu};
use crate::operations::{Positives, SumAndDifference};

/// A list of the live buffers holds them all for a moment, so that none can be overwritten.
static LISTING: Mutex<()> = Mutex::new(());

fn ramp(elements: usize) -> Result<LazyTensor> {
    Tensor::from_fn([elements], DType::F32, &cpu(), |i| i as f64).map(LazyTensor::from)
}

/// The kernels that `work` runs, and the bytes that they write.
fn cost<R>(work: impl FnOnce() -> Result<R>) -> Result<[usize; 2]> {
    let before = counters();
    work()?;
    Ok([counters().kernels - before.kernels, counters().bytes_written - before.bytes_written])
}

#[test]
fn nothing_runs_until_a_value_is_asked_for_and_then_once() -> Result<()> {
    let x = ramp(12)?.reshape([3, 4])?;
    let mut all = Vec::new();
    let building = cost(|| {
        let mut y = x.matmul(&x.transpose(0, 1)?)?.softmax(-1)?;
        y.assign_slice(0, 1.., 0)?;
        let [sum, _] = LazyTensor::apply(SumAndDifference, [&y, &y])?;
        all = vec![sum.argmax(0)?, y.masked_select(&y.gt(0.5)?, 4, 0.0)?, y.nonzero(2, -1)?];
        Ok(())
    })?;
    assert!(building == [0, 0] && all.iter().all(|tensor| tensor.buffer().is_none()));
    assert!(cost(|| realize_many(&all))?[0] > 0 && all.iter().all(|tensor| tensor.buffer().is_some()));
    assert_eq!(cost(|| all.iter().map(LazyTensor::to_bytes).collect::<Result<Vec<_>>>())?, [0, 0]);
    Ok(())
}

#[test]
fn shared_work_runs_once() -> Result<()> {
    let x = ramp(16)?.reshape([4, 4])?;
    // A matmul, a map, and two reductions. Alone, a reduction computes the map as it goes.
    let pair = || {
        let shared = x.matmul(&x)?.sqrt();
        anyhow::Ok([shared.sum(0)?, shared.max(1)?])
    };
    assert_eq!(cost(|| realize_many(&pair()?))?[0], 4);
    // A node that had to be stored is kept while anything can still ask for it.
    let [first, second] = pair()?;
    assert_eq!([cost(|| first.realize())?[0], cost(|| second.realize())?[0]], [2, 1]);

    let [sum, difference] = LazyTensor::apply(SumAndDifference, [&x, &(&x * 3)?])?;
    assert_eq!([cost(|| sum.realize())?[0], cost(|| difference.realize())?[0]], [2, 0]);
    assert_eq!((sum + difference)?.to_vec::<f32>()?, (x * 2)?.to_vec::<f32>()?);
    Ok(())
}

#[test]
fn a_chain_of_elementwise_steps_writes_memory_once() -> Result<()> {
    let x = ramp(6000)?.reshape([60, 100])?;
    let bias = ramp(60)?;
    let scaled = (x.transpose(0, 1)? * 0.5)?;
    let chain = (&scaled + &bias)?.gt(900)?.where_(scaled.tanh(), -&scaled)?.cast(DType::BF16);
    assert_eq!(cost(|| chain.realize())?, [1, 2 * 6000]);
    assert_eq!(cost(|| chain.reshape([6000])?.realize())?, [0, 0]);
    Ok(())
}

#[test]
fn a_chain_of_100_000_nodes_realizes_and_drops_on_a_small_stack() {
    type Link = fn(LazyTensor) -> Result<LazyTensor>;
    // Steps that fuse, steps that can't, and steps that each leave a value waiting.
    let table: [(Link, usize, f32); 3] = [
        (|x| x + 1, 100_000, 100_000.0),
        (|x| x.sum(0)?.unsqueeze(0)? + 1, 34_000, 34_000.0),
        (|x| (ramp(1)? + 2)? + x, 1000, 2000.0),
    ];
    let check = move || {
        for (link, length, expected) in table {
            let chain = || (0..length).try_fold(ramp(1)?, |x, _| link(x));
            drop(chain()?);
            assert_eq!(chain()?.item::<f32>()?, expected);
        }
        mila::Result::<()>::Ok(())
    };
    std::thread::Builder::new().stack_size(256 << 10).spawn(check).unwrap().join().unwrap().unwrap();
}

#[test]
fn assignment_is_in_place_unless_the_old_value_is_needed() -> Result<()> {
    let _alone = LISTING.lock();
    let place = |x: &LazyTensor| x.realize().map(|tensor| tensor.address());
    let mut x = ramp(4)?;
    let home = place(&x)?;
    x.assign((&x + 1)?)?;
    x.assign((&x * &x)?)?;
    assert_eq!((cost(|| x.realize())?, place(&x)?), ([1, 16], home));
    x.assign_slice(0, 2..3, -1)?;
    assert_eq!((cost(|| x.realize())?, place(&x)?), ([1, 4], home));
    assert_eq!(x.to_vec::<f32>()?, [1.0, 4.0, -1.0, 16.0]);
    x.assign(5)?;
    assert_eq!(place(&x)?, home);

    let earlier = (&x + 1)?;
    x.assign(6)?;
    let tensor = x.realize()?;
    x.assign(7)?;
    assert_eq!([x.to_vec::<f32>()?, tensor.to_vec()?, earlier.to_vec()?], [[7.0; 4], [6.0; 4], [6.0; 4]]);

    // Each element is needed elsewhere than where it is replaced.
    let mut square = LazyTensor::from_slice(&Vec::from_iter(0..1600), [40, 40], &cpu())?;
    square.assign(square.transpose(0, 1)?)?;
    assert_eq!(square.to_vec::<i32>()?, Vec::from_iter((0..1600).map(|at| at % 40 * 40 + at / 40)));
    Ok(())
}

#[test]
fn dropping_the_last_handle_frees_the_buffer() -> Result<()> {
    // Other tests have buffers too, but of no such size.
    const MARK: usize = 7919;
    let _alone = LISTING.lock();
    let live = || live_buffers().iter().filter(|buffer| buffer.shape().elements() == MARK).count();
    let x = ramp(MARK)?;
    let y = x.softmax(0)?.exp();
    let copy = x.reshape([1, MARK])?;
    realize_many([&y, &copy])?;
    assert_eq!(live(), 2);
    let again = y.clone();
    drop((x, y));
    assert_eq!(live(), 2);
    drop(copy);
    assert_eq!(live(), 1);
    drop(again);
    assert_eq!(live(), 0);
    Ok(())
}

#[test]
fn a_size_that_depends_on_data_is_computed_at_once() -> Result<()> {
    let [kept] = LazyTensor::apply(Positives, [&(ramp(5)? - 2.5)?])?;
    assert_eq!((&*kept.shape(), (kept * 2)?.to_vec::<f32>()?), (&[2][..], vec![1.0, 3.0]));
    Ok(())
}

#[test]
fn a_failure_leaves_the_rest_of_the_graph_usable() -> Result<()> {
    let doubled = (ramp(3)? * 2)?;
    let wrong = doubled.gather(0, &doubled.cast(DType::I32))?;
    for _ in 0..2 {
        assert_refused(wrong.realize(), "index 4 is out of range");
    }
    assert_eq!(doubled.to_vec::<f32>()?, [0.0, 2.0, 4.0]);
    Ok(())
}

#[test]
fn threads_share_a_graph() -> Result<()> {
    let shared = (ramp(100)? * 2)?.sum(0)?;
    let add = |number: i32| (&shared + number)?.item::<i32>();
    let results = std::thread::scope(|scope| {
        [1, 2, 3].map(|n| scope.spawn(move || add(n))).map(|thread| thread.join())
    });
    assert_eq!(results.map(|result| result.unwrap().unwrap()), [9901, 9902, 9903]);
    Ok(())
}

//! NCCL itself, as far as one GPU can show it.

use mila::Result;
use mila::prelude::*;
use mila_core::backend::ProcessGroup;

use crate::support::open_gpu;

/// Sums a tensor over a communicator of one rank, between two kernels, and gives its values.
fn sum_alone() -> Result<Vec<f32>> {
    let device = open_gpu();
    let mut link =
        device.backend().link(ProcessGroup { rank: 0, count: 1, broadcast: &mut |_| Ok(()) })?.unwrap();
    let mut tensor = Tensor::from_slice(&[1f32, 2.0, 3.0], [3], &device)?;
    tensor.scale(2.0)?;
    link.add(&mut tensor, 1..3)?;
    link.start()?;
    link.finish()?;
    tensor.scale(5.0)?;
    tensor.to_vec()
}

#[test]
#[ignore = "needs CUDA and NCCL"]
fn one_rank_joins_and_sums() -> Result<()> {
    assert_eq!(sum_alone()?, [10.0, 20.0, 30.0]);
    Ok(())
}

//! What a built operation says of itself.

use crate::{DType, Device, Mode, OperationKind};

/// What a built operation says of itself.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OperationInfo {
    /// The device, the kernels' instruction set and the kind, as in `cpu/avx2/Linear`.
    pub name: String,
    /// Its family.
    pub kind: OperationKind,
    /// Where it runs.
    pub device: Device,
    /// The type of its activations.
    pub dtype: DType,
    /// The tables, saved values and scratch that it reserved. Parameters are not its own.
    pub state_bytes: usize,
    /// The FLOPs of the matmuls in a forward pass on its largest input.
    pub flops: f64,
    /// What it was built for.
    pub mode: Mode,
}

//! What a built operation says of itself.

use crate::workspace::Workspace;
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

impl OperationInfo {
    /// That of an operation that has been built in `workspace`, which before it had `bytes_before` requested.
    #[doc(hidden)]
    pub fn new(kind: OperationKind, flops: f64, workspace: &Workspace, bytes_before: usize) -> Self {
        let device = workspace.device().clone();
        Self {
            name: format!("{device}/{}/{kind:?}", device.backend().flavour()),
            kind,
            device,
            dtype: workspace.dtype(),
            state_bytes: workspace.requested_bytes() - bytes_before,
            flops,
            mode: workspace.mode(),
        }
    }
}

//! What a formula uses beside its inputs. The first recording collects it, and a replay goes through it in order.

use mila_core::lazy::LazyTensor;
use mila_core::lazy::tracing::Call;
use mila_core::{DType, Device, Mode, SequenceState, Shape, Tensor};

use crate::{Instance, Layer, Parameter};

/// A tensor that a program reads, or whose gradient it gives.
#[derive(Clone, Copy)]
pub(super) enum Given {
    Input(usize),
    OutputGrad,
    /// An i32 scalar: whether this pass is part of a training step.
    InStep,
    /// The parameter or buffer at this index.
    Tensor(usize),
}

impl Given {
    /// The index by which a program knows it. That of the first input is 0.
    pub fn index(self) -> usize {
        match self {
            Self::Input(input) => 2 * input,
            Self::OutputGrad => 1,
            Self::InStep => 3,
            Self::Tensor(tensor) => 5 + 2 * tensor,
        }
    }

    pub fn at(index: usize) -> Self {
        match index {
            1 => Self::OutputGrad,
            3 => Self::InStep,
            _ if index.is_multiple_of(2) => Self::Input(index / 2),
            _ => Self::Tensor((index - 5) / 2),
        }
    }
}

/// A parameter or a buffer of the formula.
pub(super) struct Member {
    pub name: String,
    pub parameter: Parameter,
    pub is_buffer: bool,
    pub has_gradient: bool,
    /// Its node, during a recording.
    pub node: Option<LazyTensor>,
    /// For a buffer that is updated, its value at the start of the last forward pass.
    pub before: Option<Tensor>,
}

/// One call of a child, by a clone that is built for it.
pub(super) struct Callee {
    pub name: String,
    pub layer: Box<dyn Layer>,
    pub call: Call,
    /// Its largest input and output.
    pub built: [Shape; 2],
    /// The field that it is a clone of, and where that lay from the formula's own address.
    pub origin: Option<(Instance, usize)>,
    /// Whether its input holds no tokens, so that it runs `forward` in decoding too.
    pub is_fixed: bool,
}

pub(super) struct Members {
    pub device: Device,
    /// The type of inputs and outputs, and the type of the arithmetic between them.
    pub dtype: DType,
    pub arithmetic: DType,
    pub mode: Mode,
    pub tensors: Vec<Member>,
    pub callees: Vec<Callee>,
    pub states: Vec<SequenceState>,
    /// What the planner said to each question of the formula.
    pub answers: Vec<bool>,
    /// The two values of [`Given::InStep`], if the formula uses it.
    pub flags: Option<[Tensor; 2]>,
}

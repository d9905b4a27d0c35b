//! Any number of elementwise steps in one pass over memory, and a reduction of their result.

use anyhow::{Context, Result, ensure};
use smallvec::SmallVec;

use super::Strided;
use crate::{DType, Tensor};

/// A function of one number. Integers take only the first two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    Neg,
    Abs,
    Sqrt,
    Exp,
    Ln,
    Sin,
    Cos,
    Tanh,
    Sigmoid,
    /// `e^x - 1`
    ExpM1,
    /// `ln(1 + x)`
    Ln1p,
    /// The standard normal distribution's CDF.
    NormalCdf,
}

/// A function of two numbers of one type. Integers wrap, give 0 for a divisor of 0, and have no `Pow`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    /// NaN if either operand is.
    Max,
    /// NaN if either operand is.
    Min,
    Pow,
}

/// A test of two numbers of one type, which gives an i32 1 or 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Comparison {
    Equal,
    Unequal,
    Below,
    AtMost,
}

/// How values that meet in one element are combined. A NaN beats any number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    Sum,
    Max,
    Min,
}

impl Reduction {
    /// The function that combines two values.
    pub fn function(self) -> Binary {
        match self {
            Self::Sum => Binary::Add,
            Self::Max => Binary::Max,
            Self::Min => Binary::Min,
        }
    }

    /// The value that changes no other. As an integer it saturates.
    pub fn identity(self) -> f64 {
        match self {
            Self::Sum => 0.0,
            Self::Max => f64::NEG_INFINITY,
            Self::Min => f64::INFINITY,
        }
    }
}

/// What one step does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// Reads the map's input at this index.
    Load(usize),
    Constant(f64),
    /// Rounds as [`Element::from_f64`](crate::Element::from_f64) does.
    Cast,
    Unary(Unary),
    Binary(Binary),
    Compare(Comparison),
    /// The second operand where the first, an i32, is not 0, and elsewhere the third.
    Choose,
}

/// One step of a map. Values of the 16-bit types are held as f32.
#[derive(Clone, Debug)]
pub struct MapStep {
    pub action: Action,
    /// The type that it gives.
    pub dtype: DType,
    /// The earlier steps that it takes.
    pub operands: SmallVec<[usize; 3]>,
}

/// Some elements of one of the tensors that a [`MapOp`] is given.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub tensor: usize,
    pub view: Strided,
}

/// For each element of `write`, runs `steps` on that element of each of `reads`, and stores the last one's result.
#[derive(Clone, Debug)]
pub struct MapSpec {
    pub steps: Vec<MapStep>,
    pub reads: Vec<Access>,
    /// If it repeats elements, it covers its tensor, and the results for one element are reduced.
    pub write: Access,
    pub reduction: Reduction,
    /// Whether the output's own values join in the reduction.
    pub accumulates: bool,
}

/// Runs maps in order.
pub trait MapOp: Send {
    /// `maps` are those that it was made for, except for their constants, their views, which show no more elements,
    /// and `accumulates`. Only the tensors that they name need be there.
    fn run(&mut self, maps: &[MapSpec], tensors: &mut [Option<Tensor>]) -> Result<()>;
}

impl MapSpec {
    /// How many times the steps run.
    pub fn count(&self) -> usize {
        self.write.view.shape().elements()
    }

    /// The type of the last step.
    pub fn dtype(&self) -> DType {
        self.steps.last().map_or(DType::F32, |step| step.dtype)
    }

    /// Whether the step at `index` computes on integers.
    pub fn is_on_integers(&self, index: usize) -> bool {
        let step = &self.steps[index];
        step.operands.last().map_or(step.dtype, |&operand| self.steps[operand].dtype) == DType::I32
    }

    /// Kernels trust their strides, so every map that is not empty passes this first.
    pub fn check(&self, tensors: &[Option<Tensor>]) -> Result<()> {
        let elements = |access: &Access| {
            let tensor = tensors.get(access.tensor).and_then(Option::as_ref);
            tensor.map(|tensor| tensor.shape().elements()).context("a tensor of a map is missing")
        };
        let write = self.write.view;
        let room = elements(&self.write)?;
        let is_dense = !write.repeats() || write.without_repeats().is_all_of(room);
        ensure!(write.is_within(room) && is_dense, "{room} elements do not fit the output of their map");
        for read in &self.reads {
            let fits = read.view.shape() == write.shape() && read.view.is_within(elements(read)?);
            // The output can be read only where it is about to be written.
            let is_in_step = read.view.is_all_of(room) && write.is_all_of(room);
            ensure!(
                fits && (read.tensor != self.write.tensor || is_in_step),
                "an input does not fit its map"
            );
        }
        Ok(())
    }
}

/// Gives each step, whose operands are earlier steps, the lowest register that no later step reads. It differs from
/// those of the step's operands.
pub fn assign_registers(operands: &[&[usize]]) -> Vec<usize> {
    let mut last_use = vec![usize::MAX; operands.len()];
    for (index, own) in operands.iter().enumerate() {
        for &operand in *own {
            last_use[operand] = index;
        }
    }
    let mut busy_until = Vec::new();
    let mut registers = Vec::new();
    for (index, &until) in last_use.iter().enumerate() {
        let register = busy_until.iter().position(|&until| until < index).unwrap_or(busy_until.len());
        busy_until.resize(busy_until.len().max(register + 1), 0);
        busy_until[register] = until;
        registers.push(register);
    }
    registers
}

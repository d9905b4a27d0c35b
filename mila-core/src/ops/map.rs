//! Any number of elementwise steps in one pass over memory: a small program that runs on each element.

use anyhow::{Result, ensure};

use super::Strided;
use crate::{DType, Tensor};

/// A function of one number. Integers take only the first two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
}

/// A function of two numbers of one type. Integers wrap, give 0 for a divisor of 0, and have no `Pow`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Equal,
    Unequal,
    Below,
    AtMost,
}

/// What one step does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// Reads the input at this index.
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

/// One step. A register holds an f64, an i32 or an f32, which stands for the 16-bit types too.
#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    /// What it does.
    pub action: Action,
    /// The type in the register of its last operand.
    pub operand: DType,
    /// The type that it gives.
    pub dtype: DType,
    /// The registers of its operands, as many as it has.
    pub from: [u8; 3],
    /// The register of its result, which differs from those of its operands.
    pub to: u8,
}

/// For each element of `write`, runs `program` on that element of each of `reads`, and stores its last result.
#[derive(Clone, Debug)]
pub struct MapSpec {
    pub program: Vec<Instruction>,
    pub reads: Vec<Strided>,
    pub write: Strided,
}

/// Runs a [`MapSpec`]'s program.
pub trait MapOp: Send {
    /// One input for each of `reads`. `None` is the output itself, where both are read and written whole.
    fn run(&mut self, inputs: &[Option<Tensor>], output: &mut Tensor) -> Result<()>;
}

impl MapSpec {
    /// Kernels trust their strides, so every call passes this first.
    pub fn check(&self, inputs: &[Option<Tensor>], output: &Tensor) -> Result<()> {
        let write = self.write;
        let room = output.shape().elements();
        let is_sound = |(read, input): (&Strided, &Option<Tensor>)| match input {
            Some(input) => read.shape() == write.shape() && read.is_within(input.shape().elements()),
            None => read.is_all_of(room) && write.is_all_of(room),
        };
        let reads = inputs.len() == self.reads.len() && self.reads.iter().zip(inputs).all(is_sound);
        ensure!(
            reads && write.is_within(room) && !write.repeats(),
            "{inputs:?} and {output:?} do not fit their map"
        );
        Ok(())
    }
}

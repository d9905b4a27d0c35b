//! Fused elementwise steps. The whole program runs on one block at a time, whose registers stay in L1.

use std::sync::Arc;

use anyhow::Result;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use mila_core::ops::{Action, Instruction, MapOp, MapSpec, Strided};
use mila_core::{DType, Element, Tensor};

use super::functions::*;
use crate::matrix::{piece, pieces};
use crate::pool::{Pool, Scratch};
use crate::simd::{Token, with_simd};

/// The elements that the program works on at a time.
const BLOCK: usize = 512;
/// The words from one register to the next: not a power of two, or they would crowd into a few cache sets.
const REGISTER: usize = BLOCK + 24;
/// The elements of a task.
const TASK: usize = 64 * BLOCK;

/// Evaluates `$body` with `$T` standing for the type in which a register holds `$dtype`.
macro_rules! with_register {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            DType::F64 => {
                type $T = f64;
                $body
            }
            DType::I32 => {
                type $T = i32;
                $body
            }
            _ => {
                type $T = f32;
                $body
            }
        }
    };
}
pub(super) use with_register;

pub struct Map {
    token: Token,
    pool: Arc<Pool>,
    spec: MapSpec,
    words: usize,
}

/// A tensor's memory, as a map walks it.
struct Walk {
    address: *mut u8,
    dtype: DType,
    offset: usize,
    /// `[size, stride]`, innermost first.
    axes: Vec<[usize; 2]>,
}

// SAFETY: tasks write different elements, and read only those and tensors that nobody writes.
unsafe impl Sync for Walk {}

impl Walk {
    fn new(address: *mut u8, dtype: DType, view: &Strided) -> Self {
        Self { address, dtype, offset: view.offset(), axes: view.axes().to_vec() }
    }

    /// Calls `visit` with each of `values`, and the element of the view that it stands for, from `first`.
    #[inline(always)]
    fn zip<S, R>(&self, mut first: usize, mut values: &mut [R], visit: impl Fn(*mut S, &mut R)) {
        let [size, stride] = self.axes[0];
        while !values.is_empty() {
            let place = |(left, at), &[size, stride]: &[usize; 2]| (left / size, at + left % size * stride);
            let start =
                self.address.cast::<S>().wrapping_add(self.axes.iter().fold((first, self.offset), place).1);
            let (run, rest) = values.split_at_mut(values.len().min(size - first % size));
            values = rest;
            first += run.len();
            // The same loop three times, so that two of them are vectorised.
            match stride {
                0 => run.iter_mut().for_each(|value| visit(start, value)),
                1 => run.iter_mut().enumerate().for_each(|(i, value)| visit(start.wrapping_add(i), value)),
                _ => run
                    .iter_mut()
                    .enumerate()
                    .for_each(|(i, value)| visit(start.wrapping_add(i * stride), value)),
            }
        }
    }

    /// # Safety
    /// The view must lie within its tensor, and have `len` elements from `first`.
    unsafe fn load(&self, first: usize, len: usize, register: &mut [u64]) {
        // SAFETY: the caller's promise, and each pointer has the size of the dtype.
        unsafe {
            match self.dtype {
                DType::F64 => self.zip(first, writable(register, len), |at, to: &mut u64| *to = *at),
                DType::BF16 => {
                    self.zip(first, writable(register, len), |at: *mut bf16, to| *to = (*at).to_f32())
                }
                DType::F16 => {
                    self.zip(first, writable(register, len), |at: *mut f16, to| *to = (*at).to_f32())
                }
                _ => self.zip(first, writable(register, len), |at, to: &mut u32| *to = *at),
            }
        }
    }

    /// # Safety
    /// As `load`, and no other thread may touch those elements.
    unsafe fn store(&self, first: usize, len: usize, register: &mut [u64]) {
        // SAFETY: as in `load`.
        unsafe {
            match self.dtype {
                DType::F64 => self.zip(first, writable(register, len), |at, from: &mut u64| *at = *from),
                DType::BF16 => {
                    self.zip(first, writable(register, len), |at, from| *at = bf16::from_f32(*from))
                }
                DType::F16 => self.zip(first, writable(register, len), |at, from| *at = f16::from_f32(*from)),
                _ => self.zip(first, writable(register, len), |at, from: &mut u32| *at = *from),
            }
        }
    }
}

fn writable<T: Pod>(register: &mut [u64], len: usize) -> &mut [T] {
    &mut cast_slice_mut(register)[..len]
}

/// The operands of one step.
struct Operands<'a>([&'a [u64]; 3]);

impl<'a> Operands<'a> {
    fn at<T: Pod>(&self, place: usize) -> &'a [T] {
        cast_slice(self.0[place])
    }

    fn two<T: Pod>(&self, first: usize) -> [&'a [T]; 2] {
        [self.at(first), self.at(first + 1)]
    }
}

impl Map {
    pub fn new(token: Token, pool: &Arc<Pool>, spec: &MapSpec) -> Result<Self> {
        let words = REGISTER * spec.program.iter().map(|step| usize::from(step.to) + 1).max().unwrap_or(0);
        pool.reserve(Scratch::bytes::<u64>(&[words]))?;
        Ok(Self { token, pool: pool.clone(), spec: spec.clone(), words })
    }

    /// Runs one step, unless it is a load.
    fn compute(&self, step: &Instruction, from: Operands<'_>, to: &mut [u64], len: usize) {
        use DType::*;
        match (step.action, step.operand) {
            (Action::Load(_), _) => {}
            (Action::Constant(value), dtype) => {
                with_register!(dtype, T => writable(to, len).fill(T::from_f64(value)))
            }
            (Action::Cast, dtype) => with_register!(dtype, S => match step.dtype {
                BF16 => each(from.at::<S>(0), writable(to, len), |x| bf16::from_f32(x.into_f64() as f32).to_f32()),
                F16 => each(from.at::<S>(0), writable(to, len), |x| f16::from_f32(x.into_f64() as f32).to_f32()),
                wide => with_register!(wide, T => each(from.at::<S>(0), writable(to, len), |x| T::from_f64(x.into_f64()))),
            }),
            (Action::Unary(function), I32) => integer_unary(function, from.at(0), writable(to, len)),
            (Action::Unary(function), F64) => unary::<f64>(function, from.at(0), writable(to, len)),
            (Action::Unary(function), _) => {
                with_simd!(self.token, s => vectorised(s, function, from.at(0), writable(to, len)))
            }
            (Action::Binary(function), I32) => integer_binary(function, from.two(0), writable(to, len)),
            (Action::Binary(function), F64) => binary::<f64>(function, from.two(0), writable(to, len)),
            (Action::Binary(function), _) => binary::<f32>(function, from.two(0), writable(to, len)),
            (Action::Compare(test), dtype) => {
                with_register!(dtype, T => compare::<T>(test, from.two(0), writable(to, len)))
            }
            (Action::Choose, F64) => choose::<u64>(from.at(0), from.two(1), writable(to, len)),
            (Action::Choose, _) => choose::<u32>(from.at(0), from.two(1), writable(to, len)),
        }
    }
}

impl MapOp for Map {
    fn run(&mut self, inputs: &[Option<Tensor>], output: &mut Tensor) -> Result<()> {
        let MapSpec { program, reads, write } = &self.spec;
        self.spec.check(inputs, output)?;
        let count = write.shape().elements();
        let target = output.as_output_bytes()?.as_mut_ptr();
        let walk = |(input, view): (&Option<Tensor>, _)| match input {
            Some(input) => Ok(Walk::new(input.as_bytes()?.as_ptr().cast_mut(), input.dtype(), view)),
            None => Ok(Walk::new(target, output.dtype(), view)),
        };
        let reads = inputs.iter().zip(reads).map(walk).collect::<Result<Vec<_>>>()?;
        let write = Walk::new(target, output.dtype(), write);
        self.pool.run(count.div_ceil(TASK), &|task, mut scratch| {
            let registers = scratch.take::<u64>(self.words);
            for block in pieces(piece(task, TASK, count), BLOCK) {
                for (index, step) in program.iter().enumerate() {
                    let (below, rest) = registers.split_at_mut(usize::from(step.to) * REGISTER);
                    let (to, above) = rest.split_at_mut(REGISTER);
                    // An operand that a step does not use may name any register, even the step's own.
                    let operand = |register: u8| match register.checked_sub(step.to) {
                        None => &below[usize::from(register) * REGISTER..],
                        Some(past) => &above[usize::from(past.saturating_sub(1)) * REGISTER..],
                    };
                    match step.action {
                        // SAFETY: `check` has seen that each view is within its tensor and has `count` elements.
                        Action::Load(read) => unsafe { reads[read].load(block.start, block.len(), to) },
                        _ => self.compute(step, Operands(step.from.map(operand)), to, block.len()),
                    }
                    if index + 1 == program.len() {
                        // SAFETY: as above, and that the view repeats no element. Blocks do not overlap.
                        unsafe { write.store(block.start, block.len(), to) };
                    }
                }
            }
        });
        Ok(())
    }
}

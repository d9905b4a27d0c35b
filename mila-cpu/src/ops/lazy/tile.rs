//! Running a map on a block of its space, a tile at a time, so that its registers stay in L1.

use std::ops::Range;

use half::{bf16, f16};
use mila_core::ops::{Action, MapSpec, Reduction};
use mila_core::{DType, Element};

use super::functions::{apply, combiner, reduce_rows};
use super::loops::{Lane, Operand, Tile};
use super::lower::{Function, Instruction, MOST_OPERANDS};
use super::space::{MAX_AXES, Space, Walk};
use crate::pool::Scratch;
use crate::simd::{MAX_LANES, Simd};

/// The elements of all registers that are in use, and the least and the most of one.
const ALL_REGISTERS: usize = 6144;
const TILE: Range<usize> = 256..3072;
/// Added to a register's room. Were that a power of two, the registers would crowd into a few cache sets.
const SKEW: usize = 48;
/// A tile of this many rows is worth the cost of its instructions.
const ENOUGH_ROWS: usize = 8;

/// A map's instructions, with the size of its tiles.
pub struct Code {
    instructions: Vec<Instruction>,
    registers: usize,
    /// The most elements of a tile.
    pub tile: usize,
}

/// A map with the tensors of one call.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub code: &'a Code,
    pub map: &'a MapSpec,
    pub space: &'a Space,
    pub reads: &'a [Walk],
    pub write: &'a Walk,
}

impl Code {
    pub fn new(instructions: Vec<Instruction>) -> Self {
        let registers = instructions.iter().map(|own| own.to + 1).max().unwrap_or(0);
        let mut computed =
            Vec::from_iter(instructions.iter().filter(|own| !own.only_points()).map(|own| own.to));
        computed.sort_unstable();
        computed.dedup();
        let tile =
            (ALL_REGISTERS / computed.len().max(1) / TILE.start * TILE.start).clamp(TILE.start, TILE.end);
        Self { instructions, registers, tile }
    }

    /// The thread's scratch that it takes: the registers, the totals of a tile's rows, and where each value is.
    pub fn scratch_bytes(&self) -> usize {
        let values = Scratch::bytes::<f64>(&[(self.registers + 1) * (self.tile + SKEW)]);
        values + Scratch::bytes::<Operand<f64>>(&[self.registers])
    }
}

impl Call<'_> {
    /// False if it is one instruction that goes straight from memory to memory, or into a sum.
    fn uses_registers<T: Lane>(&self) -> bool {
        let [earlier @ .., last] = &self.code.instructions[..] else { return false };
        let is_summed = self.map.reduction == Reduction::Sum && last.is_plain_product();
        let is_direct = is_summed || !self.map.accumulates && !self.map.write.view.repeats();
        let are_in_place = self.reads.iter().chain([self.write]).all(is_in_place::<T>);
        !(is_direct && are_in_place && earlier.iter().all(Instruction::only_points))
    }
}

/// Whether the loops can take a walk's tiles where they are.
#[inline(always)]
fn is_in_place<T: Lane>(walk: &Walk) -> bool {
    is_native::<T>(walk.dtype) && walk.strides[0] <= 1
}

/// Whether lanes of `T` hold `dtype` as it is in memory.
#[inline(always)]
fn is_native<T: Lane>(dtype: DType) -> bool {
    dtype.bytes() == size_of::<T>() && dtype.bytes() >= 4
}

/// Evaluates `$body` with conversions between lanes of `$T` and elements of `$dtype`.
macro_rules! converting {
    ($dtype:expr, $T:ty, |$load:pat_param, $store:pat_param| $body:expr) => {{
        let float = |value: f32| <$T>::from_f64(value.into());
        let narrow = |lane: $T| lane.into_f64() as f32;
        match $dtype {
            DType::F64 => converting!(@ $load = <$T>::from_f64, $store = <$T>::into_f64, $body),
            DType::F32 => converting!(@ $load = float, $store = narrow, $body),
            DType::BF16 => converting!(@ $load = |x: bf16| float(x.to_f32()), $store = |x| bf16::from_f32(narrow(x)), $body),
            DType::F16 => converting!(@ $load = |x: f16| float(x.to_f32()), $store = |x| f16::from_f32(narrow(x)), $body),
            _ => converting!(@ $load = <$T>::of_int, $store = <$T>::int, $body),
        }
    }};
    (@ $load:pat_param = $loading:expr, $store:pat_param = $storing:expr, $body:expr) => {{
        let $load = $loading;
        let $store = $storing;
        $body
    }};
}

/// Copies the `tile` at `start`, whose columns and rows have `strides`, to `to`.
///
/// # Safety
/// Both must cover `tile`.
unsafe fn stage<E: Copy, T>(
    start: *mut u8,
    strides: [usize; 2],
    tile: Tile,
    to: Operand<T>,
    load: impl Fn(E) -> T,
) {
    for row in 0..tile.rows {
        let from = start.cast::<E>().wrapping_add(row * strides[1]);
        // SAFETY: the caller's promise.
        unsafe {
            let to = std::slice::from_raw_parts_mut(to.row(row), tile.cols);
            // The same loop twice, so that one is vectorised.
            match strides[0] {
                1 => to.iter_mut().enumerate().for_each(|(col, to)| *to = load(*from.add(col))),
                stride => to.iter_mut().enumerate().for_each(|(col, to)| *to = load(*from.add(col * stride))),
            }
        }
    }
}

/// Replaces each element of the `tile` at `start` with `update` of its address and its value in `from`.
///
/// # Safety
/// Both must cover `tile`.
unsafe fn unstage<E, T: Copy>(
    start: *mut u8,
    strides: [usize; 2],
    tile: Tile,
    from: Operand<T>,
    update: impl Fn(*const E, T) -> E,
) {
    let step = usize::from(!from.is_scalar);
    for row in 0..tile.rows {
        for col in 0..tile.cols {
            // SAFETY: the caller's promise.
            unsafe {
                let to = start.cast::<E>().add(row * strides[1] + col * strides[0]);
                *to = update(to, *from.row(row).add(col * step));
            }
        }
    }
}

/// The state of one thread in one map.
struct Runner<'a, S: Simd> {
    s: S,
    call: Call<'a>,
    memory: *mut S::T,
    /// Where each register's value is.
    operands: &'a mut [Operand<S::T>],
    tile: Tile,
    /// The axis of the tile's rows.
    down: usize,
    /// The index of the tile's first element.
    index: [usize; MAX_AXES],
}

/// Runs `call` on the indices `range` of `axis`. If it `is_first`, it replaces what its outputs hold.
///
/// # Safety
/// The walks must lie within their tensors, and no other thread may use the elements that this block writes.
/// `scratch` must be aligned to a cache line, and have the code's `scratch_bytes`.
pub unsafe fn run_block<S: Simd<T: Lane>>(
    s: S,
    call: Call<'_>,
    axis: usize,
    range: Range<usize>,
    is_first: bool,
    scratch: &mut [u8],
) {
    let Call { code, space, write, .. } = call;
    let (operands, memory) = scratch.split_at_mut(Scratch::bytes::<Operand<f64>>(&[code.registers]));
    let operands = operands.as_mut_ptr().cast::<Operand<S::T>>();
    // SAFETY: the caller's promise gives the room, and each operand is written before the slice is made.
    let operands = unsafe {
        (0..code.registers)
            .for_each(|register| operands.add(register).write(Operand::dense(std::ptr::null_mut(), 0)));
        std::slice::from_raw_parts_mut(operands, code.registers)
    };
    let mut starts = [0; MAX_AXES];
    let mut ends = space.sizes;
    starts[axis] = range.start;
    ends[axis] = range.end;
    let cols = (ends[0] - starts[0]).min(code.tile);
    let mut steps = [1; MAX_AXES];
    steps[0] = cols;
    // A tile that fills no register has only its rows' totals to keep.
    let rows = code.tile / if call.uses_registers::<S::T>() { cols.next_multiple_of(MAX_LANES) } else { 1 };
    // The innermost axis that fills a tile best, as each instruction costs as much as several short rows.
    let down = (1..MAX_AXES)
        .rev()
        .max_by_key(|&axis| (ends[axis] - starts[axis]).min(rows).min(ENOUGH_ROWS))
        .unwrap_or(1);
    steps[down] = rows;

    let tile = Tile { rows: 0, cols: 0 };
    let mut runner =
        Runner { s, call, memory: memory.as_mut_ptr().cast(), operands, tile, down, index: starts };
    loop {
        let index = &runner.index;
        let is_first =
            is_first && (0..space.rank).all(|axis| write.strides[axis] != 0 || index[axis] == starts[axis]);
        let next = (0..space.rank).find(|&axis| index[axis] + steps[axis] < ends[axis]);
        runner.tile = Tile { rows: rows.min(ends[down] - index[down]), cols: cols.min(ends[0] - index[0]) };
        // SAFETY: the tile is within the block.
        unsafe { runner.run(is_first) };
        let Some(axis) = next else { return };
        runner.index[..axis].copy_from_slice(&starts[..axis]);
        runner.index[axis] += steps[axis];
    }
}

/// In all of these methods, the caller promises what `run_block` asks for, and that the tile is within the block.
impl<S: Simd<T: Lane>> Runner<'_, S> {
    #[inline(always)]
    fn register(&self, register: usize) -> Operand<S::T> {
        let start = self.memory.wrapping_add(register * (self.call.code.tile + SKEW));
        Operand { is_padded: true, ..Operand::dense(start, self.tile.cols.next_multiple_of(MAX_LANES)) }
    }

    /// The tile of `walk` where it is, if the loops can take it so.
    #[inline(always)]
    fn in_place(&self, walk: &Walk) -> Option<Operand<S::T>> {
        let operand = Operand {
            start: walk.at(&self.index).cast(),
            row_stride: walk.strides[self.down],
            is_scalar: walk.strides[0] == 0,
            is_padded: false,
        };
        is_in_place::<S::T>(walk).then_some(operand)
    }

    #[inline(always)]
    fn operands_of(&self, instruction: &Instruction) -> [Operand<S::T>; MOST_OPERANDS] {
        std::array::from_fn(|place| self.operands[instruction.from.get(place).copied().unwrap_or(0)])
    }

    /// Runs `instruction`, and says where its value is: at `to`, unless it is in memory already.
    #[inline(always)]
    unsafe fn execute(&self, instruction: &Instruction, to: Operand<S::T>) -> Operand<S::T> {
        let Call { map, reads, .. } = self.call;
        match instruction.function {
            Function::Load(read) => {
                let walk = &reads[read];
                if let Some(operand) = self.in_place(walk) {
                    return operand;
                }
                let strides = [walk.strides[0], walk.strides[self.down]];
                // SAFETY: the caller's promise.
                converting!(walk.dtype, S::T, |load, _| unsafe {
                    stage(walk.at(&self.index), strides, self.tile, to, load)
                });
            }
            Function::Constant(step) => {
                let Action::Constant(value) = map.steps[step].action else {
                    unreachable!("only a constant's value changes")
                };
                let value = if instruction.is_on_integers {
                    S::T::of_int(value as i32)
                } else {
                    S::T::from_f64(value)
                };
                let own = self.register(instruction.to);
                // SAFETY: a register is not empty.
                unsafe { *own.start = value };
                return Operand { row_stride: 0, is_scalar: true, ..own };
            }
            function => {
                let from = &self.operands_of(instruction)[..instruction.from.len()];
                // SAFETY: the caller's promise.
                unsafe { apply(self.s, function, instruction.is_on_integers, self.tile, from, to) };
            }
        }
        to
    }

    /// Runs all instructions on the tile, and delivers the result.
    unsafe fn run(&mut self, is_first: bool) {
        let Call { code, map, write, .. } = self.call;
        let [earlier @ .., last] = &code.instructions[..] else { return };
        let is_on_integers = map.dtype() == DType::I32;
        let mut tile = self.tile;
        let target = self.in_place(write).filter(|target| !target.is_scalar);
        // The rows that are the first to reach their outputs.
        let fresh = if !is_first {
            0
        } else if write.strides[self.down] == 0 {
            1
        } else {
            tile.rows
        };
        // SAFETY: the caller's promise, for all that follows.
        unsafe {
            for instruction in earlier {
                self.operands[instruction.to] = self.execute(instruction, self.register(instruction.to));
            }
            if let Some(target) = target.filter(|_| fresh == tile.rows) {
                let value = self.execute(last, target);
                if value.start != target.start {
                    apply(self.s, Function::Product(1), false, tile, &[value], target);
                }
                return;
            }

            // A sum takes the factors of the last product as they are.
            let reduces_rows = write.strides[0] == 0;
            let takes_factors = last.is_plain_product()
                && map.reduction == Reduction::Sum
                && (reduces_rows || target.is_some());
            let mut factors = self.operands_of(last);
            let count = if takes_factors { last.from.len() } else { 1 };
            if !takes_factors {
                factors[0] = self.execute(last, self.register(last.to));
            }
            if reduces_rows {
                let totals = self.register(code.registers).start;
                let slice = std::slice::from_raw_parts_mut(totals, tile.rows);
                reduce_rows(self.s, map.reduction, is_on_integers, tile, &factors[..count], slice);
                factors[0] = Operand::dense(totals, 1);
                tile.cols = 1;
            }
            let head = Tile { rows: fresh, ..tile };
            let rest = Tile { rows: tile.rows - fresh, ..tile };
            let Some(target) = target else { return self.deliver_slowly(factors[0], head, rest) };
            apply(self.s, Function::Product(count), false, head, &factors[..count], target);
            let mut operands = factors.map(|factor| factor.below(fresh));
            operands[count] = target.below(fresh);
            let is_float_sum = map.reduction == Reduction::Sum && !is_on_integers;
            let function = if is_float_sum {
                Function::Product(count)
            } else {
                Function::Binary(map.reduction.function())
            };
            apply(self.s, function, is_on_integers, rest, &operands[..=count], target.below(fresh));
        }
    }

    /// An element at a time, writes the `head` of `values` to the output, and combines the `rest` with it.
    unsafe fn deliver_slowly(&self, values: Operand<S::T>, head: Tile, rest: Tile) {
        let Call { map, write, .. } = self.call;
        let strides = [write.strides[0], write.strides[self.down]];
        let start = write.at(&self.index);
        let below = start.wrapping_add(head.rows * strides[1] * write.dtype.bytes());
        let combine = combiner::<S::T>(map.reduction, map.dtype() == DType::I32);
        // SAFETY: the caller's promise.
        converting!(write.dtype, S::T, |load, store| unsafe {
            unstage(start, strides, head, values, |_, value| store(value));
            unstage(below, strides, rest, values.below(head.rows), |at, value| {
                store(combine([load(*at), value]))
            });
        });
    }
}

//! The fused elementwise steps and reductions of lazy tensors.

use anyhow::{Context, Result, bail};
use bytemuck::{Pod, Zeroable, bytes_of, cast_slice};
use mila_core::backend::Workspace;
use mila_core::ops::{Action, MapOp, MapSpec, Strided, assign_registers};
use mila_core::{DType, Tensor};

use crate::compile::Variant;
use crate::gpu::Gpu;
use crate::kernel::{Grid, In, WARP, kernels};

kernels! {
    struct Kernels in "map.cu" {
        map_elements(Program, Reduction, usize);
        reduce_elements(Program, Reduction, usize, usize, i32);
    }
}

/// From this many results, a thread for each keeps the GPU busy.
const MANY: usize = 4096;

/// The kernel's `Map`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Program {
    views: In,
    instructions: In,
    steps: usize,
}

/// The kernel's `Reduction`.
type Reduction = [i32; 4];

/// The kernel's `StridedView`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct StridedView {
    address: u64,
    storage: usize,
    offset: usize,
    rank: usize,
    axes: [[usize; 2]; 6],
}

/// The kernel's `Instruction`.
type Encoded = [i32; 4];

/// The kernel's `Storage` for a type.
fn storage(dtype: DType) -> Result<usize> {
    match [DType::F32, DType::BF16, DType::F16, DType::I32].iter().position(|&known| known == dtype) {
        Some(storage) => Ok(storage),
        None => bail!("lazy tensors on CUDA compute in f32 or i32; for {dtype} use the CPU"),
    }
}

impl StridedView {
    fn new(address: u64, dtype: DType, view: &Strided) -> Result<Self> {
        let own = view.axes();
        let mut axes = [[0; 2]; 6];
        axes[..own.len()].copy_from_slice(&own);
        Ok(Self { address, storage: storage(dtype)?, offset: view.offset(), rank: own.len(), axes })
    }
}

/// A number as a register holds it.
fn bits(value: f64, is_integer: bool) -> i32 {
    if is_integer { value as i32 } else { (value as f32).to_bits() as i32 }
}

fn encode(map: &MapSpec, index: usize, registers: &[usize]) -> Result<Encoded> {
    let step = &map.steps[index];
    let target = storage(step.dtype)?;
    let on_integers = map.is_on_integers(index);
    let [action, detail] = match step.action {
        Action::Load(read) => [0, read as i32],
        Action::Constant(value) => [1, bits(value, on_integers)],
        Action::Cast => [2, target as i32],
        Action::Unary(function) => [3, function as i32],
        Action::Binary(function) => [4, function as i32],
        Action::Compare(test) => [5, test as i32],
        Action::Choose => [6, 0],
    };
    let [a, b, c] =
        [0, 1, 2].map(|place| step.operands.get(place).map_or(0, |&operand| registers[operand] as u8));
    Ok([action, detail, on_integers.into(), i32::from_le_bytes([a, b, c, registers[index] as u8])])
}

pub struct Maps {
    gpu: Gpu,
    kernels: Kernels,
    maps: Vec<Map>,
}

struct Map {
    registers: Vec<usize>,
    /// The instructions, and then the views. It is sent again only when it changes, as that would split a CUDA graph.
    table: Tensor,
    sent: Vec<i32>,
    next: Vec<i32>,
}

impl Maps {
    pub fn new(gpu: Gpu, specs: &[MapSpec], workspace: &mut Workspace) -> Result<Self> {
        let mut maps = Vec::new();
        for spec in specs {
            for step in &spec.steps {
                storage(step.dtype)?;
            }
            let bytes =
                spec.steps.len() * size_of::<Encoded>() + (1 + spec.reads.len()) * size_of::<StridedView>();
            let words = bytes / size_of::<i32>();
            maps.push(Map {
                registers: assign_registers(&Vec::from_iter(
                    spec.steps.iter().map(|step| &step.operands[..]),
                )),
                table: workspace.table(DType::I32, [words], |_| 0.0)?,
                sent: Vec::with_capacity(words),
                next: Vec::with_capacity(words),
            });
        }
        Ok(Self { kernels: Kernels::load(&gpu, Variant::Plain)?, gpu, maps })
    }
}

impl Map {
    /// Brings the table up to date, with the axes of all views in `order`.
    fn send(
        &mut self,
        gpu: &Gpu,
        spec: &MapSpec,
        order: &[usize],
        tensors: &mut [Option<Tensor>],
    ) -> Result<Program> {
        self.next.clear();
        for index in 0..spec.steps.len() {
            self.next.extend(encode(spec, index, &self.registers)?);
        }
        for (place, access) in [&spec.write].into_iter().chain(&spec.reads).enumerate() {
            let tensor = tensors[access.tensor].as_mut().context("a tensor of a map is missing")?;
            let dtype = tensor.dtype();
            let elements = tensor.shape().elements();
            let address = match place {
                0 => gpu.write_as(dtype, tensor, elements)?.0,
                _ => gpu.read_as(dtype, tensor, elements)?.0,
            };
            let view = StridedView::new(address, dtype, &access.view.permuted(order))?;
            self.next.extend_from_slice(cast_slice(bytes_of(&view)));
        }
        if self.next != self.sent {
            self.table.write(&self.next)?;
            std::mem::swap(&mut self.next, &mut self.sent);
        }
        let start = self.table.address();
        let steps = spec.steps.len();
        Ok(Program {
            views: In(start + (steps * size_of::<Encoded>()) as u64),
            instructions: In(start),
            steps,
        })
    }
}

impl MapOp for Maps {
    fn run(&mut self, specs: &[MapSpec], tensors: &mut [Option<Tensor>]) -> Result<()> {
        let Self { gpu, kernels, maps } = self;
        for (map, spec) in maps.iter_mut().zip(specs).filter(|(_, spec)| spec.count() > 0) {
            spec.check(tensors)?;
            // With the reduced axes innermost, each result is of consecutive elements.
            let write = spec.write.view;
            let shape = write.shape();
            let is_reduced = |axis: usize| shape[axis] > 1 && write.strides()[axis] == 0;
            let order = &mut [0, 1, 2, 3, 4, 5][..shape.len()];
            order.sort_unstable_by_key(|&axis| (is_reduced(axis), axis));
            let program = map.send(gpu, spec, order, tensors)?;

            let on_integers = spec.dtype() == DType::I32;
            let identity = bits(spec.reduction.identity(), on_integers);
            let reduction =
                [spec.reduction.function() as i32, on_integers.into(), spec.accumulates.into(), identity];
            let results = write.without_repeats().shape().elements();
            let depth = spec.count() / results;
            let turn = gpu.turn()?;
            if depth == 1 {
                kernels.map_elements.launch(&turn, Grid::threads(results), (program, reduction, results))?;
                continue;
            }
            let teams = depth > WARP && (is_reduced(shape.len() - 1) || results < MANY);
            let grid = if teams { Grid::teams(results, depth, 8) } else { Grid::threads(results) };
            kernels.reduce_elements.launch(
                &turn,
                grid,
                (program, reduction, results, depth, teams.into()),
            )?;
        }
        Ok(())
    }
}

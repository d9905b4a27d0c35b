//! The fused elementwise steps of lazy tensors.

use anyhow::{Result, bail};
use bytemuck::{Pod, Zeroable, cast_slice};
use mila_core::backend::Workspace;
use mila_core::ops::{Action, Instruction, MapOp, MapSpec, Strided};
use mila_core::{DType, Slot, Tensor};

use crate::compile::Variant;
use crate::gpu::Gpu;
use crate::kernel::{Grid, In, kernels};

kernels! {
    struct Kernels in "map.cu" {
        map_elements(In, In, i32, usize);
    }
}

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

fn encode(instruction: &Instruction) -> Result<Encoded> {
    let Instruction { action, operand, dtype, from: [a, b, c], to } = *instruction;
    let target = storage(dtype)?;
    let on_integers = operand == DType::I32;
    let [action, detail] = match action {
        Action::Load(read) => [0, read as i32],
        Action::Constant(value) if on_integers => [1, value as i32],
        Action::Constant(value) => [1, (value as f32).to_bits() as i32],
        Action::Cast => [2, target as i32],
        Action::Unary(function) => [3, function as i32],
        Action::Binary(function) => [4, function as i32],
        Action::Compare(test) => [5, test as i32],
        Action::Choose => [6, 0],
    };
    Ok([action, detail, on_integers.into(), i32::from_le_bytes([a, b, c, to])])
}

pub struct Map {
    gpu: Gpu,
    kernels: Kernels,
    spec: MapSpec,
    program: Vec<Encoded>,
    /// The program, and then the views, whose addresses are known only at the call.
    table: Slot,
}

impl Map {
    pub fn new(gpu: Gpu, spec: &MapSpec, workspace: &mut Workspace) -> Result<Self> {
        let program = spec.program.iter().map(encode).collect::<Result<Vec<_>>>()?;
        let bytes = size_of_val(&program[..]) + (1 + spec.reads.len()) * size_of::<StridedView>();
        let table = workspace.scratch(DType::I32, [bytes / size_of::<i32>()]);
        Ok(Self { kernels: Kernels::load(&gpu, Variant::Plain)?, gpu, spec: spec.clone(), program, table })
    }
}

impl MapOp for Map {
    fn run(&mut self, inputs: &[Option<Tensor>], output: &mut Tensor) -> Result<()> {
        let Self { gpu, spec, program, .. } = &*self;
        let dtype = output.dtype();
        spec.check(inputs, output)?;
        let target = gpu.write_as(dtype, output, output.shape().elements())?.0;
        let mut views = vec![StridedView::new(target, dtype, &spec.write)?];
        for (input, view) in inputs.iter().zip(&spec.reads) {
            let input = input.as_ref().unwrap_or(output);
            views.push(StridedView::new(
                gpu.read_as(input.dtype(), input, input.shape().elements())?.0,
                input.dtype(),
                view,
            )?);
        }
        let words: Vec<i32> = [cast_slice(program), cast_slice(&views)].concat();
        let mut table = self.table.fresh([words.len()])?;
        table.write(&words)?;
        let start = table.address();
        let count = spec.write.shape().elements();
        let arguments =
            (In(start + size_of_val(&program[..]) as u64), In(start), program.len() as i32, count);
        self.kernels.map_elements.launch(&gpu.turn()?, Grid::threads(count), arguments)
    }
}

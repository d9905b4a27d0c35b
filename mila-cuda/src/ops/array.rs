//! Reductions, matmuls, gathering and `nonzero` for lazy tensors.

use anyhow::{Result, bail, ensure};
use mila_core::backend::Workspace;
use mila_core::ops::{ArrayOp, ArraySpec, Axis, Matmul, Reduction, out_of_range};
use mila_core::{DType, Slot, Tensor};

use crate::compile::Variant;
use crate::gpu::Gpu;
use crate::kernel::{Grid, In, Out, WARP, kernels};

kernels! {
    struct Kernels in "array.cu" {
        reduce_axis(In, Out, [usize; 3], i32, i32, i32);
        gather_axis(In, In, Out, Out, [usize; 3], usize, i32);
        nonzero_indices(In, Out, usize, usize);
    }
}

/// From this many results, a thread for each keeps the GPU busy.
const MANY: usize = 4096;

pub struct Arrays {
    gpu: Gpu,
    kernels: Kernels,
    spec: ArraySpec,
    /// Eight bytes, where `gather_axis` reports the position of the first bad index.
    fault: Slot,
}

impl Arrays {
    pub fn new(gpu: Gpu, spec: &ArraySpec, workspace: &mut Workspace) -> Result<Self> {
        ensure!(
            workspace.dtype() == DType::F32,
            "lazy tensors on CUDA compute in f32 or i32; for f64 use the CPU"
        );
        let fault = workspace.scratch(DType::F64, [1]);
        Ok(Self { kernels: Kernels::load(&gpu, Variant::Plain)?, gpu, spec: *spec, fault })
    }

    fn reduce(&self, how: Reduction, axis: Axis, input: &Tensor, output: &mut Tensor) -> Result<()> {
        let Axis { outer, length, inner } = axis;
        let integer = input.dtype() == DType::I32;
        let values =
            self.gpu.read_as(if integer { DType::I32 } else { DType::F32 }, input, outer * length * inner)?;
        let results = self.gpu.write_as(output.dtype(), output, outer * inner)?;
        let teams = length > WARP && (inner == 1 || outer * inner < MANY);
        let grid = if teams { Grid::teams(outer * inner, length, 8) } else { Grid::threads(outer * inner) };
        let arguments = (values, results, [outer, length, inner], how as i32, integer.into(), teams.into());
        self.kernels.reduce_axis.launch(&self.gpu.turn()?, grid, arguments)
    }

    fn multiply(&self, spec: Matmul, inputs: &[Tensor], output: &mut Tensor) -> Result<()> {
        let gpu = &self.gpu;
        let Matmul { batch, rows, depth, cols, transposed } = spec;
        let b_rows = if transposed { cols } else { depth };
        let b_cols = if transposed { depth } else { cols };
        let a = gpu.matrix(gpu.read(&inputs[0], batch * rows * depth)?, batch * rows, depth);
        let b = gpu.matrix(gpu.read(&inputs[1], batch * depth * cols)?, batch * b_rows, b_cols);
        let c = gpu.matrix(gpu.write(output, batch * rows * cols)?, batch * rows, cols);
        let turn = gpu.turn()?;
        for index in 0..batch {
            let own = index * rows..(index + 1) * rows;
            let b = b.row_block(index * b_rows..(index + 1) * b_rows);
            let b = if transposed { b.transposed() } else { b };
            turn.multiply(a.row_block(own.clone()), b, c.row_block(own), false)?;
        }
        Ok(())
    }

    fn gather(&self, axis: Axis, inputs: &[Tensor], output: &mut Tensor) -> Result<()> {
        let gpu = &self.gpu;
        let Axis { outer, length, inner } = axis;
        let dtype = output.dtype();
        let count = output.shape().elements();
        let turn = gpu.turn()?;
        let fault = self.fault.fresh([1])?.output_address()?;
        let mut position = [0; 8];
        let arguments = (
            gpu.read_as(dtype, &inputs[0], outer * length * inner)?,
            gpu.read_as(DType::I32, &inputs[1], count)?,
            gpu.write_as(dtype, output, count)?,
            Out(fault),
            [outer, length, inner],
            count,
            dtype.bytes() as i32 / 2,
        );
        turn.fill(fault, 0xff, position.len())?;
        self.kernels.gather_axis.launch(&turn, Grid::threads(count), arguments)?;
        turn.download(fault, &mut position)?;
        match u64::from_le_bytes(position) {
            u64::MAX => Ok(()),
            position => bail!(out_of_range(inputs[1].to_vec()?[position as usize], length)),
        }
    }

    fn nonzero(&self, mask: &Tensor, output: &mut Tensor) -> Result<()> {
        let gpu = &self.gpu;
        let length = mask.shape().elements();
        let size = output.shape().elements();
        let indices = gpu.write_as(DType::I32, output, size)?;
        let turn = gpu.turn()?;
        turn.fill(indices.0, 0xff, output.bytes())?;
        let arguments = (gpu.read_as(DType::I32, mask, length)?, indices, length, size);
        self.kernels.nonzero_indices.launch(&turn, Grid::teams(1, length, 1), arguments)
    }
}

impl ArrayOp for Arrays {
    fn run(&mut self, inputs: &[Tensor], output: &mut Tensor) -> Result<()> {
        match self.spec {
            ArraySpec::Reduce(how, axis) => self.reduce(how, axis, &inputs[0], output),
            ArraySpec::Matmul(spec) => self.multiply(spec, inputs, output),
            ArraySpec::Gather(axis) => self.gather(axis, inputs, output),
            ArraySpec::Nonzero => self.nonzero(&inputs[0], output),
        }
    }
}

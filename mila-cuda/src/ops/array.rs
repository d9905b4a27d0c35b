//! Matmuls, gathering and the other operations of lazy tensors that are not maps.

use anyhow::{Result, bail, ensure};
use bytemuck::{Pod, Zeroable};
use mila_core::backend::Workspace;
use mila_core::ops::{
    ArrayOp, ArraySpec, History, LookBack, Matmul, MatrixLayout, OutOfRange, Picks, Windows,
};
use mila_core::{DType, Slot, Tensor};

use crate::blas::Matrix;
use crate::compile::Variant;
use crate::gpu::Gpu;
use crate::kernel::{Grid, In, Out, kernels};

kernels! {
    struct Kernels in "array.cu" {
        count_up(Out, usize);
        gather_axis(In, In, Out, Out, [usize; 5], i32);
        scatter_axis(In, In, Out, [usize; 5]);
        unfold_windows(In, Out, Windows, f32);
        fold_windows(In, Out, Windows);
        argmax_windows(In, Out, Windows);
        window_forward(In, Out, Rows, usize);
        window_backward(In, Out, Rows, usize);
        scan_forward(In, In, Out, Rows);
        scan_backward(In, In, Out, Rows);
        nonzero_indices(In, Out, usize, usize);
    }
}

/// The kernels' `History`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Rows {
    starts: In,
    sequences: In,
    state: Out,
    time: usize,
    rows: usize,
    width: usize,
}

pub struct Arrays {
    gpu: Gpu,
    kernels: Kernels,
    /// If it may wait, eight bytes where `gather_axis` reports the position of the first bad index.
    fault: Option<Slot>,
}

/// The kernels' `Picks`.
fn picks_argument(Picks { outer, length, inner, picks, is_shared }: Picks) -> [usize; 5] {
    [outer, length, inner, picks, is_shared.into()]
}

fn matrix(start: In, layout: MatrixLayout) -> Matrix {
    let start = In(start.0 + (layout.offset * size_of::<f32>()) as u64);
    let stored = Matrix::new(start, DType::F32, layout.rows, layout.stride).columns(0..layout.cols);
    if layout.transposed { stored.transposed() } else { stored }
}

/// How many results from `first` on have operands that are evenly spaced in this round, so that they are one batched
/// GEMM, and the elements from one of each operand to the next.
fn evenly_spaced(spec: &Matmul, first: usize, round: usize) -> (usize, [usize; 2]) {
    let steps_to = |result: usize| {
        let [before, own] = [spec.term(result - 1, round)?, spec.term(result, round)?];
        Some([own[0].offset.checked_sub(before[0].offset)?, own[1].offset.checked_sub(before[1].offset)?])
    };
    let mut later = (first + 1..spec.results()).map_while(steps_to);
    match later.next() {
        Some(steps) => (2 + later.take_while(|&next| next == steps).count(), steps),
        None => (1, [0; 2]),
    }
}

impl Arrays {
    pub fn new(gpu: Gpu, may_wait: bool, workspace: &mut Workspace) -> Result<Self> {
        ensure!(
            workspace.dtype() == DType::F32,
            "lazy tensors on CUDA compute in f32 or i32; for f64 use the CPU"
        );
        let fault = may_wait.then(|| workspace.scratch(DType::F64, [1]));
        Ok(Self { kernels: Kernels::load(&gpu, Variant::Plain)?, gpu, fault })
    }

    fn gather(&self, picks: Picks, inputs: &[Tensor], output: &mut Tensor) -> Result<()> {
        let gpu = &self.gpu;
        let Picks { outer, length, inner, .. } = picks;
        if let Some(index) = inputs[1].bounds().into_iter().flatten().find(|&index| index as usize >= length)
        {
            bail!(OutOfRange { index, length });
        }
        let dtype = output.dtype();
        let count = outer * picks.picks * inner;
        let turn = gpu.turn()?;
        let fault = self.fault.as_ref().map(|fault| fault.fresh([1])?.output_address()).transpose()?;
        let mut position = [0xff; 8];
        let arguments = (
            gpu.read_as(dtype, &inputs[0], outer * length * inner)?,
            gpu.read_as(DType::I32, &inputs[1], picks.indices())?,
            gpu.write_as(dtype, output, count)?,
            fault.map_or(Out::default(), Out),
            picks_argument(picks),
            dtype.bytes() as i32 / 2,
        );
        if let Some(fault) = fault {
            turn.fill(fault, 0xff, position.len())?;
        }
        self.kernels.gather_axis.launch(&turn, Grid::threads(count), arguments)?;
        if let Some(fault) = fault {
            turn.download(fault, &mut position)?;
        }
        match u64::from_le_bytes(position) {
            u64::MAX => Ok(()),
            position => bail!(OutOfRange { index: inputs[1].to_vec()?[position as usize], length }),
        }
    }

    fn scatter(&self, picks: Picks, inputs: &[Tensor], output: &mut Tensor) -> Result<()> {
        let gpu = &self.gpu;
        let Picks { outer, length, inner, .. } = picks;
        let values = gpu.read(&inputs[0], outer * picks.picks * inner)?;
        let indices = gpu.read_as(DType::I32, &inputs[1], picks.indices())?;
        let results = gpu.write(output, outer * length * inner)?;
        let turn = gpu.turn()?;
        turn.fill(results.0, 0, output.bytes())?;
        let arguments = (values, indices, results, picks_argument(picks));
        self.kernels.scatter_axis.launch(&turn, Grid::threads(outer * inner), arguments)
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
    fn run(&mut self, spec: &ArraySpec, inputs: &[Tensor], output: &mut Tensor) -> Result<()> {
        let Self { gpu, kernels, .. } = &*self;
        let count = output.shape().elements();
        let grid = Grid::threads(count);
        match *spec {
            ArraySpec::Range => {
                kernels.count_up.launch(&gpu.turn()?, grid, (gpu.write_as(DType::I32, output, count)?, count))
            }
            ArraySpec::Gather(picks) => self.gather(picks, inputs, output),
            ArraySpec::Scatter(picks) => self.scatter(picks, inputs, output),
            ArraySpec::Nonzero => self.nonzero(&inputs[0], output),
            ArraySpec::Unfold(windows, fill) => {
                let folded = gpu.read(&inputs[0], windows.folded())?;
                let unfolded = gpu.write(output, windows.unfolded())?;
                kernels.unfold_windows.launch(&gpu.turn()?, grid, (folded, unfolded, windows, fill as f32))
            }
            ArraySpec::Fold(windows) => {
                let unfolded = gpu.read(&inputs[0], windows.unfolded())?;
                let folded = gpu.write(output, windows.folded())?;
                kernels.fold_windows.launch(&gpu.turn()?, grid, (unfolded, folded, windows))
            }
            ArraySpec::Argmax(windows) => {
                let values = gpu.read(&inputs[0], windows.folded())?;
                let places = gpu.write_as(DType::I32, output, windows.positions())?;
                kernels.argmax_windows.launch(&gpu.turn()?, grid, (values, places, windows))
            }
        }
    }

    fn multiply(&mut self, spec: &Matmul, inputs: &[Tensor], output: &mut Tensor) -> Result<()> {
        let gpu = &self.gpu;
        spec.check(inputs)?;
        let [rows, _, cols] = spec.sizes();
        let left = gpu.read(&inputs[0], inputs[0].shape().elements())?;
        let right = gpu.read(&inputs[1], inputs[1].shape().elements())?;
        let all_rows = spec.results() * rows;
        let output = gpu.matrix(gpu.write(output, all_rows * cols)?, all_rows, cols);
        let turn = gpu.turn()?;
        for round in 0.. {
            let mut first = 0;
            let mut has_terms = false;
            while first < spec.results() {
                let Some([a, b]) = spec.term(first, round) else {
                    first += 1;
                    continue;
                };
                let (count, [a_step, b_step]) = evenly_spaced(spec, first, round);
                let own = output.row_block(first * rows..(first + 1) * rows).stack(count);
                turn.multiply(
                    matrix(left, a).batch(count, a_step),
                    matrix(right, b).batch(count, b_step),
                    own,
                    round > 0,
                )?;
                first += count;
                has_terms = true;
            }
            if !has_terms {
                break;
            }
        }
        Ok(())
    }

    fn look_back(
        &mut self,
        spec: LookBack,
        [rows, width]: [usize; 2],
        history: History<'_>,
        inputs: &[Tensor],
        output: &mut Tensor,
    ) -> Result<()> {
        let Self { gpu, kernels, .. } = &*self;
        let mut known = Rows { time: rows, rows, width, ..Rows::default() };
        match history {
            History::Whole { time, starts } => {
                known.time = time;
                known.starts = starts
                    .map(|starts| gpu.read_as(DType::I32, starts, rows))
                    .transpose()?
                    .unwrap_or_default();
            }
            History::Step { sequences, state } => {
                known.sequences = gpu.read_as(DType::I32, sequences, rows)?;
                known.state = gpu.write(state, state.shape().elements())?;
            }
        }
        let count = rows * width;
        let grid = Grid::threads(count);
        let turn = gpu.turn()?;
        match spec {
            LookBack::Window(taps) => {
                let arguments = (gpu.read(&inputs[0], count)?, gpu.write(output, taps * count)?, known, taps);
                kernels.window_forward.launch(&turn, grid, arguments)
            }
            LookBack::WindowBackward(taps) => {
                let arguments = (gpu.read(&inputs[0], taps * count)?, gpu.write(output, count)?, known, taps);
                kernels.window_backward.launch(&turn, grid, arguments)
            }
            LookBack::Scan | LookBack::ScanBackward => {
                let kernel =
                    if spec == LookBack::Scan { kernels.scan_forward } else { kernels.scan_backward };
                let decay = gpu.read(&inputs[0], count)?;
                kernel.launch(
                    &turn,
                    grid,
                    (decay, gpu.read(&inputs[1], count)?, gpu.write(output, count)?, known),
                )
            }
        }
    }
}

//! Quantizing on the GPU, and quantized weights there.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use mila_core::quantize::{Codes, Format, Integers, Layout};
use mila_core::{DType, Device, Packed, Shape, Tensor, Weights};

use crate::compile::Variant;
use crate::context::GpuContext;
use crate::gpu::{Gpu, Stored};
use crate::kernel::{Grid, In, Out, kernels};

kernels! {
    pub struct Quantizer in "quantize.cu" {
        quantize(Stored, [u32; 3], [Out; 4], usize, usize);
        narrow(In, Out, i32, usize);
    }
}

/// Quantized weights on the GPU, in the layout of [`Codes`].
pub struct HeldCodes {
    context: Arc<GpuContext>,
    /// The bytes of the codes, of the groups' multipliers and of the floats, each in an i32 tensor.
    lists: [Tensor; 3],
    shape: Shape,
    dtype: DType,
    layout: Layout,
}

impl HeldCodes {
    fn zeros(
        context: &Arc<GpuContext>,
        device: &Device,
        shape: Shape,
        dtype: DType,
        layout: Layout,
    ) -> Result<Self> {
        let list =
            |bytes: usize| Tensor::zeros([(shape.rows() * bytes).div_ceil(4).max(1)], DType::I32, device);
        let lists = [
            list(layout.row_bytes())?,
            list(layout.multipliers())?,
            list(layout.floats() * size_of::<f32>())?,
        ];
        Ok(Self { context: context.clone(), lists, shape, dtype, layout })
    }

    pub fn new(context: &Arc<GpuContext>, device: &Device, codes: &Codes) -> Result<Self> {
        let held = Self::zeros(context, device, codes.shape, codes.dtype, codes.layout)?;
        let lists = [&codes.codes[..], cast_slice(&codes.multipliers), cast_slice(&codes.scales)];
        let turn = context.turn()?;
        for (bytes, list) in lists.into_iter().zip(&held.lists).filter(|(bytes, _)| !bytes.is_empty()) {
            turn.upload(bytes, list.address())?;
        }
        Ok(held)
    }
}

impl Packed for HeldCodes {
    fn unpack(&self) -> Result<Tensor> {
        self.read_codes()?.to_tensor(self.lists[0].device())
    }

    fn bytes(&self) -> usize {
        self.lists.iter().map(Tensor::bytes).sum()
    }

    fn code_layout(&self) -> Option<Layout> {
        Some(self.layout)
    }

    fn read_codes(&self) -> Result<Codes> {
        let mut codes = Codes::with_layout(self.shape, self.dtype, self.layout)?;
        let turn = self.context.turn()?;
        let lists =
            [&mut codes.codes[..], cast_slice_mut(&mut codes.multipliers), cast_slice_mut(&mut codes.scales)];
        for (bytes, list) in lists.into_iter().zip(&self.lists).filter(|(bytes, _)| !bytes.is_empty()) {
            turn.download(list.address(), bytes)?;
        }
        Ok(codes)
    }
}

/// Float or quantized weights, as kernels take them: `Weights` of weights.cuh. The default is absent.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct AnyWeights {
    values: Stored,
    multipliers: In,
    scales: In,
    cell: usize,
    columns: usize,
    /// The columns and the floats of a block, or zeros.
    block: [i32; 2],
}

impl AnyWeights {
    /// The number of rows of `weights`, counting all the matrices of a stack.
    pub fn height(weights: &Weights) -> Result<usize> {
        match weights.packed::<HeldCodes>() {
            Some(held) => Ok(held.shape.rows()),
            None => Ok(weights.dense()?.shape().rows()),
        }
    }

    pub fn new(gpu: &Gpu, weights: &Weights, rows: usize, columns: usize) -> Result<Self> {
        if let Weights::Dense(dense) = weights {
            return Ok(Self { values: gpu.stored(dense, rows * columns)?, columns, ..Self::default() });
        }
        let HeldCodes { lists, shape, layout, .. } =
            weights.packed().context("the weights were packed by another back end")?;
        let fits = (shape.rows(), shape.width(), lists[0].device()) == (rows, columns, &gpu.device);
        ensure!(fits, "expected {rows} x {columns} weights on this {}, got {shape}", gpu.device);
        let [codes, multipliers, scales] = lists.each_ref().map(|list| In(list.address()));
        let block = layout.blocks.map_or([0; 2], |blocks| [blocks.size as i32, blocks.floats() as i32]);
        Ok(Self { values: Stored::bytes(codes), multipliers, scales, cell: layout.cell(), columns, block })
    }
}

impl Quantizer {
    /// Loads the kernels. `gpu.dtype` must be f32.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Self::load(gpu, Variant::Plain)
    }

    fn launch(&self, gpu: &Gpu, dense: &Tensor, integers: Integers, outputs: [Out; 4]) -> Result<()> {
        let shape = dense.shape();
        let key = integers.key();
        let format = [Layout::new(integers.bits(), 0)?.bits, key.is_some().into(), key.unwrap_or(0)];
        let arguments = (gpu.stored(dense, shape.elements())?, format, outputs, shape.rows(), shape.width());
        self.quantize.launch(&gpu.turn()?, Grid::warps(shape.rows()), arguments)
    }

    pub fn codes(&self, gpu: &Gpu, dense: &Tensor, integers: Integers) -> Result<Codes> {
        let layout = Layout::new(integers.bits(), dense.shape().width())?;
        let held = HeldCodes::zeros(&gpu.context, &gpu.device, dense.shape(), dense.dtype(), layout)?;
        let [codes, multipliers, scales] = held.lists.each_ref().map(|list| Out(list.address()));
        self.launch(gpu, dense, integers, [codes, multipliers, scales, Out::default()])?;
        held.read_codes()
    }

    /// Fake quantization, as QAT uses: `rounded` gets the values that `dense` would have if stored as `format`.
    pub fn round(&self, gpu: &Gpu, dense: &Tensor, format: Format, rounded: &mut Tensor) -> Result<()> {
        if dense.dtype() != DType::F32 {
            // Only inference has such a tensor, and rounds it once.
            let mut wide = Tensor::zeros(dense.shape(), DType::F32, &gpu.device)?;
            self.round(gpu, &dense.to(&gpu.device, DType::F32)?, format, &mut wide)?;
            return rounded.copy_from(&wide.to(&gpu.device, dense.dtype())?);
        }
        let count = dense.shape().elements();
        match format {
            Format::Integer(integers) => self.launch(
                gpu,
                dense,
                integers,
                [Out::default(), Out::default(), Out::default(), gpu.write(rounded, count)?],
            ),
            Format::Float(narrow @ (DType::BF16 | DType::F16)) => {
                let arguments = (
                    gpu.read(dense, count)?,
                    gpu.write(rounded, count)?,
                    (narrow == DType::F16).into(),
                    count,
                );
                self.narrow.launch(&gpu.turn()?, Grid::threads(count), arguments)
            }
            _ => rounded.copy_from(dense),
        }
    }
}

//! What every operation holds: the GPU, the type of its activations, and checked access to tensors.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use bytemuck::{Pod, Zeroable};
use mila_core::{DType, Device, Gradient, Shape, Slot, Tensor};

use crate::blas::{Gemm, Matrix};
use crate::compile::{Unit, Variant};
use crate::context::{GpuContext, Turn};
use crate::kernel::{In, Out};
use crate::queue::Command;
use crate::self_check::{self, Fast, Trust};

/// An operation's handle on a [`GpuContext`], for one activation type.
#[derive(Clone)]
pub struct Gpu {
    pub context: Arc<GpuContext>,
    pub device: Device,
    pub dtype: DType,
    pub trust: Trust,
    /// False in a plan that only estimates, which compiles nothing.
    pub runs: bool,
}

/// A parameter in whichever float type it is stored in. The default is absent.
#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Stored {
    address: In,
    /// 0 for f32, 1 for bf16 and 2 for f16.
    kind: usize,
}

impl Stored {
    /// Quantized codes. The kernel learns their width from another argument.
    pub fn bytes(address: In) -> Self {
        Self { address, kind: 0 }
    }

    pub fn is_present(self) -> bool {
        self.address != In::default()
    }
}

impl Gpu {
    pub fn turn(&self) -> Result<Turn<'_>> {
        self.context.turn()
    }

    /// Locks the GPU to load kernels. It gives `None` in a plan that only estimates.
    pub fn loading(&self) -> Result<Option<Turn<'_>>> {
        let turn = self.turn()?;
        Ok((self.runs && !turn.is_listing.get()).then_some(turn))
    }

    /// Like `loading`. An estimate notes the unit, so that it is compiled with the others of the next build.
    pub fn loading_unit(&self, unit: Unit) -> Result<Option<Turn<'_>>> {
        let turn = self.loading()?;
        if turn.is_none() {
            self.turn()?.want(unit);
        }
        Ok(turn)
    }

    /// Whether a fast kernel may be used. The first build to ask checks it; an estimate assumes the best.
    pub fn trusts(&self, fast: Fast) -> Result<bool> {
        match self.trust {
            Trust::Only(only) => Ok(only.is_some_and(|only| only.includes(fast))),
            Trust::Checked if self.runs => self_check::passes(&self.context, fast, self.dtype),
            Trust::Checked => self.turn().map(|turn| turn.verdicts.borrow_mut().expect(fast, self.dtype)),
        }
    }

    /// Whether rows of these widths all start on a 16-byte boundary.
    pub fn is_aligned(&self, widths: &[usize]) -> bool {
        widths.iter().all(|width| (width * self.dtype.bytes()).is_multiple_of(16))
    }

    /// Whether activations have a type that tensor cores take.
    pub fn has_tensor_cores(&self) -> bool {
        self.dtype != DType::F32
    }

    /// The 16-byte variant, if rows of these widths are aligned for it and `family` is trusted.
    pub fn variant(&self, family: Fast, widths: &[usize]) -> Result<Variant> {
        Ok(if self.is_aligned(widths) && self.trusts(family)? { Variant::Wide } else { Variant::Plain })
    }

    /// Checks a tensor's device, type and size. Kernels check none of these, so every tensor passes this first.
    fn expect(&self, tensor: &Tensor, dtype: DType, elements: usize) -> Result<()> {
        let fits = (tensor.dtype(), tensor.shape().elements()) == (dtype, elements);
        ensure!(
            fits && *tensor.device() == self.device,
            "expected {elements} elements of {dtype} on this {}, got {tensor:?}",
            self.device
        );
        Ok(())
    }

    pub fn read_as(&self, dtype: DType, tensor: &Tensor, elements: usize) -> Result<In> {
        self.expect(tensor, dtype, elements)?;
        tensor.expect_written()?;
        Ok(In(tensor.address()))
    }

    pub fn write_as(&self, dtype: DType, tensor: &mut Tensor, elements: usize) -> Result<Out> {
        self.expect(tensor, dtype, elements)?;
        tensor.output_address().map(Out)
    }

    /// The address of an input in the activations' type, which must have this many elements.
    pub fn read(&self, tensor: &Tensor, elements: usize) -> Result<In> {
        self.read_as(self.dtype, tensor, elements)
    }

    pub fn read_optional(&self, tensor: Option<&Tensor>, elements: usize) -> Result<In> {
        match tensor {
            Some(tensor) => self.read(tensor, elements),
            None => Ok(In::default()),
        }
    }

    /// The address of an output in the activations' type, which must have this many elements.
    pub fn write(&self, tensor: &mut Tensor, elements: usize) -> Result<Out> {
        self.write_as(self.dtype, tensor, elements)
    }

    /// The address of an input's gradient, and a flag for the kernel: 1 to add to it, or 0 to overwrite it.
    pub fn deliver(&self, gradient: Gradient<'_>, shape: Shape) -> Result<(Out, i32)> {
        let (tensor, add) = gradient.open(shape)?;
        Ok((self.write(tensor, shape.elements())?, add.into()))
    }

    /// A parameter's gradient, which is always f32.
    pub fn grad(&self, tensor: &mut Tensor, rows: usize, cols: usize) -> Result<Matrix> {
        Ok(Matrix::new(self.write_as(DType::F32, tensor, rows * cols)?, DType::F32, rows, cols))
    }

    /// A parameter that a kernel reads in its stored type. With no tensor it is absent.
    pub fn stored<'a>(&self, tensor: impl Into<Option<&'a Tensor>>, elements: usize) -> Result<Stored> {
        let Some(tensor) = tensor.into() else { return Ok(Stored::default()) };
        let kind = match tensor.dtype() {
            DType::F32 => 0,
            DType::BF16 => 1,
            DType::F16 => 2,
            other => bail!("CUDA holds parameters as f32, bf16 or f16, not as {other}"),
        };
        Ok(Stored { address: self.read_as(tensor.dtype(), tensor, elements)?, kind })
    }

    /// Activations as an operand of a GEMM.
    pub fn matrix(&self, start: impl Into<In>, rows: usize, cols: usize) -> Matrix {
        Matrix::new(start, self.dtype, rows, cols)
    }
}

/// The address of an operation's workspace buffer, to be overwritten.
pub fn fresh(buffer: &Slot, elements: usize) -> Result<Out> {
    buffer.fresh([elements])?.output_address().map(Out)
}

/// The address of a workspace buffer that `forward` saved for `backward`.
pub fn kept(buffer: &Slot, elements: usize) -> Result<In> {
    let tensor = buffer.kept()?;
    ensure!(tensor.shape().elements() == elements, "`backward` must get the input of the last `forward`");
    Ok(In(tensor.address()))
}

/// Whether two ranges of memory, each an address and its bytes, have no byte in common.
pub fn are_apart((first, first_bytes): (u64, usize), (second, second_bytes): (u64, usize)) -> bool {
    first + first_bytes as u64 <= second || second + second_bytes as u64 <= first
}

impl Turn<'_> {
    /// `c = a * b`, or with `add`, `c += a * b`.
    pub fn multiply(&self, a: Matrix, b: Matrix, c: Matrix, add: bool) -> Result<()> {
        self.multiply_scaled(1.0, a, b, c, add)
    }

    /// `c = scale * a * b`, or with `add`, `c += scale * a * b`.
    pub fn multiply_scaled(&self, scale: f32, a: Matrix, b: Matrix, c: Matrix, add: bool) -> Result<()> {
        if let Some(gemm) = Gemm::new(scale, a, b, c, add)? {
            self.submit(Command::Gemm(gemm))?;
        }
        Ok(())
    }
}

//! Row-major GEMMs on cuBLAS.

use std::fmt;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasOperation_t, cudaDataType,
};
use mila_core::DType;

use crate::kernel::{In, Out};
use crate::libraries::call;

/// A block of a row-major matrix on the GPU, or a batch of them.
#[derive(Clone, Copy, PartialEq)]
pub struct Matrix {
    address: u64,
    dtype: DType,
    /// The stored rows and columns, before any transposition.
    rows: usize,
    cols: usize,
    /// The leading dimension: the elements from one stored row to the next.
    stride: usize,
    transposed: bool,
    /// How many such matrices there are, and the elements from one to the next.
    count: usize,
    step: usize,
}

impl Matrix {
    pub fn new(start: impl Into<In>, dtype: DType, rows: usize, cols: usize) -> Self {
        Self {
            address: start.into().0,
            dtype,
            rows,
            cols,
            stride: cols,
            transposed: false,
            count: 1,
            step: 0,
        }
    }

    /// Some of the stored rows.
    pub fn row_block(self, rows: Range<usize>) -> Self {
        let address = self.address + (rows.start * self.stride * self.dtype.bytes()) as u64;
        Self { address, rows: rows.len(), ..self }
    }

    /// Some of the stored columns.
    pub fn columns(self, cols: Range<usize>) -> Self {
        Self { address: self.address + (cols.start * self.dtype.bytes()) as u64, cols: cols.len(), ..self }
    }

    /// The first of `count` matrices that start `step` elements apart.
    pub fn batch(self, count: usize, step: usize) -> Self {
        Self { count, step, ..self }
    }

    /// The first of `count` matrices that follow each other.
    pub fn stack(self, count: usize) -> Self {
        self.batch(count, self.rows * self.stride)
    }

    pub fn transposed(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    pub fn start(self) -> Out {
        Out(self.address)
    }

    fn shape(self) -> [usize; 2] {
        if self.transposed { [self.cols, self.rows] } else { [self.rows, self.cols] }
    }

    fn kind(self) -> cudaDataType {
        match self.dtype {
            DType::BF16 => cudaDataType::CUDA_R_16BF,
            DType::F16 => cudaDataType::CUDA_R_16F,
            _ => cudaDataType::CUDA_R_32F,
        }
    }

    fn operation(self) -> cublasOperation_t {
        if self.transposed { cublasOperation_t::CUBLAS_OP_T } else { cublasOperation_t::CUBLAS_OP_N }
    }
}

/// `c = scale * a * b`, or with `add` that added to `c`, for each matrix of the batch. Sums are in f32. `c` has the
/// operands' type, or f32.
#[derive(Clone, Copy, PartialEq)]
pub struct Gemm {
    scale: f32,
    a: Matrix,
    b: Matrix,
    c: Matrix,
    add: bool,
}

impl Gemm {
    /// Checks the shapes. It gives `None` for an empty GEMM, which would change nothing.
    pub fn new(scale: f32, a: Matrix, b: Matrix, c: Matrix, add: bool) -> Result<Option<Self>> {
        let gemm = Self { scale, a, b, c, add };
        let [rows, depth] = a.shape();
        let [_, cols] = b.shape();
        let fits = b.shape()[0] == depth && c.shape() == [rows, cols] && !c.transposed && a.dtype == b.dtype;
        let same_batch = [a.count, b.count] == [c.count; 2];
        ensure!(fits && same_batch && (add || depth > 0), "the operands of {gemm} do not fit together");
        let largest = [rows, depth, cols, a.stride, b.stride, c.stride, c.count].into_iter().max();
        ensure!(largest <= Some(i32::MAX as usize), "{gemm} is too large for cuBLAS; reduce the batch");
        Ok((rows > 0 && depth > 0 && cols > 0 && c.count > 0).then_some(gemm))
    }

    pub fn result(&self) -> Out {
        self.c.start()
    }

    /// # Safety
    ///
    /// The three matrices must stay allocated until the handle's stream has run this.
    pub unsafe fn launch(&self, handle: cublasHandle_t) -> Result<()> {
        let Self { scale, a, b, c, add } = *self;
        let [rows, depth, cols] = [c.rows, a.shape()[1], c.cols].map(|size| size as i32);
        let keep = f32::from(u8::from(add));
        let [alpha, beta] = [&raw const scale, &raw const keep].map(|scalar| scalar.cast());
        let compute = cublasComputeType_t::CUBLAS_COMPUTE_32F;
        let algorithm = cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT;
        // cuBLAS is column-major, so it sees every matrix transposed, and is asked for c^T = b^T * a^T.
        // SAFETY: `new` has checked the shapes, and the two scalars are read before the call returns.
        #[rustfmt::skip]
        let launched = unsafe {
            if c.count == 1 {
                call!(cublas::cublasGemmEx(
                    handle, b.operation(), a.operation(), cols, rows, depth, alpha,
                    b.address as *const _, b.kind(), b.stride as i32,
                    a.address as *const _, a.kind(), a.stride as i32, beta,
                    c.address as *mut _, c.kind(), c.stride as i32,
                    compute, algorithm,
                ))
            } else {
                call!(cublas::cublasGemmStridedBatchedEx(
                    handle, b.operation(), a.operation(), cols, rows, depth, alpha,
                    b.address as *const _, b.kind(), b.stride as i32, b.step as i64,
                    a.address as *const _, a.kind(), a.stride as i32, a.step as i64, beta,
                    c.address as *mut _, c.kind(), c.stride as i32, c.step as i64,
                    c.count as i32, compute, algorithm,
                ))
            }
        };
        launched.with_context(|| self.to_string())
    }
}

impl fmt::Display for Gemm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b] = [self.a, self.b].map(|matrix| if matrix.transposed { "T" } else { "N" });
        let [rows, depth] = self.a.shape();
        write!(f, "GEMM {a}{b} {rows} x {depth} x {} in {}", self.b.shape()[1], self.a.dtype)?;
        if self.c.count > 1 {
            write!(f, ", {} at once", self.c.count)?;
        }
        Ok(())
    }
}

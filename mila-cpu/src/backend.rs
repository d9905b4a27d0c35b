//! The CPU as a device.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mila_core::backend::{Allocation, Backend, HostMemory, Workspace};
use mila_core::ops::{ArrayOp, MapOp, MapSpec};
use mila_core::quantize::{Calibrated, Codes, Format, Integers, Layout, Rounding};
use mila_core::{DType, Device, Packed, Tensor};

use crate::engine::{Engine, Runs};
use crate::gemm::{self, PackedCodes, PackedMatrices};
use crate::pool::{Pool, expect_room_for_scratch};
use crate::processor::PROCESSOR;
use crate::simd::{Portable, Simd, Token, Words, with_simd};
use crate::{Isa, bandwidth, calibrated, ceiling, ops};

/// How to open the CPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuOptions {
    threads: Option<usize>,
    isa: Option<Isa>,
}

impl CpuOptions {
    /// Uses this many threads, from 1 to 1024, rather than one for each core. Results do not depend on it.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Uses this instruction set rather than that in `MILA_ISA` or else the fastest.
    pub fn isa(self, isa: Isa) -> Self {
        Self { isa: Some(isa), ..self }
    }

    /// Refuses a count of threads that is out of range.
    #[doc(hidden)]
    pub fn check_threads(threads: usize) -> Result<()> {
        const MOST_THREADS: usize = 1024;
        ensure!(
            (1..=MOST_THREADS).contains(&threads),
            "threads must be from 1 to {MOST_THREADS}, got {threads}; by default there is one for each core"
        );
        Ok(())
    }

    /// Starts the threads.
    pub fn open(self) -> Result<Device> {
        let isa = match (self.isa, std::env::var("MILA_ISA")) {
            (Some(isa), _) => isa,
            (None, Ok(name)) if !name.is_empty() => name.parse().context("MILA_ISA")?,
            _ => Isa::available()[0],
        };
        let token = Token::detect(isa)
            .with_context(|| format!("this machine lacks {isa}; it has {}", Isa::list(&Isa::available())))?;
        let threads =
            self.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
        Self::check_threads(threads)?;
        expect_room_for_scratch(threads, gemm::SCRATCH_BYTES, 0)?;
        Ok(Device::from_backend(Cpu { isa, token, pool: Arc::new(Pool::new(threads)?) }))
    }
}

pub struct Cpu {
    isa: Isa,
    pub token: Token,
    pool: Arc<Pool>,
}

impl Cpu {
    pub fn engine<S: Simd>(&self, simd: S) -> Engine<S> {
        Engine { simd, pool: self.pool.clone() }
    }

    /// Gives each thread the scratch that GEMM packs its operands into.
    pub fn reserve_gemm_scratch(&self, workspace: &Workspace) -> Result<()> {
        self.pool.reserve(if workspace.has_storage() { gemm::SCRATCH_BYTES } else { 0 })
    }
}

/// Evaluates `$body` with the engine for `$dtype`: the one place where a dtype becomes a type.
macro_rules! with_engine {
    ($cpu:expr, $dtype:expr, $engine:ident => $body:expr) => {
        match $dtype {
            mila_core::DType::F32 => $crate::simd::with_simd!($cpu.token, simd => {
                let $engine = $cpu.engine(simd);
                $body
            }),
            mila_core::DType::F64 => {
                let $engine = $cpu.engine($crate::simd::Portable::<f64>::new());
                $body
            }
            other => anyhow::bail!("the CPU computes in f32 or f64, not in {other}"),
        }
    };
}
pub(crate) use with_engine;

/// The columns of a packed panel of weights, NR, on this instruction set.
fn panel<S: Simd>(_: &Engine<S>) -> usize {
    S::NR
}

// SAFETY: `allocate` returns `HostMemory`, which the host can dereference.
unsafe impl Backend for Cpu {
    fn name(&self) -> &str {
        "cpu"
    }

    fn flavour(&self) -> &str {
        self.isa.name()
    }

    fn array(&self, _: bool, workspace: &mut Workspace) -> Result<Box<dyn ArrayOp>> {
        self.reserve_gemm_scratch(workspace)?;
        with_engine!(self, workspace.dtype(), engine => Ok(Box::new(ops::Arrays(engine))))
    }

    fn map(&self, maps: &[MapSpec], workspace: &mut Workspace) -> Result<Box<dyn MapOp>> {
        Ok(Box::new(ops::Maps::new(self.token, &self.pool, maps, workspace)?))
    }

    fn run_on_host(&self, times: usize, task: &(dyn Fn() + Sync)) {
        self.pool.run(times, &|_, _| task());
    }

    fn is_host(&self) -> bool {
        true
    }

    fn arithmetic(&self, weights: DType) -> DType {
        if weights == DType::F64 { DType::F64 } else { DType::F32 }
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Allocation>> {
        Ok(Arc::new(HostMemory::new(bytes)?))
    }

    fn upload(&self, bytes: &[u8], target: &mut Tensor) -> Result<()> {
        target.as_output_bytes()?[..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn download(&self, source: &Tensor, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&source.as_bytes()?[..bytes.len()]);
        Ok(())
    }

    fn copy(&self, source: &Tensor, target: &mut Tensor) -> Result<()> {
        if source.dtype() != DType::F32 {
            return self.upload(source.as_bytes()?, target);
        }
        // Activations are copied by the threads that will use them.
        let source = source.as_slice::<f32>()?;
        let mut target = Runs::new(&mut target.as_output_slice()?[..source.len()]);
        self.engine(Portable::<f32>::new())
            .split(&mut target, |(range, run)| run.copy_from_slice(&source[range]));
        Ok(())
    }

    fn fill(&self, target: &mut Tensor, byte: u8) -> Result<()> {
        target.as_output_bytes()?.fill(byte);
        Ok(())
    }

    fn blend(&self, target: &mut Tensor, keep: f64, source: Option<(&Tensor, f64)>) -> Result<()> {
        with_engine!(self, target.dtype(), engine => ops::blend(&engine, target, keep, source))
    }

    fn probe_bandwidth(&self, tensor: &mut Tensor) -> Result<usize> {
        let values = tensor.as_slice::<f32>()?;
        Ok(with_simd!(self.token, simd => bandwidth::read(&self.engine(simd), values)))
    }

    fn quantize(&self, dense: &Tensor, integers: Integers) -> Result<Codes> {
        with_simd!(self.token, simd => ops::quantize(&self.engine(simd), dense, integers))
    }

    fn quantize_calibrated(&self, weights: &Tensor, hessian: &Tensor, layout: Layout) -> Result<Calibrated> {
        self.pool.reserve(gemm::SCRATCH_BYTES)?;
        with_simd!(self.token, simd => calibrated::quantize(&self.engine(simd), weights, hessian, layout))
    }

    fn hold(&self, codes: &Codes, device: &Device) -> Result<Arc<dyn Packed>> {
        let panel = with_engine!(self, self.arithmetic(codes.dtype), engine => panel(&engine));
        Ok(Arc::new(PackedCodes::new(codes, panel, device, &self.pool)?))
    }

    fn round(&self, dense: &Tensor, format: Format, rounded: &mut Tensor) -> Result<()> {
        with_simd!(self.token, simd => ops::round(&self.engine(simd), dense, format, rounded))
    }

    fn has_integer_math(&self) -> bool {
        true
    }

    /// Integers gain where a core does more of their multiplications in a cycle than of f32's. With AVX-512 that takes
    /// VNNI, as sums otherwise compete with products for the same two ports. NEON multiplies as many of each.
    fn fastest_training_math(&self) -> Option<Integers> {
        let gains = match self.isa {
            Isa::Avx512 => with_simd!(self.token, simd => simd.has_fused_dot()),
            Isa::Avx2 => PROCESSOR.has_two_integer_multipliers,
            Isa::Neon | Isa::Portable => false,
        };
        Integers::new(12, Rounding::Nearest).ok().filter(|_| gains)
    }

    fn measure_flops(&self) -> Option<f64> {
        Some(with_simd!(self.token, simd => ceiling::flops(&self.engine(simd))))
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn free_memory(&self) -> Option<usize> {
        mila_core::memory::free_on_host()
    }

    fn pack(&self, matrices: &Tensor) -> Result<Option<Arc<dyn Packed>>> {
        let panel = with_engine!(self, self.arithmetic(matrices.dtype()), engine => panel(&engine));
        Ok(Some(Arc::new(PackedMatrices::new(matrices, panel, &self.pool)?)))
    }
}

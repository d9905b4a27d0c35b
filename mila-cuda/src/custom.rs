//! Compiling and launching a user's kernel.

use std::collections::hash_map::{Entry, HashMap};

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys;
use mila_core::DType;
use mila_core::custom::{CudaKernel, Grid, Word};

use crate::compile::{DTYPES, Unit, Variant, compile};
use crate::context::Turn;
use crate::kernel::{self, Packed};
use crate::libraries::call;

const MAX_THREADS: usize = 1024;
const MAX_SHARED_BYTES: usize = 48 << 10;

/// The kernels that a GPU has loaded, by the address and length of their source, their name and their type.
pub type Loaded = HashMap<([usize; 2], &'static str, DType), Function>;

pub struct Function {
    pub module: sys::CUmodule,
    handle: usize,
    /// The bytes of each parameter.
    parameters: Vec<usize>,
}

impl Turn<'_> {
    /// The caller vouches for what the kernel does with its arguments.
    pub fn launch_custom(&self, kernel: &CudaKernel, dtype: DType, grid: Grid, words: &[Word]) -> Result<()> {
        let Grid { threads, shared_bytes, .. } = grid;
        ensure!(
            (1..=MAX_THREADS).contains(&threads),
            "a block has 1 to {MAX_THREADS} threads, got {threads}"
        );
        ensure!(
            shared_bytes <= MAX_SHARED_BYTES,
            "a block has up to 48 KiB to share, got {shared_bytes} bytes"
        );
        ensure!(words.len() <= Packed::WORDS, "a kernel takes up to {} arguments", Packed::WORDS);
        let key = ([kernel.source().as_ptr().addr(), kernel.source().len()], kernel.name(), dtype);
        let mut loaded = self.custom.borrow_mut();
        let Function { handle, parameters, .. } = match loaded.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(self.load_custom(kernel, dtype)?),
        };
        let given = || words.iter().map(|word| if let Word::Four(_) = word { 4 } else { 8 });
        ensure!(
            given().eq(parameters.iter().copied()),
            "its parameters have {parameters:?} bytes, but the arguments {:?}; a tensor and a usize have 8",
            Vec::from_iter(given())
        );
        let mut arguments = Packed::default();
        for word in words {
            match *word {
                Word::Four(bits) => arguments.push(bits),
                Word::Eight(bits) => arguments.push(bits),
            };
        }
        kernel::submit(self, *handle, kernel.name(), grid, arguments)
    }

    fn load_custom(&self, kernel: &CudaKernel, dtype: DType) -> Result<Function> {
        ensure!(DTYPES.contains(&dtype), "CUDA computes in f32, bf16 or f16; for {dtype} use the CPU");
        let unit = Unit { file: "custom.cu", dtype, variant: Variant::Plain };
        let options = unit.options(self.context.properties.architecture);
        let module =
            self.load_module(unit, kernel.source(), || compile(unit.file, kernel.source(), &options))?;
        let handle = kernel::find(module, kernel.name())
            // SAFETY: nothing of the module has been used.
            .inspect_err(|_| _ = unsafe { call!(driver::cuModuleUnload(module)) })
            .context("the source has no such function; declare it `extern \"C\" __global__`")?;
        let parameters = (0..).map_while(|index| kernel::parameter(handle, index)).map(|[_, bytes]| bytes);
        Ok(Function { module, handle, parameters: parameters.collect() })
    }
}

//! Typed kernels and their launches.

use std::ffi::{CString, c_void};
use std::marker::PhantomData;
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys;
pub use mila_core::custom::{Grid, WARP};

use crate::compile::Unit;
use crate::context::Turn;
use crate::libraries::call;
use crate::queue::Command;

/// A pointer that a kernel reads. The default is null.
#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct In(pub u64);

/// A pointer that a kernel writes. The default is null.
#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Out(pub u64);

impl From<Out> for In {
    fn from(written: Out) -> Self {
        Self(written.0)
    }
}

/// A kernel's arguments as the driver takes them: one block, laid out as a C struct.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Packed {
    words: [u64; Self::WORDS],
    bytes: usize,
}

impl Packed {
    pub const WORDS: usize = 28;

    /// Gives the argument's offset and size.
    pub fn push<A: Pod>(&mut self, argument: A) -> [usize; 2] {
        let at = self.bytes.next_multiple_of(align_of::<A>());
        self.bytes = at + size_of::<A>();
        bytemuck::cast_slice_mut(&mut self.words)[at..self.bytes]
            .copy_from_slice(bytemuck::bytes_of(&argument));
        [at, size_of::<A>()]
    }
}

/// A tuple of plain values. `usize` is the kernels' `Index`.
pub trait Arguments {
    fn zeroed() -> Self;
    /// Lays out the arguments, and calls `each` with the offset and the size of each one.
    fn pack(self, each: impl FnMut([usize; 2])) -> Packed;
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first: Pod, $($rest: Pod),*> Arguments for ($first, $($rest,)*) {
            #[allow(non_snake_case)]
            fn pack(self, mut each: impl FnMut([usize; 2])) -> Packed {
                let ($first, $($rest,)*) = self;
                let mut packed = Packed::default();
                each(packed.push($first));
                $(each(packed.push($rest));)*
                packed
            }

            fn zeroed() -> Self {
                ($first::zeroed(), $($rest::zeroed(),)*)
            }
        }
        tuples!($($rest)*);
    };
}
tuples!(A B C D E F G H I J);

/// One launch as a value, which the queue can hold back and compare with another.
#[derive(Clone, Copy, PartialEq)]
pub struct KernelCall {
    /// A `CUfunction`.
    function: usize,
    pub name: &'static str,
    pub grid: Grid,
    arguments: Packed,
}

impl KernelCall {
    /// # Safety
    ///
    /// The memory that the arguments point to must stay allocated until `stream` has run this.
    pub unsafe fn launch(&self, stream: sys::CUstream) -> Result<()> {
        // CU_LAUNCH_PARAM_BUFFER_POINTER, CU_LAUNCH_PARAM_BUFFER_SIZE and CU_LAUNCH_PARAM_END, with their values.
        let Packed { words, bytes } = &self.arguments;
        let marker = std::ptr::without_provenance::<c_void>;
        let mut extra =
            [marker(1), words.as_ptr().cast(), marker(2), std::ptr::from_ref(bytes).cast(), marker(0)];
        let Grid { blocks, threads, shared_bytes, .. } = self.grid;
        let function = self.function as sys::CUfunction;
        let [x, y, z] = blocks.map(|blocks| blocks as u32);
        let threads = threads as u32;
        let shared = shared_bytes as u32;
        // SAFETY: `Kernel::load` has checked the arguments' layout, and the driver copies them before it returns.
        let launched = unsafe {
            call!(driver::cuLaunchKernel(
                function,
                x,
                y,
                z,
                threads,
                1,
                1,
                shared,
                stream,
                null_mut(),
                extra.as_mut_ptr().cast()
            ))
        };
        launched.context(self.name)
    }
}

/// A kernel that takes the tuple `A`.
#[derive(Clone, Copy)]
pub struct Kernel<A> {
    /// A `CUfunction`, or 0 in a plan that only estimates.
    function: usize,
    name: &'static str,
    arguments: PhantomData<fn(A)>,
}

impl<A: Arguments> Kernel<A> {
    /// Finds the kernel, and checks that the compiler laid its parameters out as `A` is. With no `turn`, as in
    /// a plan that only estimates, it gives a placeholder that can't be launched.
    pub fn load(turn: Option<&Turn<'_>>, unit: Unit, name: &'static str) -> Result<Self> {
        let Some(turn) = turn else { return Ok(Self { function: 0, name, arguments: PhantomData }) };
        let function = find(turn.module(unit)?, name)?;
        let mut ours = Vec::new();
        A::zeroed().pack(|place| ours.push(place));
        // One parameter too many would show in the size of the block, which the launch checks.
        let theirs: Vec<_> = (0..ours.len()).map_while(|index| parameter(function, index)).collect();
        ensure!(
            ours == theirs,
            "the kernel `{name}` has parameters at {theirs:?}, but is declared with {ours:?}"
        );
        Ok(Self { function, name, arguments: PhantomData })
    }

    /// Lets launches have this much dynamic shared memory, beyond the default limit of 48 KiB.
    pub fn allow_shared(&self, turn: Option<&Turn<'_>>, bytes: usize) -> Result<()> {
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        if turn.is_some() {
            // SAFETY: with a turn, the function is loaded and its context is current.
            unsafe { call!(driver::cuFuncSetAttribute(self.function as _, attribute, bytes as i32))? };
        }
        Ok(())
    }

    pub fn launch(&self, turn: &Turn<'_>, grid: Grid, arguments: A) -> Result<()> {
        ensure!(
            self.function != 0 || turn.is_listing.get(),
            "the module was only estimated; call `build` first"
        );
        submit(turn, self.function, self.name, grid, arguments.pack(|_| {}))
    }

    /// A launch that does not go through the queue.
    pub fn command(&self, grid: Grid, arguments: A) -> Command {
        Command::Kernel(KernelCall {
            function: self.function,
            name: self.name,
            grid,
            arguments: arguments.pack(|_| {}),
        })
    }
}

/// The `CUfunction` of this name in a loaded module.
pub fn find(module: sys::CUmodule, name: &'static str) -> Result<usize> {
    let mut function = null_mut();
    let symbol = CString::new(name)?;
    // SAFETY: the module is loaded, and the name outlives the call.
    unsafe { call!(driver::cuModuleGetFunction(&mut function, module, symbol.as_ptr())).context(name)? };
    Ok(function as usize)
}

/// The offset and the size of a function's parameter, if it has that many.
pub fn parameter(function: usize, index: usize) -> Option<[usize; 2]> {
    let mut offset = 0;
    let mut size = 0;
    // SAFETY: both pointers are to locals. An index past the last parameter is an error.
    let found = unsafe { call!(driver::cuFuncGetParamInfo(function as _, index, &mut offset, &mut size)) };
    found.ok().map(|()| [offset, size])
}

/// Queues a function whose parameters are laid out as `arguments` are.
pub fn submit(
    turn: &Turn<'_>,
    function: usize,
    name: &'static str,
    grid: Grid,
    arguments: Packed,
) -> Result<()> {
    let [x, y, z] = grid.blocks;
    ensure!(
        x <= i32::MAX as usize && y.max(z) <= 65_535,
        "`{name}` has too much work for one launch; reduce the batch"
    );
    if x * y * z == 0 {
        return Ok(());
    }
    turn.submit(Command::Kernel(KernelCall { function, name, grid, arguments }))
}

/// Declares the kernels of one file, with the types of their parameters.
macro_rules! kernels {
    ($visibility:vis struct $name:ident in $file:literal { $($kernel:ident($($parameter:ty),*);)* }) => {
        #[derive(Clone, Copy)]
        $visibility struct $name {
            /// The elements that a thread moves at once.
            #[allow(dead_code)]
            pub lanes: usize,
            $(pub $kernel: $crate::kernel::Kernel<($($parameter,)*)>,)*
        }

        impl $name {
            pub fn load(gpu: &$crate::gpu::Gpu, variant: $crate::compile::Variant) -> anyhow::Result<Self> {
                let unit = $crate::compile::Unit { file: $file, dtype: gpu.dtype, variant };
                let turn = gpu.loading_unit(unit)?;
                Ok(Self {
                    lanes: if variant.is_wide() { 16 / gpu.dtype.bytes() } else { 1 },
                    $($kernel: $crate::kernel::Kernel::load(turn.as_ref(), unit, stringify!($kernel))?,)*
                })
            }
        }
    };
}
pub(crate) use kernels;

//! Calling cudarc's bindings in the libraries that mila has chosen.
//!
//! cudarc's own loader takes the first file with a likely name, whatever its version, and panics on a missing symbol.
//! So only the types of its functions are used: the compiler checks each call against them, and the address comes from
//! our library.

use anyhow::{Context, Result};

/// The type of a function of cudarc.
pub trait Binding: Copy {
    /// The same function with C's calling convention, as the library exports it.
    type Exported: Copy;
}

macro_rules! bindings {
    () => {
        impl<Status> Binding for unsafe fn() -> Status {
            type Exported = unsafe extern "C" fn() -> Status;
        }
    };
    ($first:ident $($rest:ident)*) => {
        impl<Status, $first, $($rest),*> Binding for unsafe fn($first, $($rest),*) -> Status {
            type Exported = unsafe extern "C" fn($first, $($rest),*) -> Status;
        }
        bindings!($($rest)*);
    };
}
bindings!(A B C D E F G H I J K L M N O P Q R S T U V W);

pub fn address_in(library: &libloading::Library, name: &str) -> Result<usize> {
    // SAFETY: the symbol is only read as an address.
    let symbol = unsafe { library.get::<*const ()>(name) };
    Ok(*symbol.ok().with_context(|| format!("the library has no {name}, so it is too old"))? as usize)
}

/// # Safety
///
/// `address` must be that of the function which `binding` stands for.
pub unsafe fn exported<B: Binding>(_binding: B, address: usize) -> B::Exported {
    // SAFETY: a function pointer is an address, and the caller vouches for its type.
    unsafe { std::mem::transmute_copy(&address) }
}

/// Calls a function of the driver, NVRTC, cuBLAS or NCCL, and gives its status. It is an error if the library or the
/// function is missing. With `[handle]` first, the function is that library's rather than the chosen one's.
macro_rules! status {
    ($library:ident::$function:ident($($argument:expr),* $(,)?)) => {{
        static ADDRESS: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
        let address = match ADDRESS.get() {
            Some(&address) => Ok(address),
            None => $crate::libraries::$library()
                .address(stringify!($function))
                .map(|address| *ADDRESS.get_or_init(|| address)),
        };
        $crate::libraries::status!(@at address, $library::$function($($argument),*))
    }};
    ([$handle:expr] $library:ident::$function:ident($($argument:expr),* $(,)?)) => {{
        let address = $crate::libraries::binding::address_in($handle, stringify!($function));
        $crate::libraries::status!(@at address, $library::$function($($argument),*))
    }};
    (@at $address:ident, $library:ident::$function:ident($($argument:expr),*)) => {{
        let binding: unsafe fn($($crate::libraries::status!(@infer $argument)),*) -> _ =
            cudarc::$library::sys::$function;
        match $address {
            Ok(address) => Ok($crate::libraries::binding::exported(binding, address)($($argument),*)),
            Err(error) => anyhow::Result::Err(error),
        }
    }};
    (@infer $argument:expr) => { _ };
}
pub(crate) use status;

/// Like `status!`, and any status but 0, which all the libraries give for success, is an error that names the function.
macro_rules! call {
    ($([$handle:expr])? $library:ident::$function:ident($($argument:expr),* $(,)?)) => {
        $crate::libraries::status!($([$handle])? $library::$function($($argument),*)).and_then(|status| {
            anyhow::ensure!(status as u32 == 0, "{} failed with {status:?}", stringify!($function));
            Ok(())
        })
    };
}
pub(crate) use call;

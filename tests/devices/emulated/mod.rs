//! What only the emulator can show: it counts the driver's calls, and can be an old, small or faulty GPU.

mod hot_path;
mod launches;
mod libraries;
mod process;
mod ranks;

use std::ffi::{CStr, c_char};

/// One of the emulator's counters for this thread, such as `waits` or a kernel's name.
fn count(name: &CStr) -> u64 {
    // SAFETY: the emulator's README gives this signature.
    let count = unsafe {
        cudarc::driver::sys::culib().get::<extern "C" fn(*const c_char) -> u64>(c"cuda_host_count")
    };
    count.unwrap()(name.as_ptr())
}

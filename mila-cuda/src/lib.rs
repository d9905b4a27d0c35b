//! The CUDA back end of mila. So far it only finds the driver and its cards; it runs nothing.

use anyhow::{Context, Result, ensure};
use cudarc::driver::{result, sys};

/// The names of the cards that the driver sees, or what is missing. The driver is loaded at run time.
pub fn cards() -> Result<Vec<String>> {
    // SAFETY: this loads NVIDIA's library, if there is one, whose initialisers are safe to run. Every other
    // call of cudarc would panic without it.
    let present = unsafe { sys::is_culib_present() };
    ensure!(present, "no CUDA driver (libcuda) was found; install NVIDIA's driver");
    result::init().context("the CUDA driver did not start")?;
    let name = |index| result::device::get(index).and_then(result::device::get_name);
    let names = result::device::get_count().and_then(|count| (0..count).map(name).collect());
    names.context("the CUDA driver can't list its cards")
}

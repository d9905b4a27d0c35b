//! Refusing weights that would not fit in memory, before the first of them is read or made.

use anyhow::Result;
use mila_core::Device;
use mila_core::memory::{Need, total};

use super::{Listing, Parameter};

/// Fails unless each device has room for the bytes that its parameters are about to take. `packs` is whether they
/// will be packed, for which the host holds one of them dense as well.
pub(super) fn ensure_fit<'a>(needs: impl Iterator<Item = (&'a Parameter, usize)>, packs: bool) -> Result<()> {
    let needs =
        Vec::from_iter(needs.filter(|need| need.1 > 0).map(|(parameter, bytes)| (parameter.spec(), bytes)));
    let mut checked: Vec<&Device> = Vec::new();
    for device in needs.iter().map(|(spec, _)| &spec.device) {
        if checked.iter().any(|other| other.shares_memory_with(device)) {
            continue;
        }
        checked.push(device);
        let here = needs.iter().filter(|(spec, _)| spec.device.shares_memory_with(device));
        let largest = here.clone().map(|(spec, _)| spec.bytes()).max().unwrap_or(0);
        let dense = if packs && device.backend().is_host() { largest } else { 0 };
        Need::new(total(here.map(|need| need.1).chain([dense]))).expect_on(
            device,
            "holding the weights",
            "use fewer bits, as with `--weights int8` or `--weights int4`, or take a smaller model",
        )?;
    }
    Ok(())
}

/// `ensure_fit`, for the weights that are only in their files.
pub(super) fn ensure_evicted_fit(tree: &Listing<'_>, packs: bool) -> Result<()> {
    ensure_fit(tree.entries.iter().map(|entry| (entry.parameter, entry.parameter.evicted_bytes())), packs)
}

//! A file's tensors as our parameters, once they are known to fit.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use mila_nn::StateDict;

use super::Mapping;

/// The first few `names`, for an error message.
pub(crate) fn listed(names: &[String]) -> String {
    const SHOWN: usize = 12;
    let more =
        if names.len() > SHOWN { format!("; and {} more", names.len() - SHOWN) } else { String::new() };
    names[..names.len().min(SHOWN)].join("; ") + &more
}

/// Renames and rearranges without reading. Or it fails with `misfit`, and then everything that is missing, unexpected
/// or misshapen, under the file's own names.
pub(crate) fn join_all(
    theirs: &StateDict,
    mappings: &[Mapping],
    is_ignored: impl Fn(&str) -> bool,
    misfit: &str,
) -> Result<StateDict> {
    let mut missing = Vec::new();
    let mut misshapen = Vec::new();
    let mut known = HashSet::new();
    for (name, shape) in mappings.iter().flat_map(|mapping| &mapping.parts) {
        known.insert(name.as_str());
        match theirs.source(name).map(|source| (source.shape(), source.dtype())) {
            None => missing.push(name.clone()),
            Some((got, _)) if got != *shape => misshapen.push(format!("{name} is {got}, not {shape}")),
            Some((_, dtype)) if !dtype.is_float() => {
                misshapen.push(format!("{name} is {dtype}, not a float"))
            }
            Some(_) => {}
        }
    }
    let unexpected = theirs.names().filter(|name| !known.contains(name) && !is_ignored(name));
    let lists = [
        ("missing", missing),
        ("unexpected", unexpected.map(String::from).collect()),
        ("misshapen", misshapen),
    ];
    let faults = lists.iter().filter(|list| !list.1.is_empty());
    let report: String = faults.map(|(fault, names)| format!("\n  {fault}: {}", listed(names))).collect();
    ensure!(report.is_empty(), "{misfit}:{report}");

    let mut ours = StateDict::new();
    for mapping in mappings {
        let whole = mapping.join(theirs).with_context(|| format!("can't read `{}`", mapping.parts[0].0))?;
        ours.insert_source(&mapping.ours, whole);
    }
    Ok(ours)
}

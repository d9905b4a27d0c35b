//! The weights of a Hugging Face folder, single or sharded, as a state dict under our names.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use mila_core::{Device, with_element};
use mila_cpu::CpuOptions;
use mila_nn::{Component, Model, ModelConfig, Source, StateDict};
use serde::Deserialize;

use super::names::{Mapping, Naming};
use super::pieces;
use crate::formats::families::shared::family::Family;
use crate::formats::folder::WEIGHTS;
use crate::formats::tensor_file::read_safetensors;
use crate::io::files;

pub(crate) const INDEX: &str = "model.safetensors.index.json";
/// A folder needs one of these. As in transformers, the first wins.
pub(super) const FILES: [&str; 2] = [WEIGHTS, INDEX];

pub(crate) const CONVERT: &str = "convert it in Python with \
    `AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(FOLDER)`, and copy tokenizer.json there";

/// The files that an index lists.
pub(crate) fn shards(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let shards: BTreeSet<_> = files::read_json::<Index>(index)?.weight_map.into_values().collect();
    for shard in &shards {
        ensure!(
            files::is_plain_name(shard),
            "{INDEX} lists `{shard}`, which is not the name of a file beside it"
        );
    }
    Ok(shards)
}

/// All tensors, unread and under their own names.
pub(super) fn read(folder: &Path, device: &Device) -> Result<StateDict> {
    // Parts are joined on the host, so that a GPU gets each weight once.
    let host =
        if device.backend().is_host() { device.clone() } else { CpuOptions::default().threads(1).open()? };
    if folder.join(WEIGHTS).exists() {
        return read_safetensors(folder.join(WEIGHTS), &host);
    }
    if !folder.join(INDEX).exists() {
        let pickled =
            ["pytorch_model.bin", "pytorch_model.bin.index.json"].map(|name| folder.join(name).exists());
        ensure!(
            pickled == [false; 2],
            "its weights are only in pytorch_model.bin, which is Python's pickle; {CONVERT}"
        );
        bail!("it has no {WEIGHTS} and no {INDEX}; fetch or copy the weights too");
    }
    let shards = shards(&folder.join(INDEX))?;
    let absent: Vec<_> = shards.iter().filter(|shard| !folder.join(shard).exists()).cloned().collect();
    ensure!(
        absent.is_empty(),
        "{INDEX} lists shards that are not there: {}; fetch or copy them",
        listed(&absent)
    );
    let mut all = StateDict::new();
    for shard in shards {
        for (name, source) in read_safetensors(folder.join(&shard), &host)?.iter() {
            ensure!(
                all.source(name).is_none(),
                "`{name}` is in {shard} and in another shard; fetch them again"
            );
            all.insert_source(name, source.clone());
        }
    }
    Ok(all)
}

/// The first few `names`, for an error message.
fn listed(names: &[String]) -> String {
    const SHOWN: usize = 12;
    let more =
        if names.len() > SHOWN { format!("; and {} more", names.len() - SHOWN) } else { String::new() };
    names[..names.len().min(SHOWN)].join("; ") + &more
}

fn are_equal(a: &dyn Source, b: &dyn Source) -> Result<bool> {
    let dtype = pieces::common_dtype([a.dtype(), b.dtype()].into_iter());
    let a = a.read()?;
    let b = b.read()?;
    let a = a.to(a.device(), dtype)?;
    let b = b.to(b.device(), dtype)?;
    with_element!(dtype, T => Ok(a.shape() == b.shape() && a.as_slice::<T>()? == b.as_slice::<T>()?))
}

/// Leaves a tied head out of `theirs`, as transformers would. Stored alone, it serves as the token embedding too.
/// Beside an embedding that differs from it, it is not tied after all.
fn resolve_tied_head(theirs: &mut StateDict, naming: Naming, config: &mut ModelConfig) -> Result<()> {
    let Some(head) = theirs.source(naming.head()).filter(|_| config.head.tied).cloned() else {
        return Ok(());
    };
    match theirs.source(&naming.token_embedding()) {
        Some(embedding) => config.head.tied = are_equal(&**embedding, &*head)?,
        None => theirs.insert_source(naming.token_embedding(), head),
    }
    if config.head.tied {
        theirs.remove(naming.head());
    }
    Ok(())
}

/// Fails with everything that is missing, unexpected or misshapen, under the file's own names.
fn expect_to_fit(theirs: &StateDict, naming: Naming, mappings: &[Mapping]) -> Result<()> {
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
    let unexpected = theirs.names().filter(|name| !known.contains(name) && !naming.is_ignored(name));
    let lists = [
        ("missing", missing),
        ("unexpected", unexpected.map(String::from).collect()),
        ("misshapen", misshapen),
    ];
    let faults = lists.iter().filter(|list| !list.1.is_empty());
    let report: String = faults.map(|(fault, names)| format!("\n  {fault}: {}", listed(names))).collect();
    ensure!(report.is_empty(), "the weights do not fit config.json; take both from the same model:{report}");
    Ok(())
}

/// Renames and rearranges without reading. It unties `config`'s head if the checkpoint does.
pub(super) fn translate(
    mut theirs: StateDict,
    family: &'static Family,
    config: &mut ModelConfig,
    device: &Device,
) -> Result<StateDict> {
    let naming = Naming::of(family, theirs.names());
    resolve_tied_head(&mut theirs, naming, config)?;
    let mappings = naming.mappings(&Model::declare(config.clone(), device)?)?;
    expect_to_fit(&theirs, naming, &mappings)?;
    let mut ours = StateDict::new();
    for mapping in mappings {
        let mut parts: Vec<_> =
            mapping.parts.iter().filter_map(|part| theirs.source(&part.0).cloned()).collect();
        let whole = if mapping.transposed {
            pieces::transposed(parts.remove(0))
        } else {
            pieces::joined(mapping.shape, parts)
        };
        ours.insert_source(mapping.ours, whole);
    }
    Ok(ours)
}

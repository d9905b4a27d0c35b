//! The weights of a Hugging Face folder, single or sharded, as a state dict under our names.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use mila_core::Device;
use mila_nn::{Component, Model, ModelConfig, StateDict};
use serde::Deserialize;

use super::names::Naming;
use crate::formats::families::shared::family::Family;
use crate::formats::folder::WEIGHTS;
use crate::formats::mapping::pieces::are_equal;
use crate::formats::mapping::{host_beside, join_all, listed};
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
    let host = host_beside(device)?;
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

/// Leaves a tied head out of `theirs`, as transformers would. Stored alone, it serves as the token embedding too.
/// Beside an embedding that differs from it, it is not tied after all.
fn resolve_tied_head(theirs: &mut StateDict, naming: &Naming, config: &mut ModelConfig) -> Result<()> {
    let Some(head) = theirs.source(&naming.head).filter(|_| config.head.tied).cloned() else {
        return Ok(());
    };
    match theirs.source(&naming.token_embedding()) {
        Some(embedding) => config.head.tied = are_equal(&**embedding, &*head)?,
        None => theirs.insert_source(naming.token_embedding(), head),
    }
    if config.head.tied {
        theirs.remove(&naming.head);
    }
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
    resolve_tied_head(&mut theirs, &naming, config)?;
    let has = |name: &str| theirs.source(name).is_some();
    let mappings = naming.mappings(&Model::declare(config.clone(), device)?, &has)?;
    let misfit = "the weights do not fit config.json; take both from the same model";
    join_all(&theirs, &mappings, |name| naming.is_ignored(name), misfit)
}

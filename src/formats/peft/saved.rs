//! The whole tensors that an adapter holds beside its factors: `modules_to_save`, biases, and embeddings that grew.

use anyhow::{Result, ensure};
use mila_core::DType;
use mila_nn::{ModelConfig, StateDict};

use super::settings::Adapter;
use crate::formats::hf::names::Naming;
use crate::formats::mapping::Mapping;
use crate::formats::mapping::pieces::{LastRead, are_equal};

const HEAD: &str = "head.weight";

/// Moves any saved embedding and head from `theirs` to `ours`, and makes `model` fit them. Returns whether either
/// differs from the base model's.
pub(super) fn take_tables(
    adapter: &Adapter,
    naming: &Naming,
    model: &mut ModelConfig,
    theirs: &mut StateDict,
    ours: &mut StateDict,
) -> Result<bool> {
    let name = if ours.source("embedding.wte").is_some() { "embedding.wte" } else { "embedding.weight" };
    let saved = [naming.token_embedding(), naming.head.clone()];
    let [new_embedding, new_head] = saved.each_ref().map(|name| theirs.remove(name));
    let Some(old_embedding) =
        ours.source(name).cloned().filter(|_| new_embedding.is_some() || new_head.is_some())
    else {
        return Ok(false);
    };
    let old_head = ours.remove(HEAD).unwrap_or(old_embedding.clone());
    // A tensor that is loaded into a tied module changes both. A copy of the module leaves the other as it was.
    let serves_both = |name: &str| model.head.tied && (adapter.keeps_tie || !adapter.is_copy(name));
    let embedding = new_embedding.clone().or(new_head.clone().filter(|_| serves_both(&saved[1])));
    let head = new_head.or(new_embedding.filter(|_| serves_both(&saved[0])));
    let [embedding, head] = [embedding.unwrap_or(old_embedding.clone()), head.unwrap_or(old_head.clone())];
    ensure!(
        embedding.shape() == head.shape() && *head.shape() == [head.shape().rows(), model.width],
        "with the adapter, `{}` is {} and `{}` is {}, in a model of width {}; check `base_model_name_or_path`",
        saved[0],
        embedding.shape(),
        saved[1],
        head.shape(),
        model.width
    );
    let has_changed = !are_equal(&*embedding, &*old_embedding)? || !are_equal(&*head, &*old_head)?;
    model.vocab = head.shape().rows();
    model.head.tied = model.head.tied && are_equal(&*embedding, &*head)?;
    ours.insert_source(name, embedding);
    if !model.head.tied {
        ours.insert_source(HEAD, head);
    }
    Ok(has_changed)
}

/// Moves every other saved tensor from `theirs` into its parameter in `ours`. Returns whether there was any.
pub(super) fn take_others(
    mappings: &[Mapping],
    theirs: &mut StateDict,
    ours: &mut StateDict,
) -> Result<bool> {
    let mut has_any = false;
    for mapping in mappings {
        let is_saved = mapping.parts.iter().any(|part| theirs.source(&part.0).is_some());
        let Some(old) = ours.source(&mapping.ours).filter(|_| is_saved) else { continue };
        let mut parts = StateDict::new();
        for (name, old) in mapping.split(old.clone(), DType::F32, &LastRead::default())? {
            let new = theirs.remove(&name).unwrap_or(old.clone());
            let [got, wanted] = [new.shape(), old.shape()];
            ensure!(
                got == wanted,
                "`{name}` is {got}, but {wanted} in the base model; check `base_model_name_or_path`"
            );
            parts.insert_source(name, new);
        }
        ours.insert_source(&mapping.ours, mapping.join(&parts)?);
        has_any = true;
    }
    Ok(has_any)
}

//! Opening an adapter: its base model, with its factors and with what else it saved.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use mila_core::Device;
use mila_nn::{Component, Model, ModelConfig, StateDict};

use super::factors::take_factors;
use super::saved::{take_others, take_tables};
use super::settings::Adapter;
use super::{PREFIX, base_name};
use crate::formats::families;
use crate::formats::folder::{ADAPTER_WEIGHTS, Contents};
use crate::formats::hf::names::Naming;
use crate::formats::hf::target::{self, TRANSFORMERS};
use crate::formats::mapping::{host_beside, listed};
use crate::formats::tensor_file::read_safetensors;
use crate::io::files;
use crate::tokenizer::Tokenizer;
use crate::tokenizer::files::{GENERATION, SOURCE_CONFIG, TOKENIZER, TOKENIZER_CONFIG, TextFiles};

/// The adapter's tensors, unread, under the names of the base model's modules.
fn tensors(folder: &Path, device: &Device) -> Result<StateDict> {
    let path = folder.join(ADAPTER_WEIGHTS);
    ensure!(
        path.exists() || !folder.join("adapter_model.bin").exists(),
        "its weights are only in adapter_model.bin, which is Python's pickle; load it with PEFT, and call \
         `save_pretrained` again"
    );
    ensure!(path.exists(), "it has no {ADAPTER_WEIGHTS}; fetch or copy the weights too");
    let mut all = StateDict::new();
    // The original of a copied module is the base model's.
    for (name, source) in read_safetensors(path, &host_beside(device)?)?
        .iter()
        .filter(|entry| !entry.0.contains(".original_module."))
    {
        let name = name
            .strip_prefix(PREFIX)
            .unwrap_or(name)
            .replace(".base_layer.", ".")
            .replace(".modules_to_save.", ".");
        all.insert_source(name, source.clone());
    }
    Ok(all)
}

/// The `base` model with the adapter in `folder`.
pub(crate) fn read(folder: &Path, base: Contents, device: &Device) -> Result<Contents> {
    let adapter = Adapter::read(folder)?;
    let Contents { mut model, mut weights, origin, mut training_notes, mut notes, .. } = base;
    ensure!(model.lora.is_none(), "its base model has adapters of its own; merge them, with `mila export`");
    let family = match origin.as_deref().and_then(|name| families::named(name).ok()) {
        Some(family) => family,
        None => target::find(&model, None, &TRANSFORMERS)?.family,
    };

    let mut theirs = tensors(folder, device)?;
    let naming = Naming::of(family, theirs.names());
    let tables_changed = take_tables(&adapter, &naming, &mut model, &mut theirs, &mut weights)?;
    // A tied head has no weight of its own, but may have an adapter.
    let mut untied: ModelConfig = model.clone();
    untied.head.tied = false;
    let untied = Model::declare(untied, device)?;
    let has = |name: &str| {
        let module = name.trim_end_matches(".weight");
        theirs
            .names()
            .any(|own| own.strip_prefix(module).is_some_and(|rest| rest.is_empty() || rest.starts_with('.')))
    };
    let mappings = naming.mappings(&untied, &has)?;
    let lora = take_factors(&adapter, (&untied, &mappings), &mut theirs, &mut weights)?;
    let others_changed = take_others(&mappings, &mut theirs, &mut weights)?;

    let (beside, left): (Vec<_>, Vec<_>) =
        theirs.names().map(String::from).partition(|name| naming.is_ignored(name));
    ensure!(
        left.is_empty(),
        "mila has adapters on the linear layers of {}, and none on embeddings, convolutions or experts, so there is no \
         place for {}; check `base_model_name_or_path`, or merge the adapter with PEFT's `merge_and_unload`",
        family.model_type,
        listed(&left)
    );
    if !beside.is_empty() {
        notes.push(format!(
            "{} of the adapter's tensors are not for the text model, and are left out",
            beside.len()
        ));
    }
    let mut lora = lora.context("it has no LoRA factors for the text model")?;
    let name = base_name(folder)?;
    lora.base =
        Some(if name.exists() { files::absolute(Path::new(""), &name) } else { name }.display().to_string());
    lora.dropout = adapter.dropout;
    lora.base_changed = tables_changed || others_changed;
    lora.imported = true;
    training_notes.push(
        "training goes on with the adapter's own ranks, alphas and targets, whatever `model.lora` says"
            .into(),
    );
    if lora.base_changed {
        training_notes.push(
            "the modules that the adapter saved whole stay as they are, unless `train.unfreeze` names them"
                .into(),
        );
    }
    model.lora = Some(lora);
    Ok(Contents { model, weights, origin, run: None, training_notes, notes })
}

/// The base model's text files, with those that were saved beside the adapter in their place.
pub(crate) fn read_text(folder: &Path, base: TextFiles) -> Result<TextFiles> {
    let file = folder.join(TOKENIZER);
    let tokenizer = file.exists().then(|| Tokenizer::load(file)).transpose()?.or(base.tokenizer.clone());
    let vocab = tokenizer.as_ref().map_or(0, Tokenizer::vocab);
    let mut text = TextFiles::beside_model(folder, tokenizer, vocab)?;
    let has_settings = text.companion(TOKENIZER_CONFIG).is_some();
    let has_template = text.tokenizer_settings().is_ok_and(|settings| settings.contains_key("chat_template"));
    for (name, contents) in &base.companions {
        let is_replaced = text.companion(name).is_some() || (has_template && name.ends_with(".jinja"));
        if !is_replaced || *name == SOURCE_CONFIG {
            text.set_companion(name, contents.clone());
        }
    }
    if !folder.join(GENERATION).exists() {
        text.generation = base.generation;
        text.end_tokens = base.end_tokens;
        // Tuning for chat often names another end token in the tokenizer's settings alone.
        text.add_end_tokens(text.declared_end().filter(|_| has_settings));
    }
    Ok(text)
}

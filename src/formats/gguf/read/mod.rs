//! Reading a GGUF file: its weights under our names, and its tokenizer.

mod blocks;
mod header;
mod settings;
mod stored;
mod vocabulary;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use header::Header;
use mila_core::Device;
use mila_cpu::CpuOptions;
use mila_nn::{Component, Model, StateDict};
use serde_json::Value;
use settings::Recovered;
use stored::Stored;
pub(crate) use vocabulary::ENDS_BY_NAME_KEY;

use super::{LONG_ROPE_DIVISORS, ROPE_DIVISORS, names};
use crate::formats::folder::Contents;
use crate::formats::mapping::{host_beside, join_all};
use crate::formats::stored_tensor::Opened;
use crate::io::files::PinnedFile;
use crate::tokenizer::files::TextFiles;

const AGAIN: &str = "fetch or copy it again";

/// The metadata, the tensors, unread and under their own names, and the model that they describe.
fn open(path: &Path, device: Device) -> Result<(Value, StateDict, Recovered)> {
    let file = PinnedFile::open(path)?;
    let Header { metadata, tensors } = Header::read(file.reader(), file.len())?;
    let file = Arc::new(Opened { file, device });
    let mut all = StateDict::new();
    for entry in tensors {
        all.insert_source(entry.name.clone(), Arc::new(Stored { file: file.clone(), entry }));
    }
    let recovered = settings::recover(&metadata, &all)?;
    Ok((metadata, all, recovered))
}

/// The model in a file. Of the weights, only a few vectors are read.
pub(crate) fn read(path: &Path, device: &Device) -> Result<Contents> {
    let (_, theirs, Recovered { gguf, imported, blocks, .. }) = open(path, host_beside(device)?)?;
    let model = imported.model;
    let has = |name: &str| theirs.source(name).is_some();
    let mappings = names::mappings(gguf, &Model::declare(model.clone(), device)?, &has)?;
    let is_ignored = |name: &str| {
        let block = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')?.0.parse().ok());
        block.is_some_and(|block| (model.layers..blocks).contains(&block))
            || name == ROPE_DIVISORS
            || LONG_ROPE_DIVISORS.iter().any(|row| row.0 == name)
    };
    let misfit = format!(
        "its tensors do not fit its metadata, so it is damaged or is a variant of {} that mila lacks",
        gguf.architecture
    );
    let weights = join_all(&theirs, &mappings, is_ignored, &misfit)?;
    let has_blocks =
        |from: &StateDict, name: &str| from.source(name).is_some_and(|own| own.code_layout().is_some());
    let mut widened = mappings.iter().filter(|mapping| {
        mapping.parts.iter().any(|part| has_blocks(&theirs, &part.0)) && !has_blocks(&weights, &mapping.ours)
    });
    let mut notes = imported.notes;
    notes.extend(widened.next().map(|first| {
        format!(
            "{} of the matrices, such as `{}`, can't stay in blocks beside what mila fuses them with, so they take f32; \
             `--weights int8` makes them small again",
            1 + widened.count(),
            first.parts[0].0
        )
    }));
    Ok(Contents {
        model,
        weights,
        origin: Some(imported.family.model_type.into()),
        run: None,
        training_notes: imported.training_notes,
        notes,
    })
}

/// The file's tokenizer, chat template, end tokens and sampling settings.
pub(crate) fn read_text(path: &Path) -> Result<TextFiles> {
    let (metadata, _, recovered) = open(path, CpuOptions::default().threads(1).open()?)?;
    vocabulary::text_files(&metadata, recovered.config).context("in its tokenizer")
}

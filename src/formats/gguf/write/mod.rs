//! Writing a GGUF file, for llama.cpp and what is built on it.

mod architecture;
mod container;
mod encoding;
mod tensors;
mod tokenizer;
mod vocabulary;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use mila_core::quantize::Format;
use mila_nn::{Component, Depth, Model, ModuleExt};

use self::architecture::{Architecture, LLAMA_CPP};
use self::container::Metadata;
use self::encoding::Encoding;
pub(crate) use self::tensors::block_layout;
use super::SAMPLING;
use super::names::{self, EMBEDDING, HEAD};
use crate::formats::export::{Exported, Exporter};
use crate::formats::generation::Preferred;
use crate::io::files;

/// The version of the quantized blocks' layout.
const QUANTIZATION_VERSION: u32 = 2;

/// All of a file but its tensors' data.
pub(crate) struct Outline {
    metadata: Metadata,
    planned: Vec<tensors::Planned>,
    exported: Exported,
}

impl Exporter<'_> {
    /// Writes a GGUF file. The model has no adapters.
    pub fn write_gguf(&self, path: &Path, weights: Option<Format>) -> Result<Exported> {
        expect_new_file(path)?;
        let Outline { metadata, planned, exported } = self.outline_gguf(weights)?;
        files::write_new_file(path, |out| {
            let entries = Vec::from_iter(planned.iter().map(|tensor| &tensor.entry));
            container::write_header(out, &metadata, &entries)?;
            for tensor in &planned {
                tensor.write(out)?;
            }
            Ok(())
        })?;
        Ok(exported)
    }

    /// Refuses a model that GGUF can't express. It reads no weights.
    pub fn outline_gguf(&self, weights: Option<Format>) -> Result<Outline> {
        let wanted = weights.map(Encoding::of).transpose()?;
        let mut notes = Vec::new();
        let target = self.target(&LLAMA_CPP)?;
        let device = self.device.clone();
        let architecture = Architecture::of(&target)?;
        let model = Model::declare(target.model.clone(), &device)?;
        let mappings = names::mappings(architecture.gguf, &model, &|_| true)?;
        let mut planned = tensors::plan(&self.target_weights(&model)?, &mappings, wanted, &mut notes)?;
        planned.extend(architecture.rope_divisors(&target.config, &device)?);
        if architecture.gguf.needs_head && target.model.head.tied {
            let mut head =
                planned.iter().find(|tensor| tensor.entry.name == EMBEDDING).context("no embedding")?.clone();
            head.entry.name = HEAD.into();
            planned.push(head);
        }

        let mut metadata = Metadata::default();
        metadata.put("general.architecture", architecture.name());
        metadata.put("general.file_type", wanted.unwrap_or(tensors::commonest(&planned)).file_type());
        metadata.put("general.quantization_version", QUANTIZATION_VERSION);
        architecture.describe(&target.config, &mut metadata);
        vocabulary::describe(self, architecture.name(), &mut metadata, &mut notes)
            .context("GGUF can't express the tokenizer")?;
        describe_sampling(self, &mut metadata)?;
        let parameters = self.model.named_parameters(Depth::All);
        if parameters
            .iter()
            .any(|(_, parameter)| parameter.formats().forward_math.and_then(Format::integers).is_some())
        {
            notes.push("llama.cpp does not round as the quantization profile's `forward_math` does".into());
        }
        let weight_bytes = planned.iter().map(|tensor| tensor.entry.bytes()).sum();
        let exported = Exported { model_type: architecture.name(), weight_bytes, notes };
        Ok(Outline { metadata, planned, exported })
    }
}

/// The model's own sampling settings, which llama.cpp takes as its defaults.
fn describe_sampling(model: &Exporter<'_>, metadata: &mut Metadata) -> Result<()> {
    let own = Preferred::of(model.text)?;
    let [top_k, others @ ..] = SAMPLING.map(|(key, _)| format!("general.sampling.{key}"));
    if let Some(count) = own.top_k {
        metadata.put(&top_k, count.min(i32::MAX as usize) as u32);
    }
    for (key, value) in others.iter().zip([own.temperature, own.top_p, own.min_p, own.repetition_penalty]) {
        if let Some(value) = value {
            metadata.put(key, value as f32);
        }
    }
    Ok(())
}

pub(crate) fn expect_new_file(path: &Path) -> Result<()> {
    let shown = path.display();
    ensure!(
        !path.is_dir() && !path.to_string_lossy().ends_with(std::path::is_separator),
        "{shown} is a folder, but GGUF is one file; name one, such as {}",
        path.join("model.gguf").display()
    );
    files::expect_absent(path)
}

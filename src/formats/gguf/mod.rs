//! Writing a GGUF file, for llama.cpp and what is built on it.

mod architecture;
mod container;
mod encoding;
mod reserved;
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
use crate::formats::export::{Exported, Exporter};
use crate::formats::generation::Preferred;
use crate::io::files;

/// The version of the quantized blocks' layout.
const QUANTIZATION_VERSION: u32 = 2;

impl Exporter<'_> {
    /// Writes a GGUF file. The model has no adapters.
    pub fn write_gguf(&self, path: &Path, weights: Option<Format>) -> Result<Exported> {
        let wanted = weights.map(Encoding::of).transpose()?;
        let mut notes = Vec::new();
        expect_new_file(path)?;
        let target = self.target(&LLAMA_CPP)?;
        let device = self.device.clone();
        let architecture = Architecture::of(&target)?;
        let mut ours = self.target_weights(&Model::declare(target.model.clone(), &device)?)?;
        architecture.add_rope_divisors(&mut ours, &device)?;
        let planned = tensors::plan(&ours, &architecture, wanted, &mut notes)?;
        let entries: Vec<_> = planned.iter().flat_map(|parameter| parameter.entries()).collect();

        let mut metadata = Metadata::default();
        metadata.put("general.architecture", architecture.name());
        metadata.put("general.file_type", wanted.unwrap_or(tensors::commonest(&planned)).file_type());
        metadata.put("general.quantization_version", QUANTIZATION_VERSION);
        architecture.describe(&target.config, &mut metadata);
        vocabulary::describe(self, &mut metadata, &mut notes).context("GGUF can't express the tokenizer")?;
        describe_sampling(self, &mut metadata)?;
        let parameters = self.model.named_parameters(Depth::All);
        if parameters
            .iter()
            .any(|(_, parameter)| parameter.formats().forward_math.and_then(Format::integers).is_some())
        {
            notes.push("llama.cpp does not round as the quantization profile's `forward_math` does".into());
        }

        files::write_new_file(path, |out| {
            container::write_header(out, &metadata, &entries)?;
            for parameter in &planned {
                parameter.write(out)?;
            }
            Ok(())
        })?;
        let weight_bytes = entries.iter().map(|entry| entry.bytes()).sum();
        Ok(Exported { model_type: architecture.name(), weight_bytes, notes })
    }
}

/// The model's own sampling settings, which llama.cpp takes as its defaults.
fn describe_sampling(model: &Exporter<'_>, metadata: &mut Metadata) -> Result<()> {
    let own = Preferred::of(model.text)?;
    if let Some(count) = own.top_k {
        metadata.put("general.sampling.top_k", count.min(i32::MAX as usize) as u32);
    }
    let numbers = [
        ("temp", own.temperature),
        ("top_p", own.top_p),
        ("min_p", own.min_p),
        ("penalty_repeat", own.repetition_penalty),
    ];
    for (key, value) in numbers {
        if let Some(value) = value {
            metadata.put(&format!("general.sampling.{key}"), value as f32);
        }
    }
    Ok(())
}

fn expect_new_file(path: &Path) -> Result<()> {
    let shown = path.display();
    ensure!(
        !path.is_dir() && !path.to_string_lossy().ends_with(std::path::is_separator),
        "{shown} is a folder, but GGUF is one file; name one, such as {}",
        path.join("model.gguf").display()
    );
    files::expect_absent(path)
}

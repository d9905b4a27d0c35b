//! Writing a model in the formats of other programs.

use std::path::Path;

use anyhow::{Result, ensure};
use mila_core::quantize::Format;
use mila_nn::{Depth, ModuleExt};

use super::LanguageModel;
use crate::formats::export::{ExportFormat, Exported, Exporter};
use crate::formats::{gguf, locate};

impl LanguageModel {
    /// Writes the model to `out` as `mila export` does: by default as GGUF if that name ends in `.gguf`, and otherwise
    /// for transformers. `weights` rounds the values that the model holds, so open it in the checkpoint's own format.
    pub fn export(
        &self,
        out: impl AsRef<Path>,
        format: Option<ExportFormat>,
        weights: Option<Format>,
    ) -> Result<Exported> {
        let out = out.as_ref();
        locate::expect_not_best(out)?;
        let whole = || match weights {
            // Adapters belong to the weights as they were in training, so they are merged before any rounding.
            weights if self.has_adapters() => self.merged(weights),
            None => Ok(self.clone()),
            weights => self.with_weights(self.model.config().clone(), weights, self.model.state_dict()?),
        };
        match format.unwrap_or(if gguf::has_extension(out) { ExportFormat::Gguf } else { ExportFormat::Hf }) {
            ExportFormat::Hf => whole()?.export_hf(out),
            ExportFormat::Gguf => self.export_gguf(out, weights),
            ExportFormat::Peft => {
                ensure!(weights.is_none(), "adapters are always f32; leave `--weights` out");
                self.export_peft(out)
            }
            ExportFormat::Mila => {
                let whole = whole()?;
                whole.save(out)?;
                let parameters = whole.model.named_parameters(Depth::All);
                let weight_bytes = parameters.iter().map(|(_, parameter)| parameter.stored_bytes()).sum();
                Ok(Exported { model_type: "mila", weight_bytes, notes: Vec::new() })
            }
        }
    }

    /// Writes a folder, which must be new or empty, that `AutoModelForCausalLM` and `AutoTokenizer` load. An
    /// architecture that transformers lacks is refused, with the settings that are in the way. Adapters are merged.
    pub fn export_hf(&self, folder: impl AsRef<Path>) -> Result<Exported> {
        if self.has_adapters() {
            return self.merged(None)?.export_hf(folder);
        }
        self.expect_room_to_export()?;
        self.exporter()?.write_hf(folder.as_ref())
    }

    /// Writes the adapters alone to a folder, which must be new or empty, that `PeftModel.from_pretrained` loads.
    pub fn export_peft(&self, folder: impl AsRef<Path>) -> Result<Exported> {
        let unfrozen = self.run.as_ref().and_then(|run| run["train"]["unfreeze"].as_array());
        self.exporter()?.write_peft(folder.as_ref(), unfrozen.is_some_and(|patterns| !patterns.is_empty()))
    }

    /// Writes a GGUF file, which must be new, with the tokenizer and the chat template. Adapters are merged. A
    /// model or a tokenizer that llama.cpp would not follow is refused, with the reason.
    ///
    /// `weights` of f32, f16, bf16, int8 or int4 gives F32, F16, BF16, Q8_0 or Q4_0. The default keeps their
    /// values. They are rounded from the values that the model holds, so open it in the checkpoint's own format.
    ///
    /// ```
    /// # let (folder, out) = ("tests/fixtures/hf/llama", tempfile::tempdir()?);
    /// # let file = out.path().join("model.gguf");
    /// let model = mila::LanguageModel::open(folder, &mila::default_device()?)?;
    /// let exported = model.export_gguf(file, Some(mila::Format::INT8))?;
    /// assert_eq!(exported.model_type, "llama");
    /// # Ok::<(), mila::Error>(())
    /// ```
    pub fn export_gguf(&self, path: impl AsRef<Path>, weights: Option<Format>) -> Result<Exported> {
        if self.has_adapters() {
            self.expect_tuning_to_survive(weights)?;
            let mut exported = self.merged(None)?.export_gguf(path, weights)?;
            if self.layout_under_adapters().is_some() {
                exported.notes.push(
                    "the adapters were trained over quantized weights, so quantizing this file to as few bits, as with \
                     `llama-quantize`, would undo or spoil the tuning; for a smaller file, use `mila quantize`"
                        .into(),
                );
            }
            return Ok(exported);
        }
        self.expect_room_to_export()?;
        self.exporter()?.write_gguf(path.as_ref(), weights)
    }

    pub(crate) fn exporter(&self) -> Result<Exporter<'_>> {
        Ok(Exporter {
            model: &self.model,
            text: &self.text,
            device: self.device()?,
            trained_on: self.recorded_training().map(|_| self.trained_on()),
        })
    }
}

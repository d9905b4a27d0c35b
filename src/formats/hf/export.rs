//! Writing a folder that transformers loads.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use mila_nn::{Component, Depth, Model, ModuleExt, StateDict};
use serde_json::{Value, json};

use super::config::DTYPES;
use super::counterpart::{self, Counterpart, Reader, TRANSFORMERS, TRANSFORMERS_BUT_QWEN2};
use super::family::Family;
use super::names::Spelling;
use super::pieces::{self, LastRead};
use crate::formats::export::{Exported, Exporter};
use crate::formats::folder::{CONFIG, WEIGHTS};
use crate::formats::trained_on::TrainedOn;
use crate::formats::write_safetensors;
use crate::io::files;
use crate::tokenizer::TokenizerClass;
use crate::tokenizer::files::SOURCE_CONFIG;

/// Settings that our config has no place for, which an imported model gets back.
const CARRIED: [&str; 8] = [
    "bos_token_id",
    "pad_token_id",
    "initializer_range",
    "attn_pdrop",
    "attention_dropout",
    "output_router_logits",
    "router_aux_loss_coef",
    "router_jitter_noise",
];

impl Exported {
    pub(super) fn of(family: Family, weights: &StateDict, notes: Vec<String>) -> Self {
        let bytes = weights.iter().map(|(_, source)| source.shape().elements() * source.dtype().bytes());
        Self { model_type: family.model_type(), weight_bytes: bytes.sum(), notes }
    }
}

impl Exporter<'_> {
    /// Writes a folder that transformers loads. The model has no adapters.
    pub fn write_hf(&self, folder: &Path) -> Result<Exported> {
        let source = self.text.companion_json(SOURCE_CONFIG)?;
        let Counterpart { family, mut config, twin } = self.counterpart_with_our_ids()?;
        let weights = self.their_weights(family, &Model::declare(twin, &self.device)?)?;

        let dtype = pieces::common_dtype(weights.iter().map(|entry| entry.1.dtype()));
        let dtype = DTYPES.iter().find(|pair| pair.1 == dtype).map(|pair| pair.0);
        config["dtype"] = dtype.into();
        config["torch_dtype"] = dtype.into();
        // Left out, these would default to ids that mean something else here.
        config["bos_token_id"] = Value::Null;
        config["eos_token_id"] = match &self.text.end_tokens[..] {
            [] => Value::Null,
            [one] => json!(one),
            several => json!(several),
        };
        for key in CARRIED.into_iter().filter(|key| !source[key].is_null()) {
            config[key] = source[key].clone();
        }
        if let Some(trained_on) = &self.trained_on {
            config[TrainedOn::KEY] = json!(trained_on);
        }
        let text = self.exported_text()?;

        files::write_new_folder(folder, CONFIG, |draft| {
            write_safetensors(draft.join(WEIGHTS), &weights)?;
            text.write(draft)?;
            files::write_json(&draft.join(CONFIG), &config)
        })?;

        let mut notes = Vec::new();
        if !self.model.config().quantization.is_empty() {
            notes.push(
                "transformers has no such quantization profile, so the weights are written as the floats that they \
                 stand for; to keep them small, use `--format mila` or `--format gguf`"
                    .into(),
            );
        }
        Ok(Exported::of(family, &weights, notes))
    }

    /// `AutoTokenizer` in version 5 rebuilds the tokenizer of any `qwen2` by Qwen's rules, whatever its files say.
    fn counterpart_with_our_ids(&self) -> Result<Counterpart> {
        let nearest = self.counterpart(&TRANSFORMERS)?;
        let Some(tokenizer) = self.text.tokenizer.as_ref().filter(|_| nearest.family == Family::Qwen2) else {
            return Ok(nearest);
        };
        if tokenizer.is_of_class(TokenizerClass::Qwen2)? {
            return Ok(nearest);
        }
        self.counterpart(&TRANSFORMERS_BUT_QWEN2).map_err(|_| {
            anyhow!(
                "transformers computes this model only as `qwen2`, to which it gives Qwen's tokenizer rules, and so \
                 other ids than the model's; train it with `model.block.attention.qk_norm`, which makes it `qwen3`, \
                 with one window in all layers and no biases, or with Qwen's tokenizer; or use `--format mila`"
            )
        })
    }

    /// The family in which `reader` computes what this model does, or else the settings that are in the way.
    pub(crate) fn counterpart(&self, reader: &Reader) -> Result<Counterpart> {
        counterpart::find(self.model.config(), self.origin()?, reader)
    }

    /// The family that the model began as, if it came from transformers.
    pub(super) fn origin(&self) -> Result<Option<Family>> {
        Ok(self.text.companion_json(SOURCE_CONFIG)?["model_type"]
            .as_str()
            .and_then(|name| Family::named(name).ok()))
    }

    /// Our tensors, unread, as the parameters of a counterpart's `twin`.
    pub(crate) fn twin_weights(&self, twin: &Model) -> Result<StateDict> {
        let mut ours = self.model.stored_state_dict()?;
        let mut all = StateDict::new();
        let dtype = pieces::common_dtype(ours.iter().map(|entry| entry.1.dtype()));
        let device = self.device.clone();
        for (name, slot) in twin.named_parameters(Depth::All) {
            // Only a bias or a norm's gain can be absent.
            let neutral = if name.ends_with(".bias") { 0.0 } else { 1.0 };
            let shape = slot.spec().shape;
            let source = ours.remove(&name).unwrap_or_else(|| pieces::filled(neutral, shape, dtype, &device));
            let got = source.shape();
            ensure!(got == shape, "`{name}` is {got}, but in an export the model's sizes make it {shape}");
            all.insert_source(name, source);
        }
        let left: Vec<_> = ours.names().collect();
        ensure!(left.is_empty(), "an export has no place for {}", left.join(", "));
        Ok(all)
    }

    /// Our tensors, unread, under the family's names and in its layouts.
    fn their_weights(&self, family: Family, twin: &Model) -> Result<StateDict> {
        let mut ours = self.twin_weights(twin)?;
        let mut theirs = StateDict::new();
        let last = LastRead::default();
        for link in Spelling::standard(family).links(twin)? {
            let whole = ours.remove(&link.ours).with_context(|| format!("`{}` is missing", link.ours))?;
            let whole = if link.transposed { pieces::transposed(whole) } else { whole };
            let mut offset = 0;
            for (name, shape) in link.parts {
                theirs.insert_source(name, pieces::cut(&whole, offset, shape, &last));
                offset += shape.elements();
            }
        }
        Ok(theirs)
    }
}

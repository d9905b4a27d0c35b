//! Writing a folder that transformers loads.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use mila_nn::{Component, Depth, Model, ModuleExt, StateDict};
use serde_json::{Value, json};

use super::config::{DTYPES, import};
use super::names::Naming;
use super::target::{self, Runtime, TRANSFORMERS, TRANSFORMERS_WITH_ANY_TOKENIZER, Target};
use crate::formats::export::{Exported, Exporter};
use crate::formats::families;
use crate::formats::families::shared::family::Family;
use crate::formats::folder::{CONFIG, WEIGHTS};
use crate::formats::mapping::pieces::{self, LastRead};
use crate::formats::tensor_file::write_safetensors;
use crate::formats::trained_on::TrainedOn;
use crate::io::files;
use crate::tokenizer::files::SOURCE_CONFIG;

/// The keys that an export copies from the imported `config.json`, as our config has no place for them. A model may
/// leave as another family than it came as, so every family's keys count.
fn carried_keys() -> impl Iterator<Item = &'static str> {
    let of_families = families::ALL.iter().flat_map(|family| family.carried).copied();
    ["bos_token_id", "pad_token_id", "initializer_range"].into_iter().chain(of_families)
}

impl Exported {
    pub(crate) fn of(family: &Family, weights: &StateDict, notes: Vec<String>) -> Self {
        let bytes = weights.iter().map(|(_, source)| source.shape().elements() * source.dtype().bytes());
        Self { model_type: family.model_type, weight_bytes: bytes.sum(), notes }
    }
}

impl Exporter<'_> {
    /// Writes a folder that transformers loads. The model has no adapters.
    pub fn write_hf(&self, folder: &Path) -> Result<Exported> {
        let source = self.text.companion_json(SOURCE_CONFIG)?;
        let Target { family, mut config, model } = self.target_with_our_token_ids()?;
        let weights = self.their_weights(family, &Model::declare(model, &self.device)?)?;

        // transformers converts every tensor to this.
        let matrices = weights.iter().filter(|(_, source)| source.shape().len() == 2);
        let dtype = pieces::common_dtype(matrices.map(|(_, source)| source.dtype()));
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
        for key in carried_keys().filter(|key| !source[key].is_null()) {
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
        let is_quantized =
            self.model.named_parameters(Depth::All).iter().any(|(_, own)| own.code_layout().is_some());
        if is_quantized || !self.model.config().quantization.is_empty() {
            notes.push(
                "transformers has no such quantization, so the weights are written as the floats that they \
                 stand for; to keep them small, use `--format mila` or `--format gguf`"
                    .into(),
            );
        }
        Ok(Exported::of(family, &weights, notes))
    }

    /// The nearest family, unless transformers would give it a tokenizer with other ids than ours.
    fn target_with_our_token_ids(&self) -> Result<Target> {
        let nearest = self.target(&TRANSFORMERS)?;
        if let Some(class) = nearest.family.imposed_tokenizer
            && let Some(tokenizer) = &self.text.tokenizer
            && !tokenizer.is_of_class(class)?
        {
            return self.target(&TRANSFORMERS_WITH_ANY_TOKENIZER);
        }
        Ok(nearest)
    }

    /// The family in which `runtime` computes what this model does, or else the settings that are in the way.
    pub(crate) fn target(&self, runtime: &Runtime) -> Result<Target> {
        let mut target = target::find(self.model.config(), self.origin()?, runtime)?;
        self.restore_long_context(&mut target)?;
        Ok(target)
    }

    /// Gives the config back the longer context that the model came with, if that changes nothing within ours.
    fn restore_long_context(&self, target: &mut Target) -> Result<()> {
        const CONTEXT: &str = "max_position_embeddings";
        let source = self.text.companion_json(SOURCE_CONFIG)?;
        if source[CONTEXT].as_u64() <= Some(target.model.context as u64) {
            return Ok(());
        }
        let mut config = target.config.clone();
        config[CONTEXT] = source[CONTEXT].clone();
        let key = if source["rope_scaling"].is_null() { "rope_parameters" } else { "rope_scaling" };
        config["rope_scaling"] = source[key].clone();
        if import(&config).is_ok_and(|imported| imported.model == target.model) {
            target.config = config;
        }
        Ok(())
    }

    /// The family that the model began as, if it came from transformers.
    pub(crate) fn origin(&self) -> Result<Option<&'static Family>> {
        let source = self.text.companion_json(SOURCE_CONFIG)?;
        Ok(source["model_type"].as_str().and_then(|name| families::named(name).ok()))
    }

    /// Our tensors, unread, as the parameters of `target`, which is declared from a [`Target`]'s config.
    pub(crate) fn target_weights(&self, target: &Model) -> Result<StateDict> {
        let mut ours = self.model.stored_state_dict()?;
        let mut all = StateDict::new();
        let dtype = pieces::usual_dtype(&ours);
        let device = self.device.clone();
        for (name, parameter) in target.named_parameters(Depth::All) {
            // Only a bias or a norm's gain can be absent.
            let neutral = if name.ends_with(".bias") { 0.0 } else { 1.0 };
            let shape = parameter.spec().shape;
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
    fn their_weights(&self, family: &'static Family, target: &Model) -> Result<StateDict> {
        let mut ours = self.target_weights(target)?;
        let mut theirs = StateDict::new();
        let last = LastRead::default();
        let dtype = pieces::usual_dtype(&ours);
        for mapping in Naming::standard(family).mappings(target, &|_| true)? {
            let whole =
                ours.remove(&mapping.ours).with_context(|| format!("`{}` is missing", mapping.ours))?;
            for (name, part) in mapping.split(pieces::floats(whole), dtype, &last)? {
                theirs.insert_source(name, part);
            }
        }
        Ok(theirs)
    }
}

//! Fine-tuning: what a config makes of another model, what it freezes, and merging adapters.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use mila_core::quantize::Format;
use mila_core::{DType, Device};
use mila_nn::{
    Component, Depth, LoadOptions, LoraConfig, Model, ModelConfig, ModuleExt, QuantizationProfile, Residency,
};

use crate::language_model::{declare_held, read_text_files};
use crate::store::folder::{self, CHAT_TEMPLATE, TextFiles};
use crate::text::ChatTemplate;
use crate::{Config, CpuOptions, Event, LanguageModel, TrainConfig, files, hf, locate};

impl Config {
    /// The model that fine-tuning `init`, whose own config is `model`, trains: with this config's dropout,
    /// quantization profile and adapters, if it has any.
    pub(crate) fn tuned(&self, mut model: ModelConfig, init: &Path) -> Result<ModelConfig> {
        if self.model.dropout != 0.0 || self.model.block.dropout.is_some() {
            model.dropout = self.model.dropout;
            model.block.dropout = self.model.block.dropout;
        }
        if !self.model.quantization.is_empty() {
            model.quantization = self.model.quantization.clone();
        }
        let settings = |lora: &LoraConfig| (lora.rank, lora.alpha, lora.dropout, lora.targets.clone());
        let init = &locate::best_checkpoint(init).ok().flatten().unwrap_or(init.into());
        if let Some(own) = &mut model.lora {
            let unfroze = |run: serde_json::Value| {
                run["train"]["unfreeze"].as_array().is_some_and(|all| !all.is_empty())
            };
            own.base_changed |= folder::read_raw_config(init).is_ok_and(unfroze);
        }
        match (&mut model.lora, &self.model.lora) {
            (Some(own), Some(wanted)) => ensure!(
                settings(own) == settings(wanted),
                "its adapters have other settings than `model.lora`; change that back, or merge them with \
                 `mila export --format mila` and start a new run from the result"
            ),
            (own @ None, Some(wanted)) => {
                let name = if init.exists() { files::absolute(Path::new(""), init) } else { init.into() };
                own.insert(wanted.clone()).base.get_or_insert(name.display().to_string());
            }
            (_, None) => {}
        }
        Ok(model)
    }

    /// Opens `source` to be trained, with its weights left on disk. It is `init`, or a checkpoint of this run.
    pub(crate) fn open_for_training(
        &self,
        source: &Path,
        init: Option<&Path>,
        device: &Device,
        observe: &mut dyn FnMut(Event<'_>),
    ) -> Result<LanguageModel> {
        let folder = LanguageModel::locate_with(source, observe)?;
        LanguageModel::load(folder, Residency::OnDisk, device, |model, _| match init {
            Some(init) => Model::declare(self.tuned(model, init)?, device),
            None => Model::declare(model, device),
        })
    }

    /// The tokenizer and the template with which this config would fine-tune `init`.
    pub(crate) fn text_for_tuning(
        &self,
        init: &Path,
        observe: &mut dyn FnMut(Event<'_>),
    ) -> Result<TextFiles> {
        let text = read_text_files(&LanguageModel::locate_with(init, &mut *observe)?)?;
        if text.undeclared_turn_end().is_none() {
            return Ok(text);
        }
        let model = self.open_for_training(init, Some(init), &CpuOptions::default().open()?, observe)?;
        Ok(model.with_learnable_turn_end(&self.train)?.map_or(text, |(text, _)| text))
    }
}

impl TextFiles {
    /// The token with which the template closes a turn, if the model does not count it among its end tokens.
    fn undeclared_turn_end(&self) -> Option<u32> {
        let token = ChatTemplate::of(self).ok()?.turn_end(self.tokenizer.as_ref()?, &self.end_tokens).token;
        token.filter(|token| !self.end_tokens.contains(token))
    }
}

/// Whether the row of `token` in `head` points where another does, or nowhere. The rows of tokens that were never a
/// target do, as training has pushed them all alike, and so no hidden state can single one out.
fn is_untrained(head: &[f32], width: usize, token: usize) -> bool {
    const LARGEST_COSINE: f32 = 0.95;
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    let Some(own) = head.chunks(width).nth(token) else { return true };
    let norm = dot(own, own).sqrt();
    let is_alike = |other: &[f32]| dot(own, other) > LARGEST_COSINE * norm * dot(other, other).sqrt();
    norm < 1e-6 || head.chunks(width).enumerate().any(|(id, other)| id != token && is_alike(other))
}

impl TrainConfig {
    /// Applies `freeze` and then `unfreeze`. What is frozen needs no master, so it takes its storage format.
    pub(crate) fn freeze(&self, model: &Model) -> Result<()> {
        self.freeze.iter().try_for_each(|pattern| model.freeze(pattern)).context("`train.freeze`")?;
        self.unfreeze.iter().try_for_each(|pattern| model.unfreeze(pattern)).context("`train.unfreeze`")?;
        ensure!(
            model.trainable_count() > 0,
            "`train.freeze` leaves nothing to train; narrow it, or set `train.unfreeze`"
        );
        let mut frozen = model.named_parameters(Depth::All).into_iter().filter(|(_, slot)| slot.is_frozen());
        frozen.try_for_each(|(_, slot)| slot.adopt_float_storage())
    }
}

impl LanguageModel {
    pub(crate) fn has_adapters(&self) -> bool {
        self.model.named_children(Depth::All).iter().any(|(_, child)| child.kind() == "lora")
    }

    /// A base model may have a template whose turns close with a token that it was never taught. With its head frozen
    /// it can't learn that either, and would never stop. This then gives its text files with the model's own end token
    /// in that one's place, and a note.
    pub(crate) fn with_learnable_turn_end(&self, train: &TrainConfig) -> Result<Option<(TextFiles, String)>> {
        let (Some(token), Some(&end), Some(tokenizer)) =
            (self.text.undeclared_turn_end(), self.text.end_tokens.first(), self.tokenizer())
        else {
            return Ok(None);
        };
        train.freeze(&self.model)?;
        let children = self.model.named_children(Depth::Own);
        let head = children.iter().find(|child| child.0 == "head").context("the model has no head")?.1;
        let [old, new] = [token, end].map(|id| tokenizer.decode(&[id]));
        let template = ChatTemplate::parts(&self.text)?.0.unwrap_or_default();
        if head.trainable_count() > 0 || !template.contains(&old) {
            return Ok(None);
        }
        let weight =
            head.named_parameters(Depth::Own).first().context("the head has no weight")?.1.to_tensor()?;
        let width = weight.shape().width();
        if !weight
            .to(weight.device(), DType::F32)?
            .read_with(|rows| Ok(is_untrained(rows, width, token as usize)))?
        {
            return Ok(None);
        }
        let mut text = self.text.clone();
        text.set_companion(CHAT_TEMPLATE, template.replace(&old, &new));
        let note = format!(
            "the model was never taught `{old}`, and its frozen head can't learn it, so its chat template now closes turns with `{new}`"
        );
        Ok(Some((text, note)))
    }

    /// Refuses to round merged adapters to `weights` if that would undo them. Weights that were trained over as
    /// integers lie on the grid of that format, so every change of under half a step would be rounded back.
    pub(crate) fn expect_tuning_to_survive(&self, weights: Option<Format>) -> Result<()> {
        let bits_of =
            |format: Option<Format>| format.and_then(Format::integers).map(|integers| integers.bits());
        let Some(bits) = bits_of(weights).filter(|_| self.has_adapters()) else { return Ok(()) };
        // Beside int4 matrices, the token table is int8.
        let slots = self.model.named_parameters(Depth::All);
        ensure!(
            slots.iter().filter_map(|(_, slot)| bits_of(slot.storage())).min() != Some(bits),
            "the adapters were trained over int{bits} weights, so rounding their sum to int{bits} again would undo the \
             tuning; use `--weights {}`, or use the run itself, which keeps the adapters beside those weights",
            if bits < 8 { "int8" } else { "bf16" }
        );
        Ok(())
    }

    /// The model with each adapter added into its layer's weight, so that it runs as fast as one without.
    ///
    /// The sums are held as `weights` says. By default they are f32, as a format that was fine for the frozen
    /// weights may round the adapters' changes away.
    pub fn merged(&self, weights: Option<Format>) -> Result<Self> {
        self.expect_tuning_to_survive(weights)?;
        let dict = self.model.merged_state_dict()?;
        let mut config = self.model.config().clone();
        if self.has_adapters() {
            config.lora = None;
            config.quantization = QuantizationProfile::default();
            config.head.tied &= dict.source("head.weight").is_none();
        }
        let stored = dict.iter().map(|entry| entry.1.dtype()).filter(|dtype| dtype.is_float());
        let model = declare_held(config, weights, hf::common_dtype(stored), &self.device()?)?;
        model.load_state_dict(&dict, &LoadOptions::strict().residency(Residency::OnDisk))?;
        let mut merged = Self { model, ..self.clone() };
        if let Some(run) = &mut merged.run {
            // They may name adapters.
            (run.train.freeze, run.train.unfreeze) = Default::default();
        }
        Ok(merged)
    }
}

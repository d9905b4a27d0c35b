//! Fine-tuning: applying a run's config to a pretrained model.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use mila_core::{DType, Device};
use mila_nn::{Component, Depth, LoraConfig, Model, ModelConfig, ModuleExt, QuantizationProfile, Residency};

use crate::app::config::Config;
use crate::formats::folder::Wanted;
use crate::formats::{folder, gguf, locate, open};
use crate::io::files;
use crate::io::progress::Progress;
use crate::model::LanguageModel;
use crate::tokenizer::ChatTemplate;
use crate::tokenizer::files::{CHAT_TEMPLATE, SOURCE_CONFIG, TextFiles};
use crate::train::TrainConfig;
use mila_cpu::CpuOptions;

/// `model` without what a config may change when it fine-tunes.
pub(crate) fn architecture(model: &ModelConfig) -> ModelConfig {
    let mut model = model.clone();
    model.lora = None;
    model.quantization = QuantizationProfile::default();
    model.dropout = 0.0;
    model.block.dropout = None;
    model
}

impl Config {
    /// The architecture to fine-tune: `model`, which is that of `init`, with any dropout, quantization profile and
    /// LoRA adapters that this config sets.
    pub(crate) fn tuned(&self, mut model: ModelConfig, init: &Path) -> Result<ModelConfig> {
        if self.model.dropout != 0.0 || self.model.block.dropout.is_some() {
            model.dropout = self.model.dropout;
            model.block.dropout = self.model.block.dropout;
        }
        if !self.model.quantization.is_empty() {
            model.quantization = self.model.quantization.clone();
        }
        let settings = |lora: &LoraConfig| {
            (lora.rank, lora.alpha, lora.dropout, lora.targets.clone(), lora.overrides.clone())
        };
        let init = &locate::best_checkpoint(init).ok().flatten().unwrap_or(init.into());
        if let Some(own) = &mut model.lora {
            let unfroze = |run: serde_json::Value| {
                run["train"]["unfreeze"].as_array().is_some_and(|all| !all.is_empty())
            };
            own.base_changed |= folder::read_raw_config(init).is_ok_and(unfroze);
        }
        match (&mut model.lora, &self.model.lora) {
            (Some(own), Some(wanted)) => ensure!(
                own.imported || settings(own) == settings(wanted),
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

    /// Opens `source` to be trained, with its weights left on disk. `source` is `init`, or a checkpoint of this run.
    pub(crate) fn open_for_training(
        &self,
        source: &Path,
        init: Option<&Path>,
        device: &Device,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<LanguageModel> {
        let folder = locate::locate(source, Wanted::Everything, observe)?.path;
        LanguageModel::load(folder, Residency::OnDisk, device, |model, _| match init {
            Some(init) => Model::declare(self.tuned(model, init)?, device),
            None => Model::declare(model, device),
        })
    }

    /// The tokenizer and the template with which this config would fine-tune `init`.
    pub(crate) fn text_for_tuning(
        &self,
        init: &Path,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<TextFiles> {
        let text = open::read_text(&locate::locate(init, Wanted::Everything, observe)?)?;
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
        let by_name = self.companion_json(SOURCE_CONFIG).ok()?[gguf::ENDS_BY_NAME_KEY].take();
        token.filter(|&token| {
            !self.end_tokens.contains(&token)
                || by_name.as_array().is_some_and(|ids| ids.contains(&token.into()))
        })
    }
}

/// Whether the row of `token` in `head`, which is `[vocab, width]`, is about zero or nearly parallel to another row.
///
/// That is so for tokens that were never a target: training has pushed all their rows the same way, so no hidden
/// state can single one out.
fn is_untrained(head: &[f32], width: usize, token: usize) -> bool {
    const LARGEST_COSINE: f32 = 0.95;
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    let Some(own) = head.chunks(width).nth(token) else { return true };
    let norm = dot(own, own).sqrt();
    let is_alike = |other: &[f32]| dot(own, other) > LARGEST_COSINE * norm * dot(other, other).sqrt();
    norm < 1e-6 || head.chunks(width).enumerate().any(|(id, other)| id != token && is_alike(other))
}

impl LanguageModel {
    /// A base model's chat template may close turns with a token that the model was never trained on. With a frozen
    /// head, SFT can't teach it that token either, and it would never stop. In that case this returns text files whose
    /// template uses the model's own end token instead, and a note for the user.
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
        let weight = weight.to(weight.device(), DType::F32)?;
        if !weight.read_with(|rows| Ok(is_untrained(rows, width, token as usize)))? {
            return Ok(None);
        }
        let mut text = self.text.clone();
        text.set_companion(CHAT_TEMPLATE, template.replace(&old, &new));
        let note = format!(
            "the model was never taught `{old}`, and its frozen head can't learn it, so its chat template now closes turns with `{new}`"
        );
        Ok(Some((text, note)))
    }
}

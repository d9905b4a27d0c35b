//! A model together with its tokenizer, and opening one.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fmt, thread};

use anyhow::{Context, Result, ensure};
use mila_core::quantize::Format;
use mila_core::{DType, Device};
use mila_nn::{
    Component, Depth, Formats, LoadOptions, Model, ModelConfig, ModuleExt, QuantizationProfile, Residency,
};

use serde::{Deserialize, Serialize};

use crate::locate::{Wanted, locate};
use crate::store::folder::{self, Contents, TextFiles};
use crate::{Config, Tokenizer, TooLong, files, hf};

/// A model with what it takes to read and write text.
///
/// It comes from [`train`](crate::train), or is opened from a run folder, a Hugging Face folder or a hub name:
///
/// ```
/// # let (run, folder) = ("tests/fixtures/formats/version-1", tempfile::tempdir()?);
/// use mila::{LanguageModel, OpenOptions, Sampling};
///
/// let device = mila::default_device()?;
/// let mut model = LanguageModel::open(run, &device)?;
/// assert_eq!(model.complete("abc", &Sampling::greedy(2))?, "cc");
///
/// let mut options = OpenOptions::default();
/// options.weights = Some("int8".parse()?);
/// LanguageModel::open_with(run, &options, &device)?.save(folder.path().join("smaller"))?;
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone)]
pub struct LanguageModel {
    pub(crate) model: Model,
    pub(crate) text: TextFiles,
    /// The run that made it, if mila did.
    pub(crate) run: Option<Config>,
    /// How training it here differs from training it where it came from.
    pub(crate) training_notes: Vec<String>,
}

/// The settings of a run that decide its validation loss. Exports carry them, so that evaluating one gives that loss.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TrainedOn {
    pub sequence: usize,
    pub mask_documents: bool,
    pub too_long: TooLong,
    pub field: Option<String>,
    pub columns: BTreeMap<String, Option<String>>,
}

impl TrainedOn {
    /// Its key in transformers' `config.json`.
    pub const KEY: &str = "mila_training";
}

/// How [`LanguageModel::open_with`] holds the weights.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OpenOptions {
    /// The format that they are held in, in place of any quantization profile. By default, the checkpoint's own.
    pub weights: Option<Format>,
    /// The form that they are left in. By default they are packed for inference.
    pub residency: Residency,
}

impl Default for OpenOptions {
    fn default() -> Self {
        Self { weights: None, residency: Residency::Packed }
    }
}

/// Declares a model whose weights will be held as `weights` says, or else as its profile does and in `stored`.
pub(crate) fn declare_held(
    mut config: ModelConfig,
    weights: Option<Format>,
    stored: DType,
    device: &Device,
) -> Result<Model> {
    let dtype = if let Some(Format::Float(dtype)) = weights { dtype } else { stored };
    if let Some(format) = weights {
        config.quantization = QuantizationProfile::new(
            format.integers().map_or(Formats::default(), |_| Formats::weights(format)),
        );
    }
    let model = Model::declare(config, device)?;
    model.to(dtype)?;
    model.named_parameters(Depth::All).iter().try_for_each(|(_, slot)| slot.adopt_float_storage())?;
    Ok(model)
}

/// The tokenizer of a model folder of any format, and what came with it.
pub(crate) fn read_text_files(folder: &Path) -> Result<TextFiles> {
    if hf::is_config(&folder.join(folder::CONFIG)) {
        return hf::read_text(folder);
    }
    folder::read_raw_config(folder).and_then(|_| TextFiles::read(folder))
}

impl fmt::Debug for LanguageModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = f.debug_struct("LanguageModel");
        shown.field("parameters", &self.model.parameter_count()).field("tokenizer", &self.tokenizer());
        shown.finish_non_exhaustive()
    }
}

impl LanguageModel {
    /// Joins a model and its tokenizer. Without one, it takes and gives only ids.
    pub fn new(model: Model, tokenizer: Option<Tokenizer>) -> Self {
        Self { model, text: TextFiles::of(tokenizer), run: None, training_notes: Vec::new() }
    }

    /// Opens a run folder, a checkpoint folder, a Hugging Face folder or a hub name, ready for inference. To see
    /// a download's progress, call [`locate`](Self::locate) first.
    pub fn open(source: impl AsRef<Path>, device: &Device) -> Result<Self> {
        Self::open_with(source, &OpenOptions::default(), device)
    }

    /// Like [`open`](Self::open), with a choice of how the weights are held.
    pub fn open_with(source: impl AsRef<Path>, options: &OpenOptions, device: &Device) -> Result<Self> {
        Self::load(source, options.residency, device, |config, stored| {
            declare_held(config, options.weights, stored, device)
        })
    }

    /// `declare` gets the model's config, and the dtype of its files.
    pub(crate) fn load(
        source: impl AsRef<Path>,
        residency: Residency,
        device: &Device,
        declare: impl FnOnce(ModelConfig, DType) -> Result<Model>,
    ) -> Result<Self> {
        let folder = Self::locate(&source, |_| {})?;
        let open = || -> Result<Self> {
            let is_hf = hf::is_config(&folder.join(folder::CONFIG));
            let Contents { model, weights, run, notes } =
                if is_hf { hf::read } else { folder::read }(&folder, device)?;
            let stored = weights.iter().map(|entry| entry.1.dtype()).filter(|dtype| dtype.is_float());
            let mut options = LoadOptions::strict().residency(residency);
            if model.lora.is_none() {
                // Any adapters are new, and stay unbound.
                options = options.allow_missing("*.lora_a").allow_missing("*.lora_b");
            }
            let model = declare(model, hf::common_dtype(stored))?;
            // A tokenizer takes a third as long to load as a small model's weights, so they load side by side.
            let text = thread::scope(|scope| {
                let text = scope.spawn(|| read_text_files(&folder));
                model.load_state_dict(&weights, &options)?;
                text.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })?;
            Ok(Self { model, text, run, training_notes: notes })
        };
        open().with_context(|| format!("can't open the model {}", source.as_ref().display()))
    }

    /// Opens a model to see its tree and its sizes, and neither reads nor fetches weights. Of a Hugging Face model
    /// it needs only `config.json`, which may be given alone; the slots are then unbound.
    pub fn inspect(source: impl AsRef<Path>, weights: Option<Format>, device: &Device) -> Result<Self> {
        let source = source.as_ref();
        let config = match source.is_file() {
            true => source.into(),
            false => locate(source, Wanted::Config, &mut |_| {})?.join(folder::CONFIG),
        };
        if hf::has_weights(source) || !hf::is_config(&config) {
            return Self::open_with(source, &OpenOptions { weights, residency: Residency::OnDisk }, device);
        }
        let imported = hf::read_config(&config)?;
        Ok(Self::new(declare_held(imported.model, weights, imported.dtype, device)?, None))
    }

    /// Writes a folder that [`open`](Self::open) reads. It must be new or empty.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        ensure!(
            self.model.config().lora.is_some() || !self.has_adapters(),
            "the model's config does not describe its adapters; save what `merged` gives, or use `export_peft`"
        );
        self.expect_room_to_export()?;
        let mut config = self.run.clone().unwrap_or_default();
        config.model = self.model.config().clone();
        TrainedOn {
            sequence: config.train.sequence,
            mask_documents: config.train.mask_documents,
            too_long: config.data.too_long,
            field: config.data.field,
            columns: config.data.columns,
        } = self.trained_on();
        files::write_new_folder(folder, folder::CONFIG, |draft| {
            folder::write_config(draft, &config)?;
            self.text.write(draft)?;
            folder::write_weights(draft, &self.model)
        })
    }

    /// The network.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The network, to build and run by hand.
    pub fn model_mut(&mut self) -> &mut Model {
        &mut self.model
    }

    /// The config in its folder, which is that of the run that made it. A Hugging Face model has none.
    pub fn run_config(&self) -> Option<&Config> {
        self.run.as_ref()
    }

    /// The tokenizer, unless the model was trained on bare ids.
    pub fn tokenizer(&self) -> Option<&Tokenizer> {
        self.text.tokenizer.as_ref()
    }

    /// The ids of a prompt, with any token that the model expects before it.
    pub fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        self.tokenizer()
            .context("the model has no tokenizer; give ids, as with `--prompt-ids`, or put a tokenizer.json in its folder")?
            .encode_prompt(prompt)
    }

    /// The training sequence where it is known, else the context up to 1,024.
    pub(crate) fn default_sequence(&self) -> usize {
        self.trained_on().sequence
    }

    /// As its run had it, or as its export says.
    pub(crate) fn trained_on(&self) -> TrainedOn {
        let exported = || {
            serde_json::from_value(self.companion(folder::SOURCE_CONFIG).ok()?[TrainedOn::KEY].take()).ok()
        };
        let known = match &self.run {
            Some(Config { train, data, .. }) => Some(TrainedOn {
                sequence: train.sequence,
                mask_documents: train.mask_documents,
                too_long: data.too_long,
                field: data.field.clone(),
                columns: data.columns.clone(),
            }),
            None => exported(),
        };
        let mut known = known.unwrap_or_default();
        known.sequence =
            if known.sequence == 0 { 1024 } else { known.sequence }.min(self.model.config().context);
        known
    }

    pub(crate) fn device(&self) -> Result<Device> {
        Ok(self
            .model
            .named_parameters(Depth::All)
            .first()
            .context("the model has no parameters")?
            .1
            .spec()
            .device)
    }
}

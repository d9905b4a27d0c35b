//! Opening a model from a folder of any format, or from the hub.

use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result};
use mila_core::quantize::Format;
use mila_core::{DType, Device};
use mila_nn::{
    Component, Depth, Formats, LoadOptions, Model, ModelConfig, ModuleExt, QuantizationProfile, Residency,
};

use super::LanguageModel;
use crate::formats::folder::{self, Contents, Wanted};
use crate::formats::hf;
use crate::formats::locate::locate;
use crate::io::progress::{Download, Progress};
use crate::tokenizer::files::TextFiles;

/// How [`LanguageModel::open_with`] holds the weights.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OpenOptions {
    /// The format that the weights are held in, in place of any quantization profile. By default, the checkpoint's own.
    pub weights: Option<Format>,
    /// Where and in what layout the weights are kept after loading. By default they are packed for inference.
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
    for (_, parameter) in model.named_parameters(Depth::All) {
        parameter.adopt_float_storage()?;
    }
    Ok(model)
}

/// The tokenizer of a model folder of any format, and what came with it.
pub(crate) fn read_text_files(folder: &Path) -> Result<TextFiles> {
    if hf::is_config(&folder.join(folder::CONFIG)) {
        return hf::read_text(folder);
    }
    // This refuses a folder of a later format.
    folder::read_raw_config(folder)?;
    TextFiles::read(folder)
}

impl LanguageModel {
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

    /// Opens a model that `declare` makes from the stored config and the dtype of the stored weights.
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
                if is_hf { hf::read(&folder, device)? } else { folder::read(&folder, device)? };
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
            Ok(Self { model, text, run, training_notes: notes, draft: None })
        };
        open().with_context(|| format!("can't open the model {}", source.as_ref().display()))
    }

    /// Opens a model to see its tree and its sizes, and neither reads nor fetches weights. Of a Hugging Face model
    /// it needs only `config.json`, which may be given alone; the parameters are then unbound.
    pub fn inspect(source: impl AsRef<Path>, weights: Option<Format>, device: &Device) -> Result<Self> {
        let source = source.as_ref();
        let config = if source.is_file() {
            source.into()
        } else {
            locate(source, Wanted::Config, &mut |_| {})?.join(folder::CONFIG)
        };
        if hf::has_weights(source) || !hf::is_config(&config) {
            return Self::open_with(source, &OpenOptions { weights, residency: Residency::OnDisk }, device);
        }
        let imported = hf::read_config(&config)?;
        Ok(Self::new(declare_held(imported.model, weights, imported.dtype, device)?, None))
    }

    /// The folder that [`open`](Self::open) would read. For a hub name whose latest commit is not in the cache yet,
    /// it downloads the model and tells `observe` how that goes.
    pub fn locate(source: impl AsRef<Path>, mut observe: impl FnMut(Download<'_>)) -> Result<PathBuf> {
        locate(source.as_ref(), Wanted::Everything, &mut |progress| {
            if let Progress::Download(download) = progress {
                observe(download);
            }
        })
    }
}

//! Opening a model from a folder of any format, from a GGUF file, or from the hub.

use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result};
use mila_core::quantize::Format;
use mila_core::{DType, Device};
use mila_nn::{
    Component, Depth, Formats, LoadOptions, Model, ModelConfig, ModuleExt, QuantizationProfile, Residency,
    StateDict,
};

use super::LanguageModel;
use crate::formats::folder::{self, Contents, Wanted};
use crate::formats::locate::locate;
use crate::formats::mapping::pieces;
use crate::formats::{gguf, hf, open, peft};
use crate::io::progress::{Download, Progress};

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

/// If `weights` asks for floats, replaces any blocks in `stored` with those, and says so.
pub(super) fn unblock(stored: &mut StateDict, weights: Option<Format>) -> bool {
    let wants_floats = matches!(weights, Some(Format::Float(_)));
    for (name, source) in stored.clone().iter().filter(|_| wants_floats) {
        stored.insert_source(name, pieces::floats(source.clone()));
    }
    wants_floats
}

/// Like [`declare_held`], for the weights `stored`. Most of them decide the model's dtype, and the others keep their own,
/// as the f32 norms of a 16-bit model do.
fn declare_for(
    config: ModelConfig,
    weights: Option<Format>,
    stored: &mut StateDict,
    device: &Device,
) -> Result<Model> {
    let wants_floats = unblock(stored, weights);
    if stored.iter().any(|(_, source)| source.dtype() == DType::F64) {
        return declare_held(config, weights, DType::F64, device);
    }
    let usual = pieces::usual_dtype(stored);
    let model = declare_held(config, weights, usual, device)?;
    let arithmetic = |dtype| device.backend().arithmetic(dtype);
    for (name, parameter) in model.named_parameters(Depth::All) {
        let Some(source) = stored.source(&name).filter(|source| source.dtype().is_float()) else { continue };
        let [own, held] = [source.dtype(), parameter.spec().dtype];
        let is_adapter = name.ends_with(".lora_a") || name.ends_with(".lora_b");
        let dtype = match wants_floats {
            _ if is_adapter || held == DType::F64 => held,
            true if source.shape().len() == 1 && own.bytes() > usual.bytes() => own,
            true => held,
            // The profile has chosen.
            false if held != usual && source.code_layout().is_none() => held,
            // The first parameter decides what a GPU computes in.
            false if arithmetic(own) == arithmetic(held) => own,
            false => pieces::common_dtype([own, held].into_iter()),
        };
        if dtype != held {
            parameter.set_dtype(dtype)?;
        }
    }
    Ok(model)
}

/// A GPU computes in f16 beside f16 weights. So there this makes them f32, which holds their values, and returns a note.
fn avoid_f16(model: &Model, device: &Device) -> Result<Option<String>> {
    let mut narrow = model.named_parameters(Depth::All);
    narrow.retain(|(_, own)| {
        own.spec().dtype == DType::F16 && device.backend().arithmetic(DType::F16) == DType::F16
    });
    for (_, parameter) in &narrow {
        parameter.set_dtype(DType::F32)?;
    }
    let note = "this family's activations overflow f16, so on a GPU its f16 weights are held as f32; `--weights bf16` takes half the memory";
    Ok((!narrow.is_empty()).then(|| note.into()))
}

impl LanguageModel {
    /// Opens a run folder, a checkpoint folder, a Hugging Face folder, a PEFT adapter, a GGUF file or a hub name, ready
    /// for inference. To see a download's progress, call [`locate`](Self::locate) first.
    pub fn open(source: impl AsRef<Path>, device: &Device) -> Result<Self> {
        Self::open_with(source, &OpenOptions::default(), device)
    }

    /// Like [`open`](Self::open), with a choice of how the weights are held.
    pub fn open_with(source: impl AsRef<Path>, options: &OpenOptions, device: &Device) -> Result<Self> {
        Self::load(source, options.residency, device, |config, stored| {
            declare_for(config, options.weights, stored, device)
        })
    }

    /// Opens a model that `declare` makes from the stored config and the stored weights.
    pub(crate) fn load(
        source: impl AsRef<Path>,
        residency: Residency,
        device: &Device,
        declare: impl FnOnce(ModelConfig, &mut StateDict) -> Result<Model>,
    ) -> Result<Self> {
        let found = locate(source.as_ref(), Wanted::Everything, &mut |_| {})?;
        let open = || -> Result<Self> {
            let Contents { model, mut weights, origin, run, training_notes, mut notes } =
                open::read(&found, device)?;
            let mut options = LoadOptions::strict().residency(residency);
            if model.lora.is_none() {
                // Any adapters are new, and stay unbound.
                options = options.allow_missing("*.lora_a").allow_missing("*.lora_b");
            }
            let model = declare(model, &mut weights)?;
            if open::overflows_f16(origin.as_deref()) {
                notes.extend(avoid_f16(&model, device)?);
            }
            // A tokenizer takes a third as long to load as a small model's weights, so they load side by side.
            let text = thread::scope(|scope| {
                let text = scope.spawn(|| open::read_text(&found));
                model.load_state_dict(&weights, &options)?;
                text.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })?;
            Ok(Self { model, text, run, training_notes, notes, draft: None })
        };
        open().with_context(|| format!("can't open the model {}", source.as_ref().display()))
    }

    /// This model's tokenizer and settings with other weights, which are held as `weights` or else `config` says.
    pub(crate) fn with_weights(
        &self,
        config: ModelConfig,
        weights: Option<Format>,
        mut stored: StateDict,
    ) -> Result<Self> {
        let model = declare_for(config, weights, &mut stored, &self.device()?)?;
        model.load_state_dict(&stored, &LoadOptions::strict().residency(Residency::OnDisk))?;
        Ok(Self { model, ..self.clone() })
    }

    /// Opens a model to see its tree and its sizes, and neither reads nor fetches weights. Of a Hugging Face model
    /// it needs only `config.json`, which may be given alone; the parameters are then unbound.
    pub fn inspect(source: impl AsRef<Path>, weights: Option<Format>, device: &Device) -> Result<Self> {
        let source = source.as_ref();
        let is_config = source.is_file() && !gguf::is_gguf(source);
        let found = if is_config { source.into() } else { locate(source, Wanted::Config, &mut |_| {})?.path };
        let config = if is_config { found.clone() } else { found.join(folder::CONFIG) };
        if hf::has_weights(source) || peft::is_adapter(&found) || !hf::is_config(&config) {
            return Self::open_with(source, &OpenOptions { weights, residency: Residency::OnDisk }, device);
        }
        let imported = hf::read_config(&config)?;
        let model = declare_held(imported.model, weights, imported.dtype, device)?;
        Ok(Self { notes: imported.notes, ..Self::new(model, None) })
    }

    /// The folder or file that [`open`](Self::open) would read. For a hub name whose latest commit is not in the cache yet,
    /// it downloads the model and tells `observe` how that goes.
    pub fn locate(source: impl AsRef<Path>, mut observe: impl FnMut(Download<'_>)) -> Result<PathBuf> {
        locate(source.as_ref(), Wanted::Everything, &mut |progress| {
            if let Progress::Download(download) = progress {
                observe(download);
            }
        })
        .map(|found| found.path)
    }
}

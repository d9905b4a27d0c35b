//! A language model: its weights, its tokenizer and its generation settings.

mod draft;
mod export;
mod fingerprint;
mod memory;
mod merge;
mod open;
mod sequence_limits;
mod teacher;

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mila_core::Device;
use mila_nn::{Depth, Model, ModuleExt};
pub use open::OpenOptions;
pub(crate) use open::declare_held;
pub(crate) use sequence_limits::SequenceLimits;
use serde_json::{Value, json};
pub(crate) use teacher::Teacher;

use crate::formats::folder;
use crate::formats::trained_on::TrainedOn;
use crate::io::files;
use crate::tokenizer::Tokenizer;
use crate::tokenizer::files::{SOURCE_CONFIG, TextFiles};

/// A model with what it takes to read and write text.
///
/// It comes from [`train`](crate::train), or is opened from a run folder, a Hugging Face folder, a PEFT
/// adapter, a GGUF file or a hub name:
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
    /// The config of the run that made it, if mila did. It is only JSON here, which `save` carries along.
    pub(crate) run: Option<Value>,
    /// How training it in mila differs from training it in the program that it came from.
    pub(crate) training_notes: Vec<String>,
    notes: Vec<String>,
    /// The model that guesses its tokens, in speculative decoding.
    pub(crate) draft: Option<Box<LanguageModel>>,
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
        Self {
            model,
            text: TextFiles::of(tokenizer),
            run: None,
            training_notes: Vec::new(),
            notes: Vec::new(),
            draft: None,
        }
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
        config["model"] = json!(self.model.config());
        self.trained_on().write_to(&mut config);
        files::write_new_folder(folder, folder::CONFIG, |draft| {
            folder::write_config(draft, &config)?;
            self.text.write(draft)?;
            folder::write_weights(draft, &self.model)
        })
    }

    /// What was left out when it was opened, such as a vision tower. Each is a sentence for the user.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The network.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The network, to build and run by hand.
    pub fn model_mut(&mut self) -> &mut Model {
        &mut self.model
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

    /// The training sequence length where it is known, else the context up to 1,024.
    pub(crate) fn default_sequence(&self) -> usize {
        self.trained_on().sequence
    }

    /// How its data was cut, as the config of its run or of its export says.
    fn recorded_training(&self) -> Option<TrainedOn> {
        if let Some(run) = &self.run {
            return TrainedOn::of_run(run);
        }
        serde_json::from_value(self.text.companion_json(SOURCE_CONFIG).ok()?[TrainedOn::KEY].take()).ok()
    }

    /// How its data was cut, with defaults for what is not recorded.
    pub(crate) fn trained_on(&self) -> TrainedOn {
        let mut known = self.recorded_training().unwrap_or_default();
        if known.sequence == 0 {
            known.sequence = 1024;
        }
        known.sequence = known.sequence.min(self.model.config().context);
        known
    }

    pub(crate) fn device(&self) -> Result<Device> {
        let parameters = self.model.named_parameters(Depth::All);
        let (_, first) = parameters.first().context("the model has no parameters")?;
        Ok(first.spec().device)
    }
}

//! A model: opening, scoring, quantizing and exporting it, and its arrays.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use mila::cli::bindings;
use mila::ndarray::ArrayD;
use mila::nn::Depth;
use mila::prelude::*;
use mila::{
    AnswerOptions, CpuOptions, DataConfig, DataSource, Event, ExportFormat, Format, LanguageModel,
    OpenOptions, QuantizeOptions, ScoreOptions,
};
use numpy::IntoPyArray;
use parking_lot::Mutex;
use pyo3::prelude::*;
use serde::Deserialize;

use crate::decoding::{self, Chat, EngineSettings, Prompt, Stream};
use crate::work::{Observer, detached, observed, parse};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hardware {
    pub device: Option<String>,
    pub threads: Option<usize>,
}

impl Hardware {
    /// Each is opened once, so that its models share its threads and can be compared with each other.
    pub fn open(self) -> Result<Device> {
        static OPENED: Mutex<BTreeMap<Hardware, Device>> = Mutex::new(BTreeMap::new());
        let mut opened = OPENED.lock();
        if let Some(device) = opened.get(&self) {
            return Ok(device.clone());
        }
        bindings::start_tokenizer_threads(self.threads)?;
        let cpu =
            self.threads.map_or(CpuOptions::default(), |threads| CpuOptions::default().threads(threads));
        let device = mila::open_device(self.device.as_deref(), cpu)?;
        Ok(opened.entry(self).or_insert(device).clone())
    }
}

fn format(weights: Option<&str>) -> Result<Option<Format>> {
    weights.map(str::parse).transpose().context("`weights`")
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Opening {
    source: PathBuf,
    weights: Option<String>,
    draft: Option<PathBuf>,
    cache: Option<String>,
    draft_tokens: Option<usize>,
    device: Option<String>,
    threads: Option<usize>,
}

/// The data of a call, and how it is read.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reading {
    sources: Vec<DataSource>,
    field: Option<String>,
    set: Vec<String>,
}

impl Reading {
    pub fn config(self, model: &LanguageModel, call: &str) -> Result<DataConfig> {
        let mut config = bindings::data_config(model, call, self.field, self.set)?;
        config.train = self.sources;
        Ok(config)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Scoring {
    data: Reading,
    sequence: Option<usize>,
    wrong: Option<PathBuf>,
    generate: bool,
    #[serde(rename = "match")]
    matching: Option<String>,
    max_tokens: Option<usize>,
    stop: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Quantizing {
    data: Reading,
    out: PathBuf,
    weights: Option<String>,
    tokens: Option<usize>,
    distill_epochs: Option<usize>,
    seed: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Exporting {
    out: PathBuf,
    format: Option<ExportFormat>,
    weights: Option<String>,
}

/// A tensor's values on the host. Floats of 16 bits widen to f32, which NumPy has.
enum Array {
    F32(ArrayD<f32>),
    F64(ArrayD<f64>),
    I32(ArrayD<i32>),
}

impl Array {
    fn of(tensor: &Tensor) -> Result<Self> {
        Ok(match tensor.dtype() {
            DType::F64 => Self::F64(tensor.to_array()?),
            DType::I32 => Self::I32(tensor.to_array()?),
            _ => Self::F32(tensor.to_array()?),
        })
    }

    fn into_numpy(self, py: Python<'_>) -> Bound<'_, PyAny> {
        match self {
            Self::F32(array) => array.into_pyarray(py).into_any(),
            Self::F64(array) => array.into_pyarray(py).into_any(),
            Self::I32(array) => array.into_pyarray(py).into_any(),
        }
    }
}

/// Each call works on a clone of the model, which shares its weights. So calls on several threads don't wait for each other.
#[pyclass(frozen, module = "mila._native")]
pub struct Model {
    model: Mutex<LanguageModel>,
    pub engine: EngineSettings,
    /// Whether it holds its weights in another format than the checkpoint's.
    is_converted: bool,
    /// A note, if it is a run whose last weights are not its best.
    better_checkpoint: Option<String>,
}

impl Model {
    pub fn get(&self) -> LanguageModel {
        self.model.lock().clone()
    }

    fn expect_own_weights(&self) -> Result<()> {
        ensure!(
            !self.is_converted,
            "the model was loaded with `weights`, so it would be rounded twice; load it without"
        );
        Ok(())
    }

    fn note_better_checkpoint(&self, observer: &mut Observer<'_>) {
        if let Some(note) = &self.better_checkpoint {
            observer.observe(Event::Note(note));
        }
    }
}

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python<'_>, request: &str, on_event: Py<PyAny>) -> PyResult<Self> {
        observed(py, &on_event, |observer| {
            let request: Opening = parse(request)?;
            let cache = request.cache.as_deref().map(bindings::cache_type).transpose()?;
            let mut options = OpenOptions::default();
            options.weights = format(request.weights.as_deref())?;
            let device = Hardware { device: request.device, threads: request.threads }.open()?;
            let mut open = |source: &PathBuf| -> Result<LanguageModel> {
                let found = LanguageModel::locate_with(source, |event| observer.observe(event))?;
                let model = LanguageModel::open_with(found, &options, &device)?;
                for note in model.notes() {
                    observer.observe(Event::Note(note));
                }
                Ok(model)
            };
            let mut model = open(&request.source)?;
            if let Some(draft) = &request.draft {
                model = model.with_draft(open(draft).context("`draft`")?)?;
            }
            Ok(Self {
                model: Mutex::new(model),
                engine: EngineSettings { cache, draft_tokens: request.draft_tokens },
                is_converted: options.weights.is_some(),
                better_checkpoint: bindings::better_checkpoint(&request.source),
            })
        })
    }

    fn config(&self, py: Python<'_>) -> PyResult<String> {
        detached(py, || Ok(serde_json::to_string(self.get().model().config())?))
    }

    fn encode(&self, py: Python<'_>, prompt: &str) -> PyResult<Vec<u32>> {
        detached(py, || parse::<Prompt>(prompt)?.encode(&self.get()))
    }

    fn decode(&self, py: Python<'_>, ids: &str) -> PyResult<String> {
        detached(py, || {
            Ok(self
                .get()
                .tokenizer()
                .context("the model has no tokenizer")?
                .decode(&parse::<Vec<u32>>(ids).context("`ids`")?))
        })
    }

    fn generate(&self, py: Python<'_>, prompts: &str, sampling: &str) -> PyResult<String> {
        detached(py, || decoding::generate(self, &parse::<Vec<Prompt>>(prompts)?, sampling))
    }

    fn generate_table(
        &self,
        py: Python<'_>,
        data: &str,
        sampling: &str,
        on_event: Py<PyAny>,
    ) -> PyResult<Vec<String>> {
        observed(py, &on_event, |observer| decoding::generate_table(self, parse(data)?, sampling, observer))
    }

    fn stream(&self, py: Python<'_>, prompt: &str, sampling: &str) -> PyResult<Stream> {
        detached(py, || Stream::new(self, &parse(prompt)?, sampling))
    }

    fn chat(&self, py: Python<'_>) -> PyResult<Chat> {
        detached(py, || Chat::new(self))
    }

    fn evaluate(
        &self,
        py: Python<'_>,
        request: &str,
        against: Option<&Self>,
        on_event: Py<PyAny>,
    ) -> PyResult<String> {
        observed(py, &on_event, |observer| {
            let request: Scoring = parse(request)?;
            ensure!(
                request.generate
                    || (request.matching.is_none()
                        && request.max_tokens.is_none()
                        && request.stop.is_empty()),
                "`match`, `max_tokens` and `stop` are for generated answers; add `generate=True`"
            );
            let mut answers = AnswerOptions::default();
            answers.matching = request.matching;
            answers.max_tokens = request.max_tokens;
            answers.stop = request.stop;
            let mut options = ScoreOptions::default();
            options.generate = request.generate.then_some(answers);
            options.sequence = request.sequence;
            options.wrong = request.wrong;
            options.against = against.map(Self::get);
            let mut model = self.get();
            let data = request.data.config(&model, "evaluate")?;
            Ok(serde_json::to_string(&model.score(&data, &options, |event| observer.observe(event))?)?)
        })
    }

    fn quantize(&self, py: Python<'_>, request: &str, on_event: Py<PyAny>) -> PyResult<String> {
        observed(py, &on_event, |observer| {
            let request: Quantizing = parse(request)?;
            self.expect_own_weights()?;
            self.note_better_checkpoint(observer);
            let model = self.get();
            let mut options = QuantizeOptions::default();
            options.data = request.data.config(&model, "quantize")?;
            options.weights = format(request.weights.as_deref())?.unwrap_or(options.weights);
            options.tokens = request.tokens.unwrap_or(options.tokens);
            options.distill_epochs = request.distill_epochs.unwrap_or(options.distill_epochs);
            options.seed = request.seed.unwrap_or(options.seed);
            Ok(serde_json::to_string(
                &model.quantize(&request.out, &options, |event| observer.observe(event))?,
            )?)
        })
    }

    fn export(&self, py: Python<'_>, request: &str, on_event: Py<PyAny>) -> PyResult<String> {
        observed(py, &on_event, |observer| {
            let request: Exporting = parse(request)?;
            let weights = format(request.weights.as_deref())?;
            if weights.is_some() {
                self.expect_own_weights()?;
            }
            let exported = self.get().export(&request.out, request.format, weights)?;
            for note in &exported.notes {
                observer.observe(Event::Note(note));
            }
            self.note_better_checkpoint(observer);
            Ok(serde_json::to_string(&exported)?)
        })
    }

    fn parameter_names(&self) -> Vec<String> {
        self.get().model().named_parameters(Depth::All).into_iter().map(|(name, _)| name).collect()
    }

    fn parameter<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
        let array = detached(py, || Array::of(&self.get().model().get_parameter(name)?.to_tensor()?))?;
        Ok(array.into_numpy(py))
    }

    /// Runs a prompt as a batch of one. Gives the activations that `patterns` match, or with none the logits.
    fn forward<'py>(
        &self,
        py: Python<'py>,
        prompt: &str,
        patterns: Vec<String>,
    ) -> PyResult<Vec<(String, Bound<'py, PyAny>)>> {
        let arrays = detached(py, || {
            let mut language = self.get();
            let ids = parse::<Prompt>(prompt)?.encode(&language)?;
            bindings::check_prompt(&language, &ids)?;
            let ids = Vec::from_iter(ids.iter().map(|&id| id as i32));
            let model = language.model_mut();
            let plan = model.build(Build::evaluation([1, ids.len()]).capture(&patterns))?;
            let mut logits = plan.new_output()?;
            model.forward(&Tensor::from_slice(&ids, [1, ids.len()], logits.device())?, &mut logits)?;
            if patterns.is_empty() {
                return Ok(vec![("logits".to_owned(), Array::of(&logits)?)]);
            }
            plan.captured().map(|name| Ok((name.to_owned(), Array::of(&plan.activation(name)?)?))).collect()
        })?;
        Ok(arrays.into_iter().map(|(name, array)| (name, array.into_numpy(py))).collect())
    }
}

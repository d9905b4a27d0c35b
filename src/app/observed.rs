//! The long calls of a [`LanguageModel`], which tell their caller of their progress as an [`Event`].

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::event::{Event, relay};
use crate::data::{DataConfig, DataSource, Task, Tokens};
use crate::formats::folder::Wanted;
use crate::formats::locate::locate;
use crate::infer::eval::{EvalOptions, Evaluation};
use crate::infer::scores::{ScoreOptions, Scores};
use crate::infer::table::{Answered, TableOptions};
use crate::model::LanguageModel;
use crate::quantize::{QuantizeOptions, Quantized};

impl LanguageModel {
    /// Like [`locate`](Self::locate), and also reports each retry, and a hub that can't be reached.
    pub fn locate_with(source: impl AsRef<Path>, observe: impl FnMut(Event<'_>)) -> Result<PathBuf> {
        locate(source.as_ref(), Wanted::Everything, &mut relay(observe)).map(|found| found.path)
    }

    /// Reads `sources` for [`evaluate`](Self::evaluate), as the model's run read its own. `field` is as in
    /// [`DataConfig`], in place of the run's `field` and `columns`.
    pub fn read_data(
        &self,
        sources: &[DataSource],
        field: Option<&str>,
        observe: impl FnMut(Event<'_>),
    ) -> Result<Tokens> {
        let data = match field {
            Some(field) => DataConfig { field: Some(field.into()), ..DataConfig::default() },
            None => self.data_config(),
        };
        self.read_data_with(&DataConfig { train: sources.into(), ..data }, observe)
    }

    /// Reads all of `data.train`. Of a folder whose files have roles, it reads the test files, or else the validation files.
    pub fn read_data_with(&self, data: &DataConfig, observe: impl FnMut(Event<'_>)) -> Result<Tokens> {
        let observe = &mut relay(observe);
        self.open_data(data, Some(Task::NextToken), observe)?.into_tokens(observe)
    }

    /// Scores the model on `data.train`, as `mila eval` does: text and records by their loss or by generated answers,
    /// records with `choices` as multiple choice, and those with `chosen` and `rejected` as preference pairs.
    ///
    /// ```
    /// # let (run, folder) = ("tests/fixtures/formats/version-1", tempfile::tempdir()?);
    /// use mila::{DataSource, LanguageModel, ScoreOptions};
    ///
    /// let quiz = folder.path().join("quiz.jsonl");
    /// std::fs::write(&quiz, r#"{"prompt": "abc", "choices": ["a", "c"], "answer": 1}"#)?;
    /// let mut model = LanguageModel::open(run, &mila::default_device()?)?;
    /// let mut data = model.data_config();
    /// data.train = vec![DataSource::Path(quiz)];
    /// let scores = model.score(&data, &ScoreOptions::default(), |_| {})?;
    /// assert_eq!(scores.accuracy.unwrap().accuracy, 1.0);
    /// # Ok::<(), mila::Error>(())
    /// ```
    pub fn score(
        &mut self,
        data: &DataConfig,
        options: &ScoreOptions,
        observe: impl FnMut(Event<'_>),
    ) -> Result<Scores> {
        self.score_observed(data, options, &mut relay(observe))
    }

    /// Continues the prompt of each record of `data.train`, with continuous batching, and gives `on_answer` the results in
    /// the records' order. A text file has a prompt on each line. The memory does not grow with the records, and a fault
    /// in any of them is found before the first is answered.
    pub fn generate_table(
        &mut self,
        data: &DataConfig,
        options: &TableOptions,
        mut on_answer: impl FnMut(Answered<'_>) -> Result<()>,
        observe: impl FnMut(Event<'_>),
    ) -> Result<()> {
        self.generate_table_observed(data, options, &mut on_answer, &mut relay(observe))
    }

    /// Writes the model with calibrated weights of a few bits to `out`: a GGUF file if its name ends in `.gguf`, and
    /// otherwise a folder that [`open`](Self::open) reads. Adapters are merged first.
    ///
    /// Open the model in the checkpoint's own format. What can't be written is refused before the work begins.
    ///
    /// ```
    /// # let (folder, out) = ("tests/fixtures/hf/llama", tempfile::tempdir()?);
    /// let model = mila::LanguageModel::open(folder, &mila::default_device()?)?;
    /// let mut options = mila::QuantizeOptions::default(); // int4, on text that the model samples itself
    /// options.tokens = 1024;
    /// let quantized = model.quantize(out.path().join("small"), &options, |_| {})?;
    /// println!("{} bytes, KL {:.3}", quantized.weight_bytes, quantized.kl);
    /// # Ok::<(), mila::Error>(())
    /// ```
    pub fn quantize(
        &self,
        out: impl AsRef<Path>,
        options: &QuantizeOptions,
        observe: impl FnMut(Event<'_>),
    ) -> Result<Quantized> {
        crate::quantize::run(self, out.as_ref(), options, &mut relay(observe))
    }

    /// Like [`evaluate`](Self::evaluate), and reports its progress to `observe`.
    pub fn evaluate_with(
        &mut self,
        tokens: &Tokens,
        options: &EvalOptions,
        observe: impl FnMut(Event<'_>),
    ) -> Result<Evaluation> {
        self.evaluate_observed(tokens, options, None, &mut relay(observe))
    }
}

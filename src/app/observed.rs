//! The long calls of a [`LanguageModel`], which tell their caller of their progress as an [`Event`].

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::event::{Event, relay};
use crate::data::{Corpus, DataConfig, DataSource, Tokens};
use crate::formats::folder::Wanted;
use crate::formats::locate::locate;
use crate::infer::eval::{EvalOptions, Evaluation};
use crate::model::LanguageModel;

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
        Corpus::read_whole(data, &self.text, &mut relay(observe))
    }

    /// Like [`evaluate`](Self::evaluate), and reports its progress to `observe`.
    pub fn evaluate_with(
        &mut self,
        tokens: &Tokens,
        options: &EvalOptions,
        observe: impl FnMut(Event<'_>),
    ) -> Result<Evaluation> {
        self.evaluate_observed(tokens, options, &mut relay(observe))
    }
}

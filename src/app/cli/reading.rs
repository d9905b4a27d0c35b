//! The options that say how a command which takes a model reads its data.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;

use crate::app::config::Config;
use crate::data::{DataConfig, DataSource};
use crate::model::LanguageModel;

#[derive(Args)]
pub(super) struct Reading {
    /// The key of records to read [default: the run's data.field]
    #[arg(long, value_name = "KEY")]
    pub field: Option<String>,
    /// Change how the data is read, as in data.too_long=skip [default: as the run read its own]
    #[arg(long, value_name = "data.KEY=VALUE")]
    pub set: Vec<String>,
}

impl Reading {
    pub fn is_unset(&self) -> bool {
        self.field.is_none() && self.set.is_empty()
    }

    /// Refuses a change that `command` has no use for.
    pub fn check(&self, command: &str) -> Result<()> {
        if let Some(other) = self.set.iter().find(|change| {
            !["field", "columns", "too_long", "encoding"]
                .iter()
                .any(|key| change.trim_start().starts_with(&format!("data.{key}")))
        }) {
            bail!(
                "`--set {other}` does not apply; `{command}` takes data.field, data.columns, data.too_long and data.encoding"
            );
        }
        Ok(())
    }

    /// How to read `paths`: as the run of `model` read its own, but for these options.
    pub fn config(&self, model: &LanguageModel, paths: Vec<PathBuf>) -> Result<DataConfig> {
        let mut data = model.data_config();
        // A new field or new columns replace both of the run's, as either one decides which text has a loss.
        if self.field.is_some()
            || self
                .set
                .iter()
                .any(|change| change.starts_with("data.field=") || change.starts_with("data.columns="))
        {
            data.columns.clear();
            data.field.clone_from(&self.field);
        }
        let data = Config { data, ..Config::default() }.changed(&self.set)?.data;
        Ok(DataConfig { train: paths.into_iter().map(DataSource::Path).collect(), ..data })
    }
}

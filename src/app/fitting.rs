//! Resolving a run's sequence length from its config and its data, and checking that the records fit it.

use anyhow::{Result, ensure};

use crate::app::config::Config;
use crate::data::{Corpus, Fit, Lengths, Settings, Task};

/// The longest sequence that a run's model takes.
#[derive(Clone, Copy)]
pub(crate) struct Context {
    tokens: usize,
    /// Whether the model exists already, so that no config key can change its context.
    is_fixed: bool,
}

impl Context {
    /// `tuned` is the context of the model that is fine-tuned. A new model with no `model.context` has no limit.
    pub fn of(config: &Config, tuned: Option<usize>) -> Self {
        let declared = (config.model.context > 0).then_some(config.model.context);
        Self { tokens: tuned.or(declared).unwrap_or(usize::MAX), is_fixed: tuned.is_some() }
    }
}

impl Config {
    /// How its data is read and split.
    pub(crate) fn data_settings(&self) -> Result<Settings> {
        Ok(Settings::of(&self.data, self.train.seed)?.for_task(self.train.objective.task()))
    }
}

impl Corpus {
    /// The lengths of the records that `data.too_long` keeps.
    pub(crate) fn lengths(&self, config: &Config, context: Context) -> Result<Lengths> {
        Lengths::of_kept(&[&self.train, &self.validation], Fit::new(context.tokens, config.data.too_long))
    }

    /// How records are fitted to the run's sequence, with a `train.sequence` of `"auto"` resolved to a number.
    pub(crate) fn fit(&self, config: &Config, context: Context) -> Result<Fit> {
        let sequence = config.train.sequence_for(self.lengths(config, context)?, context.tokens);
        Ok(Fit {
            is_paired: config.train.objective.task() == Task::Preference,
            ..Fit::new(sequence, config.data.too_long)
        })
    }

    /// Refuses a sequence or records that are too long, or gives a note on the records that are not learnt whole.
    pub(crate) fn check_fit(&self, fit: Fit, context: Context) -> Result<Option<String>> {
        let Context { tokens: context, is_fixed } = context;
        ensure!(
            fit.sequence <= context || !is_fixed,
            "`train.sequence` is {}, but the model that is fine-tuned has a context of {context}; set `train.sequence` \
             to {context} or less, or to \"auto\"",
            fit.sequence
        );
        let remedy = |needed: usize| {
            if needed - 1 <= context {
                format!("set `train.sequence` to {} or to \"auto\"", needed.min(context))
            } else if is_fixed {
                format!("`train.sequence` can't pass the model's context of {context}, so shorten them")
            } else {
                format!("set `train.sequence` and `model.context` to {needed}")
            }
        };
        fit.check(&[&self.train, &self.validation], remedy)
    }
}

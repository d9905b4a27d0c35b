//! The sequence that a config comes to on some data, and whether the records fit it.

use anyhow::{Result, ensure};

use crate::app::config::Config;
use crate::data::{Corpus, Fit, Lengths};

/// The longest sequence that a run's model takes.
#[derive(Clone, Copy)]
pub(crate) struct Context {
    tokens: usize,
    /// Whether the model exists already, so that no key changes it.
    is_fixed: bool,
}

impl Context {
    /// `tuned` is that of the model that is fine-tuned. A new model whose config gives none follows its sequence.
    pub fn of(config: &Config, tuned: Option<usize>) -> Self {
        let declared = (config.model.context > 0).then_some(config.model.context);
        Self { tokens: tuned.or(declared).unwrap_or(usize::MAX), is_fixed: tuned.is_some() }
    }
}

impl Corpus {
    /// Of the records that the model can learn under `data.too_long`.
    pub(crate) fn lengths(&self, config: &Config, context: Context) -> Result<Lengths> {
        Lengths::of_kept(&[&self.train, &self.validation], Fit::new(context.tokens, config.data.too_long))
    }

    /// It has a number for a sequence of `"auto"`.
    pub(crate) fn fit(&self, config: &Config, context: Context) -> Result<Fit> {
        let sequence = config.train.sequence_for(self.lengths(config, context)?, context.tokens);
        Ok(Fit::new(sequence, config.data.too_long))
    }

    /// Refuses a sequence or records that are too long, or gives a note on the records that are not learnt whole.
    pub(crate) fn check_fit(
        &self,
        fit: Fit,
        Context { tokens: context, is_fixed }: Context,
    ) -> Result<Option<String>> {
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

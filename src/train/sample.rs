//! Samples of what a model in training writes.

use anyhow::{Context, Result};

use super::Trained;
use crate::{Completion, Engine, EngineOptions, LanguageModel, ReportConfig, Sampling, Tokenizer};

/// What a run's data says of how to sample its model.
#[derive(Clone, Debug)]
pub(crate) struct Opening {
    /// A prompt from the training data, which the model surely knows.
    pub ids: Vec<u32>,
    /// Whether the model learns records, which end, and not a stream.
    pub on_examples: bool,
}

impl Opening {
    /// `report` for samples that others may read, which quote the data only if it says so. There is none if nothing is
    /// left to continue.
    pub fn for_sharing(&self, report: &ReportConfig, tokenizer: &Tokenizer) -> Option<ReportConfig> {
        if report.quote_data || !report.prompts.is_empty() {
            return Some(report.clone());
        }
        let is_known = |blank: &&str| tokenizer.encode(blank).is_ok_and(|ids| !ids.is_empty());
        // A model of records would answer a blank prompt with a record.
        let blank = ["\n", " "].into_iter().find(is_known).filter(|_| !self.on_examples)?;
        Some(ReportConfig { prompts: vec![blank.into()], ..report.clone() })
    }
}

impl LanguageModel {
    /// Each of the report's prompts, or else the opening, with the ids that the model adds among its likeliest.
    pub(crate) fn sample(
        &mut self,
        report: &ReportConfig,
        opening: &Opening,
        ignore_eos: bool,
    ) -> Result<Vec<(Vec<u32>, Completion)>> {
        let prompts = match &report.prompts[..] {
            [] => vec![opening.ids.clone()],
            given => given
                .iter()
                .map(|prompt| self.encode(prompt))
                .collect::<Result<_>>()
                .context("`report.prompts`")?,
        };
        let sampling = Sampling {
            max_tokens: report.sample_tokens,
            temperature: report.temperature,
            top_k: 40,
            seed: self.run.as_ref().map_or(0, |run| run.train.seed),
            slide: true,
            ignore_eos,
            ..Sampling::default()
        };
        // A stream is continued within the positions that were trained. An answer must keep its prompt in sight.
        let context = (!opening.on_examples).then(|| self.default_sequence());
        let mut engine = Engine::new(
            self,
            &EngineOptions { batch: prompts.len().min(8), context, ..EngineOptions::default() },
        )?;
        let completions = engine.generate(&prompts, &sampling, |_, _| Ok(()))?.completions;
        Ok(prompts.into_iter().zip(completions).collect())
    }
}

impl Trained {
    /// The run's `report.prompts`, or else a prompt from the training data, each with up to `max_tokens` that the model
    /// adds to it at `report.temperature`. The model needs a tokenizer.
    pub fn sample(&mut self, max_tokens: usize) -> Result<String> {
        let report = self.model.run.as_ref().map(|run| run.report.clone()).unwrap_or_default();
        self.sample_as(&ReportConfig { sample_tokens: max_tokens, ..report })
    }

    pub(crate) fn sample_as(&mut self, report: &ReportConfig) -> Result<String> {
        let tokenizer =
            self.model.tokenizer().context("the model has no tokenizer, so it writes no text")?.clone();
        let samples = self.model.sample(report, &self.opening, !self.opening.on_examples)?;
        let texts = samples.into_iter().map(|(prompt, new)| tokenizer.decode(&[prompt, new.ids].concat()));
        Ok(Vec::from_iter(texts).join("\n\n"))
    }
}

//! Samples of what a model in training writes.

use anyhow::{Context, Result};

use super::report::ReportConfig;
use crate::infer::{Completion, Engine, EngineOptions, Sampling};
use crate::model::LanguageModel;
use crate::tokenizer::Tokenizer;

/// What a run's data says of how to sample its model.
#[derive(Clone, Debug)]
pub(crate) struct Opening {
    /// A prompt from the training data, which the model surely knows.
    pub ids: Vec<u32>,
    /// Whether the model learns records, which end, and not a stream.
    pub on_examples: bool,
    /// The run's seed.
    pub seed: u64,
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

    /// Each prompt and its continuation, for the page.
    pub fn page_samples(
        &self,
        model: &mut LanguageModel,
        report: &ReportConfig,
    ) -> Result<Vec<(String, String)>> {
        let Some(tokenizer) = model.tokenizer().cloned() else { return Ok(Vec::new()) };
        let Some(report) = self.for_sharing(report, &tokenizer) else { return Ok(Vec::new()) };
        let mut samples = Vec::new();
        for (index, (ids, completion)) in self.continue_with(model, &report, false)?.into_iter().enumerate() {
            let prompt = report.prompts.get(index).cloned().unwrap_or_else(|| tokenizer.decode(&ids));
            samples.push((prompt, completion.text));
        }
        Ok(samples)
    }

    /// Each of the report's prompts, or else the opening, with the ids that the model adds among its likeliest.
    pub fn continue_with(
        &self,
        model: &mut LanguageModel,
        report: &ReportConfig,
        ignore_eos: bool,
    ) -> Result<Vec<(Vec<u32>, Completion)>> {
        let prompts = match &report.prompts[..] {
            [] => vec![self.ids.clone()],
            given => given
                .iter()
                .map(|prompt| model.encode(prompt))
                .collect::<Result<_>>()
                .context("`report.prompts`")?,
        };
        let sampling = Sampling {
            max_tokens: report.sample_tokens,
            temperature: report.temperature,
            top_k: 40,
            seed: self.seed,
            slide: true,
            ignore_eos,
            ..Sampling::default()
        };
        // A stream is continued within the positions that were trained. An answer must keep its prompt in sight.
        let context = (!self.on_examples).then(|| model.default_sequence());
        let mut engine = Engine::new(
            model,
            &EngineOptions {
                batch: prompts.len().min(8),
                context,
                ..EngineOptions::for_prompts(prompts.len())
            },
        )?;
        let completions = engine.generate(&prompts, &sampling, |_, _| Ok(()))?.completions;
        Ok(prompts.into_iter().zip(completions).collect())
    }
}

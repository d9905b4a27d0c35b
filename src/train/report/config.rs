//! The `report` section of a config.

use anyhow::{Result, ensure};
use mila_nn::limits;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a run's page shows, and how often it is written. It has no effect on what a run learns.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ReportConfig {
    /// The seconds between updates of the page, or 0 for only the first and the last.
    pub every_s: u64,
    /// What samples continue. With none, a run on a stream continues a line break, and a run on records takes no samples.
    pub prompts: Vec<String>,
    /// Whether samples with no `prompts` continue a prompt from the training data, which the page then quotes.
    pub quote_data: bool,
    /// The most new tokens of a sample, or 0 for no samples.
    pub sample_tokens: usize,
    /// The temperature of samples. 0 always takes the most likely token.
    pub temperature: f64,
    /// Whether to write TensorBoard events too.
    pub tensorboard: bool,
}

impl Default for ReportConfig {
    fn default() -> Self {
        Self {
            every_s: 10,
            prompts: Vec::new(),
            quote_data: false,
            sample_tokens: 100,
            temperature: 0.8,
            tensorboard: false,
        }
    }
}

impl ReportConfig {
    pub(crate) fn check(&self) -> Result<()> {
        ensure!(
            self.prompts.iter().all(|prompt| !prompt.is_empty()),
            "`report.prompts` has an empty prompt; leave it out"
        );
        const MOST_TOKENS: usize = 1 << 16;
        ensure!(
            self.sample_tokens <= MOST_TOKENS,
            "`report.sample_tokens` must be at most {MOST_TOKENS}, got {}",
            self.sample_tokens
        );
        limits::non_negative(&[("report.temperature", self.temperature)])
    }
}

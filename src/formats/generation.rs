//! A model's `generation_config.json`.

use anyhow::{Context, Result};
use mila_nn::json;
use serde::Deserialize;

use crate::tokenizer::files::{GENERATION, TextFiles};

/// The sampling settings that a model prefers, from its `generation_config.json`.
#[derive(Deserialize)]
pub(crate) struct Preferred {
    do_sample: Option<bool>,
    pub temperature: Option<f64>,
    pub top_k: Option<usize>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    pub max_new_tokens: Option<usize>,
}

impl Preferred {
    pub fn of(text: &TextFiles) -> Result<Self> {
        let mut settings = text.generation.clone();
        // Some models spell "no limit" as vLLM does.
        settings.retain(|key, value| !(key == "top_k" && *value == -1));
        let mut own: Self =
            json::parse(&settings.into()).with_context(|| format!("in the model's {GENERATION}"))?;
        if own.do_sample == Some(false) {
            own.temperature = Some(0.0);
        }
        Ok(own)
    }
}

//! Finding the family, and the `config.json`, that computes what one of our models does.
//!
//! Each family's best attempt is read back as any checkpoint's config would be, and compared with the model. So
//! what is exported can't differ from it, and what can't be exported is refused by the settings that differ.

use anyhow::{Context, Result, bail, ensure};
use mila_nn::{ModelConfig, json};
use serde_json::{Value, json};

use super::config::import;
use crate::formats::families;
use crate::formats::families::shared::family::Family;
use crate::formats::families::shared::outline::Outline;

/// What a model is exported as.
pub(crate) struct Target {
    pub family: &'static Family,
    /// The `config.json`.
    pub config: Value,
    /// `config` read back: the model's arithmetic, with exactly the tensors that the family stores.
    pub model: ModelConfig,
}

/// A program that a model is exported to.
pub(crate) struct Runtime {
    pub name: &'static str,
    /// Changes a family's config to what the program would compute from it. False if the program would not load it.
    pub restrict: fn(&Family, &mut Value) -> bool,
    /// A part of the message about a setting that is in the way, and what to do about that setting.
    pub advice: &'static [(&'static str, &'static str)],
}

pub(crate) const TRANSFORMERS: Runtime = Runtime {
    name: "transformers",
    restrict: |family, config| (family.transformers_loads)(config),
    advice: &[],
};

/// transformers, less the families whose tokenizer it rebuilds by rules of its own.
pub(super) const TRANSFORMERS_WITH_ANY_TOKENIZER: Runtime = Runtime {
    restrict: |family, config| family.imposed_tokenizer.is_none() && (family.transformers_loads)(config),
    ..TRANSFORMERS
};

/// How far a family is from a model. The fields are compared in order, and the least is the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Distance {
    other_layer_types: usize,
    other_settings: usize,
    is_not_preferred: bool,
    imposes_tokenizer: bool,
    filled_tensors: usize,
}

/// Takes `preferred` if it fits, and otherwise the family with the fewest tensors to fill in.
pub(crate) fn find(model: &ModelConfig, preferred: Option<&Family>, runtime: &Runtime) -> Result<Target> {
    let name = runtime.name;
    ensure!(model.layers > 0, "{name} has no model without blocks, and `model.layers` is 0");
    let outline = Outline::of(model)?;
    let mut attempts = Vec::new();
    for &family in families::ALL {
        let mut config = json!({
            "architectures": [family.class], "model_type": family.model_type,
            "vocab_size": model.vocab, "tie_word_embeddings": model.head.tied,
        });
        json::merge(&mut config, &(family.export)(model, &outline)?);
        if !(runtime.restrict)(family, &mut config) {
            continue;
        }
        let Ok(imported) = import(&config) else { continue };
        let found = outline.compare(&Outline::of(&imported.model)?);
        let distance = Distance {
            other_layer_types: found.differences.iter().filter(|other| other.key.ends_with(".type")).count(),
            other_settings: found.differences.len(),
            is_not_preferred: preferred.is_none_or(|preferred| preferred.model_type != family.model_type),
            imposes_tokenizer: family.imposed_tokenizer.is_some(),
            filled_tensors: found.fills,
        };
        attempts.push((distance, found.differences, Target { family, config, model: imported.model }));
    }
    let (_, differences, nearest) = attempts
        .into_iter()
        .min_by_key(|attempt| attempt.0)
        .with_context(|| format!("{name} has no model of these sizes"))?;
    if !differences.is_empty() {
        let messages: Vec<_> = differences.into_iter().map(|difference| difference.message).collect();
        let advice = runtime.advice.iter().filter(|row| messages.iter().any(|said| said.contains(row.0)));
        bail!(
            "{name} has no architecture like this one; the nearest is {}, but {}{}",
            nearest.family.model_type,
            messages.join("; "),
            advice.map(|row| format!("; {}", row.1)).collect::<String>()
        );
    }
    Ok(nearest)
}

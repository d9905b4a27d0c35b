//! All that mila knows of one of transformers' architectures.

use anyhow::Result;
use mila_nn::ModelConfig;
use serde_json::Value;

use super::gguf::Gguf;
use super::names::TensorNames;
use super::outline::Outline;
use super::settings::Settings;
use crate::tokenizer::TokenizerClass;

/// What mila trains without, for the entry of `ignored_in_training` that nearly every family has.
pub(crate) const ATTENTION_DROPOUT: &str = "dropout on attention's probabilities";

/// A model family. Most state only where they differ from [`llama_like::FAMILY`](super::llama_like::FAMILY).
pub(crate) struct Family {
    /// `model_type` in `config.json`, which also names the family's file and its test fixture.
    pub model_type: &'static str,
    /// The class that `architectures` lists in `config.json`.
    pub class: &'static str,

    /// Other names that `config.json` may use for a key, each with the name that `import` reads.
    pub aliases: &'static [(&'static str, &'static str)],
    /// What transformers takes for a key that is absent. Its old versions leave out whatever equals its default.
    pub defaults: fn() -> Value,
    /// Maps `config.json` to our `model` section, less `head.tied`. A setting that changes the arithmetic is either
    /// honoured or refused by name.
    pub import: fn(&Settings) -> Result<Value>,
    /// Maps one of our models to the family's own keys in `config.json`.
    ///
    /// It gets every model, also those that the family can't express, and then any valid value will do. An export
    /// reads the result back with `import`, compares it with the model, and names the settings that differ.
    pub export: fn(&ModelConfig, &Outline) -> Result<Value>,
    /// Whether transformers accepts an exported `config.json`.
    pub transformers_loads: fn(&Value) -> bool,
    /// Rates that change training in transformers but not in mila, each with what mila trains without. One that is
    /// above 0 gets a note.
    pub ignored_in_training: &'static [(&'static str, &'static str)],
    /// Keys that `export` can't recover from our config, which an export copies from the imported `config.json`.
    pub carried: &'static [&'static str],
    /// Whether the activations of its published models pass 65,504, the largest f16.
    pub overflows_f16: bool,

    pub tensors: TensorNames,

    /// The class that reads `vocab.json` and `merges.txt` if the model's files name none.
    pub tokenizer_class: Option<TokenizerClass>,
    /// The class by whose rules `AutoTokenizer` in transformers 5 rebuilds any tokenizer of the family, whatever its
    /// files say. A model with another tokenizer is exported as another family.
    pub imposed_tokenizer: Option<TokenizerClass>,

    /// `None` if llama.cpp has no architecture for the family.
    pub gguf: Option<Gguf>,
}

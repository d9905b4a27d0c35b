//! The model families that mila imports and exports, one file each, named by transformers' `model_type`.
//!
//! A family is not another model. It is a [`Family`]: a mapping between transformers' config and tensor names and ours,
//! and what llama.cpp makes of it. `hf/` and `gguf/` follow those mappings, and name no family themselves.

pub(super) mod shared;

use anyhow::{Context, Result};
use shared::family::Family;

/// Declares each family's module, and lists its `FAMILY` in `ALL`.
macro_rules! families {
    ($($name:ident,)*) => {
        $(mod $name;)*
        pub(super) const ALL: &[&Family] = &[$(&$name::FAMILY),*];
    };
}

// Of several families that fit a model equally well, an export takes the first. So add a new one at the end.
families! {
    gpt2,
    llama,
    mistral,
    qwen2,
    qwen3,
    mixtral,
    granitemoe,
    smollm3,
    granite,
    qwen3_moe,
    olmo2,
    phi3,
    gpt_neox,
    gemma3_text,
    lfm2,
    qwen3_5_text,
}

pub(super) fn named(model_type: &str) -> Result<&'static Family> {
    ALL.iter().copied().find(|family| family.model_type == model_type).with_context(|| {
        let known: Vec<_> = ALL.iter().map(|family| family.model_type).collect();
        format!("`model_type` is `{model_type}`; mila reads {}", known.join(", "))
    })
}

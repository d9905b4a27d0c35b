//! Which of GGUF's tensors make up each of our parameters.

use anyhow::{Context, Result};
use mila_core::ops::DeltaRuleSpec;
use mila_nn::Model;

use crate::formats::families::shared::gguf::{Gguf, RopePairs};
use crate::formats::mapping::{Mapping, Place, Swap, Values, places};

pub(super) const EMBEDDING: &str = "token_embd.weight";
pub(super) const HEAD: &str = "output.weight";

/// A mapping for each parameter of `model`, to a file that `has` some tensors.
pub(super) fn mappings(gguf: &Gguf, model: &Model, has: &dyn Fn(&str) -> bool) -> Result<Vec<Mapping>> {
    let mapping = |place: &Place| {
        let owner = place.layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default();
        let mut mapping = (place.mapping(gguf.tensors, &owner, has))
            .with_context(|| format!("GGUF has no place for `{}`", place.name))?;
        if let ("attention.conv", &[kernel, channels]) = (place.module(), &*place.shape) {
            mapping.transpose([channels, kernel].into());
        }
        if let Some(attention) = &place.attention
            && gguf.rope_pairs == RopePairs::Neighbours
            && place.module() == "attention.qkv"
        {
            let range = 0..attention.query_width() + attention.key_width();
            mapping.rows.push(Swap { range, axes: [2, attention.head_size / 2], inner: 1 });
        }
        if let Some(rule) = &place.delta_rule {
            arrange_delta_net(place.module(), rule, &mut mapping);
        }
        Ok(mapping)
    };
    places(model)?.iter().map(mapping).collect()
}

/// Here the value heads that share a key head are neighbours. In llama.cpp, value head `i` has key head
/// `i % key_heads`.
fn arrange_delta_net(module: &str, rule: &DeltaRuleSpec, mapping: &mut Mapping) {
    let DeltaRuleSpec { key_heads, value_heads, value_size, .. } = *rule;
    let heads_from = |start: usize, inner: usize| Swap {
        range: start..start + value_heads * inner,
        axes: [key_heads, value_heads / key_heads],
        inner,
    };
    let gates = rule.qkv_width();
    let values = heads_from(gates - rule.value_width(), value_size);
    let rates = gates + rule.value_width();
    match module {
        "attention.in_proj" => {
            mapping.rows = vec![
                values,
                heads_from(gates, value_size),
                heads_from(rates, 1),
                heads_from(rates + value_heads, 1),
            ];
        }
        "attention.conv" => mapping.rows.push(values),
        "attention.dt_bias" => mapping.rows.push(heads_from(0, 1)),
        "attention.a_log" => {
            mapping.rows.push(heads_from(0, 1));
            mapping.values = Values::NegativeExp;
        }
        "attention.out_proj" => mapping.columns.push(heads_from(0, value_size)),
        _ => {}
    }
}

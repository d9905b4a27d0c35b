//! PEFT's pairs of low-rank factors as our adapters.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use mila_core::Shape;
use mila_nn::{LoraConfig, LoraOverride, Model, StateDict, linear_slices};

use super::settings::Adapter;
use crate::formats::mapping::{Mapping, Swap, pieces};

/// The endings of the names of a module's two factors, each with ours.
const FACTORS: [(&str, &str); 2] = [(".lora_A.weight", "lora_a"), (".lora_B.weight", "lora_b")];

/// One of our adapters: the whole name of its target, its rank and its alpha.
type Target = (String, (usize, f64));

/// Moves the factors from `theirs` to `ours`, and returns the settings that give `model` their adapters. `mappings`
/// has the head too.
pub(super) fn take_factors(
    adapter: &Adapter,
    (model, mappings): (&Model, &[Mapping]),
    theirs: &mut StateDict,
    ours: &mut StateDict,
) -> Result<Option<LoraConfig>> {
    let slices: HashMap<_, _> = linear_slices(model).into_iter().collect();
    let mut targets = Vec::new();
    for mapping in mappings {
        let layer = mapping.ours.strip_suffix(".weight").unwrap_or_default();
        let Some(slices) = slices.get(layer) else { continue };
        for (name, outputs) in mapping.outputs() {
            let module = name.trim_end_matches(".weight");
            let factors = FACTORS.map(|(end, _)| theirs.remove(&format!("{module}{end}")));
            let (a, b) = match factors {
                [None, None] => continue,
                [a, b] => a.zip(b).with_context(|| format!("`{module}` has only one of its two factors"))?,
            };
            let (rank, alpha) = adapter.rank_and_alpha(module);
            let wanted = [Shape::from([rank, mapping.shape.width()]), [outputs.len(), rank].into()];
            ensure!(
                [a.shape(), b.shape()] == wanted,
                "the factors of `{module}` are {} and {}, but with this base model and a rank of {rank} they must be \
                 {} and {}; check `base_model_name_or_path` and `r`",
                a.shape(),
                b.shape(),
                wanted[0],
                wanted[1]
            );
            let slice = slices.iter().find(|slice| slice.1 == outputs);
            let target = format!(
                "{layer}.{}",
                slice.with_context(|| format!("mila has no adapter for `{module}`"))?.0
            );
            let b = pieces::reordered(b, &Swap::undo(&mapping.rows), &[]);
            for ((_, leaf), factor) in FACTORS.into_iter().zip([a, b]) {
                ours.insert_source(format!("{target}.{leaf}"), factor);
            }
            targets.push((target, (rank, alpha)));
        }
    }
    let possible = slices
        .iter()
        .flat_map(|(layer, slices)| slices.iter().map(move |slice| format!("{layer}.{}", slice.0)));
    Ok(config_for(&targets, &Vec::from_iter(possible)))
}

/// `name` without the block that it is in.
fn within_block(name: &str) -> &str {
    name.strip_prefix("blocks.").and_then(|rest| rest.split_once('.')).map_or(name, |(_, within)| within)
}

/// Patterns for just `names` among the `possible` targets. One stands for a target that every block has.
fn patterns(names: &[&str], possible: &[String]) -> Vec<String> {
    let mut patterns = Vec::new();
    for name in names {
        let short = within_block(name);
        let is_everywhere = possible
            .iter()
            .filter(|other| within_block(other) == short)
            .all(|other| names.contains(&&**other));
        let pattern = String::from(if is_everywhere { short } else { name });
        if !patterns.contains(&pattern) {
            patterns.push(pattern);
        }
    }
    patterns
}

fn config_for(targets: &[Target], possible: &[String]) -> Option<LoraConfig> {
    let named = |size: Option<(usize, f64)>| {
        let own = targets.iter().filter(|target| size.is_none_or(|size| size == target.1));
        patterns(&Vec::from_iter(own.map(|target| &*target.0)), possible)
    };
    let first = targets.first()?.1;
    let mut config = LoraConfig::new(first.0);
    config.alpha = first.1;
    config.targets = named(None);
    let mut seen = vec![first];
    for &(_, size) in targets {
        if !seen.contains(&size) {
            seen.push(size);
            config.overrides.push(LoraOverride::new(named(Some(size)), size.0, size.1));
        }
    }
    Some(config)
}

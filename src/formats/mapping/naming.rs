//! From a family's tables of names to the parts of each parameter.

use std::collections::HashMap;

use anyhow::Result;
use mila_core::Shape;
use mila_core::ops::{AttentionSpec, DeltaRuleSpec};
use mila_nn::{AttentionConfig, Depth, GatedDeltaNetConfig, LayerConfig, Model, ModuleExt, linear_slices};

use super::{Mapping, Swap, Values};
use crate::formats::families::shared::names::{EXPERT, NameTable};

/// A parameter, and what a format needs to know of the layer that it is in.
pub(crate) struct Place {
    pub name: String,
    pub shape: Shape,
    /// The number of its block, if it is in one.
    pub layer: Option<usize>,
    /// Its name within that block, or else its whole name.
    pub within: String,
    pub attention: Option<AttentionSpec>,
    pub delta_rule: Option<DeltaRuleSpec>,
    /// The outputs of each projection that its layer fuses.
    slices: Vec<usize>,
}

/// Every parameter of `model`, which has no adapters.
pub(crate) fn places(model: &Model) -> Result<Vec<Place>> {
    let width = model.config().width;
    let blocks = model.config().blocks()?;
    let slices: HashMap<_, _> = linear_slices(model).into_iter().collect();
    let mut places = Vec::new();
    for (name, parameter) in model.named_parameters(Depth::All) {
        let in_block = name.strip_prefix("blocks.").and_then(|rest| rest.split_once('.'));
        let layer = in_block.and_then(|(layer, _)| layer.parse::<usize>().ok());
        let mixer = |kind: &str| -> Option<&LayerConfig> {
            blocks.get(layer?)?.attention.as_ref().filter(|mixer| mixer.kind() == kind)
        };
        let attention = |mixer: &LayerConfig| mixer.settings::<AttentionConfig>()?.with_width(width).spec();
        let delta_rule =
            |mixer: &LayerConfig| mixer.settings::<GatedDeltaNetConfig>()?.with_width(width).spec();
        let own = name.rsplit_once('.').and_then(|(layer, _)| slices.get(layer));
        places.push(Place {
            shape: parameter.spec().shape,
            layer,
            within: in_block.map_or(&*name, |(_, within)| within).into(),
            attention: mixer("attention").map(attention).transpose()?,
            delta_rule: mixer("gated_delta_net").map(delta_rule).transpose()?,
            slices: own.into_iter().flatten().skip(1).map(|(_, outputs)| outputs.len()).collect(),
            name,
        });
    }
    Ok(places)
}

impl Place {
    /// Its name within its block, less any `.weight` or `.bias`.
    pub fn module(&self) -> &str {
        let within = &*self.within;
        within.strip_suffix(".weight").or(within.strip_suffix(".bias")).unwrap_or(within)
    }

    /// Its mapping by the first of `tables` that names it, with `owner` before each name. Of several rows there, the
    /// first applies whose tensors the file `has`, or else the first of all.
    pub fn mapping(&self, tables: &[NameTable], owner: &str, has: &dyn Fn(&str) -> bool) -> Option<Mapping> {
        let leaf = |ours: &str| {
            self.within.strip_prefix(ours).filter(|_| ours == self.within || ours == self.module())
        };
        let table = tables.iter().find(|table| table.iter().any(|row| leaf(row.0).is_some()))?;
        let mut rows = table.iter().filter_map(|(ours, theirs)| {
            let leaf = leaf(ours)?;
            self.made_of(theirs.iter().map(|name| format!("{owner}{name}{leaf}")).collect())
        });
        let is_there = |mapping: &Mapping| mapping.parts.iter().all(|part| has(&part.0));
        rows.clone().find(is_there).or_else(|| rows.next())
    }

    /// Its mapping to tensors of these `names`, as a row of a [`NameTable`] lists them.
    pub fn made_of(&self, names: Vec<String>) -> Option<Mapping> {
        let shape = self.shape;
        let mut rows = Vec::new();
        let mut parts: Vec<(String, Shape)> = Vec::new();
        match *shape {
            [experts, height, inputs] if names[0].contains(EXPERT) => {
                for expert in 0..experts {
                    let own = names.iter().map(|name| name.replace(EXPERT, &expert.to_string()));
                    parts.extend(own.map(|name| (name, Shape::from([height / names.len(), inputs]))));
                }
            }
            _ if names.len() == 1 => parts.extend(names.into_iter().map(|name| (name, shape))),
            [experts, height, inputs] => {
                let inner = height / names.len();
                rows.push(Swap { range: 0..shape.rows(), axes: [experts, names.len()], inner });
                parts.extend(names.into_iter().map(|name| (name, Shape::from([experts, inner, inputs]))));
            }
            _ if names.len() == self.slices.len() => {
                let slices = Vec::from_iter(names.into_iter().zip(&self.slices));
                for same in slices.chunk_by(|a, b| a.0 == b.0) {
                    parts.push((
                        same[0].0.clone(),
                        shape.with_size(0, same.iter().map(|slice| slice.1).sum()),
                    ));
                }
            }
            _ => return None,
        }
        let ours = self.name.clone();
        Some(Mapping {
            ours,
            shape,
            values: Values::Same,
            transposed: false,
            rows,
            columns: Vec::new(),
            parts,
        })
    }
}

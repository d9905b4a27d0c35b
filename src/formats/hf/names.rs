//! Which of transformers' tensors make up each of our parameters.

use anyhow::{Context, Result};
use mila_nn::Model;

use crate::formats::families::shared::family::Family;
use crate::formats::families::shared::names::Storage;
use crate::formats::mapping::{Mapping, Place, Swap, Values, places};

/// Where a checkpoint with a vision tower has its text model. The first is where transformers 5 has it in memory.
pub(crate) const WRAPPED: [&str; 3] = ["model.language_model.", "language_model.model.", "model.text_model."];

/// The variant of its family's names that one checkpoint uses.
#[derive(Clone)]
pub(crate) struct Naming {
    family: &'static Family,
    /// The family's prefix, a wrapper's, or none for a model that was saved without its head.
    pub prefix: &'static str,
    pub head: String,
}

impl Naming {
    /// The variant that every version of transformers reads.
    pub fn standard(family: &'static Family) -> Self {
        Self { family, prefix: family.tensors.prefix, head: family.tensors.heads[0].into() }
    }

    /// The variant of a checkpoint that has these `names`.
    pub fn of<'a>(family: &'static Family, names: impl Iterator<Item = &'a str>) -> Self {
        let names = Vec::from_iter(names);
        let is_used = |start: &&str| names.iter().any(|name| name.starts_with(start));
        let prefix = WRAPPED.into_iter().chain([family.tensors.prefix]).find(is_used).unwrap_or("");
        let heads = family.tensors.heads.iter();
        let mut heads = heads.flat_map(|head| ["", "language_model."].map(|owner| format!("{owner}{head}")));
        let head = heads.find(|head| is_used(&head.trim_end_matches("weight")));
        Self { family, prefix, head: head.unwrap_or(family.tensors.heads[0].into()) }
    }

    /// Whether `name` is no weight of the text model.
    pub fn is_ignored(&self, name: &str) -> bool {
        let is_beside = WRAPPED.contains(&self.prefix) && !name.starts_with(self.prefix) && name != self.head;
        is_beside
            || self.family.tensors.ignored.iter().any(|part| name.ends_with(part) || name.starts_with(part))
    }

    pub fn token_embedding(&self) -> String {
        format!("{}{}", self.prefix, self.family.tensors.embedding)
    }

    /// A mapping for each parameter of `model`, which is of this family, to a file that `has` some tensors. It reads
    /// no weights.
    pub fn mappings(&self, model: &Model, has: &dyn Fn(&str) -> bool) -> Result<Vec<Mapping>> {
        let mapping = |place: &Place| {
            self.mapping(place, has)
                .with_context(|| format!("{} has nothing like `{}`", self.family.model_type, place.name))
        };
        places(model)?.iter().map(mapping).collect()
    }

    fn mapping(&self, place: &Place, has: &dyn Fn(&str) -> bool) -> Option<Mapping> {
        let names = &self.family.tensors;
        let prefix = self.prefix;
        let owner = place.layer.map_or(prefix.into(), |layer| format!("{prefix}{}.{layer}.", names.blocks));
        let mut mapping = match &*place.name {
            "head.weight" => place.made_of(vec![self.head.clone()]),
            "embedding.weight" | "embedding.wte" => place.made_of(vec![self.token_embedding()]),
            _ => place.mapping(names.modules, &owner, has),
        }?;
        match (names.storage, place.module(), &*place.shape) {
            (_, "attention.conv", &[kernel, channels]) => mapping.transpose([channels, 1, kernel].into()),
            (Storage::Conv1d, _, &[outputs, inputs]) if place.layer.is_some() => {
                mapping.transpose([inputs, outputs].into());
            }
            (Storage::InterleavedHeads, "attention.qkv", _) => {
                let attention = place.attention.as_ref()?;
                let axes = [3, attention.heads];
                mapping.rows.push(Swap { range: 0..place.shape[0], axes, inner: attention.head_size });
            }
            (Storage::GainsLessOne, module, _) if module.ends_with("norm") && module != "attention.norm" => {
                mapping.values = Values::LessOne;
            }
            _ => {}
        }
        Some(mapping)
    }
}

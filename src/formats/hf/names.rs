//! Which of transformers' tensors make up each of our parameters. Loading and export both follow this mapping.

use std::collections::HashMap;

use anyhow::{Context, Result};
use mila_core::Shape;
use mila_nn::{Depth, Model, ModuleExt};

use crate::formats::families::shared::family::Family;

/// One of our parameters: the elements of `parts`, one after another.
pub(super) struct Mapping {
    pub ours: String,
    pub shape: Shape,
    /// Their names and their shapes in the file.
    pub parts: Vec<(String, Shape)>,
    /// Whether the one part is stored as `[inputs, outputs]`.
    pub transposed: bool,
}

/// The variant of its family's names that one checkpoint uses.
#[derive(Clone, Copy)]
pub(super) struct Naming {
    family: &'static Family,
    /// The family's prefix, or none for a model that was saved without its head.
    prefix: &'static str,
    /// Whether experts have the names that transformers 5 gives them in memory.
    fused: bool,
}

impl Naming {
    /// The variant that every version of transformers reads.
    pub fn standard(family: &'static Family) -> Self {
        Self { family, prefix: family.tensors.prefix, fused: false }
    }

    /// The variant of a checkpoint that has these `names`.
    pub fn of<'a>(family: &'static Family, names: impl Iterator<Item = &'a str>) -> Self {
        let prefix = family.tensors.prefix;
        let names = names.collect::<Vec<_>>();
        let prefixed = names.iter().any(|name| name.starts_with(prefix));
        let fused = names.iter().any(|name| name.ends_with(".experts.gate_up_proj"));
        Self { family, prefix: if prefixed { prefix } else { "" }, fused }
    }

    /// Whether `name` is a buffer that holds no weights.
    pub fn is_ignored(self, name: &str) -> bool {
        self.family.tensors.ignored.iter().any(|end| name.ends_with(end))
    }

    pub fn token_embedding(self) -> String {
        format!("{}{}", self.prefix, self.family.tensors.embeddings[0].1)
    }

    pub fn head(self) -> &'static str {
        self.family.tensors.head
    }

    /// A mapping for each parameter of `model`, which is of this family. It reads no weights.
    pub fn mappings(self, model: &Model) -> Result<Vec<Mapping>> {
        let parameters = model.named_parameters(Depth::All);
        let shapes: HashMap<&str, Shape> =
            parameters.iter().map(|(name, parameter)| (&**name, parameter.spec().shape)).collect();
        let mapping = |name: &String| {
            self.mapping(name, &shapes)
                .with_context(|| format!("{} has nothing like `{name}`", self.family.model_type))
        };
        parameters.iter().map(|(name, _)| mapping(name)).collect()
    }

    fn mapping(self, ours: &str, shapes: &HashMap<&str, Shape>) -> Option<Mapping> {
        let names = &self.family.tensors;
        let prefix = self.prefix;
        let shape = *shapes.get(ours)?;
        let mapping = |parts, transposed| Some(Mapping { ours: ours.into(), shape, parts, transposed });
        if ours == "head.weight" {
            return mapping(vec![(names.head.into(), shape)], false);
        }
        if let Some((_, theirs)) = names.embeddings.iter().find(|row| row.0 == ours) {
            return mapping(vec![(format!("{prefix}{theirs}"), shape)], false);
        }

        let (layer, within) =
            ours.strip_prefix("blocks.").and_then(|rest| rest.split_once('.')).unwrap_or(("", ours));
        let owner =
            if layer.is_empty() { prefix.into() } else { format!("{prefix}{}.{layer}.", names.blocks) };
        if let Some(parts) = self.expert_parts(&owner, within, shape) {
            return mapping(parts, false);
        }

        let (module, leaf) = within.rsplit_once('.')?;
        let theirs = names.modules.iter().copied().flatten().find(|row| row.0 == module)?.1;
        let heights = match theirs.len() {
            3 => {
                let queries = shapes.get(&*format!("blocks.{layer}.attention.out.weight"))?.width();
                vec![queries, (shape[0] - queries) / 2, (shape[0] - queries) / 2]
            }
            parts => vec![shape[0] / parts; parts],
        };
        let transposed = names.conv1d && shape.len() == 2;
        let stored = |height: usize| match *shape {
            [_, inputs] if transposed => Shape::from([inputs, height]),
            [_, inputs] => [height, inputs].into(),
            _ => [height].into(),
        };
        let parts = theirs
            .iter()
            .zip(heights)
            .map(|(name, height)| (format!("{owner}{name}.{leaf}"), stored(height)));
        mapping(parts.collect(), transposed)
    }

    /// The parts of `ours`, if it is a router or a stack of experts. `owner` is the prefix of its block.
    fn expert_parts(self, owner: &str, ours: &str, shape: Shape) -> Option<Vec<(String, Shape)>> {
        const PLACEHOLDER: &str = "{expert}";
        let layouts = self.family.tensors.experts.as_ref()?;
        let layout = if self.fused { &layouts.fused } else { &layouts.saved };
        let names = match ours {
            "mlp.router.weight" => std::slice::from_ref(&layout.router),
            "mlp.experts.up" => layout.up,
            "mlp.experts.down" => layout.down,
            _ => return None,
        };
        if !names[0].contains(PLACEHOLDER) {
            return Some(vec![(format!("{owner}{}", names[0]), shape)]);
        }
        let [experts, rows, inputs] = *shape else { return None };
        let mut parts = Vec::new();
        for expert in 0..experts {
            for name in names {
                let name = name.replace(PLACEHOLDER, &expert.to_string());
                parts.push((format!("{owner}{name}"), Shape::from([rows / names.len(), inputs])));
            }
        }
        Some(parts)
    }
}

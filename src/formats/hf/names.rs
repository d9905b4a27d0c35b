//! Which of transformers' tensors make up each of our parameters. Loading and export both follow this map.

use std::collections::HashMap;

use anyhow::{Context, Result};
use mila_core::Shape;
use mila_nn::{Depth, Model, ModuleExt};

use super::family::Family;

pub(super) const HEAD: &str = "lm_head.weight";

/// One parameter: the elements of `parts`, one after another.
pub(super) struct Link {
    pub ours: String,
    pub shape: Shape,
    /// Their names and their shapes in the file.
    pub parts: Vec<(String, Shape)>,
    /// Whether the one part is stored as `[inputs, outputs]`.
    pub transposed: bool,
}

/// How a checkpoint spells its names.
#[derive(Clone, Copy)]
pub(super) struct Spelling {
    family: Family,
    /// What comes before all names but the head's. A model that was saved without its head has none.
    prefix: &'static str,
    /// Whether experts have the names that version 5 gives them in memory.
    fused: bool,
}

/// Our name within a block or the model, less `.weight` or `.bias`, and theirs.
type Table = &'static [(&'static str, &'static [&'static str])];

const GPT2: Table = &[
    ("norm", &["ln_f"]),
    ("attention_norm", &["ln_1"]),
    ("attention.qkv", &["attn.c_attn"]),
    ("attention.out", &["attn.c_proj"]),
    ("mlp_norm", &["ln_2"]),
    ("mlp.up", &["mlp.c_fc"]),
    ("mlp.down", &["mlp.c_proj"]),
];

const LLAMA: Table = &[
    ("norm", &["norm"]),
    ("attention_norm", &["input_layernorm"]),
    ("attention.qkv", &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
    ("attention.q_norm", &["self_attn.q_norm"]),
    ("attention.k_norm", &["self_attn.k_norm"]),
    ("attention.out", &["self_attn.o_proj"]),
    ("mlp_norm", &["post_attention_layernorm"]),
    ("mlp.up", &["mlp.gate_proj", "mlp.up_proj"]),
    ("mlp.down", &["mlp.down_proj"]),
];

impl Spelling {
    /// The one that every version of transformers reads.
    pub fn standard(family: Family) -> Self {
        Self { family, prefix: if family == Family::Gpt2 { "transformer." } else { "model." }, fused: false }
    }

    pub fn of<'a>(family: Family, names: impl Iterator<Item = &'a str>) -> Self {
        let standard = Self::standard(family);
        let names = names.collect::<Vec<_>>();
        let prefixed = names.iter().any(|name| name.starts_with(standard.prefix));
        let fused = names.iter().any(|name| name.ends_with(".experts.gate_up_proj"));
        Self { family, prefix: if prefixed { standard.prefix } else { "" }, fused }
    }

    /// Tables that transformers once saved and now computes.
    pub fn is_derived(name: &str) -> bool {
        [".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq"].iter().any(|end| name.ends_with(end))
    }

    pub fn token_table(self) -> String {
        format!("{}{}.weight", self.prefix, if self.family == Family::Gpt2 { "wte" } else { "embed_tokens" })
    }

    /// A link for each parameter of `model`, which is of this family. It reads no weights.
    pub fn links(self, model: &Model) -> Result<Vec<Link>> {
        let slots = model.named_parameters(Depth::All);
        let shapes: HashMap<&str, Shape> =
            slots.iter().map(|(name, slot)| (&**name, slot.spec().shape)).collect();
        let link = |name: &String| {
            self.link(name, &shapes)
                .with_context(|| format!("{} has nothing like `{name}`", self.family.model_type()))
        };
        slots.iter().map(|slot| link(&slot.0)).collect()
    }

    fn link(self, ours: &str, shapes: &HashMap<&str, Shape>) -> Option<Link> {
        let Self { family, prefix, .. } = self;
        let shape = *shapes.get(ours)?;
        let link = |parts, transposed| Some(Link { ours: ours.into(), shape, parts, transposed });
        match ours {
            "embedding.weight" | "embedding.wte" => return link(vec![(self.token_table(), shape)], false),
            "embedding.wpe" => return link(vec![(format!("{prefix}wpe.weight"), shape)], false),
            "head.weight" => return link(vec![(HEAD.into(), shape)], false),
            _ => {}
        }
        let (table, blocks) = if family == Family::Gpt2 { (GPT2, "h") } else { (LLAMA, "layers") };
        let (layer, within) =
            ours.strip_prefix("blocks.").and_then(|rest| rest.split_once('.')).unwrap_or(("", ours));
        let owner = if layer.is_empty() { prefix.into() } else { format!("{prefix}{blocks}.{layer}.") };
        if let Some(parts) = self.experts(within, shape) {
            return link(
                parts.into_iter().map(|(name, shape)| (format!("{owner}{name}"), shape)).collect(),
                false,
            );
        }
        let (module, leaf) = within.rsplit_once('.')?;
        let theirs = table.iter().find(|row| row.0 == module)?.1;
        let heights = match theirs.len() {
            3 => {
                let queries = shapes.get(&*format!("blocks.{layer}.attention.out.weight"))?.width();
                vec![queries, (shape[0] - queries) / 2, (shape[0] - queries) / 2]
            }
            parts => vec![shape[0] / parts; parts],
        };
        let transposed = family == Family::Gpt2 && shape.len() == 2;
        let stored = |height: usize| match *shape {
            [_, inputs] if transposed => Shape::from([inputs, height]),
            [_, inputs] => [height, inputs].into(),
            _ => [height].into(),
        };
        let parts = theirs
            .iter()
            .zip(heights)
            .map(|(name, height)| (format!("{owner}{name}.{leaf}"), stored(height)));
        link(parts.collect(), transposed)
    }

    /// The parts of a router or of a stack of experts, named within their block.
    fn experts(self, ours: &str, shape: Shape) -> Option<Vec<(String, Shape)>> {
        let role = ["mlp.router.weight", "mlp.experts.up", "mlp.experts.down"]
            .iter()
            .position(|&name| name == ours)?;
        let (owner, names) = match (self.family == Family::Mixtral, self.fused) {
            (true, true) => ("mlp", ["gate.weight", "experts.gate_up_proj", "experts.down_proj"]),
            (false, true) => {
                ("block_sparse_moe", ["router.weight", "experts.gate_up_proj", "experts.down_proj"])
            }
            (false, false) => {
                ("block_sparse_moe", ["router.layer.weight", "input_linear.weight", "output_linear.weight"])
            }
            (true, false) => {
                let [experts, rows, inputs] = *shape else {
                    return Some(vec![("block_sparse_moe.gate.weight".into(), shape)]);
                };
                // `w1` is the gate, and `w3` what it gates.
                let matrices: &[&str] = if role == 1 { &["w1", "w3"] } else { &["w2"] };
                let shape = Shape::from([rows / matrices.len(), inputs]);
                let name = |expert, matrix| format!("block_sparse_moe.experts.{expert}.{matrix}.weight");
                let parts = (0..experts)
                    .flat_map(|expert| matrices.iter().map(move |matrix| (name(expert, matrix), shape)));
                return Some(parts.collect());
            }
        };
        Some(vec![(format!("{owner}.{}", names[role]), shape)])
    }
}

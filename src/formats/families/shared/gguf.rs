//! How a family appears in a GGUF file. These are tables, which `formats/gguf/` follows.

use anyhow::Result;
use serde_json::Value;

use super::names::NameTable;
use super::settings::Settings;

/// llama.cpp's limit, the size of a fixed table.
pub(crate) const MOST_EXPERTS: u64 = 512;

/// One of llama.cpp's architectures. Where a field is a list of tables, a family can add its own to the usual one.
pub(crate) struct Gguf {
    /// `general.architecture`. Several families may share one.
    pub architecture: &'static str,
    /// Changes an exported `config.json` to what llama.cpp would compute from it, and returns false if llama.cpp would
    /// not load it. An architecture there is fixed code, with no metadata for some settings. A model that this
    /// changes is refused.
    pub restrict: fn(&mut Value) -> bool,
    /// The metadata that is stored as u32.
    pub integers: &'static [MetadataTable],
    /// The metadata that is stored as f32.
    pub floats: &'static [MetadataTable],
    /// The metadata that no table can give, from an exported `config.json`. A whole number is stored as u32, and as
    /// i32 within a list.
    pub describe: fn(&Value) -> Value,
    /// The reverse: completes a `config.json`, which has what the tables give, from a file's metadata.
    pub recover: fn(&Settings, &mut Value) -> Result<()>,
    /// The first table that names a module applies.
    pub tensors: &'static [NameTable],
    pub rope_pairs: RopePairs,
    /// Whether a file must have `output.weight` even if that is the token embedding.
    pub needs_head: bool,
}

/// A key of the metadata, less the architecture's name, and the key of `config.json` that holds its value. A row is
/// skipped if the file or the config lacks that key.
pub(crate) type MetadataTable = &'static [(&'static str, &'static str)];

/// Which two values of a head llama.cpp's RoPE rotates together.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RopePairs {
    /// Values 2i and 2i + 1: its "normal" RoPE. The rows of the query and key matrices are permuted to match.
    Neighbours,
    /// Values i and i + `head_size` / 2, as in mila and transformers: its "NeoX" RoPE. Also for a model without RoPE.
    Halves,
}

/// The names that llama.cpp's architectures have in common.
pub(crate) const TENSORS: NameTable = &[
    ("embedding", &["token_embd"]),
    ("norm", &["output_norm"]),
    ("head", &["output"]),
    ("attention_norm", &["attn_norm"]),
    ("attention.qkv", &["attn_q", "attn_k", "attn_v"]),
    ("attention.qkv", &["attn_qkv"]),
    ("attention.q_norm", &["attn_q_norm"]),
    ("attention.k_norm", &["attn_k_norm"]),
    ("attention.out", &["attn_output"]),
    ("attention_post_norm", &["post_attention_norm"]),
    ("mlp_norm", &["ffn_norm"]),
    ("mlp.up", &["ffn_gate", "ffn_up"]),
    ("mlp.down", &["ffn_down"]),
    ("mlp.router", &["ffn_gate_inp"]),
    ("mlp.experts.up", &["ffn_gate_exps.weight", "ffn_up_exps.weight"]),
    ("mlp.experts.up", &["ffn_gate_up_exps.weight"]),
    ("mlp.experts.down", &["ffn_down_exps.weight"]),
    ("mlp_post_norm", &["post_ffw_norm"]),
];

/// For an architecture with one matrix for queries, keys and values, and one before the MLP's activation.
pub(crate) const FUSED_TENSORS: NameTable = &[
    ("attention.qkv", &["attn_qkv"]),
    ("attention.qkv", &["attn_q", "attn_k", "attn_v"]),
    ("mlp.up", &["ffn_up"]),
];

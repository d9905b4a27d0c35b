//! How a family appears in a GGUF file. These are tables, which `formats/gguf/` follows.

use serde_json::Value;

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
    /// The first row that names a module applies.
    pub tensors: &'static [TensorTable],
    pub rope_pairs: RopePairs,
}

/// A key of the metadata, less the architecture's name, and the key of `config.json` that holds its value. A row is
/// skipped if the config lacks that key.
pub(crate) type MetadataTable = &'static [(&'static str, &'static str)];

/// Our name for a module, within a block or the model, and GGUF's names for its parts. Both are less `.weight` or `.bias`.
pub(crate) type TensorTable = &'static [(&'static str, &'static [&'static str], Split, Precision)];

/// Which two values of a head llama.cpp's RoPE rotates together.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RopePairs {
    /// Values 2i and 2i + 1: its "normal" RoPE. The rows of the query and key matrices are permuted to match.
    Neighbours,
    /// Values i and i + `head_size` / 2, as in mila and transformers: its "NeoX" RoPE. Also for a model without RoPE.
    Halves,
}

/// How the rows of one of our parameters are divided among GGUF's tensors.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Split {
    Whole,
    /// Into queries, keys and values.
    Qkv,
    /// Into the gate and up projections, within each expert if there are several.
    GateUp,
}

/// How coarsely a matrix may be stored. Vectors are always F32.
#[derive(Clone, Copy)]
pub(crate) enum Precision {
    Any,
    /// As in mila's own int4, the token embedding and the head keep 8 bits.
    EightBits,
    /// F32. llama.cpp adds learned positions as they are stored, and a rounded router picks other experts.
    Exact,
}

/// The names that llama.cpp's architectures have in common.
pub(crate) const TENSORS: TensorTable = &[
    ("embedding", &["token_embd"], Split::Whole, Precision::EightBits),
    ("norm", &["output_norm"], Split::Whole, Precision::Exact),
    ("head", &["output"], Split::Whole, Precision::EightBits),
    ("attention_norm", &["attn_norm"], Split::Whole, Precision::Exact),
    ("attention.qkv", &["attn_q", "attn_k", "attn_v"], Split::Qkv, Precision::Any),
    ("attention.q_norm", &["attn_q_norm"], Split::Whole, Precision::Exact),
    ("attention.k_norm", &["attn_k_norm"], Split::Whole, Precision::Exact),
    ("attention.out", &["attn_output"], Split::Whole, Precision::Any),
    ("mlp_norm", &["ffn_norm"], Split::Whole, Precision::Exact),
    ("mlp.up", &["ffn_gate", "ffn_up"], Split::GateUp, Precision::Any),
    ("mlp.down", &["ffn_down"], Split::Whole, Precision::Any),
    ("mlp.router", &["ffn_gate_inp"], Split::Whole, Precision::Exact),
    ("mlp.experts.up", &["ffn_gate_exps", "ffn_up_exps"], Split::GateUp, Precision::Any),
    ("mlp.experts.down", &["ffn_down_exps"], Split::Whole, Precision::Any),
];

//! What transformers calls a family's tensors. These are tables, which `formats/hf/` follows in both directions.

pub(crate) struct TensorNames {
    /// What comes before every name but the head's. A checkpoint that was saved without its head has no prefix.
    pub prefix: &'static str,
    /// The name of the list of blocks.
    pub blocks: &'static str,
    /// Our name and transformers' for each embedding matrix. The token embedding is first.
    pub embeddings: &'static [(&'static str, &'static str)],
    /// The whole name of the output projection.
    pub head: &'static str,
    /// The first row that names a module applies, so a family can put its own table before the usual one.
    pub modules: &'static [ModuleTable],
    pub experts: Option<Experts>,
    /// Whether the matrices of `modules` belong to `Conv1D` layers, which store the transpose, `[inputs, outputs]`.
    /// PEFT calls that `fan_in_fan_out`.
    pub conv1d: bool,
    /// The endings of buffers that old versions of transformers saved and new ones compute. They are skipped.
    pub ignored: &'static [&'static str],
}

/// Our name for a module, within a block or the model, and transformers' names for its parts. Both are less `.weight` or
/// `.bias`. Our rows are those of the parts in turn: three are queries, keys and values, and two are equal halves.
pub(crate) type ModuleTable = &'static [(&'static str, &'static [&'static str])];

/// The two layouts in which a checkpoint may hold a mixture of experts.
pub(crate) struct Experts {
    /// What `save_pretrained` writes, and every version of transformers reads. An export writes this.
    pub saved: ExpertNames,
    /// What transformers 5 has in memory, with all experts in `experts.gate_up_proj` and `experts.down_proj`.
    pub fused: ExpertNames,
}

/// Whole names within a block. A name with `{expert}` in it is one matrix for each expert; any other is a stack of all.
pub(crate) struct ExpertNames {
    pub router: &'static str,
    /// The gate projection and then the up projection, or one tensor that holds both.
    pub up: &'static [&'static str],
    pub down: &'static [&'static str],
}

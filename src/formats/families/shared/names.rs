//! What a file calls a family's tensors. These are tables, which reading and writing both follow.

/// Our name for a module, within a block or the model, and a file's names for its parts. Both are less `.weight` or
/// `.bias`; or ours is that of a parameter, and theirs are whole too.
///
/// One name is the whole. Otherwise there is one for each projection that we fuse, such as queries, keys and values,
/// and neighbours of the same name are one tensor. Several rows for one module are the layouts that a file may have,
/// and an export writes the first.
pub(crate) type NameTable = &'static [(&'static str, &'static [&'static str])];

/// A name with this in it is one matrix for each expert. Any other is a stack of all.
pub(crate) const EXPERT: &str = "{expert}";

/// The tensors of a family in transformers.
pub(crate) struct TensorNames {
    /// What comes before every name but the head's. A checkpoint that was saved without its head has no prefix.
    pub prefix: &'static str,
    /// The name of the list of blocks.
    pub blocks: &'static str,
    /// The name of the token embedding, less the prefix.
    pub embedding: &'static str,
    /// The whole names that the output projection may have. Files get the first, and the last is its name in memory.
    pub heads: &'static [&'static str],
    /// The first table that names a module applies, so a family can put its own before the usual one.
    pub modules: &'static [NameTable],
    pub storage: Storage,
    /// The endings, or the beginnings, of tensors that are no part of the text model. They are skipped.
    pub ignored: &'static [&'static str],
}

/// How a family's tensors differ from ours, beyond their names.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Storage {
    Plain,
    /// The matrices of blocks belong to `Conv1D` layers, which store the transpose, `[inputs, outputs]`. PEFT calls that
    /// `fan_in_fan_out`.
    Conv1d,
    /// Each head's query, key and value are neighbours.
    InterleavedHeads,
    /// An RMSNorm holds its gains less 1. The one within Gated DeltaNet does not.
    GainsLessOne,
}

impl TensorNames {
    pub fn has_experts(&self) -> bool {
        self.modules.iter().copied().flatten().any(|row| row.0 == "mlp.router")
    }
}

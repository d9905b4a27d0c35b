//! The options of an engine.

use mila_core::DType;

/// The sizes of an [`Engine`](super::Engine).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The most sequences that run at once, like vLLM's `max_num_seqs`. Later ones wait their turn.
    pub batch: usize,
    /// The token budget of one step, like vLLM's `max_num_batched_tokens`. It is raised to `batch` if that is more.
    /// A longer prompt is prefilled in chunks, over several steps.
    pub chunk: usize,
    /// The dtype of the KV cache. By default it is f32 if the weights are f32, and otherwise 16 bits.
    pub cache: Option<DType>,
    /// The most tokens in a sequence, if that is to be less than the model's context.
    pub context: Option<usize>,
    /// The most guessed tokens that a step verifies, in speculative decoding; 0 turns that off. By default it is 7 on
    /// the CPU or with a [draft model](crate::LanguageModel::with_draft), and otherwise 0. Each running sequence after the
    /// first takes the place of one guess.
    pub draft_tokens: Option<usize>,
    /// Whether a model with a recurrent state or a sliding window keeps a checkpoint near the end of each prompt, from
    /// which a later prompt can go on. It is on by default, and takes a second state or window for each sequence.
    pub checkpoints: bool,
    /// How many rows of logits a step has beyond its batch's. Prompts whose log-probabilities are wanted take a row for
    /// each token, so these let them through in fewer steps.
    pub(crate) prompt_rows: usize,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            batch: 32,
            chunk: 512,
            cache: None,
            context: None,
            draft_tokens: None,
            checkpoints: true,
            prompt_rows: 0,
        }
    }
}

impl EngineOptions {
    /// Options for `count` prompts that are all known in advance. A batch above 64 would only hold more KV cache.
    pub(crate) fn for_prompts(count: usize) -> Self {
        Self { batch: count.clamp(1, 64), checkpoints: false, ..Self::default() }
    }
}

//! Giving a model a draft model, for speculative decoding.

use anyhow::{Result, bail, ensure};

use super::LanguageModel;

impl LanguageModel {
    /// Has `draft`, a smaller model with the same tokenizer, guess tokens for this one to verify. That changes the
    /// speed of whatever decodes with this model, and not its text. The draft is not saved with it.
    ///
    /// ```no_run
    /// use mila::{LanguageModel, Sampling};
    ///
    /// let device = mila::default_device()?;
    /// let draft = LanguageModel::open("HuggingFaceTB/SmolLM2-135M-Instruct", &device)?;
    /// let mut model = LanguageModel::open("HuggingFaceTB/SmolLM2-360M-Instruct", &device)?.with_draft(draft)?;
    /// println!("{}", model.complete("The capital of France is", &Sampling::greedy(16))?);
    /// # Ok::<(), mila::Error>(())
    /// ```
    pub fn with_draft(self, draft: LanguageModel) -> Result<Self> {
        const FIX: &str = "take a smaller model of the same family as the draft";
        if let (Some(ours), Some(theirs)) = (self.tokenizer(), draft.tokenizer()) {
            let shared_ids = 0..ours.vocab().min(theirs.vocab()) as u32;
            if let Some((id, [ours, theirs])) = ours.first_difference(theirs, shared_ids) {
                bail!(
                    "the draft model has another tokenizer: its id {id} is {theirs:?}, and the model's is {ours:?}; {FIX}"
                );
            }
        } else {
            let ours = self.model.config().vocab;
            let theirs = draft.model.config().vocab;
            ensure!(ours == theirs, "the draft model has {theirs} token ids, and the model {ours}; {FIX}");
        }
        Ok(Self { draft: Some(Box::new(draft)), ..self })
    }
}

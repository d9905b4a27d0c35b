//! Running a draft model: a smaller one that guesses what the model will say.

use anyhow::{Result, ensure};
use mila_core::KvCache;
use mila_nn::{Depth, Model, ModuleExt};

use crate::infer::EngineOptions;
use crate::infer::decoder::Decoder;
use crate::infer::sampler::{Allowed, NextToken};
use crate::model::LanguageModel;

/// What a draft model runs with. For each sequence, its KV cache holds a prefix of the window, and catches up when
/// the draft is next asked.
pub struct DraftModel {
    decoder: Decoder,
    vocab: usize,
    context: usize,
    /// What a token of the draft costs as a share of the model's, by the weights that each reads.
    pub cost: f32,
}

fn weight_bytes(model: &Model) -> f32 {
    model.named_parameters(Depth::All).iter().map(|(_, parameter)| parameter.stored_bytes() as f32).sum()
}

impl DraftModel {
    /// Builds the draft of `model` for decoding, if it has one.
    pub fn of(model: &mut LanguageModel, options: &EngineOptions) -> Result<Option<Self>> {
        let model_bytes = weight_bytes(&model.model);
        let real_vocab = model.real_vocab();
        let Some(draft) = model.draft.as_deref_mut() else { return Ok(None) };
        let decoder = Decoder::new(draft, options, 1, real_vocab.min(draft.real_vocab()))?;
        ensure!(
            decoder.cache.can_take_back(),
            "the draft model has a layer with a recurrent state, which can't take a wrong guess back; use another"
        );
        let config = draft.model.config();
        let cost = weight_bytes(&draft.model) / model_bytes;
        Ok(Some(Self { decoder, vocab: config.vocab, context: config.context, cost }))
    }

    pub fn cache_mut(&mut self) -> &mut KvCache {
        &mut self.decoder.cache
    }

    /// Reserves the pages for a sequence to reach `tokens`, or the end of the draft's context.
    pub fn reserve(&mut self, cache_id: usize, tokens: usize) -> Result<()> {
        self.decoder.cache.reserve(cache_id, tokens.min(self.context))
    }

    /// Appends up to `count` tokens to the empty `guesses`. They are sampled as the model's will be, with the same
    /// random draws, so that the two agree wherever their distributions are close.
    pub fn continue_sequence(
        &mut self,
        model: &mut Model,
        next: NextToken<'_>,
        count: usize,
        guesses: &mut Vec<u32>,
    ) -> Result<()> {
        let Decoder { cache, inputs, sampler } = &mut self.decoder;
        let NextToken { window, cache_id, .. } = next;
        // The last token always goes through the model, for its logits.
        cache.take_back(cache_id, window.len() - 1);
        // The model's vocabulary may have padding that the draft's lacks.
        if window[cache.tokens(cache_id)..].iter().any(|&id| id as usize >= self.vocab) {
            return Ok(());
        }
        while guesses.len() < count && window.len() + guesses.len() <= self.context {
            inputs.clear();
            let uncached = if guesses.is_empty() {
                &window[cache.tokens(cache_id)..]
            } else {
                &guesses[guesses.len() - 1..]
            };
            let is_complete = inputs.add(cache_id, uncached, usize::MAX, &[]);
            let row = is_complete.then(|| next.sampler_row(guesses, Allowed::Any));
            let mut picks = inputs.run(model, cache, |logits| sampler.choose(logits, row.into_iter()))?;
            // A long prompt is prefilled a chunk in each step, so that it holds up no other sequence.
            let Some(picks) = picks.next() else { break };
            guesses.push(picks[0].id);
        }
        Ok(())
    }
}

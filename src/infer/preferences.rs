//! The log-probabilities of the two answers of preference pairs.

use anyhow::Result;
use mila_core::{DType, Tensor};
use mila_nn::{Batch, Build, Model, ModuleExt, Plan};

use super::accuracy::{Accuracy, Tally};
use super::eval_set::BATCH_TOKENS;
use crate::data::{HostBatch, Pairs};
use crate::io::progress::Progress;

/// The log-probabilities of a batch's tokens, on the device and on the host. Using it allocates nothing.
pub(crate) struct TokenValues {
    pub tensor: Tensor,
    pub host: Vec<f64>,
    narrow: Vec<f32>,
}

impl TokenValues {
    pub fn new(shape: [usize; 2], plan: &Plan) -> Result<Self> {
        let dtype = if plan.dtype == DType::F64 { DType::F64 } else { DType::F32 };
        let tensor = Tensor::zeros(shape, dtype, &plan.device)?;
        let tokens = shape[0] * shape[1];
        Ok(Self { tensor, host: Vec::with_capacity(tokens), narrow: Vec::with_capacity(tokens) })
    }

    /// Runs `model` on `batch`, which holds the `numbers` of `pairs`. It gives each pair's summed log-probabilities, of
    /// the chosen answer and of the rejected one.
    pub fn sums<'a>(
        &'a mut self,
        model: &mut Model,
        batch: &Batch,
        pairs: &'a Pairs,
        numbers: &'a [usize],
    ) -> Result<impl Iterator<Item = [f64; 2]> + use<'a>> {
        model.log_probs(batch, &mut self.tensor)?;
        let tokens = self.tensor.shape().elements();
        self.host.resize(tokens, 0.0);
        if self.tensor.dtype() == DType::F64 {
            self.tensor.read(&mut self.host)?;
        } else {
            self.narrow.resize(tokens, 0.0);
            self.tensor.read(&mut self.narrow)?;
            self.host.iter_mut().zip(&self.narrow).for_each(|(wide, &own)| *wide = own.into());
        }
        let host = &self.host;
        let mut sides = pairs.spans(batch, numbers).map(move |span| host[span].iter().sum());
        Ok(std::iter::from_fn(move || Some([sides.next()?, sides.next()?])))
    }

    /// Copies `host` to `tensor`.
    pub fn upload(&mut self) -> Result<()> {
        if self.tensor.dtype() == DType::F64 {
            return self.tensor.write(&self.host);
        }
        self.narrow.iter_mut().zip(&self.host).for_each(|(narrow, &own)| *narrow = own as f32);
        self.tensor.write(&self.narrow)
    }
}

/// Scores pairs, a batch at a time, with no backward pass.
pub(crate) struct PairScorer<'a> {
    model: &'a mut Model,
    pairs: &'a Pairs,
    /// The most pairs in a batch.
    pub size: usize,
    staging: HostBatch,
    batch: Batch,
    values: TokenValues,
}

impl<'a> PairScorer<'a> {
    pub fn for_evaluation(model: &'a mut Model, pairs: &'a Pairs) -> Result<Self> {
        Self::new(model, pairs, Self::evaluation_size(pairs), Build::evaluation)
    }

    /// Most pairs are far shorter than the longest, so a batch that may have twice the usual tokens has about those.
    pub fn evaluation_size(pairs: &Pairs) -> usize {
        pairs.fitting_in(2 * BATCH_TOKENS).min(pairs.len().max(1))
    }

    /// Builds `model` for `size` pairs, as `build` says for their shape.
    pub fn new(
        model: &'a mut Model,
        pairs: &'a Pairs,
        size: usize,
        build: impl FnOnce([usize; 2]) -> Build,
    ) -> Result<Self> {
        let shape @ [rows, length] = pairs.shape(size);
        let plan = model.build(build(shape))?;
        Ok(Self {
            model,
            pairs,
            size,
            staging: HostBatch::new(rows, length),
            batch: Batch::with_capacity(rows, length, &plan.device)?,
            values: TokenValues::new(shape, &plan)?,
        })
    }

    /// The log-probabilities of up to `size` pairs.
    pub fn score(&mut self, numbers: &[usize]) -> Result<Vec<[f64; 2]>> {
        self.pairs.fill(&mut self.staging, &mut self.batch, numbers)?;
        Ok(self.values.sums(self.model, &self.batch, self.pairs, numbers)?.collect())
    }
}

/// How often `model` prefers the chosen answers: by itself, and more than any `reference` does.
pub(crate) fn score_pairs(
    model: &mut Model,
    reference: Option<&mut Model>,
    pairs: &Pairs,
    observe: &mut dyn FnMut(Progress<'_>),
) -> Result<Accuracy> {
    let mut scorer = PairScorer::for_evaluation(model, pairs)?;
    let mut reference = reference.map(|other| PairScorer::for_evaluation(other, pairs)).transpose()?;
    let mut likelier = Tally::default();
    let mut rewarded = Tally::default();
    let total = pairs.len() as u64;
    for numbers in Vec::from_iter(0..pairs.len()).chunks(scorer.size) {
        let own = scorer.score(numbers)?;
        own.iter().for_each(|[chosen, rejected]| likelier.add(chosen > rejected));
        if let Some(reference) = &mut reference {
            for (own, theirs) in own.iter().zip(reference.score(numbers)?) {
                rewarded.add(own[0] - theirs[0] > own[1] - theirs[1]);
            }
        }
        observe(Progress::Working { task: "scoring pairs", done: likelier.records as u64, total });
    }
    Ok(Accuracy { reward_accuracy: reference.map(|_| rewarded.share()), ..likelier.finish() })
}

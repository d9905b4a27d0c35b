//! The fast kernels, and the probe of each: a small workload that reaches it.
//!
//! In the probes, widths are multiples of 16 bytes, so that the vectorized variants run, and row counts end within a
//! thread block.

use anyhow::Result;
use mila_core::DType;
use mila_core::Mode::{Evaluation, Training};

use super::{Rig, attention, matmuls, others};
use crate::compile::FLASH_HEADS;

/// An optimized kernel or code path that is checked on first use, and switched off if it fails.
///
/// Unless its entry says otherwise, it moves 16 bytes at a time, and its reference kernel is the same source compiled
/// for one element at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fast {
    Elementwise,
    Epilogue,
    /// The GEMV kernel for decoding. Its reference is cuBLAS.
    FewRows,
    /// That on tensor cores, with the same reference.
    FewRowsOnTensorCores,
    /// Either of those, with each row's own expert. Its reference is the grouped matmul.
    FewPicks,
    Norm,
    /// Its reference is the residual add, and then the norm.
    NormWithResidual,
    /// The column sums that a norm's or an activation's backward pass leaves for a bias. Their reference is a pass of
    /// their own.
    BiasSums,
    /// CUDA graphs. Their reference launches the kernels one by one.
    Graphs,
    Embedding,
    Rope,
    Gate,
    ShortConv,
    Attention,
    /// Flash attention at a head size: forward, backward, and on the cache. Its reference has no tensor cores.
    FlashAttention(usize),
    FlashBackward(usize),
    FlashPrefill(usize),
    /// Decoding with the keys split among warps, and with RoPE and the cache's append in the same kernel. Its reference
    /// has those kernels apart, and one warp for all of a query's keys.
    SplitDecode,
    Experts,
    /// The experts' matmuls on tensor cores. Their reference has none.
    GroupedMatmul,
    CrossEntropy,
    Softmax,
    /// Sampling with many blocks for a row. Its reference has one.
    SplitSampling,
    Optimizer,
    /// Muon in bf16. Its reference is in f32.
    Muon,
}

impl Fast {
    /// Those that exist for `dtype`.
    pub(super) fn all(dtype: DType) -> Vec<Self> {
        use Fast::*;
        let mut all = vec![
            Elementwise,
            Epilogue,
            FewRows,
            FewPicks,
            Norm,
            NormWithResidual,
            BiasSums,
            Graphs,
            Embedding,
            Rope,
            Gate,
            ShortConv,
            Attention,
            SplitDecode,
            Experts,
            CrossEntropy,
            Softmax,
            SplitSampling,
        ];
        if dtype == DType::F32 {
            all.push(Optimizer);
            return all;
        }
        all.extend([FewRowsOnTensorCores, GroupedMatmul]);
        all.extend((dtype == DType::BF16).then_some(Muon));
        for size in (8..=FLASH_HEADS[FLASH_HEADS.len() - 1]).step_by(8) {
            all.extend([FlashAttention(size), FlashBackward(size), FlashPrefill(size)]);
        }
        all
    }

    /// Whether its probe has `other` on: itself, and the kernels that it is a use of.
    pub fn includes(self, other: Self) -> bool {
        let uses: &[Self] = match self {
            Self::FewPicks => &[Self::FewRows, Self::FewRowsOnTensorCores],
            Self::NormWithResidual => &[Self::Norm],
            Self::BiasSums => &[Self::Norm, Self::Epilogue],
            _ => &[],
        };
        self == other || uses.contains(&other)
    }

    /// Its name, without a head size.
    pub(super) fn family(self) -> String {
        format!("{self:?}").chars().take_while(|&letter| letter != '(').collect()
    }

    pub(super) fn head_size(self) -> Option<usize> {
        match self {
            Self::FlashAttention(size) | Self::FlashBackward(size) | Self::FlashPrefill(size) => Some(size),
            _ => None,
        }
    }

    /// Runs a workload that reaches this kernel, and records its results in `rig`.
    pub(super) fn probe(self, rig: &mut Rig) -> Result<()> {
        match self {
            Self::Elementwise => others::elementwise(rig),
            Self::Epilogue => matmuls::linear(rig, others::ROWS, Training),
            Self::FewRows | Self::FewRowsOnTensorCores => matmuls::few_rows(rig),
            Self::Norm => others::norm(rig),
            Self::NormWithResidual | Self::Graphs => matmuls::passes(rig),
            Self::BiasSums => matmuls::bias_sums(rig),
            Self::Embedding => others::embedding(rig),
            Self::Rope => attention::rope(rig),
            Self::Gate => others::gate(rig),
            Self::ShortConv => others::short_conv(rig),
            Self::Attention => attention::whole_sequences(rig, 16, 41, true),
            Self::FlashAttention(size) => attention::whole_sequences(rig, size, 150, false),
            Self::FlashBackward(size) => attention::whole_sequences(rig, size, 150, true),
            Self::FlashPrefill(size) => attention::cached(rig, size),
            Self::SplitDecode => attention::cached(rig, 16),
            Self::Experts | Self::GroupedMatmul => matmuls::experts(rig, 210, 40, Training),
            Self::FewPicks => matmuls::experts(rig, 5, 64, Evaluation),
            Self::CrossEntropy => others::head(rig),
            Self::Softmax => others::softmax(rig),
            Self::SplitSampling => others::sampling(rig),
            Self::Optimizer => others::optimizer(rig),
            Self::Muon => others::muon(rig),
        }
    }
}

//! The part of the fused head that compares its logits with a teacher's.

use std::ops::Range;

use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable};
use mila_core::backend::Workspace;
use mila_core::ops::{HeadSpec, HeadTeacher, TeacherSpec};
use mila_core::{DType, Slot, Tensor};

use super::operand::Operand;
use crate::blas::Matrix;
use crate::compile::Variant;
use crate::context::Turn;
use crate::gpu::{Gpu, fresh};
use crate::kernel::{Grid, In, Out, WARP, kernels};

/// cuBLAS has its fastest kernels only for extents that are multiples of 16 bytes, which few vocabularies are.
/// So rows of logits are padded to this, and the ids past the last multiple of it get GEMMs of their own.
pub(super) const EVEN: usize = 64;
/// The cross-entropy, the KL and the agreement.
const TERMS: usize = 3;

/// The ids of each GEMM with a head. The remainder goes first, so that the large GEMM is the one that adds, and its sum
/// is rounded once.
pub(super) fn even_parts(vocab: usize) -> impl Iterator<Item = Range<usize>> {
    let bulk = vocab / EVEN * EVEN;
    [bulk..vocab, 0..bulk].into_iter().filter(|ids| !ids.is_empty())
}

/// `Side` in divergence.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Side {
    logits: Out,
    stride: usize,
    vocab: usize,
    scale: f32,
    cap: f32,
}

kernels! {
    struct Kernels in "divergence.cu" {
        divergence(Side, Side, In, Out, usize, f32, f32, i32, f32);
    }
}

pub struct Divergence {
    student: HeadSpec,
    teacher: TeacherSpec,
    kernels: Kernels,
    operand: Operand,
    /// `[chunk, teacher's padded vocab]`
    logits: Slot,
    /// f32 `[TERMS, rows]`
    terms: Slot,
}

/// One call of the head against a teacher.
pub struct Comparison<'a> {
    op: &'a mut Divergence,
    teacher: HeadTeacher<'a>,
    input: Matrix,
    targets: In,
    rows: usize,
    /// The factor on the loss, if its gradient is wanted.
    scale: Option<f64>,
    /// The teacher's logits of the current chunk.
    logits: Out,
    terms: Out,
    totals: Out,
}

impl Divergence {
    pub fn new(
        gpu: &Gpu,
        student: &HeadSpec,
        teacher: TeacherSpec,
        rows: usize,
        chunk: usize,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        ensure!(teacher.vocab < 1 << 30, "a vocabulary of {} is too large for CUDA", teacher.vocab);
        Ok(Self {
            student: *student,
            teacher,
            kernels: Kernels::load(gpu, Variant::Plain)?,
            operand: Operand::shared(gpu, workspace, teacher.vocab * teacher.width)?,
            logits: workspace.scratch(gpu.dtype, [chunk, teacher.vocab.next_multiple_of(EVEN)]),
            terms: workspace.scratch(DType::F32, [TERMS, rows]),
        })
    }

    pub fn begin<'a>(
        &'a mut self,
        gpu: &Gpu,
        teacher: HeadTeacher<'a>,
        targets: In,
        rows: usize,
        scale: Option<f64>,
        totals: &mut Tensor,
    ) -> Result<Comparison<'a>> {
        let width = self.teacher.width;
        Ok(Comparison {
            teacher,
            input: gpu.matrix(gpu.read(teacher.input, rows * width)?, rows, width),
            targets,
            rows,
            scale,
            logits: Out::default(),
            terms: fresh(&self.terms, TERMS * rows)?,
            totals: gpu.write_as(DType::F64, totals, TERMS)?,
            op: self,
        })
    }
}

impl Comparison<'_> {
    /// Computes the teacher's logits of the rows `chunk`.
    pub fn teach(&mut self, gpu: &Gpu, turn: &Turn<'_>, chunk: Range<usize>) -> Result<()> {
        let TeacherSpec { width, vocab, .. } = self.op.teacher;
        let stride = vocab.next_multiple_of(EVEN);
        let weight = self.op.operand.get(gpu, self.teacher.weight, vocab, width)?;
        self.logits = fresh(&self.op.logits, chunk.len() * stride)?;
        let logits = gpu.matrix(self.logits, chunk.len(), stride);
        let input = self.input.row_block(chunk);
        for ids in even_parts(vocab) {
            turn.multiply(input, weight.row_block(ids.clone()).transposed(), logits.columns(ids), false)?;
        }
        Ok(())
    }

    /// Compares the student's `logits` of `chunk`, whose rows are `stride` apart, with those of [`teach`](Self::teach).
    pub fn run(&self, turn: &Turn<'_>, chunk: Range<usize>, logits: Out, stride: usize) -> Result<()> {
        let Divergence { student, teacher, kernels, .. } = &*self.op;
        // Targets and terms have four bytes for each row.
        let offset = (chunk.start * size_of::<f32>()) as u64;
        let arguments = (
            Side {
                logits,
                stride,
                vocab: student.vocab,
                scale: 1.0,
                cap: student.soft_cap.unwrap_or(0.0) as f32,
            },
            Side {
                logits: self.logits,
                stride: teacher.vocab.next_multiple_of(EVEN),
                vocab: teacher.vocab.min(student.vocab),
                scale: teacher.scale as f32,
                cap: teacher.soft_cap.unwrap_or(0.0) as f32,
            },
            In(self.targets.0 + offset),
            Out(self.terms.0 + offset),
            self.rows,
            self.teacher.temperature as f32,
            self.teacher.label_weight as f32,
            self.scale.is_some().into(),
            self.scale.unwrap_or(0.0) as f32,
        );
        let threads = student.vocab.div_ceil(4).next_multiple_of(WARP).min(512);
        kernels.divergence.launch(turn, Grid::blocks(chunk.len(), threads), arguments)
    }

    /// Each term's values for all rows, and the total that they are to be added to.
    pub fn sums(&self) -> impl Iterator<Item = (In, Out)> {
        (0..TERMS).map(|term| {
            let values = In(self.terms.0 + (term * self.rows * size_of::<f32>()) as u64);
            (values, Out(self.totals.0 + (term * size_of::<f64>()) as u64))
        })
    }
}

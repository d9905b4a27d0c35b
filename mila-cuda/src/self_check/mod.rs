//! Checking each fast kernel against its reference kernel, when a build first asks for it on a GPU and in a type.
//!
//! A kernel that has never met this hardware must not silently ruin a run, so one that differs is switched off.
//! The verdicts are remembered until the GPU, a library or a kernel's source changes.

mod attention;
mod fast;
mod matmuls;
mod others;
mod rig;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
pub use fast::Fast;
use mila_core::DType;
use rig::Rig;
use serde::{Deserialize, Serialize};

use crate::backend::Cuda;
use crate::compile::{CompileError, dtypes_of};
use crate::context::GpuContext;
use crate::libraries::Libraries;
use crate::memory::OutOfMemory;
use crate::store::Entry;

/// Which fast kernels a device uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trust {
    /// Those that pass the check.
    Checked,
    /// This one or none, in the two runs of a probe.
    Only(Option<Fast>),
}

/// What this process knows of a GPU's fast kernels.
#[derive(Default)]
pub struct Verdicts {
    passed: HashMap<(Fast, DType), bool>,
    /// Those that an estimate has asked about, and that have no verdict yet.
    expected: HashSet<(Fast, DType)>,
}

impl Verdicts {
    /// For an estimate: the verdict, or else true, and the kernel is compiled with the next build's.
    pub fn expect(&mut self, fast: Fast, dtype: DType) -> bool {
        let known = self.passed.get(&(fast, dtype)).copied();
        self.expected.extend(known.is_none().then_some((fast, dtype)));
        known.unwrap_or(true)
    }

    /// Whether graphs have been checked in some type, and have failed in none.
    pub fn allow_graphs(&self) -> bool {
        let verdicts = crate::compile::DTYPES.map(|dtype| self.passed.get(&(Fast::Graphs, dtype)).copied());
        verdicts.contains(&Some(true)) && !verdicts.contains(&Some(false))
    }
}

/// The verdict on one fast kernel.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KernelCheck {
    /// Its family, such as `FlashAttention`.
    pub kernel: String,
    /// The head size, for flash attention, which is checked at each one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub head_size: Option<usize>,
    /// The type of its activations.
    pub dtype: DType,
    /// How it differs from its reference kernel, which then runs in its place.
    pub fault: Option<String>,
}

/// Compares two runs of a probe. The kernels may round at different points, so they agree only to a few ulps.
fn compare(fast: &[Vec<f32>], reference: &[Vec<f32>], dtype: DType) -> Result<()> {
    let tolerance = match dtype {
        DType::BF16 => 3e-2,
        DType::F16 => 4e-3,
        _ => 1e-4,
    };
    for (index, (fast, reference)) in fast.iter().zip(reference).enumerate() {
        let largest = reference.iter().fold(0f32, |largest, value| largest.max(value.abs()));
        for (at, (fast, reference)) in fast.iter().zip(reference).enumerate() {
            let close = (fast - reference).abs() <= tolerance * largest;
            ensure!(
                close,
                "element {at} of result {index} is {fast}, where the reference kernel gives {reference}"
            );
        }
    }
    Ok(())
}

/// The file that remembers a verdict.
fn entry(context: &GpuContext, fast: Fast, dtype: DType) -> Entry {
    let Libraries { driver, nvrtc, cublas } = context.libraries;
    let key = format!("{fast:?} {} {driver} {nvrtc} {cublas}", context.properties.uuid);
    Entry::new(&format!("check-{}-{dtype}", fast.family()), &key)
}

fn remembered(context: &GpuContext, fast: Fast, dtype: DType) -> Option<KernelCheck> {
    serde_json::from_slice(&entry(context, fast, dtype).read()?).ok()
}

/// The results of a probe, with that fast kernel on or with none.
fn probe(context: &Arc<GpuContext>, fast: Fast, dtype: DType, is_on: bool) -> Result<Vec<Vec<f32>>> {
    let mut rig = Rig::new(Cuda::device(context, Trust::Only(is_on.then_some(fast))), dtype);
    fast.probe(&mut rig)?;
    Ok(rig.results)
}

/// Compiles, side by side, the kernels that estimates have asked for and those that their checks need.
pub fn compile_expected(context: &Arc<GpuContext>) -> Result<()> {
    let turn = context.turn()?;
    let expected = std::mem::take(&mut turn.verdicts.borrow_mut().expected);
    for (fast, dtype) in
        expected.into_iter().filter(|&(fast, dtype)| remembered(context, fast, dtype).is_none())
    {
        turn.is_listing.set(true);
        for is_on in [false, true] {
            // An error comes again in the real run.
            let _ = probe(context, fast, dtype, is_on);
        }
        turn.is_listing.set(false);
    }
    turn.compile_wanted()
}

/// The verdict on a fast kernel, remembered or made now.
fn check(context: &Arc<GpuContext>, fast: Fast, dtype: DType) -> Result<KernelCheck> {
    // The turn keeps a second thread from checking the GPU at the same time.
    let turn = context.turn()?;
    if let Some(check) = remembered(context, fast, dtype) {
        return Ok(check);
    }
    let kernel = fast.family();
    // A profile leaves the probes out.
    let profile = turn.profile.as_ref().map(RefCell::take);
    let outcome = probe(context, fast, dtype, false)
        .with_context(|| format!("the reference kernels for {kernel} do not run on {}", context.name))
        .map(|reference| {
            probe(context, fast, dtype, true).and_then(|results| compare(&results, &reference, dtype))
        });
    if let Some((cell, profile)) = turn.profile.as_ref().zip(profile) {
        cell.replace(profile);
    }
    // A compiler that is mended tomorrow deserves another try.
    let is_lasting = !matches!(&outcome, Ok(Err(error)) if error.is::<CompileError>());
    let fault = match outcome? {
        Err(error) if error.is::<OutOfMemory>() => return Err(error),
        Err(error) => Some(format!("{error:#}")),
        // Without a capture, the probe has compared ordinary launches with themselves.
        Ok(()) => turn.queue.borrow().refusal.clone().filter(|_| fast == Fast::Graphs),
    };
    let check = KernelCheck { kernel, head_size: fast.head_size(), dtype, fault };
    // A kernel that faults takes the context with it, and the next process must skip it. A profile launches no graph.
    if is_lasting && !(fast == Fast::Graphs && turn.profile.is_some()) {
        entry(context, fast, dtype).write(&serde_json::to_vec(&check)?);
    }
    Ok(check)
}

/// Whether a fast kernel may be used. It warns, once, of one that may not.
pub fn passes(context: &Arc<GpuContext>, fast: Fast, dtype: DType) -> Result<bool> {
    let turn = context.turn()?;
    if let Some(&passed) = turn.verdicts.borrow().passed.get(&(fast, dtype)) {
        return Ok(passed);
    }
    turn.verdicts.borrow_mut().expect(fast, dtype);
    compile_expected(context)?;
    let KernelCheck { kernel, fault, .. } = check(context, fast, dtype)?;
    if let Some(fault) = &fault {
        let entry = entry(context, fast, dtype);
        let again = entry
            .path()
            .filter(|path| path.exists())
            .map_or(String::new(), |path| format!(". To check again, delete {}", path.display()));
        let device = &context.name;
        let name = &context.properties.name;
        crate::warn(&format!(
            "{kernel} in {dtype} is wrong on {device} ({name}), so its slower reference kernel runs: {fault}{again}"
        ));
    }
    turn.verdicts.borrow_mut().passed.insert((fast, dtype), fault.is_none());
    Ok(fault.is_none())
}

/// Checks every fast kernel in every type, and gives each verdict to `found`. Flash attention is checked at the usual
/// head sizes, and its verdicts on others are given if a model has asked for them.
pub fn check_all(context: &Arc<GpuContext>, mut found: impl FnMut(KernelCheck)) -> Result<()> {
    let mut all = Vec::new();
    for &dtype in dtypes_of(context.properties.architecture) {
        let is_listed = |&fast: &Fast| {
            matches!(fast.head_size(), None | Some(64 | 128)) || remembered(context, fast, dtype).is_some()
        };
        all.extend(Fast::all(dtype).into_iter().filter(is_listed).map(|fast| (fast, dtype)));
    }
    context.turn()?.verdicts.borrow_mut().expected.extend(&all);
    compile_expected(context)?;
    for (fast, dtype) in all {
        found(check(context, fast, dtype)?);
    }
    Ok(())
}

//! Checking each fast kernel against its reference kernel, once for each GPU and type.
//!
//! A kernel that has never met this hardware must not silently ruin a run, so one that differs is switched off.
//! The verdicts are remembered until the GPU, a library or a kernel's source changes.

mod probes;
mod rig;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mila_core::DType;
pub use probes::Fast;
use rig::Rig;
use serde::{Deserialize, Serialize};

use crate::backend::Cuda;
use crate::context::GpuContext;
use crate::memory::OutOfMemory;
use crate::store::Entry;

/// From rows of `Name => probe`, writes the enum [`Fast`] with the probe of each variant.
macro_rules! fast_kernels {
    ($($(#[$doc:meta])* $name:ident $(in $dtype:ident)? => $probe:expr,)*) => {
        /// An optimized kernel or code path that is checked on first use, and switched off if it fails.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Fast {
            $($(#[$doc])* $name,)*
        }

        const _: () = assert!([$(Fast::$name),*].len() <= 64, "`Trusted` needs a bit for each fast kernel");

        impl Fast {
            /// The fast kernels that exist for `dtype`, in the order in which they are checked.
            pub(super) fn for_dtype(dtype: DType) -> impl Iterator<Item = Self> {
                let all = [$((Self::$name, true $(&& dtype == DType::$dtype)?),)*];
                all.into_iter().filter_map(|(fast, exists)| exists.then_some(fast))
            }

            /// Runs a workload that reaches this kernel, and records its results in `rig`.
            pub(super) fn probe(self, rig: &mut Rig) -> Result<()> {
                let probe: fn(&mut Rig) -> Result<()> = match self {
                    $(Self::$name => $probe,)*
                };
                probe(rig)
            }
        }
    };
}
use fast_kernels;

/// The set of [`Fast`] kernels that may be used.
#[derive(Clone, Copy, Debug)]
pub struct Trusted(u64);

impl Trusted {
    pub const ALL: Self = Self(!0);

    pub fn has(self, fast: Fast) -> bool {
        self.0 >> fast as u32 & 1 != 0
    }

    fn of(members: impl IntoIterator<Item = Fast>) -> Self {
        Self(members.into_iter().fold(0, |bits, fast| bits | 1 << fast as u32))
    }
}

/// The verdict on one fast kernel.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KernelCheck {
    /// Its family, such as `FlashAttention`.
    pub kernel: String,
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

/// The verdicts for one type, remembered or made now, and the file that holds them.
pub fn checks(context: &Arc<GpuContext>, dtype: DType) -> Result<(Vec<KernelCheck>, Entry)> {
    let entry = Entry::new(
        &format!("check-{dtype}"),
        &format!("{:?} {:?}", context.properties.uuid, context.libraries),
    );
    let mut checks: Vec<KernelCheck> =
        entry.read().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
    for fast in Fast::for_dtype(dtype) {
        let kernel = format!("{fast:?}");
        if checks.iter().any(|check| check.kernel == kernel) {
            continue;
        }
        let run = |enabled: Option<Fast>| {
            let mut rig = Rig::new(Cuda::device(context, Some(Trusted::of(enabled))), dtype);
            fast.probe(&mut rig)?;
            anyhow::Ok(rig.results)
        };
        let reference = run(None)
            .with_context(|| format!("the reference kernels for {kernel} do not run on {}", context.name))?;
        let fault = match run(Some(fast)).and_then(|results| compare(&results, &reference, dtype)) {
            Err(error) if error.is::<OutOfMemory>() => return Err(error),
            Err(error) => Some(format!("{error:#}")),
            // Without a capture, the probe has compared ordinary launches with themselves.
            Ok(()) => context.turn()?.queue.borrow().refusal.clone().filter(|_| fast == Fast::Graphs),
        };
        checks.push(KernelCheck { kernel, dtype, fault });
        // Write after each check: a kernel that faults takes the context with it, and the next process must skip it.
        entry.write(&serde_json::to_vec(&checks)?);
    }
    Ok((checks, entry))
}

/// The fast kernels that may be used. It warns of the others.
pub fn trusted(context: &Arc<GpuContext>, dtype: DType) -> Result<Trusted> {
    let (checks, entry) = checks(context, dtype)?;
    let again =
        entry.path().map_or(String::new(), |path| format!(". To check again, delete {}", path.display()));
    for KernelCheck { kernel, fault, .. } in &checks {
        if let Some(fault) = fault {
            let device = &context.name;
            let name = &context.properties.name;
            crate::warn(&format!(
                "{kernel} in {dtype} is wrong on {device} ({name}), so its slower reference kernel runs: {fault}{again}"
            ));
        }
    }
    let passed =
        |fast: &Fast| checks.iter().any(|check| check.kernel == format!("{fast:?}") && check.fault.is_none());
    Ok(Trusted::of(Fast::for_dtype(dtype).filter(passed)))
}

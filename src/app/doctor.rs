//! The devices and libraries that mila finds: `mila doctor` as a function.
//!
//! ```
//! let found = mila::doctor::diagnose();
//! assert!(found.instruction_sets.iter().any(|name| name == "portable"));
//! println!("{} cores and {} GPUs", found.cores, found.cuda.cards.len());
//! ```

use mila_cpu::Isa;
pub use mila_cuda::{CardReport, CudaReport, KernelCheck, LibraryReport};
use serde::Serialize;

/// The devices and libraries that were found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The version of mila.
    pub version: &'static str,
    /// The cores that this process may use.
    pub cores: usize,
    /// The CPU's instruction sets that mila has kernels for, fastest first.
    pub instruction_sets: Vec<String>,
    /// NVIDIA's libraries and GPUs.
    pub cuda: CudaReport,
}

/// Looks for every device. A GPU whose fast kernels have not been checked yet is checked now.
pub fn diagnose() -> Diagnosis {
    Diagnosis {
        version: env!("CARGO_PKG_VERSION"),
        cores: std::thread::available_parallelism().map_or(1, usize::from),
        instruction_sets: Isa::available().iter().map(Isa::to_string).collect(),
        cuda: CudaReport::make(),
    }
}

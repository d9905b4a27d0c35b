//! Choosing a device.

use std::sync::Mutex;

use anyhow::{Context, Result, bail};
use mila_core::Device;
use mila_cpu::CpuOptions;
use mila_cuda::CudaOptions;

/// Opens `cpu`, `cuda` or `cuda:N`. With no name it opens the one in the `DEV` variable, else the first of CUDA
/// and the CPU that opens. If a GPU is there and can't be used, it says why on standard error.
///
/// ```
/// let device = mila::open_device(Some("cpu"), mila::CpuOptions::default().threads(2))?;
/// assert_eq!(device.to_string(), "cpu");
/// # Ok::<(), mila::Error>(())
/// ```
pub fn open_device(name: Option<&str>, cpu: CpuOptions) -> Result<Device> {
    open_preferring(name, cpu, || 0)
}

/// Like [`open_device`], and `default_gpu` gives the index of the GPU to use if the name has none.
pub(crate) fn open_preferring(
    name: Option<&str>,
    cpu: CpuOptions,
    default_gpu: impl Fn() -> usize,
) -> Result<Device> {
    match (name, std::env::var("DEV")) {
        (Some(name), _) => open_named(name, cpu, default_gpu),
        (None, Ok(name)) if !name.is_empty() => {
            open_named(&name, cpu, default_gpu).context("the DEV variable")
        }
        (None, _) => CudaOptions::default().card(default_gpu()).open().or_else(|error| {
            if !error.is::<mila_cuda::NoGpu>() {
                mila_cuda::warn(&format!("using the CPU, as the GPU can't be opened: {error:#}"));
            }
            cpu.open()
        }),
    }
}

fn open_named(name: &str, cpu: CpuOptions, default_gpu: impl Fn() -> usize) -> Result<Device> {
    let lower = name.to_ascii_lowercase();
    let gpu = if lower == "cuda" {
        Some(default_gpu())
    } else {
        lower.strip_prefix("cuda:").and_then(|index| index.parse::<usize>().ok())
    };
    match gpu {
        None if lower == "cpu" => cpu.open(),
        None => bail!("unknown device `{name}`; use cpu, cuda or cuda:N"),
        Some(index) => (CudaOptions::default().card(index).open())
            .with_context(|| format!("can't open {name} (`--device cpu` needs no GPU)")),
    }
}

/// The process-wide device, opened on first use as [`open_device`] would with no name.
pub fn default_device() -> Result<Device> {
    static DEFAULT: Mutex<Option<Device>> = Mutex::new(None);
    let mut default = DEFAULT.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    match &*default {
        Some(device) => Ok(device.clone()),
        None => Ok(default.insert(open_device(None, CpuOptions::default())?).clone()),
    }
}

/// Checks `--threads` and rayon's variables, and sizes the thread pool that tokenizers use.
#[cfg(feature = "cli")]
pub(crate) fn start_tokenizer_threads(threads: Option<usize>) -> Result<()> {
    use std::error::Error;

    threads.map(CpuOptions::check_threads).transpose()?;
    let mut wanted = threads;
    for variable in ["RAYON_NUM_THREADS", "RAYON_RS_NUM_CPUS"] {
        // To rayon, 0 and what is no number both mean the default.
        let count =
            std::env::var(variable).ok().and_then(|text| text.parse().ok()).filter(|&count| count > 0);
        if let Some(count) = count.filter(|_| wanted.is_none()) {
            CpuOptions::check_threads(count).with_context(|| format!("the {variable} variable"))?;
            wanted = Some(count);
        }
    }
    let Some(wanted) = wanted else { return Ok(()) };
    // Tokenizing gains nothing from more threads than cores.
    let threads = wanted.min(std::thread::available_parallelism().map_or(1, usize::from));
    match rayon::ThreadPoolBuilder::new().num_threads(threads).build_global() {
        // An error without a source says that the program around mila has made the pool already.
        Err(error) if error.source().is_some() => {
            Err(error).with_context(|| format!("can't start {threads} threads; ask for fewer"))
        }
        _ => Ok(()),
    }
}

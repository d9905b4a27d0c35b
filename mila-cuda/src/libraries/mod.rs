//! Finding NVIDIA's libraries in versions that work together, and the GPUs that they can serve.
//!
//! Each library is chosen once, on first use, and stays loaded until the process ends.

pub mod binding;
mod folders;
mod search;

use std::ffi::c_int;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;
use std::{env, fmt, fs};

use anyhow::{Context, Result, bail, ensure};
pub(crate) use binding::{call, status};
use cudarc::cublas::sys::libraryPropertyType;
use cudarc::driver::sys::CUresult;
pub use search::Search;
use search::Wanted;

use crate::context::DeviceProperties;

/// The first driver that can describe a kernel's parameters.
const OLDEST_DRIVER: Version = Version(12, 4);
/// The oldest and the newest major version of CUDA that mila is written for.
const OLDEST_MAJOR: i32 = 12;
const NEWEST_MAJOR: i32 = 13;

/// The error of a machine that simply has no GPU, or hides it on purpose, which is no reason for a warning.
#[derive(Debug)]
pub struct NoGpu(String);

impl fmt::Display for NoGpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for NoGpu {}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub i32, pub i32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// The driver. Its version is that of the newest CUDA that it runs.
pub fn driver() -> &'static Search {
    fn examine(library: &libloading::Library) -> Result<Version> {
        let mut version = 0;
        // SAFETY: the pointer is to a local. A stub fails every call.
        let asked = unsafe { call!([library] driver::cuDriverGetVersion(&mut version)) };
        ensure!(asked.is_ok() && version > 0, "it is the toolkit's stub, which is only for linking");
        Ok(Version(version / 1000, version % 1000 / 10))
    }
    static DRIVER: LazyLock<Search> = LazyLock::new(|| {
        let files: &[&str] = if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };
        let wanted = Wanted {
            name: "CUDA driver",
            files: files.iter().map(|&file| (file.into(), None)).collect(),
            companion: None,
            examine: &examine,
            advice: "install NVIDIA's driver, or start the container with `--gpus all`".into(),
        };
        wanted.search(&folders::for_driver())
    });
    &DRIVER
}

/// Why a library of this major version of CUDA can't be used.
fn version_fault(major: i32) -> Option<String> {
    match driver().chosen.as_ref().map(|driver| driver.version) {
        _ if major < OLDEST_MAJOR => Some(format!("it is for CUDA {major}, which is too old")),
        Some(driver) if major > driver.0 => {
            Some(format!("it is for CUDA {major}, but the driver runs only CUDA {driver}"))
        }
        _ => None,
    }
}

fn suiting_the_driver(version: Version) -> Result<Version> {
    match version_fault(version.0) {
        Some(fault) => bail!(fault),
        None => Ok(version),
    }
}

/// The newest major version of CUDA that suits the driver.
fn best_major() -> i32 {
    let driver = driver().chosen.as_ref().map_or(NEWEST_MAJOR, |driver| driver.version.0);
    driver.clamp(OLDEST_MAJOR, NEWEST_MAJOR)
}

/// The names of one of the toolkit's libraries, newest first. `on_windows` gives that of a major version there.
fn toolkit_files(stem: &str, on_windows: fn(i32) -> String) -> Vec<(String, Option<String>)> {
    let name = |major| if cfg!(windows) { on_windows(major) } else { format!("lib{stem}.so.{major}") };
    let versioned = (OLDEST_MAJOR..=NEWEST_MAJOR + 1).rev().map(|major| (name(major), version_fault(major)));
    versioned.chain([(format!("lib{stem}.so"), None)]).collect()
}

fn toolkit_advice(major: i32, pip: &str, conda: &str) -> String {
    // From CUDA 13 on, the packages' names have no suffix.
    let package = if major == 12 { format!("{pip}-cu12") } else { format!("'{pip}=={major}.*'") };
    format!(
        "run `pip install {package}` or `conda install -c conda-forge {conda} cuda-version={major}` in the active \
         environment, or install the CUDA {major} toolkit"
    )
}

/// The architectures that an NVRTC compiles for, such as 90.
fn known_architectures(nvrtc: &libloading::Library) -> Result<Vec<u32>> {
    let mut count = 0;
    // SAFETY: the list has room for `count` entries.
    unsafe {
        call!([nvrtc] nvrtc::nvrtcGetNumSupportedArchs(&mut count))?;
        let mut known: Vec<c_int> = vec![0; count as usize];
        call!([nvrtc] nvrtc::nvrtcGetSupportedArchs(known.as_mut_ptr()))?;
        Ok(known.into_iter().map(|architecture| architecture as u32).collect())
    }
}

/// An NVRTC loads without the library of its built-in headers, and then fails on every program.
fn expect_to_compile(nvrtc: &libloading::Library) -> Result<()> {
    let mut program = null_mut();
    // SAFETY: the strings are static, there are no headers or options, and the program is destroyed once.
    let compiled = unsafe {
        call!([nvrtc] nvrtc::nvrtcCreateProgram(&mut program, c"".as_ptr(), c"empty.cu".as_ptr(), 0, null(), null()))?;
        let compiled = call!([nvrtc] nvrtc::nvrtcCompileProgram(program, 0, null()));
        call!([nvrtc] nvrtc::nvrtcDestroyProgram(&mut program)).and(compiled)
    };
    compiled.context("it can't compile an empty program; is its nvrtc-builtins library beside it?")
}

/// The architectures of the machine's GPUs, newest first.
fn architectures() -> Vec<u32> {
    let gpus = (0..count_gpus().unwrap_or(0)).filter_map(|index| DeviceProperties::of(index).ok());
    let mut architectures = Vec::from_iter(gpus.map(|gpu| gpu.architecture));
    architectures.sort_by(|a, b| b.cmp(a));
    architectures
}

/// The newest major version of CUDA that suits the driver and the GPU. CUDA 13 has dropped all before sm_75.
fn major_for(architecture: Option<&u32>) -> i32 {
    if architecture.is_some_and(|&architecture| architecture < 75) { 12 } else { best_major() }
}

/// The kernels' compiler. It must know the machine's newest GPU.
pub fn nvrtc() -> &'static Search {
    static NVRTC: LazyLock<Search> = LazyLock::new(|| {
        let architectures = architectures();
        let examine = |library: &libloading::Library| {
            let mut version = Version(0, 0);
            // SAFETY: both pointers are to locals.
            unsafe { call!([library] nvrtc::nvrtcVersion(&mut version.0, &mut version.1))? };
            suiting_the_driver(version)?;
            expect_to_compile(library)?;
            if let Some(newest) = architectures.first() {
                ensure!(
                    known_architectures(library)?.contains(newest),
                    "version {version} can't compile for sm_{newest}"
                );
            }
            Ok(version)
        };
        let wanted = Wanted {
            name: "NVRTC",
            files: toolkit_files("nvrtc", |major| format!("nvrtc64_{major}0_0.dll")),
            companion: Some(if cfg!(windows) { "nvrtc-builtins64_" } else { "libnvrtc-builtins.so." }),
            examine: &examine,
            advice: toolkit_advice(major_for(architectures.first()), "nvidia-cuda-nvrtc", "cuda-nvrtc"),
        };
        wanted.search(&folders::for_toolkit())
    });
    &NVRTC
}

pub fn cublas() -> &'static Search {
    static CUBLAS: LazyLock<Search> = LazyLock::new(|| {
        let architectures = architectures();
        let major = major_for(architectures.first());
        let examine = |library: &libloading::Library| {
            let mut version = Version(0, 0);
            // SAFETY: both pointers are to locals.
            unsafe {
                call!([library] cublas::cublasGetProperty(libraryPropertyType::MAJOR_VERSION, &mut version.0))?;
                call!([library] cublas::cublasGetProperty(libraryPropertyType::MINOR_VERSION, &mut version.1))?;
            }
            suiting_the_driver(version)?;
            ensure!(version.0 == major || major == best_major(), "version {version} has dropped this GPU");
            let is_blackwell = architectures.first().is_some_and(|&newest| newest >= 100);
            ensure!(!is_blackwell || version >= Version(12, 8), "version {version} is older than this GPU");
            Ok(version)
        };
        let wanted = Wanted {
            name: "cuBLAS",
            files: toolkit_files("cublas", |major| format!("cublas64_{major}.dll")),
            companion: Some(if cfg!(windows) { "cublasLt64_" } else { "libcublasLt.so." }),
            examine: &examine,
            advice: toolkit_advice(major, "nvidia-cublas", "libcublas"),
        };
        wanted.search(&folders::for_toolkit())
    });
    &CUBLAS
}

/// NCCL, which only several ranks need.
pub fn nccl() -> &'static Search {
    fn examine(library: &libloading::Library) -> Result<Version> {
        let mut version = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!([library] nccl::ncclGetVersion(&mut version))? };
        // Up to 2.8 the number had one digit fewer.
        ensure!(version >= 20_900, "it is older than 2.9");
        Ok(Version(version / 10_000, version / 100 % 100))
    }
    static NCCL: LazyLock<Search> = LazyLock::new(|| {
        let wanted = Wanted {
            name: "NCCL",
            files: ["libnccl.so.2", "libnccl.so"].map(|file| (file.into(), None)).into(),
            companion: None,
            examine: &examine,
            advice: format!("to train on several GPUs, run `pip install nvidia-nccl-cu{}`", best_major()),
        };
        wanted.search(&folders::for_toolkit())
    });
    &NCCL
}

/// Whether `devices`, Linux's folder of PCI devices, has a display or 3D controller of NVIDIA's.
fn has_nvidia_gpu(devices: &Path) -> bool {
    fs::read_dir(devices).into_iter().flatten().flatten().any(|device| {
        let starts = |file, start| {
            fs::read_to_string(device.path().join(file)).is_ok_and(|text| text.starts_with(start))
        };
        starts("vendor", "0x10de") && starts("class", "0x03")
    })
}

/// The error for a machine on which no GPU can be reached. It is a [`NoGpu`] unless there is a sign of one.
fn unreachable_gpu(problem: String, has_stub: bool) -> anyhow::Error {
    let is_hidden = env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|list| list.is_empty() || list == "-1");
    if is_hidden {
        NoGpu(problem).into()
    } else if has_nvidia_gpu(Path::new("/sys/bus/pci/devices")) {
        anyhow::anyhow!("the machine has an NVIDIA GPU, but {problem}")
    } else if has_stub {
        anyhow::anyhow!(problem)
    } else {
        NoGpu(problem).into()
    }
}

/// Starts the driver, and gives the number of its GPUs, which is at least one.
pub fn count_gpus() -> Result<usize> {
    let search = driver();
    let found =
        search.get().map_err(|error| unreachable_gpu(error.to_string(), !search.passed_over.is_empty()))?;
    let mut count = 0 as c_int;
    // SAFETY: the count outlives the call.
    unsafe {
        match status!(driver::cuInit(0))? {
            CUresult::CUDA_SUCCESS => call!(driver::cuDeviceGetCount(&mut count))?,
            CUresult::CUDA_ERROR_NO_DEVICE => {}
            status => bail!("the CUDA driver did not start ({status:?}); see what `nvidia-smi` says"),
        }
    }
    if count == 0 {
        let problem = "the CUDA driver sees no GPU; check CUDA_VISIBLE_DEVICES and `nvidia-smi`";
        return Err(unreachable_gpu(problem.into(), false));
    }
    let version = found.version;
    ensure!(
        version >= OLDEST_DRIVER,
        "the driver runs CUDA {version}, and mila needs {OLDEST_DRIVER} or later; update NVIDIA's driver"
    );
    Ok(count as usize)
}

/// The versions of the three libraries that every GPU needs.
#[derive(Clone, Copy, Debug)]
pub struct Libraries {
    pub driver: Version,
    pub nvrtc: Version,
    pub cublas: Version,
}

impl Libraries {
    /// Finds the libraries, and checks that they can serve a GPU of this architecture, such as 90.
    pub fn find(architecture: u32) -> Result<Self> {
        let (nvrtc, cublas) = match (nvrtc().get(), cublas().get()) {
            (Err(first), Err(second)) => bail!("{first}. {second}"),
            (nvrtc, cublas) => (nvrtc?, cublas?),
        };
        ensure!(
            known_architectures(&nvrtc.handle)?.contains(&architecture),
            "NVRTC {} can't compile for sm_{architecture}; hide the newer GPUs with CUDA_VISIBLE_DEVICES, so that \
             another is chosen",
            nvrtc.version
        );
        Ok(Self { driver: driver().get()?.version, nvrtc: nvrtc.version, cublas: cublas.version })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_is_told_from_other_pci_devices() {
        // An H100, a desktop GPU, its audio function, and another maker's GPU.
        let table = [
            ("0x10de", "0x030200", true),
            ("0x10de", "0x030000", true),
            ("0x10de", "0x040300", false),
            ("0x8086", "0x030000", false),
        ];
        for (vendor, class, expected) in table {
            let devices = tempfile::tempdir().unwrap();
            let device = devices.path().join("0000:01:00.0");
            fs::create_dir(&device).unwrap();
            fs::write(device.join("vendor"), format!("{vendor}\n")).unwrap();
            fs::write(device.join("class"), format!("{class}\n")).unwrap();
            assert_eq!(has_nvidia_gpu(devices.path()), expected, "{vendor} {class}");
        }
    }
}

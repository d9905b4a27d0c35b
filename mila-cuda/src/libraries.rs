//! Finding NVIDIA's libraries, and their error codes.
//!
//! cudarc panics on a library or a symbol that is missing, so nothing else may call it before these checks pass.

use std::ffi::c_int;
use std::fmt;

use anyhow::{Result, anyhow, ensure};
use cudarc::cublas::sys as blas;
use cudarc::driver::sys as driver;
use cudarc::nvrtc::sys as nvrtc;

/// The first driver that can describe a kernel's parameters.
const OLDEST_DRIVER: Version = Version(12, 4);
pub const TOOLKIT_ADVICE: &str =
    "install the CUDA toolkit, 12 or 13, and put its libraries on the search path (LD_LIBRARY_PATH on Linux)";

/// The error of a machine that simply has no GPU, which is no reason for a warning.
#[derive(Debug)]
pub struct NoGpu(&'static str);

impl fmt::Display for NoGpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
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

/// Calls a function of the driver, NVRTC or cuBLAS, and names it if it fails. All return 0 for success.
macro_rules! call {
    ($library:ident::$function:ident($($argument:expr),* $(,)?)) => {
        match cudarc::$library::sys::$function($($argument),*) {
            status if status as u32 == 0 => Ok(()),
            status => Err(anyhow::anyhow!("{} failed with {status:?}", stringify!($function))),
        }
    };
}
pub(crate) use call;

/// The newest CUDA that the driver runs.
pub fn driver_version() -> Result<Version> {
    let mut version = 0;
    // SAFETY: loading NVIDIA's library runs only its initialisers, and every version has this function.
    unsafe {
        ensure!(
            driver::is_culib_present(),
            NoGpu("no CUDA driver (libcuda) was found; install NVIDIA's driver")
        );
        if call!(driver::cuDriverGetVersion(&mut version)).is_err() {
            return Err(NoGpu("libcuda is the toolkit's stub, not a driver; install NVIDIA's driver").into());
        }
    }
    Ok(Version(version / 1000, version % 1000 / 10))
}

/// Starts the driver, and gives the number of its GPUs, which is at least one.
pub fn count_gpus() -> Result<usize> {
    let version = driver_version()?;
    let mut count = 0 as c_int;
    // SAFETY: the library is there, and the count outlives the call.
    unsafe {
        match driver::cuInit(0) {
            driver::CUresult::CUDA_SUCCESS => call!(driver::cuDeviceGetCount(&mut count))?,
            driver::CUresult::CUDA_ERROR_NO_DEVICE | driver::CUresult::CUDA_ERROR_STUB_LIBRARY => {}
            status => {
                return Err(anyhow!(
                    "the CUDA driver did not start ({status:?}); see what `nvidia-smi` says"
                ));
            }
        }
    }
    ensure!(count > 0, NoGpu("the CUDA driver sees no GPU; check CUDA_VISIBLE_DEVICES and `nvidia-smi`"));
    ensure!(
        version >= OLDEST_DRIVER,
        "the driver runs CUDA {version}, and mila needs {OLDEST_DRIVER} or later; update NVIDIA's driver"
    );
    Ok(count as usize)
}

pub fn nvrtc_version() -> Result<Version> {
    let mut version = Version(0, 0);
    // SAFETY: loading NVIDIA's library runs only its initialisers, and each pointer is to a local.
    unsafe {
        ensure!(
            nvrtc::is_culib_present(),
            "NVRTC (libnvrtc), which compiles the kernels, was not found; {TOOLKIT_ADVICE}"
        );
        call!(nvrtc::nvrtcVersion(&mut version.0, &mut version.1))?;
    }
    Ok(version)
}

pub fn cublas_version() -> Result<Version> {
    let mut version = Version(0, 0);
    // SAFETY: loading NVIDIA's library runs only its initialisers, and each pointer is to a local.
    unsafe {
        ensure!(blas::is_culib_present(), "cuBLAS (libcublas) was not found; {TOOLKIT_ADVICE}");
        call!(cublas::cublasGetProperty(blas::libraryPropertyType::MAJOR_VERSION, &mut version.0))?;
        call!(cublas::cublasGetProperty(blas::libraryPropertyType::MINOR_VERSION, &mut version.1))?;
    }
    Ok(version)
}

/// The three libraries, known to work together.
#[derive(Clone, Copy, Debug)]
pub struct Libraries {
    pub driver: Version,
    pub nvrtc: Version,
    pub cublas: Version,
}

impl Libraries {
    /// Finds the libraries, and checks that they can serve a GPU of this architecture, such as 90.
    pub fn find(architecture: u32) -> Result<Self> {
        let found = Self { driver: driver_version()?, nvrtc: nvrtc_version()?, cublas: cublas_version()? };
        for (name, version) in [("NVRTC", found.nvrtc), ("cuBLAS", found.cublas)] {
            ensure!(version.0 >= 12, "{name} is {version}, which is too old; {TOOLKIT_ADVICE}");
            ensure!(
                version.0 <= found.driver.0,
                "{name} is {version}, but the driver runs only CUDA {}; update the driver, or use that toolkit",
                found.driver
            );
        }
        let mut count = 0;
        // SAFETY: every NVRTC from 12 has these, and the list has room for `count` entries.
        let known = unsafe {
            call!(nvrtc::nvrtcGetNumSupportedArchs(&mut count))?;
            let mut known = vec![0; count as usize];
            call!(nvrtc::nvrtcGetSupportedArchs(known.as_mut_ptr()))?;
            known
        };
        ensure!(
            known.contains(&(architecture as c_int)),
            "NVRTC {} can't compile for sm_{architecture}, only for {known:?}; install a toolkit that knows this GPU",
            found.nvrtc
        );
        Ok(found)
    }
}

//! Compiling a kernel file with NVRTC.

use std::ffi::{CStr, CString, c_char};
use std::fmt;
use std::ptr::null_mut;

use anyhow::{Context, Result};
use mila_core::DType;
use mila_kernels::{HEADERS, SOURCES};

use crate::libraries::call;

/// The types that kernels compute on.
pub const DTYPES: [DType; 3] = [DType::F32, DType::BF16, DType::F16];
/// The first architecture with bf16 on its tensor cores.
pub const AMPERE: u32 = 80;
/// The head sizes that flash attention is compiled for. A head between two of them is padded to the larger.
pub const FLASH_HEADS: [usize; 6] = [32, 64, 96, 128, 192, 256];

/// The types that a GPU computes in.
pub fn dtypes_of(architecture: u32) -> &'static [DType] {
    if architecture >= AMPERE { &DTYPES } else { &DTYPES[..1] }
}

/// What a file is specialised for, beside its element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Variant {
    /// One element at a time, for any size.
    Plain,
    /// 16 bytes at a time.
    Wide,
    /// Flash attention for this head size.
    Head(usize),
}

impl Variant {
    /// Whether its accesses are of 16 bytes.
    pub fn is_wide(self) -> bool {
        self != Self::Plain
    }
}

/// A translation unit: a kernel file, with the type and the variant that it is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Unit {
    pub file: &'static str,
    pub dtype: DType,
    pub variant: Variant,
}

/// A unit that did not compile. It has its own type so that the self-check does not remember it as a wrong result.
#[derive(Debug)]
pub(crate) struct CompileError {
    unit: Unit,
    architecture: u32,
}

impl fmt::Display for CompileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Unit { file, dtype, variant } = self.unit;
        write!(f, "can't compile {file} for sm_{} in {dtype}", self.architecture)?;
        if let Variant::Head(size) = variant {
            write!(f, " with heads of {size}")?;
        }
        Ok(())
    }
}

impl Unit {
    /// Every unit that a GPU of this architecture can be given.
    pub fn all(architecture: u32) -> Vec<Self> {
        let mut units = Vec::new();
        for &dtype in dtypes_of(architecture) {
            for file in SOURCES.iter().map(|source| source.name) {
                let is_f32 = dtype == DType::F32;
                let variants = match file {
                    _ if file.starts_with("flash") && !is_f32 => FLASH_HEADS.map(Variant::Head).into(),
                    _ if file.ends_with("_mma.cu") && !is_f32 => vec![Variant::Wide],
                    _ if file.starts_with("flash") || file.ends_with("_mma.cu") => vec![],
                    "array.cu" | "map.cu" | "profile.cu" | "ptx_probe.cu" | "quantize.cu" => {
                        Vec::from_iter(is_f32.then_some(Variant::Plain))
                    }
                    "optimizer.cu" if !is_f32 => vec![],
                    "muon.cu" if dtype == DType::F16 => vec![],
                    "delta_rule.cu" | "grouped.cu" | "muon.cu" | "router.cu" | "sampler.cu" => {
                        vec![Variant::Plain]
                    }
                    _ => vec![Variant::Plain, Variant::Wide],
                };
                units.extend(variants.into_iter().map(|variant| Self { file, dtype, variant }));
            }
        }
        units
    }

    pub(crate) fn options(&self, architecture: u32) -> Vec<String> {
        let mut options = vec![
            "--std=c++17".into(),
            // Generic lambdas need it.
            "--device-as-default-execution-space".into(),
            format!("--gpu-architecture=sm_{architecture}"),
            format!("-DELEMENT={}", self.dtype),
            format!("-DWIDE={}", u8::from(self.variant.is_wide())),
        ];
        if let Variant::Head(size) = self.variant {
            options.push(format!("-DHEAD={size}"));
        }
        options
    }

    /// The cubin for one architecture, such as 90.
    pub fn compile(&self, architecture: u32, extra_options: &[&str]) -> Result<Vec<u8>> {
        let source = SOURCES.iter().find(|source| source.name == self.file).context("no such kernel file")?;
        let mut options = self.options(architecture);
        options.extend(extra_options.iter().map(|&option| option.into()));
        compile(source.name, source.text, &options).context(CompileError { unit: *self, architecture })
    }
}

/// Pointers to C strings, as NVRTC takes them, and the strings that must outlive those pointers.
fn c_strings<'a>(strings: impl Iterator<Item = &'a str>) -> Result<(Vec<*const c_char>, Vec<CString>)> {
    let owned = strings.map(CString::new).collect::<Result<Vec<_>, _>>()?;
    Ok((owned.iter().map(|string| string.as_ptr()).collect(), owned))
}

pub(crate) fn compile(name: &str, source: &str, options: &[String]) -> Result<Vec<u8>> {
    let name = CString::new(name)?;
    let source = CString::new(source)?;
    let (texts, _texts) = c_strings(HEADERS.iter().map(|header| header.text))?;
    let (names, _names) = c_strings(HEADERS.iter().map(|header| header.name))?;
    let (options, _options) = c_strings(options.iter().map(String::as_str))?;
    let mut program = null_mut();
    let mut size = 0;
    // SAFETY: the strings outlive the program, and each buffer has the size just asked for.
    unsafe {
        let headers = texts.len() as i32;
        call!(nvrtc::nvrtcCreateProgram(
            &mut program,
            source.as_ptr(),
            name.as_ptr(),
            headers,
            texts.as_ptr(),
            names.as_ptr()
        ))?;
        let mut finish = || -> Result<Vec<u8>> {
            if let Err(error) =
                call!(nvrtc::nvrtcCompileProgram(program, options.len() as i32, options.as_ptr()))
            {
                call!(nvrtc::nvrtcGetProgramLogSize(program, &mut size))?;
                let mut log = vec![0u8; size + 1];
                call!(nvrtc::nvrtcGetProgramLog(program, log.as_mut_ptr().cast()))?;
                return Err(error.context(CStr::from_bytes_until_nul(&log)?.to_string_lossy().into_owned()));
            }
            call!(nvrtc::nvrtcGetCUBINSize(program, &mut size))?;
            let mut cubin = vec![0u8; size];
            call!(nvrtc::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()))?;
            Ok(cubin)
        };
        let cubin = finish();
        call!(nvrtc::nvrtcDestroyProgram(&mut program)).and(cubin)
    }
}

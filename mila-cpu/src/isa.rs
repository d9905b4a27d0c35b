//! The instruction sets that kernels exist for.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};

use crate::simd;

/// An instruction set of the CPU back end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Isa {
    /// x86-64 with AVX-512F and AVX-512BW.
    Avx512,
    /// x86-64 with AVX2, FMA and F16C.
    Avx2,
    /// 64-bit Arm.
    Neon,
    /// Plain Rust, for any machine.
    Portable,
}

impl Isa {
    const ALL: [Self; 4] = [Self::Avx512, Self::Avx2, Self::Neon, Self::Portable];

    /// The instruction sets that this machine has, fastest first.
    pub fn available() -> Vec<Self> {
        Self::ALL.into_iter().filter(|&isa| simd::Token::detect(isa).is_some()).collect()
    }

    /// The name, as the `MILA_ISA` variable spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Neon => "neon",
            Self::Portable => "portable",
        }
    }

    pub(crate) fn list(sets: &[Self]) -> String {
        sets.iter().map(|isa| isa.name()).collect::<Vec<_>>().join(", ")
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Isa {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|isa| isa.name().eq_ignore_ascii_case(name));
        found.with_context(|| {
            format!("unknown instruction set `{name}`; use one of {}", Self::list(&Self::ALL))
        })
    }
}

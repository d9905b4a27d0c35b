//! What the kernels ask of the processor, beyond its instruction set.

use std::sync::LazyLock;

/// The L2 cache to assume where the processor does not say.
const USUAL_L2_BYTES: usize = 512 << 10;

pub struct Processor {
    /// The L2 cache of one core, which sizes the GEMM's blocks and changes no result.
    pub l2_bytes: usize,
    /// Whether a core multiplies two 256-bit vectors of integers in a cycle, as it does two of floats.
    pub has_two_integer_multipliers: bool,
    /// Whether it can add two more meanwhile, at any width. That changes no result.
    pub has_four_integer_adders: bool,
}

pub static PROCESSOR: LazyLock<Processor> = LazyLock::new(detect);

#[cfg(target_arch = "x86_64")]
fn detect() -> Processor {
    const ZEN_3_FAMILY: u8 = 0x19;
    let cpuid = raw_cpuid::CpuId::new();
    let l2 = cpuid.get_cache_parameters().and_then(|mut caches| caches.find(|cache| cache.level() == 2));
    let l2_bytes = l2.map_or(USUAL_L2_BYTES, |l2| {
        l2.associativity() * l2.physical_line_partitions() * l2.coherency_line_size() * l2.sets()
    });
    let is_from = |name: &str| cpuid.get_vendor_info().is_some_and(|vendor| vendor.as_str() == name);
    let is_recent_zen = is_from("AuthenticAMD")
        && cpuid.get_feature_info().is_some_and(|info| info.family_id() >= ZEN_3_FAMILY);
    // Skylake brought both the second multiplier and this instruction.
    let is_recent_intel = is_from("GenuineIntel")
        && cpuid.get_extended_feature_info().is_some_and(|info| info.has_clflushopt());
    Processor {
        l2_bytes,
        has_two_integer_multipliers: is_recent_zen || is_recent_intel,
        has_four_integer_adders: is_recent_zen,
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn detect() -> Processor {
    Processor { l2_bytes: USUAL_L2_BYTES, has_two_integer_multipliers: false, has_four_integer_adders: false }
}

//! Prefetch hints. They never fault, so an address need not be valid.

/// Prefetches the cache line at `address` into L1.
#[inline(always)]
pub fn prefetch<P>(address: *const P) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it reads nothing, and every x86-64 has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    let _ = address;
}

/// Prefetches the cache line at `address` into L2 only.
#[inline(always)]
pub fn prefetch_l2<P>(address: *const P) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as above.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T1);
    }
    let _ = address;
}

/// Prefetches the cache line at `address` into L1, to be written. It is then taken from other cores at once.
#[inline(always)]
pub fn prefetch_to_write<P>(address: *const P) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it writes nothing, and an x86-64 that lacks it ignores it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    let _ = address;
}

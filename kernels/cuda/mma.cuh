// Tensor cores for the module's element type, which must be bf16 or f16. They need sm_80.
#pragma once
#include "prelude.cuh"

template <class S>
constexpr bool IS_BF16 = false;
template <>
constexpr bool IS_BF16<bf16> = true;

static_assert(sizeof(T) == 2 && WIDE, "tensor cores take 16-bit types, 16 bytes at a time");

// See `mma_bf16` for which lane holds what.
DEVICE void mma(float (&acc)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    IS_BF16<T> ? mma_bf16(acc, a, b0, b1) : mma_f16(acc, a, b0, b1);
}

DEVICE unsigned pair_of(float low, float high) { return narrow_pair(T{}, low, high); }

DEVICE unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
    return IS_BF16<T> ? fma_bf16_pairs(a, b, c) : fma_f16_pairs(a, b, c);
}

// The shuffle tells the compiler that the lanes agree, so that branches on it are uniform.
DEVICE int uniform_warp() { return __shfl_sync(ALL_LANES, warp_in_block(), 0); }

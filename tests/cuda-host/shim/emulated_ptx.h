// Host implementations of the inline-PTX wrappers in kernels/cuda/ptx.cuh.
#pragma once
#include "abi.h"
#include "arithmetic.h"
#include "language.h"

inline unsigned char* dynamic_shared() { return cuda_host::dynamic_shared(); }

inline unsigned short float_to_bf16_bits(float value) { return cuda_host::to_bf16(value); }
inline unsigned pack_bf16(float low, float high) {
    return cuda_host::to_bf16(low) | unsigned(cuda_host::to_bf16(high)) << 16;
}
inline unsigned short float_to_f16_bits(float value) { return cuda_host::to_f16(value); }
inline unsigned pack_f16(float low, float high) {
    return cuda_host::to_f16(low) | unsigned(cuda_host::to_f16(high)) << 16;
}
inline float f16_bits_to_float(unsigned short bits) { return cuda_host::from_f16(bits); }
inline float fast_exp2(float x) { return x < -126.0f ? 0.0f : exp2f(x); }
inline unsigned mask_and_flip(unsigned bits, unsigned mask, unsigned flips) { return (bits & mask) ^ flips; }
inline void store_16_bytes(void* global, uint4 words) { *static_cast<uint4*>(global) = words; }

#if __CUDA_ARCH__ >= 800

inline void mma_bf16(float (&acc)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    cuda_host::mma(cuda_host::Collective::MmaBf16, acc, a, b0, b1);
}
inline void mma_f16(float (&acc)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    cuda_host::mma(cuda_host::Collective::MmaF16, acc, a, b0, b1);
}
// A sum that f32 can't hold is rounded twice here, and once on a GPU. The kernels make no such sum.
inline unsigned fma_bf16_pairs(unsigned a, unsigned b, unsigned c) {
    using cuda_host::from_bf16;
    const auto half = [&](int by) { return fmaf(from_bf16(a >> by), from_bf16(b >> by), from_bf16(c >> by)); };
    return pack_bf16(half(0), half(16));
}
inline unsigned fma_f16_pairs(unsigned a, unsigned b, unsigned c) {
    using cuda_host::from_f16;
    const auto half = [&](int by) { return fmaf(from_f16(a >> by), from_f16(b >> by), from_f16(c >> by)); };
    return pack_f16(half(0), half(16));
}
inline void load_matrices(unsigned (&r)[4], const void* shared_row) {
    cuda_host::load_matrices(cuda_host::Collective::LoadMatrices, r, shared_row);
}
inline void load_matrices_transposed(unsigned (&r)[4], const void* shared_row) {
    cuda_host::load_matrices(cuda_host::Collective::LoadMatricesTransposed, r, shared_row);
}
inline void copy_async(void* shared, const void* global, bool present) {
    cuda_host::copy_async(shared, global, present);
}
inline void commit_copies() { cuda_host::commit_copies(); }
template <int PENDING> void wait_copies() { cuda_host::wait_copies(PENDING); }

#endif

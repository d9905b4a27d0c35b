// All the inline PTX, in small wrappers. tests/cuda-host/shim/emulated_ptx.h emulates each one.
#pragma once
#ifndef MILA_EMULATED_PTX

// The launch's dynamic shared memory.
__device__ __forceinline__ unsigned char* dynamic_shared() {
    extern __shared__ __align__(128) unsigned char dynamic_shared_bytes[];
    return dynamic_shared_bytes;
}

// Rounds to nearest even. Every NaN becomes 0x7fff.
__device__ __forceinline__ unsigned short float_to_bf16_bits(float value) {
#if __CUDA_ARCH__ >= 800
    unsigned short bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    const unsigned bits = __float_as_uint(value);
    if ((bits & 0x7fffffffu) > 0x7f800000u) return 0x7fff;
    return (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
#endif
}

// Two bf16 values, `low` first in memory.
__device__ __forceinline__ unsigned pack_bf16(float low, float high) {
#if __CUDA_ARCH__ >= 800
    unsigned bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
#else
    return float_to_bf16_bits(low) | unsigned(float_to_bf16_bits(high)) << 16;
#endif
}

__device__ __forceinline__ unsigned short float_to_f16_bits(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// Two f16 values, `low` first in memory.
__device__ __forceinline__ unsigned pack_f16(float low, float high) {
#if __CUDA_ARCH__ >= 800
    unsigned bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
#else
    return float_to_f16_bits(low) | unsigned(float_to_f16_bits(high)) << 16;
#endif
}

__device__ __forceinline__ float f16_bits_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// 2^x within 2 ulp. Subnormal results become 0, as does 2^-inf.
__device__ __forceinline__ float fast_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

// `(bits & mask) ^ flips` in one instruction. With two constants, the compiler makes two.
__device__ __forceinline__ unsigned mask_and_flip(unsigned bits, unsigned mask, unsigned flips) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(flips));
    return bits;
}

// One aligned store to global memory. The compiler may split an assignment, even of a `uint4`, into four.
__device__ __forceinline__ void store_16_bytes(void* global, uint4 words) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(__cvta_generic_to_global(global)), "r"(words.x), "r"(words.y), "r"(words.z),
                   "r"(words.w)
                 : "memory");
}

#if __CUDA_ARCH__ >= 800

// `a * b + c` in each half of the words, rounded once.
__device__ __forceinline__ unsigned fma_bf16_pairs(unsigned a, unsigned b, unsigned c) {
    unsigned bits;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(bits) : "r"(a), "r"(b), "r"(c));
    return bits;
}

__device__ __forceinline__ unsigned fma_f16_pairs(unsigned a, unsigned b, unsigned c) {
    unsigned bits;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(bits) : "r"(a), "r"(b), "r"(c));
    return bits;
}

// acc[16, 8] += a[16, 16] * b[16, 8], by a whole warp. With g = lane / 4 and t = lane % 4 * 2, a lane holds
//   a:   rows g, g + 8, g, g + 8 at columns t, t, t + 8, t + 8, each register with the next column too
//   b:   column g at rows t and t + 1 (b0), and t + 8 and t + 9 (b1)
//   acc: (g, t), (g, t + 1), (g + 8, t), (g + 8, t + 1)
__device__ __forceinline__ void mma_bf16(float (&acc)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ __forceinline__ void mma_f16(float (&acc)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Loads four 8 x 8 matrices of 16-bit values, by a whole warp. Lane 8 * i + j points to row j of matrix i,
// 16-byte aligned. r[i] gets (g, t) and (g, t + 1) of matrix i.
__device__ __forceinline__ void load_matrices(unsigned (&r)[4], const void* shared_row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(unsigned(__cvta_generic_to_shared(shared_row)))
                 : "memory");
}

// As load_matrices, but r[i] gets (t, g) and (t + 1, g).
__device__ __forceinline__ void load_matrices_transposed(unsigned (&r)[4], const void* shared_row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(unsigned(__cvta_generic_to_shared(shared_row)))
                 : "memory");
}

// Starts to copy 16 aligned bytes. Unless `present`, it reads nothing and writes zeros.
__device__ __forceinline__ void copy_async(void* shared, const void* global, bool present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(unsigned(__cvta_generic_to_shared(shared))), "l"(__cvta_generic_to_global(global)),
                   "r"(present ? 16 : 0)
                 : "memory");
}

// Closes a group of this thread's copies. It may be empty.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the newest PENDING groups of this thread. Other threads need a barrier to see them.
template <int PENDING>
__device__ __forceinline__ void wait_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

#endif
#endif

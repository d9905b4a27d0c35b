// CUDA C++ for g++: keywords, vector types, barriers, warp functions and atomics.
// __global__, __launch_bounds__ and __shared__ are left for nvrtc/rewrite.cpp.
#pragma once
#include "abi.h"

#define __device__
#define __host__
#define __constant__ const
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((condition) ? void() : cuda_host::fail("false assumption " #condition))

using size_t = unsigned long;
using ptrdiff_t = long;
extern "C" int printf(const char*, ...);

static constexpr const uint3& threadIdx = cuda_host::place.thread;
static constexpr const uint3& blockIdx = cuda_host::place.block;
static constexpr const uint3& blockDim = cuda_host::place.block_size;
static constexpr const uint3& gridDim = cuda_host::place.grid_size;
static const volatile int warpSize = 32; // not a constant expression in CUDA

#define CUDA_HOST_VECTORS(name, T) \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
    struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; }; \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
CUDA_HOST_VECTORS(float, float)
CUDA_HOST_VECTORS(int, int)
CUDA_HOST_VECTORS(uint, unsigned)
CUDA_HOST_VECTORS(ushort, unsigned short)
CUDA_HOST_VECTORS(uchar, unsigned char)

namespace cuda_host {

template <class T> T read_argument(const char* bytes) {
    struct Raw {
        char bytes[sizeof(T)];
    } raw;
    __builtin_memcpy(&raw, bytes, sizeof(T));
    return __builtin_bit_cast(T, raw);
}

template <auto KERNEL> struct Signature;
template <class... Arguments, void (*KERNEL)(Arguments...)> struct Signature<KERNEL> {
    static_assert(sizeof...(Arguments) <= MAX_PARAMETERS);

    // Each argument sits at the next multiple of its alignment.
    static constexpr Kernel describe(unsigned max_threads) {
        Kernel kernel{call<__integer_pack(sizeof...(Arguments))...>, max_threads, 0, 0, {}, {}};
        [[maybe_unused]] auto add = [&](unsigned size, unsigned alignment) {
            const unsigned offset = (kernel.bytes + alignment - 1) / alignment * alignment;
            kernel.offsets[kernel.parameters] = offset;
            kernel.sizes[kernel.parameters++] = size;
            kernel.bytes = offset + size;
        };
        (add(sizeof(Arguments), alignof(Arguments)), ...);
        return kernel;
    }

    template <int... I> static void call([[maybe_unused]] const char* bytes) {
        [[maybe_unused]] static constexpr Kernel kernel = describe(0);
        KERNEL(read_argument<Arguments>(bytes + kernel.offsets[I])...);
    }
};

constexpr unsigned launch_bound(unsigned threads = 1024, unsigned = 0, unsigned = 0) { return threads; }

template <class T> T shuffle(unsigned mask, T value, int source, int width) {
    if (width < 1 || width > 32 || (width & (width - 1))) fail("a shuffle's width is %d", width);
    unsigned long long bits = 0;
    __builtin_memcpy(&bits, &value, sizeof(T));
    bits = exchange(Collective::Shuffle, mask, bits, source);
    __builtin_memcpy(&value, &bits, sizeof(T));
    return value;
}

} // namespace cuda_host

#define CUDA_HOST_SITE const char *file = __builtin_FILE(), int line = __builtin_LINE()
inline void __syncthreads(CUDA_HOST_SITE) { cuda_host::barrier(false, file, line); }
inline int __syncthreads_count(int vote, CUDA_HOST_SITE) { return cuda_host::barrier(vote, file, line); }
inline int __syncthreads_or(int vote, CUDA_HOST_SITE) { return cuda_host::barrier(vote, file, line) != 0; }
inline int __syncthreads_and(int vote, CUDA_HOST_SITE) { return cuda_host::barrier(!vote, file, line) == 0; }
inline long long clock64() { return __builtin_ia32_rdtsc(); }
inline void __threadfence() { asm volatile("" ::: "memory"); }
inline void __threadfence_block() { __threadfence(); }
[[noreturn]] inline void __trap() { cuda_host::fail("__trap() was called"); }

inline void __syncwarp(unsigned mask = ~0u) { cuda_host::exchange(cuda_host::Collective::Sync, mask, 0, 0); }
inline unsigned __ballot_sync(unsigned mask, int vote) {
    return cuda_host::exchange(cuda_host::Collective::Ballot, mask, vote != 0, 0);
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

// A source outside the lane's group of `width` gives the lane its own value, but xor may read earlier groups.
#define CUDA_HOST_WARP_FUNCTIONS(T) \
    inline T __shfl_sync(unsigned mask, T value, int source, int width = 32) { \
        const int lane = cuda_host::place.lane; \
        return cuda_host::shuffle(mask, value, (lane & -width) | (source & (width - 1)), width); \
    } \
    inline T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) { \
        const int lane = cuda_host::place.lane, source = lane - int(delta % 32); \
        return cuda_host::shuffle(mask, value, source >= (lane & -width) ? source : lane, width); \
    } \
    inline T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) { \
        const int lane = cuda_host::place.lane, source = lane + int(delta % 32); \
        return cuda_host::shuffle(mask, value, source <= (lane | (width - 1)) ? source : lane, width); \
    } \
    inline T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) { \
        const int lane = cuda_host::place.lane, source = lane ^ (flip & 31); \
        return cuda_host::shuffle(mask, value, source <= (lane | (width - 1)) ? source : lane, width); \
    } \
    inline unsigned __match_any_sync(unsigned mask, T value) { \
        unsigned long long bits = 0; \
        __builtin_memcpy(&bits, &value, sizeof(T)); \
        return cuda_host::exchange(cuda_host::Collective::Match, mask, bits, 0); \
    }
CUDA_HOST_WARP_FUNCTIONS(int)
CUDA_HOST_WARP_FUNCTIONS(unsigned)
CUDA_HOST_WARP_FUNCTIONS(long)
CUDA_HOST_WARP_FUNCTIONS(unsigned long)
CUDA_HOST_WARP_FUNCTIONS(long long)
CUDA_HOST_WARP_FUNCTIONS(unsigned long long)
CUDA_HOST_WARP_FUNCTIONS(float)
CUDA_HOST_WARP_FUNCTIONS(double)

// One CUDA thread runs at a time, so any update is atomic. Float atomics are absent on purpose: the order of
// their sums differs from run to run.
#define CUDA_HOST_ATOMIC(name, T, updated) \
    inline T name(T* address, T value) { \
        const T old = *address; \
        *address = updated; \
        return old; \
    }
#define CUDA_HOST_ATOMICS(T) \
    CUDA_HOST_ATOMIC(atomicAdd, T, static_cast<T>(0ull + old + value)) \
    CUDA_HOST_ATOMIC(atomicMax, T, old > value ? old : value) \
    CUDA_HOST_ATOMIC(atomicMin, T, old < value ? old : value) \
    CUDA_HOST_ATOMIC(atomicOr, T, old | value) \
    CUDA_HOST_ATOMIC(atomicAnd, T, (old & value)) \
    CUDA_HOST_ATOMIC(atomicExch, T, value) \
    inline T atomicCAS(T* address, T expected, T value) { \
        return *address == expected ? atomicExch(address, value) : *address; \
    }
CUDA_HOST_ATOMICS(int)
CUDA_HOST_ATOMICS(unsigned)
CUDA_HOST_ATOMICS(unsigned long long)
CUDA_HOST_ATOMIC(atomicInc, unsigned, old >= value ? 0 : old + 1)

template <class T> T __ldg(const T* address) { return *address; }
template <class T> T __ldcg(const T* address) { return *address; }
template <class T> T __ldcs(const T* address) { return *address; }
template <class T> void __stcg(T* address, T value) { *address = value; }
template <class T> void __stcs(T* address, T value) { *address = value; }

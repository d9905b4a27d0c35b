// CUDA's built-in arithmetic, from libm and the compiler's built-ins.
#pragma once

extern "C" {
#define CUDA_HOST_UNARY(name) \
    float name##f(float) noexcept; \
    double name(double) noexcept;
#define CUDA_HOST_BINARY(name) \
    float name##f(float, float) noexcept; \
    double name(double, double) noexcept;
#define CUDA_HOST_LIBM(UNARY, BINARY) \
    UNARY(exp) \
    UNARY(exp2) \
    UNARY(expm1) \
    UNARY(log) UNARY(log2) UNARY(log1p) UNARY(sqrt) UNARY(sin) UNARY(cos) UNARY(tanh) UNARY(erf) UNARY(erfc) \
        UNARY(fabs) UNARY(rint) UNARY(round) UNARY(floor) UNARY(ceil) UNARY(trunc) BINARY(pow) BINARY(fmod) \
            BINARY(fmax) BINARY(fmin) BINARY(copysign)
CUDA_HOST_LIBM(CUDA_HOST_UNARY, CUDA_HOST_BINARY)
float fmaf(float, float, float) noexcept;
double fma(double, double, double) noexcept;
float ldexpf(float, int) noexcept;
void sincosf(float, float*, float*) noexcept;
void sincos(double, double*, double*) noexcept;
void* memcpy(void*, const void*, unsigned long) noexcept;
void* memset(void*, int, unsigned long) noexcept;
}

#define CUDA_HOST_UNARY_OVERLOAD(name) \
    inline float name(float x) { return name##f(x); }
#define CUDA_HOST_BINARY_OVERLOAD(name) \
    inline float name(float x, float y) { return name##f(x, y); }
CUDA_HOST_LIBM(CUDA_HOST_UNARY_OVERLOAD, CUDA_HOST_BINARY_OVERLOAD)

inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline bool isfinite(double x) { return __builtin_isfinite(x); }
inline bool isnan(double x) { return __builtin_isnan(x); }
inline bool isinf(double x) { return __builtin_isinf(x); }

// The fast forms are built as the GPU builds them, so their error grows with the argument in the same way.
inline float __expf(float x) { return exp2f(x * 1.442695041f); }
inline float __log2f(float x) { return log2f(x); }
inline float __logf(float x) { return log2f(x) * 0.693147181f; }
inline float __fdividef(float x, float y) { return x * (fabsf(y) > 0x1p126f ? 0.0f / y : 1.0f / y); }

namespace cuda_host {
// Keeps the compiler from fusing the product that made `x` with the sum that uses it.
inline float unfused(float x) {
    asm("" : "+x"(x));
    return x;
}
} // namespace cuda_host

inline float __fadd_rn(float x, float y) { return cuda_host::unfused(x) + cuda_host::unfused(y); }
inline float __fsub_rn(float x, float y) { return cuda_host::unfused(x) - cuda_host::unfused(y); }
inline float __fmul_rn(float x, float y) { return cuda_host::unfused(x * y); }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline float __fdiv_rn(float x, float y) { return x / y; }
inline float __frcp_rn(float x) { return 1.0f / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __umulhi(unsigned x, unsigned y) { return 1ull * x * y >> 32; }
inline unsigned long long __umul64hi(unsigned long long x, unsigned long long y) {
    return static_cast<unsigned __int128>(x) * y >> 64;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const unsigned long long bytes = 1ull * high << 32 | low;
    unsigned picked = 0;
    for (int i = 0; i < 4; i++) picked |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return picked;
}

// CUDA overloads these for equal widths only; mixed signs compare as unsigned.
#define CUDA_HOST_ORDERED(Result, X, Y) \
    inline Result min(X x, Y y) { return static_cast<Result>(x < y ? x : y); } \
    inline Result max(X x, Y y) { return static_cast<Result>(x > y ? x : y); }
#define CUDA_HOST_INTEGER(T) \
    CUDA_HOST_ORDERED(T, T, T) \
    CUDA_HOST_ORDERED(unsigned T, unsigned T, unsigned T) \
    CUDA_HOST_ORDERED(unsigned T, unsigned T, T) \
    CUDA_HOST_ORDERED(unsigned T, T, unsigned T) \
    inline T abs(T x) { return x < 0 ? -x : x; }
CUDA_HOST_INTEGER(int)
CUDA_HOST_INTEGER(long)
CUDA_HOST_INTEGER(long long)
inline float min(float x, float y) { return fminf(x, y); }
inline float max(float x, float y) { return fmaxf(x, y); }
inline float abs(float x) { return fabsf(x); }
inline double min(double x, double y) { return fmin(x, y); }
inline double max(double x, double y) { return fmax(x, y); }

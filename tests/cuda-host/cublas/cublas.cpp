// cuBLAS's handles and argument checks.
#include "../driver/driver.h"
#include "gemm.h"

namespace cuda_host {

struct Blas {
    Context* context;
    Stream* stream = nullptr;
    int math_mode = 0;
};

namespace {

#define ENTER_BLAS(handle) \
    const std::lock_guard lock(big_lock); \
    if (check_context() || check_handle(handle, "cuBLAS handle")) return CUBLAS_STATUS_NOT_INITIALIZED

// The rows of cublasGemmEx's table that compute in f32 on real numbers.
cublasStatus check_types(int a, int b, int c, int compute) {
    const bool half = a == CUDA_R_16F || a == CUDA_R_16BF, single = a == CUDA_R_32F;
    const bool computes = compute == CUBLAS_COMPUTE_32F || compute == CUBLAS_COMPUTE_32F_PEDANTIC ||
                          (compute == CUBLAS_COMPUTE_32F_FAST_TF32 && single);
    REQUIRE(computes && a == b && (half || single) && (c == a || c == CUDA_R_32F),
            CUBLAS_STATUS_NOT_SUPPORTED, "no GEMM takes types %d and %d to %d with compute type %d", a, b, c,
            compute);
    REQUIRE(a != CUDA_R_16BF || settings().arch >= 80, CUBLAS_STATUS_NOT_SUPPORTED, "bf16 GEMMs need sm_80");
    return CUBLAS_STATUS_SUCCESS;
}

// op(x) is [rows, columns]. A real GPU would fault, or silently overrun, where the extent is wrong.
cublasStatus check_operand(char name, const Operand& x, int rows, int columns, int batch, bool used) {
    if (x.transposed) std::swap(rows, columns);
    REQUIRE(x.leading >= std::max(1, rows), CUBLAS_STATUS_INVALID_VALUE,
            "GEMM: the leading dimension of %c is %d, for %d stored rows", name, x.leading, rows);
    if (!used) return CUBLAS_STATUS_SUCCESS;
    const long long size = x.type == CUDA_R_32F ? 4 : 2, last = (batch - 1) * x.stride;
    REQUIRE(size_t(x.data) % size == 0, CUBLAS_STATUS_INVALID_VALUE, "GEMM: %c is misaligned", name);
    const size_t bytes = (std::abs(last) + (columns - 1ll) * x.leading + rows) * size;
    REQUIRE(is_device_memory(static_cast<const char*>(x.data) + std::min(0ll, last) * size, bytes),
            CUBLAS_STATUS_INVALID_VALUE,
            "GEMM: the extent of %c, %zu bytes, is not within a device allocation", name, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

} // namespace

extern "C" {

cublasStatus cublasCreate_v2(Blas** handle) {
    const std::lock_guard lock(big_lock);
    if (check_context() || check_not_capturing("creating a cuBLAS handle"))
        return CUBLAS_STATUS_NOT_INITIALIZED;
    *handle = create(Blas{current_context});
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus cublasDestroy_v2(Blas* handle) {
    ENTER_BLAS(handle);
    if (spoil_all_captures()) return CUBLAS_STATUS_EXECUTION_FAILED;
    counter("waits")++;
    finish_all_work();
    destroy(handle);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus cublasGetVersion_v2(Blas*, int* version) {
    *version = 130000;
    return CUBLAS_STATUS_SUCCESS;
}

// The properties are the major version, the minor one and the patch level.
cublasStatus cublasGetProperty(int property, int* value) {
    if (unsigned(property) > 2 || !value) return CUBLAS_STATUS_INVALID_VALUE;
    *value = property == 0 ? 13 : 0;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus cublasSetStream_v2(Blas* handle, Stream* stream) {
    ENTER_BLAS(handle);
    handle->stream = stream;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus cublasSetWorkspace_v2(Blas* handle, void* workspace, size_t bytes) {
    ENTER_BLAS(handle);
    REQUIRE(size_t(workspace) % 256 == 0 && (bytes == 0 || is_device_memory(workspace, bytes)),
            CUBLAS_STATUS_INVALID_VALUE, "a workspace must be device memory, aligned to 256 bytes");
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus cublasSetMathMode(Blas* handle, int mode) {
    ENTER_BLAS(handle);
    mode &= ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    REQUIRE(unsigned(mode) <= CUBLAS_TF32_TENSOR_OP_MATH, CUBLAS_STATUS_INVALID_VALUE, "math mode %d", mode);
    handle->math_mode = mode;
    return CUBLAS_STATUS_SUCCESS;
}

const char* cublasGetStatusName(cublasStatus status) {
#define NAME(code, value, text) status == code ? #code:
    return CUBLAS_RESULTS(NAME) "<unknown>";
}

const char* cublasGetStatusString(cublasStatus status) {
#define TEXT(code, value, text) status == code ? text:
    return CUBLAS_RESULTS(TEXT) "<unknown>";
}

cublasStatus cublasGemmStridedBatchedEx(Blas* handle, int op_a, int op_b, int m, int n, int k,
                                        const float* alpha, const void* a, int a_type, int lda,
                                        long long a_stride, const void* b, int b_type, int ldb,
                                        long long b_stride, const float* beta, void* c, int c_type, int ldc,
                                        long long c_stride, int batch, int compute, int algorithm) {
    ENTER_BLAS(handle);
    constexpr cublasStatus INVALID = CUBLAS_STATUS_INVALID_VALUE;
    REQUIRE(m >= 0 && n >= 0 && k >= 0 && batch >= 0, INVALID, "GEMM: a negative size");
    REQUIRE(unsigned(op_a) <= CUBLAS_OP_C && unsigned(op_b) <= CUBLAS_OP_C, INVALID,
            "GEMM: unknown operation");
    REQUIRE(alpha && beta && !is_device_memory(alpha, 1) && !is_device_memory(beta, 1), INVALID,
            "GEMM: alpha and beta must be in host memory");
    REQUIRE((algorithm >= CUBLAS_GEMM_DEFAULT && algorithm <= 23) || (algorithm >= 99 && algorithm <= 115),
            INVALID, "GEMM: unknown algorithm %d", algorithm);
    TRY(check_types(a_type, b_type, c_type, compute));
    const bool tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32 ||
                      (compute == CUBLAS_COMPUTE_32F && handle->math_mode == CUBLAS_TF32_TENSOR_OP_MATH);
    const Gemm gemm{m,
                    n,
                    k,
                    batch,
                    *alpha,
                    *beta,
                    {a, a_type, lda, a_stride, op_a != CUBLAS_OP_N},
                    {b, b_type, ldb, b_stride, op_b != CUBLAS_OP_N},
                    {c, c_type, ldc, c_stride, false},
                    tf32 && settings().arch >= 80};
    const bool writes = m && n && batch, reads = writes && k && *alpha != 0;
    TRY(check_operand('A', gemm.a, m, k, batch, reads));
    TRY(check_operand('B', gemm.b, k, n, batch, reads));
    TRY(check_operand('C', gemm.c, m, n, batch, writes));
    if (!writes) return CUBLAS_STATUS_SUCCESS;
    REQUIRE(!reads || (c != a && c != b), INVALID, "GEMM: C is also an input");
    REQUIRE(batch == 1 || std::abs(c_stride) >= m, INVALID, "GEMM: the batch's outputs overlap");
    counter("matmuls")++;
    const CUresult result = submit(handle->stream, [gemm] {
        if (starts("GEMM")) multiply(gemm);
    });
    return result ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}

cublasStatus cublasGemmEx(Blas* handle, int op_a, int op_b, int m, int n, int k, const float* alpha,
                          const void* a, int a_type, int lda, const void* b, int b_type, int ldb,
                          const float* beta, void* c, int c_type, int ldc, int compute, int algorithm) {
    return cublasGemmStridedBatchedEx(handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb,
                                      0, beta, c, c_type, ldc, 0, 1, compute, algorithm);
}

} // extern "C"
} // namespace cuda_host

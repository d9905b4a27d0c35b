// cuBLAS multiplies as documented, and refuses bad arguments.
#include <bit>

#include "harness.h"

namespace {

Blas* new_handle() {
    Blas* handle;
    stream();
    OK(cublasCreate_v2(&handle));
    OK(cublasSetStream_v2(handle, stream()));
    return handle;
}

// The bytes of values that `type` holds exactly.
std::vector<char> encode(const std::vector<float>& values, int type) {
    std::vector<char> bytes;
    for (float value : values) {
        unsigned bits = std::bit_cast<unsigned>(value);
        if (type == CUDA_R_16BF) bits >>= 16;
        if (type == CUDA_R_16F) bits = std::bit_cast<unsigned short>(_Float16(value));
        for (int i = 0; i < (type == CUDA_R_32F ? 4 : 2); i++) bytes.push_back(char(bits >> 8 * i));
    }
    return bytes;
}

// Padded leading dimensions and strides, whose gaps in C must stay as they are.
void check_gemm(int input, int output, int op_a, int op_b, float beta) {
    constexpr int M = 19, N = 6, K = 7, BATCH = 2, LDA = 21, LDB = 9, LDC = 20, STRIDE = 401;
    const float alpha = 2;
    const auto a = small_numbers(BATCH * STRIDE, 1), b = small_numbers(BATCH * STRIDE, 2);
    auto c = small_numbers(BATCH * STRIDE, 3), expected = c;
    for (int base = 0; base < BATCH * STRIDE; base += STRIDE) {
        for (int row = 0; row < M; row++) {
            for (int column = 0; column < N; column++) {
                const int at = base + row + column * LDC;
                float sum = 0;
                for (int i = 0; i < K; i++)
                    sum += a[base + (op_a ? i + row * LDA : row + i * LDA)] *
                           b[base + (op_b ? column + i * LDB : i + column * LDB)];
                expected[at] = alpha * sum + (beta ? beta * c[at] : 0);
                if (beta == 0) c[at] = NAN;
            }
        }
    }
    char* out = upload(encode(c, output));
    OK(cublasGemmStridedBatchedEx(new_handle(), op_a, op_b, M, N, K, &alpha, upload(encode(a, input)), input,
                                  LDA, STRIDE, upload(encode(b, input)), input, LDB, STRIDE, &beta, out,
                                  output, LDC, STRIDE, BATCH, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
    const auto bytes = encode(expected, output);
    CHECK(download(out, bytes.size()) == bytes);
}

void gemms() {
    for (int input : {CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF})
        for (int output : {input, int(CUDA_R_32F)})
            for (int op_a : {CUBLAS_OP_N, CUBLAS_OP_T})
                for (int op_b : {CUBLAS_OP_N, CUBLAS_OP_T})
                    for (float beta : {0, 1, -3}) check_gemm(input, output, op_a, op_b, beta);
}

// A valid call on operands with no room to spare, for a test to spoil.
struct Call {
    int op_a = CUBLAS_OP_N, op_b = CUBLAS_OP_N, m = 5, n = 4, k = 3, lda = 5, ldb = 3, ldc = 5;
    int a_type = CUDA_R_32F, b_type = CUDA_R_32F, c_type = CUDA_R_32F, a_offset = 0, batch = 1;

    cublasStatus operator()() const {
        const float alpha = 1, beta = 0;
        return cublasGemmStridedBatchedEx(new_handle(), op_a, op_b, m, n, k, &alpha,
                                          allocate<char>(60) + a_offset, a_type, lda, 0, allocate<float>(12),
                                          b_type, ldb, 0, &beta, allocate<float>(20), c_type, ldc, 20, batch,
                                          CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    }
};

void expect(cublasStatus status, const std::vector<Call>& calls) {
    for (const Call& call : calls) CHECK(call() == status);
    OK(cuCtxSynchronize());
}

void bad_leading_dimensions() {
    expect(CUBLAS_STATUS_SUCCESS,
           {{}, {.op_a = CUBLAS_OP_T, .lda = 3}, {.op_b = CUBLAS_OP_T, .ldb = 4}, {.m = 0}});
    expect(CUBLAS_STATUS_INVALID_VALUE, {{.lda = 4},
                                         {.ldb = 2},
                                         {.ldc = 4},
                                         {.op_a = CUBLAS_OP_T, .lda = 2},
                                         {.op_b = CUBLAS_OP_T},
                                         {.k = 0, .ldb = 0},
                                         {.m = -1},
                                         {.op_a = 3}});
}

void bad_extents() {
    expect(CUBLAS_STATUS_INVALID_VALUE, {{.lda = 6},
                                         {.ldb = 4},
                                         {.ldc = 6},
                                         {.n = 5},
                                         {.op_a = CUBLAS_OP_T},
                                         {.a_offset = 4},
                                         {.k = 2, .a_offset = 2},
                                         {.batch = 2}});
}

void bad_types() {
    expect(CUBLAS_STATUS_NOT_SUPPORTED,
           {{.a_type = CUDA_R_16BF},
            {.c_type = CUDA_R_16BF},
            {.a_type = CUDA_R_16F, .b_type = CUDA_R_16BF},
            {.a_type = CUDA_R_16F, .b_type = CUDA_R_16F, .c_type = CUDA_R_16BF}});
}

void captured_gemm() {
    Blas* handle = new_handle();
    float *a = upload<float>({3}), *c = upload<float>({1}), scalar = 2;
    Graph* graph;
    GraphExec* executable;
    OK(cuStreamBeginCapture_v2(stream(), CU_CAPTURE_THREAD_LOCAL));
    OK(cublasGemmEx(handle, CUBLAS_OP_N, CUBLAS_OP_N, 1, 1, 1, &scalar, a, CUDA_R_32F, 1, a, CUDA_R_32F, 1,
                    &scalar, c, CUDA_R_32F, 1, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
    OK(cuStreamEndCapture(stream(), &graph));
    scalar = 100;
    OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    OK(cuGraphLaunch(executable, stream()));
    CHECK(download(c, 1)[0] == 2 * 3 * 3 + 2 * 1);
}

} // namespace

const std::vector<Test> CUBLAS_TESTS = {
    {"GEMMs in each type and layout", gemms},
    {"bad leading dimensions", bad_leading_dimensions},
    {"bad extents", bad_extents},
    {"bad types", bad_types},
    {"no bf16 before sm_80",
     [] { expect(CUBLAS_STATUS_NOT_SUPPORTED, {{.a_type = CUDA_R_16BF, .b_type = CUDA_R_16BF}}); }, nullptr,
     "CUDA_HOST_ARCH=75"},
    {"a captured GEMM keeps its scalars", captured_gemm},
};

// The GEMM behind cuBLAS's calls. Matrices are column-major.
#pragma once
#include <cstddef>

namespace cuda_host {

struct Operand {
    const void* data;
    int type, leading;
    long long stride; // elements from one matrix of the batch to the next
    bool transposed;
};

// c[m, n] = alpha * op(a)[m, k] * op(b)[k, n] + beta * c, for each matrix of the batch.
struct Gemm {
    int m, n, k, batch;
    float alpha, beta;
    Operand a, b, c;
    bool tf32;
};

void multiply(const Gemm& gemm);

} // namespace cuda_host

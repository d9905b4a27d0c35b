// What the matmuls for few rows share. With so few, reading the weights is all the work.
#pragma once
#include "epilogue.cuh"
#include "norm.cuh"
#include "reduce.cuh"
#include "weights.cuh"

// Row `r` of the output is input row `r / repeat` times matrix `choices[r]`, of `[fan * width, depth]`. With
// no `choices` there is one matrix.
struct FewRows {
    const T* input;
    Weights weights;
    const int* choices;
    int rows, repeat, depth, width;
};

// A norm of the input, which is absent if `output` is null. Every block repeats it, which costs less than a
// launch of its own. It needs `rows * depth` elements of dynamic shared memory.
struct InputNorm {
    Stored gain, bias;
    T* output;
    float epsilon;
    int centred;

    // Gives the rows to multiply. The whole block must call it.
    DEVICE const T* apply(const FewRows& matmul) const {
        if (!output) return matmul.input;
        T* const staged = reinterpret_cast<T*>(dynamic_shared());
        for (int start = 0; start < matmul.rows * matmul.depth; start += matmul.depth) {
            const T* x = matmul.input + start;
            const Statistics by = statistics(x, matmul.depth, centred, epsilon, threadIdx.x, blockDim.x,
                                             [](float part) { return over_block(part); });
            for (int column = threadIdx.x * VEC; column < matmul.depth; column += blockDim.x * VEC) {
                const Pack<> values = affine(normed(x + column, by), gain, bias, column);
                store_shared(staged + start + column, values);
                if (blockIdx.x == 0) store(output + start + column, values);
            }
        }
        __syncthreads();
        return staged;
    }
};

// A GEMV for each row, for any type of weights and any size.
#include "few_rows.cuh"

// A warp for each element of `[rows, width]`.
extern "C" __global__ void __launch_bounds__(256, 2)
    few_rows(FewRows matmul, InputNorm norm, Epilogue epilogue) {
    const T* input = norm.apply(matmul);
    // Rows vary fastest, so that warps which read the same weights run together.
    const Index row = warp_number() % matmul.rows, column = warp_number() / matmul.rows;
    if (column >= matmul.width) return;
    const int fan = epilogue.activation.fan;
    const Index first_output = (matmul.choices ? matmul.choices[row] : 0) * Index(fan) * matmul.width;
    const T* x = input + row / matmul.repeat * matmul.depth;
    const auto dot = [&](auto read) {
        float part = 0.0f;
#pragma unroll 4
        for (int at = lane_number() * VEC; at < matmul.depth; at += WARP * VEC) {
            const Pack<> w = read(at), v = load(x + at);
            EACH(i, VEC) part = fmaf(w[i], v[i], part);
        }
        return part;
    };
    float gate = 0.0f, up = 0.0f;
#pragma unroll 1
    for (int half = 0; half < fan; ++half) {
        const float sum =
            over_warp(matmul.weights.with_row(first_output + half * matmul.width + column, dot));
        gate = half == 0 ? sum : gate, up = sum;
    }
    if (lane_number() == 0)
        epilogue.finish<1>(row, column, matmul.width,
                           [&](int half) { return Pack<1>{half == 0 ? gate : up}; });
}

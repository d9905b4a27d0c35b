// A GEMV for each row, with a fused epilogue: for so few rows that reading the weights is all the work.
#include "functions.cuh"
#include "reduce.cuh"
#include "weights.cuh"

struct FewRows {
    // Row `r` is input row `r / repeat` times matrix `choices[r]`, of `[fan * width, depth]`.
    Index rows, repeat, depth, width;
};

// A warp for each element of `[rows, width]`. With no `choices` there is one matrix. The rest is as in
// `apply_epilogue`.
extern "C" __global__ void __launch_bounds__(256, 3)
    few_rows(const T* input, Weights weight, const int* choices, Stored bias, const T* residual, T* summed,
             T* activated, Activation activation, FewRows shape) {
    // Rows vary fastest, so that warps which read the same weights run together.
    const Index row = warp_number() % shape.rows, column = warp_number() / shape.rows;
    if (column >= shape.width) return;
    const Index outputs = activation.fan * shape.width, matrix = choices ? choices[row] : 0;
    const T* x = input + row / shape.repeat * shape.depth;
    const auto half = [&](Index output) {
        float sum = over_warp(weight.with_row(matrix * outputs + output, [&](auto read) {
            float part = 0.0f;
#pragma unroll 4
            for (Index at = lane_number() * VEC; at < shape.depth; at += WARP * VEC) {
                const Pack<> w = read(at), v = load(x + at);
                EACH(i, VEC) part = fmaf(w[i], v[i], part);
            }
            return part;
        }));
        if (bias.address) sum += bias.at<1>(output)[0];
        if (residual) sum += widen(residual[row * outputs + output]);
        if (summed && lane_number() == 0) put(summed[row * outputs + output], sum);
        return sum;
    };
    const float first = half(column);
    if (!activated) return;
    const float up = activation.fan == 2 ? half(shape.width + column) : 1.0f;
    if (lane_number() == 0)
        put(activated[row * shape.width + column], evaluate(activation.function, first).value * up);
}

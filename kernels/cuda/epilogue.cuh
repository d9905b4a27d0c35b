// What follows a matmul, whose output is `[rows, fan * width]`. Any pointer may be null.
#pragma once
#include "functions.cuh"

struct Epilogue {
    Stored bias;
    const T* residual;
    T* summed;    // gets `output + bias + residual`, and may be the output itself
    T* activated; // `[rows, width]`: gets the activation of that sum
    Activation activation;

    // Finishes N columns of a row. `product(half)` gives the matmul's output there, or for a gated
    // activation's second half `width` columns on.
    template <int N, class Product>
    DEVICE void finish(Index row, Index column, Index width, Product product) const {
        const auto sum = [&](int half) {
            const Index own = half * width + column, at = row * activation.fan * width + own;
            Pack<N> values = product(half);
            if (bias.address) add_to(values, bias.at<N>(own));
            if (residual) add_to(values, load<N>(residual + at));
            if (summed) store(summed + at, values);
            return values;
        };
        Pack<N> result = sum(0);
        if (!activated) return;
        evaluate_each(activation.function, result, [&](int i, Point point) { result[i] = point.value; });
        if (activation.fan == 2) {
            const Pack<N> up = sum(1);
            EACH(i, N) result[i] *= up[i];
        }
        store(activated + row * width + column, result);
    }
};

// The activation functions.
#pragma once
#include "prelude.cuh"

enum Function { GELU, GELU_TANH, RELU, RELU_SQUARED, SILU, SIGMOID, TANH };

// With a `fan` of 2 a row is `[gate | up]`, and gives `f(gate) * up`.
struct Activation {
    int function, fan;
};

// A function's value and its derivative at one input.
struct Point {
    float value, slope;
};

// Where the exponential overflows, the quotient is 0.
DEVICE Point sigmoid(float x) {
    const float y = __fdividef(1.0f, 1.0f + __expf(-x));
    return {y, y - y * y};
}

DEVICE Point evaluate(int function, float x) {
    const float positive = x < 0.0f ? 0.0f : x;
    switch (function) {
        case GELU: {
            const float below = 0.5f * erfcf(-0.70710678f * x);
            return {x * below, fmaf(x, 0.39894228f * __expf(-0.5f * x * x), below)};
        }
        case GELU_TANH: {
            // (1 + tanh u) / 2 = sigmoid(2u), with 2u = x (a + b x^2).
            const float a = 1.59576912f, b = 0.044715f * a;
            const Point gate = sigmoid(x * fmaf(x * x, b, a));
            return {x * gate.value, fmaf(x * gate.slope, fmaf(x * x, 3.0f * b, a), gate.value)};
        }
        case RELU: return {positive, x > 0.0f ? 1.0f : 0.0f};
        case RELU_SQUARED: return {positive * positive, 2.0f * positive};
        case SILU: {
            const Point gate = sigmoid(x);
            return {x * gate.value, fmaf(x, gate.slope, gate.value)};
        }
        case SIGMOID: return sigmoid(x);
        default: {
            const float y = tanhf(x);
            return {y, 1.0f - y * y};
        }
    }
}

// Calls `use(i, point)` for each lane of `x`. The function is chosen once, outside the loop over the lanes.
template <int N, class Use>
DEVICE void evaluate_each(int function, const Pack<N>& x, Use use) {
    const auto all = [&](int known) {
        EACH(i, N) use(i, evaluate(known, x[i]));
    };
    switch (function) {
        case GELU: return all(GELU);
        case GELU_TANH: return all(GELU_TANH);
        case RELU: return all(RELU);
        case RELU_SQUARED: return all(RELU_SQUARED);
        case SILU: return all(SILU);
        case SIGMOID: return all(SIGMOID);
        default: return all(TANH);
    }
}

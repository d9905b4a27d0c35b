// LayerNorm and RMSNorm, a warp for each group of columns.
#include "reduce.cuh"

// `groups` runs of `width` columns, from column `offset` of rows that are `stride` wide.
struct NormShape {
    Index rows, groups, width, offset, stride;
    float epsilon;
    int centred;

    // Groups are numbered through all rows.
    DEVICE Index start(Index group) const {
        return groups == 1 ? group * stride + offset
                           : group / groups * stride + offset + group % groups * width;
    }
};

// `normed = (x - mean) * scale`
struct alignas(8) Statistics {
    float mean, scale;
};

#define ACROSS(column, shape) \
    for (Index column = lane_number() * VEC; column < shape.width; column += WARP * VEC)

DEVICE Statistics statistics(const T* x, const NormShape& shape) {
    float mean = 0.0f, squares = 0.0f;
    if (shape.centred) {
        ACROSS(column, shape) {
            const Pack<> values = load(x + column);
            EACH(i, VEC) mean += values[i];
        }
        mean = over_warp(mean) / shape.width;
    }
    ACROSS(column, shape) {
        const Pack<> values = load(x + column);
        EACH(i, VEC) squares = fmaf(values[i] - mean, values[i] - mean, squares);
    }
    return {mean, rsqrtf(over_warp(squares) / shape.width + shape.epsilon)};
}

DEVICE Pack<> normed(const T* x, Statistics by) {
    Pack<> values = load(x);
    EACH(i, VEC) values[i] = (values[i] - by.mean) * by.scale;
    return values;
}

DEVICE Pack<> gained(Pack<> values, Stored gain, Index column) {
    if (gain.address) {
        const Pack<> gains = gain.at(column);
        EACH(i, VEC) values[i] *= gains[i];
    }
    return values;
}

// With a `residual`, the input is a GEMM's raw output, and first becomes `input + linear_bias + residual` in
// place. A lane reads back only what it wrote itself.
extern "C" __global__ void __launch_bounds__(128)
    norm_forward(T* input, Stored linear_bias, const T* residual, Stored gain, Stored bias, T* output,
                 NormShape shape) {
    if (warp_number() >= shape.rows * shape.groups) return;
    const Index start = shape.start(warp_number());
    if (residual) {
        ACROSS(column, shape) {
            Pack<> sum = load(input + start + column);
            if (linear_bias.address) add_to(sum, linear_bias.at(column));
            add_to(sum, load(residual + start + column));
            store(input + start + column, sum);
        }
    }
    const Statistics by = statistics(input + start, shape);
    ACROSS(column, shape) {
        Pack<> values = gained(normed(input + start + column, by), gain, column);
        if (bias.address) add_to(values, bias.at(column));
        store(output + start + column, values);
    }
}

// With g = dy * gain: dx = scale * (g - mean(g) - normed * mean(g * normed)). With `add` it lands on the
// residual stream's gradient. Each group's statistics are kept for `norm_parameters`.
extern "C" __global__ void __launch_bounds__(128)
    norm_backward(const T* input, Stored gain, const T* output_grad, T* input_grad, int add, Statistics* kept,
                  NormShape shape) {
    if (warp_number() >= shape.rows * shape.groups) return;
    const Index start = shape.start(warp_number());
    const Statistics by = statistics(input + start, shape);
    if (lane_number() == 0) kept[warp_number()] = by;
    float sum = 0.0f, along = 0.0f;
    ACROSS(column, shape) {
        const Pack<> n = normed(input + start + column, by),
                     g = gained(load(output_grad + start + column), gain, column);
        EACH(i, VEC) sum += g[i], along = fmaf(g[i], n[i], along);
    }
    sum = shape.centred ? over_warp(sum) / shape.width : 0.0f;
    along = over_warp(along) / shape.width;
    ACROSS(column, shape) {
        const Pack<> n = normed(input + start + column, by);
        Pack<> g = gained(load(output_grad + start + column), gain, column);
        EACH(i, VEC) g[i] = (g[i] - fmaf(n[i], along, sum)) * by.scale;
        deliver(input_grad + start + column, g, add);
    }
}

// The first stage of the gain's and the bias's gradients; either may be null. See `partial_column_sums`.
extern "C" __global__ void __launch_bounds__(256)
    norm_parameters(const T* input, const T* output_grad, const Statistics* kept, float* gain_partials,
                    float* bias_partials, NormShape shape) {
    const Index groups = shape.rows * shape.groups;
    if (gain_partials) {
        partial_column_sums(gain_partials, groups, shape.width, [&](Index group, Index column) {
            const Index at = shape.start(group) + column;
            Pack<> term = normed(input + at, kept[group]);
            const Pack<> grad = load(output_grad + at);
            EACH(i, VEC) term[i] *= grad[i];
            return term;
        });
    }
    if (bias_partials) {
        partial_column_sums(bias_partials, groups, shape.width, [&](Index group, Index column) {
            return load(output_grad + shape.start(group) + column);
        });
    }
}

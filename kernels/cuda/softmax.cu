// Softmax, mean squared error and unfused cross-entropy. A warp for each row, unless said otherwise.
#include "reduce.cuh"

#define ACROSS(at) for (Index at = lane_number() * VEC; at < width; at += WARP * VEC)

// `ln p = x - shift - log_sum`, in two parts so that large inputs lose nothing.
struct Distribution {
    float shift = minus_infinity(), log_sum = 0.0f;

    DEVICE Distribution(const T* row, Index width) {
        ACROSS(at) {
            const Pack<> x = load(row + at);
            EACH(i, VEC) shift = fmaxf(shift, x[i]);
        }
        shift = over_warp(shift, Largest{});
        ACROSS(at) {
            const Pack<> x = load(row + at);
            EACH(i, VEC) log_sum += expf(x[i] - shift);
        }
        log_sum = logf(over_warp(log_sum));
    }

    DEVICE float log_of(float x) const { return x - shift - log_sum; }

    DEVICE Pack<> of(const T* inputs, bool log = false) const {
        Pack<> p = load(inputs);
        EACH(i, VEC) p[i] = log ? log_of(p[i]) : expf(log_of(p[i]));
        return p;
    }
};

extern "C" __global__ void __launch_bounds__(128)
    softmax_forward(const T* input, T* output, int log, Index rows, Index width) {
    if (warp_number() >= rows) return;
    const Index start = warp_number() * width;
    const Distribution distribution(input + start, width);
    ACROSS(at) store(output + start + at, distribution.of(input + start + at, log));
}

// `p * (g - sum(p * g))`, or for the logarithm `g - p * sum(g)`.
extern "C" __global__ void __launch_bounds__(128)
    softmax_backward(const T* input, const T* output_grad, T* input_grad, int add, int log, Index rows,
                     Index width) {
    if (warp_number() >= rows) return;
    const Index start = warp_number() * width;
    const Distribution distribution(input + start, width);
    float total = 0.0f;
    ACROSS(at) {
        const Pack<> p = distribution.of(input + start + at), grad = load(output_grad + start + at);
        EACH(i, VEC) total += log ? grad[i] : p[i] * grad[i];
    }
    total = over_warp(total);
    ACROSS(at) {
        const Pack<> p = distribution.of(input + start + at);
        Pack<> grad = load(output_grad + start + at);
        EACH(i, VEC) grad[i] = log ? grad[i] - p[i] * total : p[i] * (grad[i] - total);
        deliver(input_grad + start + at, grad, add);
    }
}

// The targets are `values` for the squared error, or `classes` for cross-entropy; the other is null.
struct Targets {
    const T* values;
    const int* classes;
};

// One over the number of terms in the mean, by one block.
extern "C" __global__ void __launch_bounds__(256)
    loss_scale(Targets targets, float* scale, Index rows, Index width) {
    Index terms = 0;
    for (Index row = threadIdx.x; row < rows; row += blockDim.x)
        terms += targets.values ? width : targets.classes[row] >= 0;
    terms = over_block(terms);
    if (threadIdx.x == 0) *scale = 1.0f / float(terms > 0 ? terms : 1);
}

extern "C" __global__ void __launch_bounds__(128)
    row_losses(const T* input, Targets targets, float* losses, Index rows, Index width) {
    if (warp_number() >= rows) return;
    const Index start = warp_number() * width;
    float loss = 0.0f;
    if (targets.values) {
        ACROSS(at) {
            Pack<> error = load(input + start + at);
            add_to(error, load(targets.values + start + at), -1.0f);
            EACH(i, VEC) loss = fmaf(error[i], error[i], loss);
        }
        loss = over_warp(loss);
    } else if (const int target = targets.classes[warp_number()]; target >= 0) {
        loss = target < width ? -Distribution(input + start, width).log_of(widen(input[start + target]))
                              : not_a_number();
    }
    if (lane_number() == 0) losses[warp_number()] = loss;
}

// The mean of the rows' losses, by one block.
extern "C" __global__ void __launch_bounds__(256)
    mean_loss(const float* losses, const float* scale, T* output, Index rows) {
    double sum = 0.0;
    for (Index row = threadIdx.x; row < rows; row += blockDim.x) sum += losses[row];
    sum = over_block(sum);
    if (threadIdx.x == 0) put(*output, float(sum * *scale));
}

extern "C" __global__ void __launch_bounds__(128)
    loss_backward(const T* input, Targets targets, const float* scale, T* input_grad, int add, Index rows,
                  Index width) {
    if (warp_number() >= rows) return;
    const Index start = warp_number() * width;
    if (targets.values) {
        ACROSS(at) {
            Pack<> grad = load(input + start + at);
            const Pack<> wanted = load(targets.values + start + at);
            EACH(i, VEC) grad[i] = 2.0f * *scale * (grad[i] - wanted[i]);
            deliver(input_grad + start + at, grad, add);
        }
        return;
    }
    const int target = targets.classes[warp_number()];
    const Distribution distribution(input + start, width);
    ACROSS(at) {
        Pack<> grad = distribution.of(input + start + at);
        EACH(i, VEC) grad[i] = target < 0 ? 0.0f : *scale * (grad[i] - (at + i == target ? 1.0f : 0.0f));
        deliver(input_grad + start + at, grad, add);
    }
}

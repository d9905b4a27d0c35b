// A matmul's epilogue: bias, residual and activation, and their gradients.
#include "functions.cuh"
#include "reduce.cuh"

// `summed = input + bias + residual` over `[rows, fan * width]`, and `activated = f(summed)` over
// `[rows, width]`. Any but `input` may be null, and `summed` may be `input`. A thread for each pack of
// `width`.
extern "C" __global__ void __launch_bounds__(256)
    apply_epilogue(const T* input, Stored bias, const T* residual, T* summed, T* activated,
                   Activation activation, Index rows, Index width) {
    const Cell cell(width);
    if (cell.row >= rows) return;
    const auto half = [&](Index column) {
        const Index at = cell.row * activation.fan * width + column;
        Pack<> sum = load(input + at);
        if (bias.address) add_to(sum, bias.at(column));
        if (residual) add_to(sum, load(residual + at));
        if (summed) store(summed + at, sum);
        return sum;
    };
    Pack<> result = half(cell.column);
    if (!activated) return;
    EACH(i, VEC) result[i] = evaluate(activation.function, result[i]).value;
    if (activation.fan == 2) {
        const Pack<> up = half(width + cell.column);
        EACH(i, VEC) result[i] *= up[i];
    }
    store(activated + cell.row * width + cell.column, result);
}

// The activation's gradient. `output_grad` has rows `stride` apart, so it can be the first columns of
// `input_grad`.
extern "C" __global__ void __launch_bounds__(256)
    activation_backward(const T* input, const T* output_grad, Index stride, T* input_grad, int add,
                        Activation activation, Index rows, Index width) {
    const Cell cell(width);
    if (cell.row >= rows) return;
    const Index at = cell.row * activation.fan * width + cell.column;
    const Pack<> x = load(input + at);
    Pack<> grad = load(output_grad + cell.row * stride + cell.column), up_grad;
    EACH(i, VEC) {
        const Point point = evaluate(activation.function, x[i]);
        up_grad[i] = grad[i] * point.value;
        grad[i] *= point.slope;
    }
    if (activation.fan == 2) {
        const Pack<> up = load(input + at + width);
        EACH(i, VEC) grad[i] *= up[i];
        deliver(input_grad + at + width, up_grad, add);
    }
    deliver(input_grad + at, grad, add);
}

// The first stage of a bias's gradient. See `partial_column_sums`.
extern "C" __global__ void __launch_bounds__(256)
    sum_columns(const T* input, float* partials, Index rows, Index width) {
    partial_column_sums(partials, rows, width,
                        [&](Index row, Index column) { return load(input + row * width + column); });
}

// The second stage: adds `[splits, width]` into `[width]`, a thread for each column.
extern "C" __global__ void __launch_bounds__(256)
    add_partials(const float* partials, float* grad, Index splits, Index width) {
    const Index column = thread_number();
    if (column >= width) return;
    float sum = 0.0f;
#pragma unroll 8
    for (Index split = 0; split < splits; ++split) sum += partials[split * width + column];
    grad[column] += sum;
}

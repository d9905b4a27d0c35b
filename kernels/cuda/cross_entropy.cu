// Cross-entropy and its gradient in one launch.
#include "reduce.cuh"

// A block for each row of `logits`, whose rows are `stride` apart, a multiple of VEC. It writes the row's
// loss and, `with_grad`, turns the row into the gradient of `scale` times that. A negative target counts for
// nothing.
extern "C" __global__ void __launch_bounds__(1024, 1)
    cross_entropy(T* logits, const int* targets, float* losses, int with_grad, float scale, Index vocab,
                  Index stride) {
    T* row = logits + blockIdx.x * stride;
    const Index target = targets[blockIdx.x], step = Index(blockDim.x) * VEC;
    // Finite, so that a thread that meets no element rescales its empty sum by 1 or 0, not by NaN.
    float largest = -3e38f, sum = 0.0f;
    if (target >= 0) {
        for (Index at = threadIdx.x * VEC; at < vocab; at += step) {
            Pack<> values = load(row + at);
            const float before = largest;
            EACH(i, VEC) {
                if (at + i >= vocab) values[i] = minus_infinity();
                largest = fmaxf(largest, values[i]);
            }
            sum *= __expf(before - largest);
            EACH(i, VEC) sum += __expf(values[i] - largest);
        }
    }
    if (threadIdx.x == 0)
        losses[blockIdx.x] = target < 0 ? 0.0f : target < vocab ? -widen(row[target]) : not_a_number();
    const float overall = over_block(largest, Largest{});
    const float total = over_block(sum * __expf(largest - overall));
    if (threadIdx.x == 0 && target >= 0) losses[blockIdx.x] += overall + logf(total);
    if (!with_grad) return;
    const float share = scale / total;
    for (Index at = threadIdx.x * VEC; at < vocab; at += step) {
        Pack<> grad{};
        if (target >= 0) {
            grad = load(row + at);
            EACH(i, VEC) grad[i] = share * __expf(grad[i] - overall) - (at + i == target ? scale : 0.0f);
        }
        store(row + at, grad);
    }
}

// `*total += sum(losses)`, by one block.
extern "C" __global__ void __launch_bounds__(1024, 1)
    add_losses(const float* losses, double* total, Index count) {
    double sum = 0.0;
    for (Index at = threadIdx.x; at < count; at += blockDim.x) sum += losses[at];
    sum = over_block(sum);
    if (threadIdx.x == 0) *total += sum;
}

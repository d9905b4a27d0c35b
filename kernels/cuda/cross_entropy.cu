// Cross-entropy and its gradient in one launch, and the soft cap on logits.
#include "reduce.cuh"

// A `cap` of 0 means that logits are not capped.
DEVICE float capped(float logit, float cap) { return cap > 0.0f ? cap * tanhf(logit / cap) : logit; }

// The cap's derivative, from its output `value`.
DEVICE float cap_slope(float value, float cap) {
    return cap > 0.0f ? 1.0f - (value / cap) * (value / cap) : 1.0f;
}

// A block for each row of `logits`, whose rows are `stride` apart, a multiple of VEC. An online softmax gives
// the row's loss, and its log-probability of the target if `log_probs` is not null. `with_grad`, the row then
// becomes the gradient of `scale * loss`, or of `weights[row] * log_prob` if `weights` is not null. A row
// whose target is negative gets zeros throughout, and its weight is not read.
extern "C" __global__ void __launch_bounds__(1024, 1)
    cross_entropy(T* logits, const int* targets, const float* weights, float* losses, float* log_probs,
                  int with_grad, float scale, float cap, Index vocab, Index stride) {
    T* row = logits + blockIdx.x * stride;
    const Index target = targets[blockIdx.x], step = Index(blockDim.x) * VEC;
    // Finite, so that a thread that meets no element rescales its empty sum by 1 or 0, not by NaN.
    float largest = -3e38f, sum = 0.0f;
    if (target >= 0) {
        for (Index at = threadIdx.x * VEC; at < vocab; at += step) {
            Pack<> values = load(row + at);
            const float before = largest;
            EACH(i, VEC) {
                values[i] = at + i < vocab ? capped(values[i], cap) : minus_infinity();
                largest = fmaxf(largest, values[i]);
            }
            sum *= __expf(before - largest);
            EACH(i, VEC) sum += __expf(values[i] - largest);
        }
    }
    if (threadIdx.x == 0)
        losses[blockIdx.x] = target < 0       ? 0.0f
                             : target < vocab ? -capped(widen(row[target]), cap)
                                              : not_a_number();
    const float overall = over_block(largest, Largest{});
    const float total = over_block(sum * __expf(largest - overall));
    if (threadIdx.x == 0 && target >= 0) losses[blockIdx.x] += overall + logf(total);
    if (threadIdx.x == 0 && log_probs) log_probs[blockIdx.x] = target < 0 ? 0.0f : -losses[blockIdx.x];
    if (!with_grad) return;
    if (weights && target >= 0) scale = -weights[blockIdx.x];
    const float share = scale / total;
    for (Index at = threadIdx.x * VEC; at < vocab; at += step) {
        Pack<> grad{};
        if (target >= 0) {
            grad = load(row + at);
            EACH(i, VEC) {
                const float logit = capped(grad[i], cap);
                grad[i] = cap_slope(logit, cap) *
                          (share * __expf(logit - overall) - (at + i == target ? scale : 0.0f));
            }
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

// Caps raw logits in place, a thread for each. Given `capped_grad`, it turns them into their gradient
// instead.
extern "C" __global__ void __launch_bounds__(256)
    soft_cap(T* logits, const T* capped_grad, float cap, Index count) {
    const Index at = thread_number();
    if (at >= count) return;
    const float value = capped(widen(logits[at]), cap);
    put(logits[at], capped_grad ? widen(capped_grad[at]) * cap_slope(value, cap) : value);
}

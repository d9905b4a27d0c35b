// Cross-entropy and its gradient in one launch, and the soft cap on logits.
#include "reduce.cuh"
#include "soft_cap.cuh"

// One row of logits, for a block. The loops over whole packs have no test of the cap, the row's end or the
// target in them: those would be most of their instructions.
template <bool CAPPED>
struct Logits {
    T* row;
    int vocab;
    float cap;

    template <int N>
    DEVICE Pack<N> at(int first) const {
        Pack<N> values = load<N>(row + first);
        if constexpr (CAPPED)
            EACH(i, N) values[i] = capped(values[i], cap);
        return values;
    }

    // Calls `use(first id, logits)` for this thread's packs, and for its share of the ids after the last one.
    template <class Use>
    DEVICE void each(Use use) const {
        const int whole = vocab / VEC * VEC, step = blockDim.x * VEC;
        int first = threadIdx.x * VEC;
        for (; first + step < whole; first += 2 * step) {
            const Pack<> one = at<VEC>(first), other = at<VEC>(first + step);
            use(first, one), use(first + step, other);
        }
        if (first < whole) use(first, at<VEC>(first));
        if (whole + int(threadIdx.x) < vocab) use(whole + threadIdx.x, at<1>(whole + threadIdx.x));
    }

    // Gives the loss. `with_grad`, the row becomes the gradient of `scale` times it.
    DEVICE float score(int target, bool with_grad, float scale) const {
        // An online softmax in base 2. The base starts finite, so that a thread that meets no logit rescales
        // its empty sum by 1 or 0, not by NaN.
        float base = -3e38f, sum = 0.0f;
        each([&](int, auto values) {
            float largest = values[0];
            EACH(i, decltype(values)::SIZE) largest = fmaxf(largest, values[i]);
            const float before = base;
            base = fmaxf(base, largest * LOG2_E);
            sum *= fast_exp2(before - base);
            EACH(i, decltype(values)::SIZE) sum += fast_exp2(fmaf(values[i], LOG2_E, -base));
        });
        const float chosen = target < vocab ? at<1>(target)[0] : not_a_number();
        const float overall = over_block(base, Largest{});
        const float total = over_block(sum * fast_exp2(base - overall));
        const auto weight = [&](float logit) { return fast_exp2(fmaf(logit, LOG2_E, -overall)); };
        const auto slope = [&](float logit) { return CAPPED ? cap_slope(logit, cap) : 1.0f; };
        if (with_grad) {
            const float share = scale / total;
            each([&](int first, auto values) {
                EACH(i, decltype(values)::SIZE) values[i] = slope(values[i]) * share * weight(values[i]);
                store(row + first, values);
            });
            __syncthreads();
            if (threadIdx.x == 0 && target < vocab)
                put(row[target], slope(chosen) * fmaf(share, weight(chosen), -scale));
        }
        return logf(total) - fmaf(chosen, LOG2_E, -overall) * LN_2;
    }
};

// A block for each row of `logits`, whose rows are `stride` apart, a multiple of VEC. It gives the row's
// loss, and its log-probability of the target if `log_probs` is not null. `with_grad`, the row then becomes
// the gradient of `scale * loss`, or of `weights[row] * log_prob` if `weights` is not null. A row whose
// target is negative gets zeros throughout, and its weight is not read.
//
// Several blocks fit an SM, so that one computes while another waits for memory or at a barrier.
extern "C" __global__ void __launch_bounds__(512, 2)
    cross_entropy(T* logits, const int* targets, const float* weights, float* losses, float* log_probs,
                  int with_grad, float scale, float cap, int vocab, Index stride) {
    T* row = logits + blockIdx.x * stride;
    const int target = targets[blockIdx.x];
    float loss = 0.0f;
    if (target >= 0) {
        if (weights && with_grad) scale = -weights[blockIdx.x];
        loss = cap > 0.0f ? Logits<true>{row, vocab, cap}.score(target, with_grad, scale)
                          : Logits<false>{row, vocab, cap}.score(target, with_grad, scale);
    } else if (with_grad) {
        for (int at = threadIdx.x * VEC; at < vocab; at += blockDim.x * VEC) store(row + at, Pack<>{});
    }
    if (threadIdx.x != 0) return;
    losses[blockIdx.x] = loss;
    if (log_probs) log_probs[blockIdx.x] = target < 0 ? 0.0f : -loss;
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

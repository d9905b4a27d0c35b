// Multi-tensor kernels for all parameters at once: the gradient norm, then clipping, the update and clearing.
// Each block has one chunk of one tensor.
#include "optimizer.cuh"
#include "reduce.cuh"

// Calls `work(entry, lanes, offset)` for this thread's packs of the block's chunk.
template <class Work>
DEVICE void over_chunk(const ParameterEntry* entries, Index count, Work work) {
    Index low = 0;
    for (Index high = count; high - low > 1;) {
        const Index middle = (low + high) / 2;
        (entries[middle].first_chunk <= Index(blockIdx.x) ? low : high) = middle;
    }
    const ParameterEntry entry = entries[low];
    const Index start = (blockIdx.x - entry.first_chunk) * CHUNK;
    for (Index at = start + threadIdx.x * VEC; at < start + CHUNK && at < entry.count;
         at += blockDim.x * VEC) {
        pack_or_tail(at, entry.count, [&](auto lanes, Index offset) { work(entry, lanes, offset); });
    }
}

extern "C" __global__ void __launch_bounds__(256)
    sum_squares(const ParameterEntry* entries, Index count, float* partials) {
    float sum = 0.0f;
    over_chunk(entries, count, [&](const ParameterEntry& entry, auto lanes, Index at) {
        constexpr int N = decltype(lanes)::count;
        const Pack<N> grad = load<N>(entry.grad + at);
        EACH(i, N) sum = fmaf(grad[i], grad[i], sum);
    });
    sum = over_block(sum);
    if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

// The global gradient norm from the chunks' sums of squares, by one block.
extern "C" __global__ void __launch_bounds__(256)
    finish_norm(const float* partials, Index count, double* norm) {
    double sum = 0.0;
    for (Index at = threadIdx.x; at < count; at += blockDim.x) sum += partials[at];
    sum = over_block(sum);
    if (threadIdx.x == 0) *norm = sqrt(sum);
}

struct AdamW {
    // `rests` are 1 - beta, and `unbias` are 1 / (1 - beta1^t) and 1 / sqrt(1 - beta2^t).
    float betas[2], rests[2], unbias[2], epsilon;
};

extern "C" __global__ void __launch_bounds__(256, 4)
    adamw(const ParameterEntry* entries, Index count, const double* norm, float clip, AdamW rule) {
    const float factor = clip_factor(*norm, clip);
    if (factor == 0.0f) return;
    over_chunk(entries, count, [&](const ParameterEntry& entry, auto lanes, Index at) {
        // A tensor with one moment is Muon's.
        if (!entry.second) return;
        constexpr int N = decltype(lanes)::count;
        const Pack<N> grad = load<N>(entry.grad + at);
        Pack<N> value = load<N>(entry.value + at), m = load<N>(entry.first + at),
                v = load<N>(entry.second + at);
        EACH(i, N) {
            const float g = factor * grad[i];
            m[i] = fmaf(m[i], rule.betas[0], g * rule.rests[0]);
            v[i] = fmaf(v[i], rule.betas[1], g * g * rule.rests[1]);
            const float update = m[i] * rule.unbias[0] / fmaf(sqrtf(v[i]), rule.unbias[1], rule.epsilon);
            value[i] -= entry.lr * fmaf(entry.weight_decay, value[i], update);
        }
        store(entry.value + at, value), store(entry.first + at, m), store(entry.second + at, v);
        store(entry.grad + at, Pack<N>{});
    });
}

// `first` is the velocity, and is null without momentum.
extern "C" __global__ void __launch_bounds__(256)
    sgd(const ParameterEntry* entries, Index count, const double* norm, float clip, float momentum) {
    const float factor = clip_factor(*norm, clip);
    if (factor == 0.0f) return;
    over_chunk(entries, count, [&](const ParameterEntry& entry, auto lanes, Index at) {
        constexpr int N = decltype(lanes)::count;
        Pack<N> value = load<N>(entry.value + at), update{};
        add_to(update, load<N>(entry.grad + at), factor);
        add_to(update, value, entry.weight_decay);
        if (entry.first) add_to(update, load<N>(entry.first + at), momentum), store(entry.first + at, update);
        add_to(value, update, -entry.lr);
        store(entry.value + at, value), store(entry.grad + at, Pack<N>{});
    });
}

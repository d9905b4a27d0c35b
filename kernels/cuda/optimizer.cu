// Multi-tensor kernels for all parameters at once: the gradient norm, then clipping, the update and clearing.
// Each block has one chunk of one tensor.
#include "reduce.cuh"

constexpr Index CHUNK = 16384;

// One parameter. `first` and `second` are its moments, and `first_chunk` is its first block in the grid.
struct ParameterEntry {
    float *value, *grad, *first, *second;
    Index count, first_chunk;
    float lr, weight_decay;
};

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

// What gradients are multiplied by, or 0 if their norm is not finite. The 1e-6 is PyTorch's.
DEVICE float clip_factor(double norm, float clip) {
    if (!(norm < 1e300)) return 0.0f;
    return clip > 0.0f ? fminf(float(clip / (norm + 1e-6)), 1.0f) : 1.0f;
}

struct AdamW {
    // `rests` are 1 - beta, and `unbias` are 1 / (1 - beta1^t) and 1 / sqrt(1 - beta2^t).
    float betas[2], rests[2], unbias[2], epsilon;
};

extern "C" __global__ void __launch_bounds__(256)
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
        if (entry.first)
            add_to(update, load<N>(entry.first + at), momentum), store(entry.first + at, update);
        add_to(value, update, -entry.lr);
        store(entry.value + at, value), store(entry.grad + at, Pack<N>{});
    });
}

// Muon goes a tensor at a time, with cuBLAS between its kernels. In the first two, `blockIdx.y` is a matrix
// of `size` elements, and `blockIdx.x` a chunk of it. `partials` has an entry for each block.
template <class Work>
DEVICE void over_matrix(Index size, Work work) {
    const Index start = blockIdx.x * CHUNK;
    for (Index at = start + threadIdx.x; at < start + CHUNK && at < size; at += blockDim.x)
        work(blockIdx.y * size + at);
}

// Moves the gradient into the moment, and writes Nesterov's direction to `x`: zeros if the norm is not
// finite.
extern "C" __global__ void __launch_bounds__(256)
    muon_direction(float* grad, float* moment, float* x, float* partials, const double* norm, float clip,
                   float momentum, Index size) {
    const float factor = clip_factor(*norm, clip);
    float sum = 0.0f;
    over_matrix(size, [&](Index at) {
        float direction = 0.0f;
        if (factor != 0.0f) {
            const float fresh = (1.0f - momentum) * factor * grad[at], m = fmaf(moment[at], momentum, fresh);
            direction = fmaf(m, momentum, fresh);
            moment[at] = m, grad[at] = 0.0f;
        }
        x[at] = direction;
        sum = fmaf(direction, direction, sum);
    });
    sum = over_block(sum);
    if (threadIdx.x == 0) partials[Index(blockIdx.y) * gridDim.x + blockIdx.x] = sum;
}

extern "C" __global__ void __launch_bounds__(256)
    muon_normalize(float* x, const float* partials, float least_norm, Index size) {
    float sum = 0.0f;
    for (Index at = threadIdx.x; at < gridDim.x; at += blockDim.x)
        sum += partials[Index(blockIdx.y) * gridDim.x + at];
    const float scale = 1.0f / fmaxf(sqrtf(over_block(sum)), least_norm);
    over_matrix(size, [&](Index at) { x[at] *= scale; });
}

// The Newton-Schulz polynomial's terms, for a stack of square matrices: `inner = b I + c gram` and
// `whole = a I`. A GEMM then adds `gram * inner` to `whole`.
extern "C" __global__ void __launch_bounds__(256)
    muon_terms(const float* gram, float* inner, float* whole, float a, float b, float c, Index side,
               Index count) {
    const Index at = thread_number();
    if (at >= count) return;
    const bool diagonal = at / side % side == at % side;
    inner[at] = fmaf(gram[at], c, diagonal ? b : 0.0f);
    whole[at] = diagonal ? a : 0.0f;
}

extern "C" __global__ void __launch_bounds__(256)
    muon_update(float* value, const float* x, const double* norm, float decay, float rate, Index count) {
    const Index at = thread_number();
    if (at >= count || clip_factor(*norm, 0.0f) == 0.0f) return;
    value[at] -= fmaf(decay, value[at], rate * x[at]);
}

// The gradient norm, then clipping, the update and clearing, for all parameters at once.
// Each block has one chunk of one tensor.
#include "reduce.cuh"

constexpr Index CHUNK = 16384;

struct Member {
    float *value, *grad, *first, *second;
    Index count, first_chunk;
    float lr, weight_decay;
};

// Calls `work(member, lanes, offset)` for this thread's packs of the block's chunk.
template <class Work>
DEVICE void over_chunk(const Member* members, Index count, Work work) {
    Index low = 0;
    for (Index high = count; high - low > 1;) {
        const Index middle = (low + high) / 2;
        (members[middle].first_chunk <= Index(blockIdx.x) ? low : high) = middle;
    }
    const Member member = members[low];
    const Index start = (blockIdx.x - member.first_chunk) * CHUNK;
    for (Index at = start + threadIdx.x * VEC; at < start + CHUNK && at < member.count;
         at += blockDim.x * VEC) {
        pack_or_tail(at, member.count, [&](auto lanes, Index offset) { work(member, lanes, offset); });
    }
}

extern "C" __global__ void __launch_bounds__(256)
    sum_squares(const Member* members, Index count, float* partials) {
    float sum = 0.0f;
    over_chunk(members, count, [&](const Member& member, auto lanes, Index at) {
        constexpr int N = decltype(lanes)::count;
        const Pack<N> grad = load<N>(member.grad + at);
        EACH(i, N) sum = fmaf(grad[i], grad[i], sum);
    });
    sum = over_block(sum);
    if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

// By one block.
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
    // `rests` are one less the betas, and `unbias` are 1 / (1 - beta1^t) and 1 / sqrt(1 - beta2^t).
    float betas[2], rests[2], unbias[2], epsilon;
};

extern "C" __global__ void __launch_bounds__(256)
    adamw(const Member* members, Index count, const double* norm, float clip, AdamW rule) {
    const float factor = clip_factor(*norm, clip);
    if (factor == 0.0f) return;
    over_chunk(members, count, [&](const Member& member, auto lanes, Index at) {
        // A tensor with one moment is Muon's.
        if (!member.second) return;
        constexpr int N = decltype(lanes)::count;
        const Pack<N> grad = load<N>(member.grad + at);
        Pack<N> value = load<N>(member.value + at), m = load<N>(member.first + at),
                v = load<N>(member.second + at);
        EACH(i, N) {
            const float g = factor * grad[i];
            m[i] = fmaf(m[i], rule.betas[0], g * rule.rests[0]);
            v[i] = fmaf(v[i], rule.betas[1], g * g * rule.rests[1]);
            const float update = m[i] * rule.unbias[0] / fmaf(sqrtf(v[i]), rule.unbias[1], rule.epsilon);
            value[i] -= member.lr * fmaf(member.weight_decay, value[i], update);
        }
        store(member.value + at, value), store(member.first + at, m), store(member.second + at, v);
        store(member.grad + at, Pack<N>{});
    });
}

// `first` is the velocity, and is null without momentum.
extern "C" __global__ void __launch_bounds__(256)
    sgd(const Member* members, Index count, const double* norm, float clip, float momentum) {
    const float factor = clip_factor(*norm, clip);
    if (factor == 0.0f) return;
    over_chunk(members, count, [&](const Member& member, auto lanes, Index at) {
        constexpr int N = decltype(lanes)::count;
        Pack<N> value = load<N>(member.value + at), update{};
        add_to(update, load<N>(member.grad + at), factor);
        add_to(update, value, member.weight_decay);
        if (member.first)
            add_to(update, load<N>(member.first + at), momentum), store(member.first + at, update);
        add_to(value, update, -member.lr);
        store(member.value + at, value), store(member.grad + at, Pack<N>{});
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

// For a stack of squares, `inner = b + c * gram` and `whole = a`, to which a product then adds `gram *
// inner`.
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

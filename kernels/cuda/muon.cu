// Muon's steps between its GEMMs, for a batch of matrices of one shape. `T` is the type that it iterates in.
#include "optimizer.cuh"
#include "reduce.cuh"

// The parameters that `members` lists are each a stack of `count` matrices of `size` elements. `x` holds all
// the matrices together. In a grid over them, `blockIdx.y` is a matrix and `blockIdx.x` a chunk of it.
struct Batch {
    const ParameterEntry* entries;
    const int* members;
    Index count, size;

    DEVICE ParameterEntry parameter() const { return entries[members[blockIdx.y / count]]; }

    // Calls `work(offset in the parameter, offset in x)` for this thread's elements.
    template <class Work>
    DEVICE void each(Work work) const {
        const Index start = blockIdx.x * CHUNK, end = min(start + CHUNK, size);
        const Index in_parameter = blockIdx.y % count * size, in_x = blockIdx.y * size;
#pragma unroll 4
        for (Index at = start + threadIdx.x; at < end; at += blockDim.x) work(in_parameter + at, in_x + at);
    }
};

// Moves the gradient into the moment, and writes Nesterov's direction to `x`: zeros if the norm is not
// finite. `partials` gets each block's sum of squares.
extern "C" __global__ void __launch_bounds__(256)
    muon_direction(Batch batch, T* x, float* partials, const double* norm, float clip, float momentum) {
    const float factor = clip_factor(*norm, clip);
    const ParameterEntry own = batch.parameter();
    float sum = 0.0f;
    batch.each([&](Index at, Index to) {
        float direction = 0.0f;
        if (factor != 0.0f) {
            const float fresh = (1.0f - momentum) * factor * own.grad[at];
            const float moment = fmaf(own.first[at], momentum, fresh);
            direction = fmaf(moment, momentum, fresh);
            own.first[at] = moment, own.grad[at] = 0.0f;
        }
        put(x[to], direction);
        sum = fmaf(direction, direction, sum);
    });
    sum = over_block(sum);
    if (threadIdx.x == 0) partials[Index(blockIdx.y) * gridDim.x + blockIdx.x] = sum;
}

extern "C" __global__ void __launch_bounds__(256)
    muon_normalize(Batch batch, T* x, const float* partials, float least_norm) {
    float sum = 0.0f;
    for (Index at = threadIdx.x; at < gridDim.x; at += blockDim.x)
        sum += partials[Index(blockIdx.y) * gridDim.x + at];
    const float scale = 1.0f / fmaxf(sqrtf(over_block(sum)), least_norm);
    batch.each([&](Index, Index at) { put(x[at], widen(x[at]) * scale); });
}

// The first two terms of the Newton-Schulz polynomial, `a I + b gram`, a thread for each element of a stack
// of square matrices. A GEMM adds the third.
extern "C" __global__ void __launch_bounds__(256)
    muon_terms(const T* gram, T* terms, float a, float b, Index side, Index count) {
    const Index at = thread_number();
    if (at < count) put(terms[at], fmaf(widen(gram[at]), b, at / side % side == at % side ? a : 0.0f));
}

extern "C" __global__ void __launch_bounds__(256)
    muon_update(Batch batch, const T* x, const double* norm, float rate_factor) {
    if (clip_factor(*norm, 0.0f) == 0.0f) return;
    const ParameterEntry own = batch.parameter();
    const float decay = own.lr * own.weight_decay, rate = own.lr * rate_factor;
    batch.each(
        [&](Index at, Index from) { own.value[at] -= fmaf(decay, own.value[at], rate * widen(x[from])); });
}

// Reductions in a fixed order, so that a run repeats bit for bit. Every thread gets the result.
#pragma once
#include "prelude.cuh"

struct Sum {
    template <class V>
    DEVICE V operator()(V a, V b) const {
        return a + b;
    }
};

struct Largest {
    template <class V>
    DEVICE V operator()(V a, V b) const {
        return a > b ? a : b;
    }
};

template <class V, class Join = Sum>
DEVICE V over_warp(V value, Join join = {}) {
    EACH(step, 5) value = join(value, __shfl_xor_sync(ALL_LANES, value, 16 >> step));
    return value;
}

// Reduces over the block, which must be whole warps. All its threads must call this.
template <class V, class Join = Sum>
DEVICE V over_block(V value, Join join = {}) {
    __shared__ V parts[WARP];
    value = over_warp(value, join);
    if (lane_number() == 0) parts[threadIdx.x / WARP] = value;
    __syncthreads();
    value = parts[0];
    for (unsigned warp = 1; warp < blockDim.x / WARP; ++warp) value = join(value, parts[warp]);
    __syncthreads();
    return value;
}

// An exclusive scan: the sum of `value` over the block's earlier threads. `total` gets the sum over all.
template <class V>
DEVICE V sum_before(V value, V& total) {
    __shared__ V parts[WARP];
    V running = value;
    EACH(step, 5) {
        const V earlier = __shfl_up_sync(ALL_LANES, running, 1 << step);
        if (lane_number() >= 1 << step) running += earlier;
    }
    if (lane_number() == WARP - 1) parts[threadIdx.x / WARP] = running;
    __syncthreads();
    total = 0;
    for (unsigned warp = 0; warp < blockDim.x / WARP; ++warp) {
        if (warp == threadIdx.x / WARP) running += total;
        total += parts[warp];
    }
    __syncthreads();
    return running - value;
}

// `log(sum(exp(row)))`, by one warp.
DEVICE float log_sum_exp(const T* row, Index width) {
    float largest = minus_infinity(), sum = 0.0f;
    for (Index at = lane_number(); at < width; at += WARP) largest = fmaxf(largest, widen(row[at]));
    largest = over_warp(largest, Largest{});
    for (Index at = lane_number(); at < width; at += WARP) sum += expf(widen(row[at]) - largest);
    return largest + logf(over_warp(sum));
}

// A sort key for a row's entries: a larger value ranks higher, and so does the lower index among equals.
// A rank is never 0.
typedef unsigned long long Rank;

DEVICE Rank rank_of(float value, Index index) {
    const unsigned bits = __float_as_uint(value == 0.0f ? 0.0f : value);
    return Rank(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~unsigned(index);
}

DEVICE int index_of(Rank rank) { return int(~unsigned(rank)); }

// The fences publish what this thread has seen written, and show it what the earlier arrivals published.
DEVICE bool arrives_last(unsigned* arrivals, unsigned count) {
    __threadfence();
    const bool is_last = atomicInc(arrivals, count - 1) == count - 1;
    __threadfence();
    return is_last;
}

// Whether this block is the last of `count` to come here. That one sees all that the others wrote before, and
// can finish their work in a fixed order. `arrivals` starts at zero, and is left so.
DEVICE bool is_last_block(unsigned* arrivals, unsigned count) {
    __syncthreads();
    return __syncthreads_or(threadIdx.x == 0 && arrives_last(arrivals, count));
}

// As `is_last_block`, for warps.
DEVICE bool is_last_warp(unsigned* arrivals, unsigned count) {
    __syncwarp();
    const bool is_last = __any_sync(ALL_LANES, lane_number() == 0 && arrives_last(arrivals, count));
    __syncwarp();
    return is_last;
}

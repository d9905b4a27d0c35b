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

// The first stage of a sum down columns. The rows are shared among `gridDim.y` splits, and each split's sum
// of `term(row, column)`, a pack, goes to `partials[split, column]`.
// Blocks are 256 threads: 32 packs across and 8 rows down. The grid is (groups of 32 packs, splits).
template <class Term>
DEVICE void partial_column_sums(float* partials, Index rows, Index width, Term term) {
    constexpr int DOWN = 8;
    __shared__ float sums[DOWN][VEC][WARP];
    const Index column = (Index(blockIdx.x) * WARP + lane_number()) * VEC;
    const int down = threadIdx.x / WARP;
    Pack<> sum{};
    if (column < width) {
#pragma unroll 4
        for (Index row = Index(blockIdx.y) * DOWN + down; row < rows; row += Index(gridDim.y) * DOWN) {
            add_to(sum, term(row, column));
        }
    }
    EACH(i, VEC) sums[down][i][lane_number()] = sum[i];
    __syncthreads();
    if (down == 0 && column < width) {
        for (int other = 1; other < DOWN; ++other)
            EACH(i, VEC) sum[i] += sums[other][i][lane_number()];
        store(partials + blockIdx.y * width + column, sum);
    }
    __syncthreads();
}

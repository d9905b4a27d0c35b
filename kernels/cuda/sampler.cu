// From logits to a token, a block for each row, with no sort.
//
// Weights are fixed-point, so their sums are exact in any order and integer atomics can take them.
#include "reduce.cuh"

typedef unsigned long long Weight;

struct Draw {
    double uniform, top_p;
    float temperature;
    int top_k;
};

struct Pick {
    int id;
    float logprob;
};

// The rank down to which `weigh` sums to at least `need`, found a byte at a time.
template <class Weigh>
DEVICE Rank cut(const T* row, Index count, Weight need, Weigh weigh) {
    __shared__ Weight weights[256];
    __shared__ unsigned members[256];
    Rank prefix = 0;
    for (int shift = 56; shift >= 0; shift -= 8) {
        for (int bin = threadIdx.x; bin < 256; bin += blockDim.x) weights[bin] = 0, members[bin] = 0;
        __syncthreads();
        for (Index id = threadIdx.x; id < count; id += blockDim.x) {
            const Rank rank = rank_of(widen(row[id]), id);
            if ((rank ^ prefix) >> shift >> 8) continue;
            atomicAdd(&weights[rank >> shift & 255], weigh(id));
            atomicAdd(&members[rank >> shift & 255], 1u);
        }
        __syncthreads();
        int bin = 255;
        while (bin > 0 && weights[bin] < need) need -= weights[bin--];
        prefix |= Rank(bin) << shift;
        const bool alone = members[bin] <= 1;
        __syncthreads();
        if (alone) break;
    }
    return prefix;
}

// Only the first `real` of a row's `vocab` ids can be drawn.
extern "C" __global__ void __launch_bounds__(1024, 1)
    sample(const T* logits, const Draw* draws, Pick* picks, Index vocab, Index real) {
    const T* row = logits + blockIdx.x * vocab;
    const Draw draw = draws[blockIdx.x];
    float largest = minus_infinity(), sum = 0.0f;
    Rank best = 0;
#pragma unroll 4
    for (Index id = threadIdx.x; id < vocab; id += blockDim.x) {
        largest = fmaxf(largest, widen(row[id]));
        if (id < real) best = Largest{}(best, rank_of(widen(row[id]), id));
    }
    largest = over_block(largest, Largest{}), best = over_block(best, Largest{});
#pragma unroll 4
    for (Index id = threadIdx.x; id < vocab; id += blockDim.x) sum += __expf(widen(row[id]) - largest);
    const float log_sum = largest + logf(over_block(sum)), top = widen(row[index_of(best)]);
    if (draw.temperature == 0.0f || !isfinite(top - log_sum)) {
        if (threadIdx.x == 0) picks[blockIdx.x] = {index_of(best), top - log_sum};
        return;
    }

    Rank lowest = 0;
    const auto weigh = [&](Index id) {
        const float logit = widen(row[id]);
        return rank_of(logit, id) < lowest ? Weight(0)
                                           : Weight(expf((logit - top) / draw.temperature) * 0x1p38f);
    };
    if (draw.top_k > 0 && draw.top_k < real)
        lowest = cut(row, real, draw.top_k, [](Index) { return Weight(1); });
    if (draw.top_p < 1.0) {
        Weight all = 0;
        for (Index id = threadIdx.x; id < real; id += blockDim.x) all += weigh(id);
        all = over_block(all);
        const double exact = draw.top_p * double(all);
        const Weight share = Weight(exact) + (double(Weight(exact)) < exact);
        lowest = Largest{}(lowest, cut(row, real, share < all ? share : all, weigh));
    }

    // The draw falls on the kept ids in their order, so each thread takes a run of them.
    const Index run = (real + blockDim.x - 1) / blockDim.x, first = threadIdx.x * run;
    const Index end = first + run < real ? first + run : real;
    Weight own = 0, all;
    for (Index id = first; id < end; ++id) own += weigh(id);
    Weight passed = sum_before(own, all), point = Weight(draw.uniform * double(all));
    if (point >= all) point = all - 1;
    if (point < passed || point >= passed + own) return;
    Index id = first;
    while (id + 1 < end && (passed += weigh(id)) <= point) ++id;
    picks[blockIdx.x] = {int(id), widen(row[id]) - log_sum};
}

// From logits to a token, a block for each row, with no sort.
//
// Weights are fixed-point, so their sums are exact in any order and integer atomics can take them.
#include "reduce.cuh"

typedef unsigned long long Weight;

struct Draw {
    double uniform, top_p;
    float temperature, min_p, penalty;
    int top_k;
};

struct Pick {
    int id;
    float logprob;
};

// A radix select: the rank down to which `weigh` sums to at least `need`, found a byte at a time.
template <class Logit, class Weigh>
DEVICE Rank cut(Logit logit, Index count, Weight need, Weigh weigh) {
    // In halves, since shared memory adds 32 bits at once but 64 only by a loop of retries.
    __shared__ unsigned lows[256], highs[256], members[256];
    const auto weight = [&](int bin) { return Weight(highs[bin]) << 32 | lows[bin]; };
    Rank prefix = 0;
    for (int shift = 56; shift >= 0; shift -= 8) {
        for (int bin = threadIdx.x; bin < 256; bin += blockDim.x) lows[bin] = highs[bin] = members[bin] = 0;
        __syncthreads();
        for (Index id = threadIdx.x; id < count; id += blockDim.x) {
            const Rank rank = rank_of(logit(id), id);
            if ((rank ^ prefix) >> shift >> 8) continue;
            const Weight own = weigh(id);
            const unsigned bin = rank >> shift & 255, low = unsigned(own);
            const unsigned high = unsigned((own + atomicAdd(&lows[bin], low)) >> 32);
            if (high) atomicAdd(&highs[bin], high);
            atomicAdd(&members[bin], 1u);
        }
        __syncthreads();
        int bin = 255;
        while (bin > 0 && weight(bin) < need) need -= weight(bin--);
        prefix |= Rank(bin) << shift;
        const bool alone = members[bin] <= 1;
        __syncthreads();
        if (alone) break;
    }
    return prefix;
}

// Only the first `real` of a row's `vocab` ids can be drawn. A row has `each` picks: its choice, and then the
// likeliest ids. It has a bit in `seen` for each real id, which is read only under a penalty.
extern "C" __global__ void __launch_bounds__(1024, 1)
    sample(const T* logits, const Draw* draws, const unsigned* seen, Pick* picks, int each, Index vocab,
           Index real) {
    const T* row = logits + blockIdx.x * vocab;
    const Draw draw = draws[blockIdx.x];
    const auto logit = [&](Index id) {
        const float raw = widen(row[id]);
        if (draw.penalty == 1.0f || !(seen[blockIdx.x * ((real + 31) / 32) + id / 32] >> id % 32 & 1))
            return raw;
        return raw > 0.0f ? raw / draw.penalty : raw * draw.penalty;
    };
    picks += Index(blockIdx.x) * each;
    float largest = minus_infinity(), sum = 0.0f;
    Rank best = 0;
#pragma unroll 4
    for (Index id = threadIdx.x; id < vocab; id += blockDim.x) {
        largest = fmaxf(largest, widen(row[id]));
        if (id < real) best = Largest{}(best, rank_of(logit(id), id));
    }
    largest = over_block(largest, Largest{}), best = over_block(best, Largest{});
#pragma unroll 4
    for (Index id = threadIdx.x; id < vocab; id += blockDim.x) sum += __expf(widen(row[id]) - largest);
    const float log_sum = largest + logf(over_block(sum)), top = logit(index_of(best));
    const auto pick = [&](Index id) { return Pick{int(id), widen(row[id]) - log_sum}; };

    Rank above = ~Rank(0);
    for (int alternative = 1; alternative < each; ++alternative) {
        Rank next = 0;
        for (Index id = threadIdx.x; id < real; id += blockDim.x) {
            const Rank rank = rank_of(widen(row[id]), id);
            if (rank < above) next = Largest{}(next, rank);
        }
        above = over_block(next, Largest{});
        if (threadIdx.x == 0) picks[alternative] = pick(index_of(above));
    }
    if (draw.temperature == 0.0f || !isfinite(top - log_sum)) {
        if (threadIdx.x == 0) picks[0] = pick(index_of(best));
        return;
    }

    Rank lowest = 0;
    float floor = 0.0f;
    const auto weigh = [&](Index id) {
        const float own = logit(id);
        if (rank_of(own, id) < lowest) return Weight(0);
        const float share = expf((own - top) / draw.temperature);
        return share < floor ? Weight(0) : Weight(share * 0x1p38f);
    };
    if (draw.top_k > 0 && draw.top_k < real)
        lowest = cut(logit, real, draw.top_k, [](Index) { return Weight(1); });
    if (draw.top_p < 1.0) {
        Weight all = 0;
        for (Index id = threadIdx.x; id < real; id += blockDim.x) all += weigh(id);
        all = over_block(all);
        const double exact = draw.top_p * double(all);
        const Weight share = Weight(exact) + (double(Weight(exact)) < exact);
        lowest = Largest{}(lowest, cut(logit, real, share < all ? share : all, weigh));
    }
    floor = draw.min_p;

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
    picks[0] = pick(id);
}

// Reductions, gathering and `nonzero` for lazy tensors. Values are the bits of f32 or i32, or only copied.
#include "reduce.cuh"

enum Reduction { SUM, MAX, MIN, ARG_MAX, ARG_MIN };

// A tensor as `[outer, length, inner]`.
struct Axis {
    Index outer, length, inner;
};

// The sort key of an element for max, or with `lowest` for min: the largest key wins. A NaN beats any number.
DEVICE Rank sort_key(unsigned bits, bool integer, bool lowest, Index index) {
    const float x = __uint_as_float(bits);
    const unsigned order = integer ? bits ^ 0x80000000u : unsigned(rank_of(x, 0) >> 32);
    return Rank(!integer && x != x ? ~0u : lowest ? ~order : order) << 32 | ~unsigned(index);
}

// With `teams` a block makes each result, and without, a thread: neighbours then read neighbouring columns.
extern "C" __global__ void __launch_bounds__(1024)
    reduce_axis(const unsigned* values, unsigned* results, Axis axis, int how, int integer, int teams) {
    const Index result = teams ? Index(blockIdx.x) : thread_number();
    if (result >= axis.outer * axis.inner) return;
    const unsigned* column = values + result / axis.inner * axis.length * axis.inner + result % axis.inner;
    const Index first = teams ? threadIdx.x : 0, step = teams ? blockDim.x : 1;
    unsigned bits = 0;
    if (how != SUM) {
        Rank best = 0;
        for (Index at = first; at < axis.length; at += step)
            best = max(best, sort_key(column[at * axis.inner], integer, how == MIN || how == ARG_MIN, at));
        const int index = index_of(teams ? over_block(best, Largest{}) : best);
        bits = how >= ARG_MAX ? unsigned(index) : column[index * axis.inner];
    } else if (integer) {
        for (Index at = first; at < axis.length; at += step) bits += column[at * axis.inner];
        if (teams) bits = over_block(bits);
    } else {
        // In doubles, as on the CPU: a long sum of floats would stop growing.
        double sum = 0;
        for (Index at = first; at < axis.length; at += step) sum += __uint_as_float(column[at * axis.inner]);
        bits = __float_as_uint(float(teams ? over_block(sum) : sum));
    }
    if (first == 0) results[result] = bits;
}

// An element is `halves` of 16 bits. `fault` starts at -1, and ends as the first bad index's position.
extern "C" __global__ void __launch_bounds__(256)
    gather_axis(const unsigned short* values, const int* indices, unsigned short* results,
                unsigned long long* fault, Axis axis, Index count, int halves) {
    const Index at = thread_number();
    if (at >= count) return;
    if (indices[at] < 0 || indices[at] >= axis.length) {
        atomicMin(fault, static_cast<unsigned long long>(at));
        return;
    }
    const Index from = (at / (count / axis.outer) * axis.length + indices[at]) * axis.inner + at % axis.inner;
    for (int half = 0; half < halves; ++half) results[at * halves + half] = values[from * halves + half];
}

// Stream compaction by one block, which scans the mask a chunk at a time. `indices` starts as -1.
extern "C" __global__ void __launch_bounds__(1024)
    nonzero_indices(const int* mask, int* indices, Index length, Index size) {
    for (Index start = 0, found = 0; start < length && found < size; start += blockDim.x) {
        const Index at = start + threadIdx.x;
        const int chosen = at < length && mask[at] != 0;
        int total;
        const Index number = found + sum_before(chosen, total);
        if (chosen && number < size) indices[number] = int(at);
        found += total;
    }
}

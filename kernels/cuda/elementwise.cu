// Work on whole tensors, a thread for each pack.
#include "weights.cuh"

// `target = keep * target + scale * source`. With `keep` zero and a source, the target is not read.
extern "C" __global__ void __launch_bounds__(256)
    blend(T* target, float keep, Stored source, float scale, Index count) {
    pack_or_tail(thread_number() * VEC, count, [&](auto lanes, Index at) {
        constexpr int N = decltype(lanes)::count;
        Pack<N> sum{};
        if (keep != 0.0f || !source.address) add_to(sum, load<N>(target + at), keep);
        if (source.address) add_to(sum, source.template at<N>(at), scale);
        store(target + at, sum);
    });
}

// Weights as floats, for cuBLAS. A thread for each pack of a row; a row that is not whole packs goes singly.
extern "C" __global__ void __launch_bounds__(256) convert_weights(Weights weights, T* target, Index rows) {
    const Index packs = (weights.columns + VEC - 1) / VEC, row = thread_number() / packs;
    const Index first = (thread_number() - row * packs) * VEC;
    if (row >= rows) return;
    target += row * weights.columns;
    if (weights.columns % VEC == 0) return store(target + first, weights.at(row, first));
    for (Index at = first; at < first + VEC && at < weights.columns; ++at)
        store(target + at, weights.at<1>(row, at));
}

// The host's counter-based generator, bit for bit: SplitMix64 of `key + index * stride`.
DEVICE unsigned long long random_bits(unsigned long long key, unsigned long long index) {
    unsigned long long bits = key + index * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    return bits ^ bits >> 31;
}

// Element `i` is dropped if the top 53 bits of its draw are below `threshold`. Draws count up from
// `first`, and skip `gap` after each sequence of `sequence_len` elements.
extern "C" __global__ void __launch_bounds__(256)
    dropout(const T* input, T* output, int add, unsigned long long key, unsigned long long first,
            Index sequence_len, unsigned long long gap, unsigned long long threshold, float kept,
            Index count) {
    pack_or_tail(thread_number() * VEC, count, [&](auto lanes, Index at) {
        constexpr int N = decltype(lanes)::count;
        Pack<N> values = load<N>(input + at);
        EACH(i, N) {
            const unsigned long long skipped = gap ? (at + i) / sequence_len * gap : 0;
            values[i] *= random_bits(key, first + at + i + skipped) >> 11 < threshold ? 0.0f : kept;
        }
        deliver(output + at, values, add);
    });
}

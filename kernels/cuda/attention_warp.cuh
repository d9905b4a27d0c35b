// Attention by one warp for each query, for any head size and type.
//
// The warp loops over the other side 32 tokens at a time. Lanes take tokens for the dot products, and then
// columns for the weighted sums. Blocks are whole warps, with `2 * head_size + 32` floats of dynamic shared
// memory for each.
#pragma once
#include "attention.cuh"
#include "reduce.cuh"

struct Layout : AttentionShape {
    DEVICE explicit Layout(AttentionShape shape) : AttentionShape(shape) {}
    DEVICE Index query_width() const { return Index(heads) * head_size; }
    DEVICE Index key_width() const { return Index(kv_heads) * head_size; }
    DEVICE Index stride() const { return query_width() + 2 * key_width(); }
    DEVICE Index rows() const { return Index(batch) * sequence; }
    // Where the key of a query head is, among the keys. Its value is `key_width` further on.
    DEVICE Index key_of(int head) const { return Index(head / (heads / kv_heads)) * head_size; }
    DEVICE int first_seen(Index row, int position) const {
        return max(0, position + 1 - (starts ? reach(row / sequence, position) : window));
    }
    // An index into the log-sum-exps or the deltas, which are `[batch, heads, sequence]`.
    DEVICE Index per_head(Index row, int head) const {
        return (row / sequence * heads + head) * sequence + row % sequence;
    }
};

// A warp's running sums.
struct Sums {
    float *columns[2], *weights;
    int size;
    int across = 1; // the lanes that take a pack each of one row: a power of two

    DEVICE explicit Sums(int head_size) : size(head_size) {
        float* own = reinterpret_cast<float*>(dynamic_shared()) + warp_in_block() * (2 * size + WARP);
        columns[0] = own, columns[1] = own + size, weights = own + 2 * size;
        for (int at = lane_number(); at < size; at += WARP) columns[0][at] = columns[1][at] = 0.0f;
        while (across < WARP && across * VEC < size) across *= 2;
    }

    // `sum = keep * sum + weight of lane i * rows[i * stride]`, over the first `count` lanes. The warp reads
    // several rows at once if they are short, so that a tile is only a few loads for each lane.
    template <class S>
    DEVICE void add(float* sum, float keep, float weight, const S* rows, Index stride, int count) const {
        weights[lane_number()] = weight;
        __syncwarp();
        const int first_row = lane_number() / across, down = WARP / across;
        for (int first = 0; first < size; first += across * VEC) {
            const int at = first + lane_number() % across * VEC;
            Pack<> total{};
            if (at < size) {
#pragma unroll 8
                for (int i = first_row; i < count; i += down) add_to(total, load(rows + i * stride + at), weights[i]);
            }
            for (int flip = across; flip < WARP; flip *= 2)
                EACH(i, VEC) total[i] += __shfl_xor_sync(ALL_LANES, total[i], flip);
            if (first_row == 0 && at < size) EACH(i, VEC) sum[at + i] = fmaf(keep, sum[at + i], total[i]);
        }
        __syncwarp();
    }

    template <class S>
    DEVICE void write(const float* sum, float factor, S* to) const {
        for (int at = lane_number(); at < size; at += WARP) put(to[at], factor * sum[at]);
    }
};

template <class A, class B>
DEVICE float dot(const A* a, const B* b, int size) {
    float sum = 0.0f;
#pragma unroll 4
    for (int at = 0; at < size; at += VEC) {
        const Pack<> x = load(a + at), y = load(b + at);
        EACH(i, VEC) sum = fmaf(x[i], y[i], sum);
    }
    return sum;
}

struct Softmax {
    float largest, total;
};

// The online softmax of one query. Its keys are in tiles of 32, and this call takes every `splits`th tile
// from `split` on. `key_at` finds a key; within a tile the others follow it, `stride` apart. The weighted
// values are left in `sums.columns[0]`.
template <class Query, class Find>
DEVICE Softmax attend(const Layout& shape, const Sums& sums, const Query* query, int seen, int position,
                      int split, int splits, Index stride, Find key_at) {
    Softmax so_far{minus_infinity(), 0.0f};
    for (Index tile = seen / WARP + split; tile * WARP <= position; tile += splits) {
        const int first = max(int(tile) * WARP, seen),
                  count = min(position - first, WARP - 1 - first % WARP) + 1;
        const auto* keys = key_at(first);
        float score = minus_infinity();
        if (lane_number() < count)
            score = shape.scale * dot(query, keys + lane_number() * stride, shape.head_size);
        const float largest = fmaxf(so_far.largest, over_warp(score, Largest{}));
        const float weight = __expf(score - largest), keep = __expf(so_far.largest - largest);
        so_far = {largest, fmaf(so_far.total, keep, over_warp(weight))};
        sums.add(sums.columns[0], keep, weight, keys + shape.key_width(), stride, count);
    }
    return so_far;
}

// Attention of a few queries to the paged KV cache, with their keys split among warps (flash-decoding).
#include "attention_warp.cuh"
#include "cache.cuh"
#include "rope.cuh"

template <class S>
DEVICE S* writable(const S* pool) {
    return const_cast<S*>(pool);
}

// A thread for each pack of `[rows, 2 * key_width]`.
extern "C" __global__ void __launch_bounds__(256)
    cache_append(const T* qkv, Cache cache, AttentionShape given) {
    const Layout shape(given);
    const Cell cell(2 * shape.key_width());
    if (cell.row >= shape.rows()) return;
    const Index to = cache.token(cell.row, cache.positions[cell.row], 2 * shape.key_width()) + cell.column;
    const Pack<> pack = load(qkv + cell.row * shape.stride() + shape.query_width() + cell.column);
    cache.pool.typed([&](auto* pool) { store(writable(pool) + to, pack); });
}

// What `attention_decode` does first, in place of other kernels. That needs a step in which each sequence has
// one row, so that no row waits for another's key.
struct Prologue {
    const double* revolutions; // of RoPE, or null if `qkv` is rotated already
    Index appends;             // whether the rows' keys and values are not in the cache yet

    // A warp copies a head, which it rotates if it has to.
    template <class S>
    DEVICE void copy(const T* head, S* to, int size, int position, bool rotates) const {
        if (!rotates || !revolutions) {
            for (int at = lane_number(); at < size; at += WARP) put(to[at], widen(head[at]));
            return;
        }
        for (int pair = lane_number(); pair < size / 2; pair += WARP) {
            float x = widen(head[pair]), y = widen(head[pair + size / 2]);
            rotate(x, y, position * revolutions[pair]);
            put(to[pair], rounded(x)), put(to[pair + size / 2], rounded(y));
        }
    }
};

// With several splits, each leaves `[4 + head_size]` in `partials`: its largest score, its sum of weights, a gap and
// its weighted values. `arrivals` has a zero for each query.
struct Splits {
    float* partials;
    unsigned* arrivals;
    Index count; // at most 32
};

// A warp for each row, head and split. A query's last warp to finish merges its splits. Lengths are read on
// the GPU, so every position has the same launch.
extern "C" __global__ void __launch_bounds__(128, 4)
    attention_decode(const T* qkv, Cache cache, Prologue prologue, T* output, Splits splits,
                     AttentionShape given) {
    const Layout shape(given);
    const int count = int(splits.count), split = int(warp_number() % count), size = shape.head_size;
    const Index query = warp_number() / count, row = query / shape.heads, width = 2 * shape.key_width();
    if (row >= shape.rows()) return;
    const int head = int(query % shape.heads), position = cache.positions[row];
    const int seen = shape.first_seen(row, position);
    qkv += row * shape.stride(), output += query * size;
    const Sums sums(size);
    float* const own_query = sums.columns[1];
    __syncwarp();
    prologue.copy(qkv + head * size, own_query, size, position, true);

    const Softmax softmax = cache.pool.typed([&](auto* pool) {
        const auto key_at = [&](int key) { return pool + cache.token(row, key, width) + shape.key_of(head); };
        // The split that reads the newest key writes it. Heads that share it all write the same bytes.
        if (prologue.appends && (position / WARP - seen / WARP) % count == split) {
            const T* key = qkv + shape.query_width() + shape.key_of(head);
            auto* const cached = writable(key_at(position));
            prologue.copy(key, cached, size, position, true);
            prologue.copy(key + shape.key_width(), cached + shape.key_width(), size, position, false);
        }
        __syncwarp();
        return attend(shape, sums, own_query, seen, position, split, count, width, key_at);
    });
    if (count == 1) return sums.write(sums.columns[0], 1.0f / softmax.total, output);

    const int each = 4 + size;
    float* const partials = splits.partials + query * count * each;
    sums.write(sums.columns[0], 1.0f, partials + split * each + 4);
    if (lane_number() == 0)
        partials[split * each] = softmax.largest, partials[split * each + 1] = softmax.total;
    if (!is_last_warp(splits.arrivals + query, count)) return;

    // A lane for each split. One with no keys has a weight of zero.
    Softmax part{minus_infinity(), 0.0f};
    if (lane_number() < count) part = {partials[lane_number() * each], partials[lane_number() * each + 1]};
    const float weight = __expf(part.largest - over_warp(part.largest, Largest{}));
    sums.add(sums.columns[0], 0.0f, weight, partials + 4, each, count);
    sums.write(sums.columns[0], 1.0f / over_warp(weight * part.total), output);
}

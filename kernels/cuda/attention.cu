// Causal attention with GQA, for any head size and type: forward, backward, and on the paged KV cache.
//
// A warp has one query, or in `attention_keys_backward` one key, and loops over the other side 32 tokens at
// a time. Lanes take tokens for the dot products, and then columns for the weighted sums. Blocks are whole
// warps, with `2 * head_size + 32` floats of dynamic shared memory for each.
#include "attention.cuh"
#include "reduce.cuh"

constexpr int PAGE = 64;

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

// A warp's running sums, of which a lane only ever touches its own columns.
struct Sums {
    float *columns[2], *weights;
    int size;

    DEVICE explicit Sums(int head_size) : size(head_size) {
        float* own = reinterpret_cast<float*>(dynamic_shared()) + threadIdx.x / WARP * (2 * size + WARP);
        columns[0] = own, columns[1] = own + size, weights = own + 2 * size;
        for (int at = lane_number(); at < size; at += WARP) columns[0][at] = columns[1][at] = 0.0f;
    }

    // `sum = keep * sum + weight of lane i * rows[i * stride]`, over the first `count` lanes.
    template <class S>
    DEVICE void add(float* sum, float keep, float weight, const S* rows, Index stride, int count) const {
        weights[lane_number()] = weight;
        __syncwarp();
        for (int at = lane_number(); at < size; at += WARP) {
            float total = keep * sum[at];
#pragma unroll 8
            for (int i = 0; i < count; ++i) total = fmaf(weights[i], widen(rows[i * stride + at]), total);
            sum[at] = total;
        }
        __syncwarp();
    }

    template <class S>
    DEVICE void write(const float* sum, float factor, S* to) const {
        for (int at = lane_number(); at < size; at += WARP) put(to[at], factor * sum[at]);
    }
};

template <class S>
DEVICE float dot(const T* a, const S* b, int size) {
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
template <class Find>
DEVICE Softmax attend(const Layout& shape, const Sums& sums, const T* query, int seen, int position,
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

// A warp for each row and head.
extern "C" __global__ void __launch_bounds__(128, 4)
    attention_forward(const T* qkv, T* output, float* log_sums, AttentionShape given) {
    const Layout shape(given);
    const Index row = warp_number() / shape.heads;
    if (row >= shape.rows()) return;
    const int head = int(warp_number() % shape.heads), position = int(row % shape.sequence);
    const T* keys = qkv + (row - position) * shape.stride() + shape.query_width() + shape.key_of(head);
    const Sums sums(shape.head_size);
    const Softmax softmax = attend(shape, sums, qkv + row * shape.stride() + head * shape.head_size,
                                   shape.first_seen(row, position), position, 0, 1, shape.stride(),
                                   [&](int key) { return keys + key * shape.stride(); });
    sums.write(sums.columns[0], 1.0f / softmax.total, output + warp_number() * shape.head_size);
    if (lane_number() == 0) log_sums[shape.per_head(row, head)] = softmax.largest + logf(softmax.total);
}

// P = exp(scale q.k - log_sum) and dS = scale P (dO.v - delta), for one query and one key.
struct Pair {
    float weight = 0.0f, score_grad = 0.0f;

    DEVICE void fill(const Layout& shape, const T* query, const T* grad, const T* key, float log_sum,
                     float delta) {
        weight = __expf(shape.scale * dot(query, key, shape.head_size) - log_sum);
        score_grad = shape.scale * weight * (dot(grad, key + shape.key_width(), shape.head_size) - delta);
    }
};

// delta = dO.O and dQ = dS K. A warp for each row and head.
extern "C" __global__ void __launch_bounds__(128, 4)
    attention_queries_backward(const T* qkv, const T* output, const T* output_grad, const float* log_sums,
                               float* deltas, T* qkv_grad, AttentionShape given) {
    const Layout shape(given);
    const Index row = warp_number() / shape.heads, stride = shape.stride();
    if (row >= shape.rows()) return;
    const int head = int(warp_number() % shape.heads), position = int(row % shape.sequence);
    const Index query = row * stride + head * shape.head_size, mixed = warp_number() * shape.head_size;
    const float log_sum = log_sums[shape.per_head(row, head)];
    const float delta = dot(output + mixed, output_grad + mixed, shape.head_size);
    if (lane_number() == 0) deltas[shape.per_head(row, head)] = delta;
    const Sums sums(shape.head_size);
    for (int first = shape.first_seen(row, position); first <= position; first += WARP) {
        const T* keys = qkv + (row - position + first) * stride + shape.query_width() + shape.key_of(head);
        const int count = min(position + 1 - first, WARP);
        Pair pair;
        if (lane_number() < count)
            pair.fill(shape, qkv + query, output_grad + mixed, keys + lane_number() * stride, log_sum, delta);
        sums.add(sums.columns[0], 1.0f, pair.score_grad, keys, stride, count);
    }
    sums.write(sums.columns[0], 1.0f, qkv_grad + query);
}

// dK = dS^T Q and dV = P^T dO. A warp for each row and key head.
extern "C" __global__ void __launch_bounds__(128, 4)
    attention_keys_backward(const T* qkv, const T* output_grad, const float* log_sums, const float* deltas,
                            T* qkv_grad, AttentionShape given) {
    const Layout shape(given);
    const Index row = warp_number() / shape.kv_heads, stride = shape.stride();
    if (row >= shape.rows()) return;
    const int group = shape.heads / shape.kv_heads, first_head = int(warp_number() % shape.kv_heads) * group;
    const Index key = row * stride + shape.query_width() + shape.key_of(first_head);
    const int position = int(row % shape.sequence);
    int viewers = min(shape.sequence - position, shape.window);
    // Bisects for the end of the key's document.
    for (int known = 1; shape.starts && known < viewers;) {
        const int middle = (known + viewers) / 2;
        if (shape.starts[row + middle] <= position) known = middle + 1;
        else viewers = middle;
    }
    const Sums sums(shape.head_size);
    for (int head = first_head; head < first_head + group; ++head) {
        for (int ahead = 0; ahead < viewers; ahead += WARP) {
            const T* queries = qkv + (row + ahead) * stride + head * shape.head_size;
            const T* grads = output_grad + (row + ahead) * shape.query_width() + head * shape.head_size;
            const Index own = shape.per_head(row, head) + ahead + lane_number();
            const int count = min(viewers - ahead, WARP);
            Pair pair;
            if (lane_number() < count) {
                pair.fill(shape, queries + lane_number() * stride,
                          grads + lane_number() * shape.query_width(), qkv + key, log_sums[own], deltas[own]);
            }
            sums.add(sums.columns[0], 1.0f, pair.score_grad, queries, stride, count);
            sums.add(sums.columns[1], 1.0f, pair.weight, grads, shape.query_width(), count);
        }
    }
    sums.write(sums.columns[0], 1.0f, qkv_grad + key);
    sums.write(sums.columns[1], 1.0f, qkv_grad + key + shape.key_width());
}

// The paged KV cache. `table` is `[sequences, table_width]`, and lists each sequence's pages in `pool`.
// A page is `[PAGE, 2 * key_width]`: each token's keys, and then its values, as they stand in `qkv`.
struct Cache {
    Stored pool;
    const int *positions, *sequences, *table;
    Index table_width;

    // Where a token starts in the pool.
    DEVICE Index token(Index row, int position, Index width) const {
        return (Index(table[sequences[row] * table_width + position / PAGE]) * PAGE + position % PAGE) *
               width;
    }
};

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

// Split-KV decoding, a warp for each row, head and split. With several splits, each leaves `[head_size + 2]`
// in `partials` for `attention_combine`. Lengths are read on the GPU, so every position has the same launch.
extern "C" __global__ void __launch_bounds__(128, 4)
    attention_decode(const T* qkv, Cache cache, T* output, float* partials, int splits,
                     AttentionShape given) {
    const Layout shape(given);
    const Index query = warp_number() / splits, row = query / shape.heads, width = 2 * shape.key_width();
    if (row >= shape.rows()) return;
    const int head = int(query % shape.heads), position = cache.positions[row];
    const Sums sums(shape.head_size);
    const Softmax softmax = cache.pool.typed([&](auto* pool) {
        return attend(shape, sums, qkv + row * shape.stride() + head * shape.head_size,
                      shape.first_seen(row, position), position, int(warp_number() % splits), splits, width,
                      [&](int key) { return pool + cache.token(row, key, width) + shape.key_of(head); });
    });
    if (splits == 1)
        return sums.write(sums.columns[0], 1.0f / softmax.total, output + query * shape.head_size);
    float* partial = partials + warp_number() * (shape.head_size + 2);
    sums.write(sums.columns[0], 1.0f, partial + 2);
    if (lane_number() == 0) partial[0] = softmax.largest, partial[1] = softmax.total;
}

// Merges the splits, a thread for each element of the output. A split with no keys has a weight of zero.
extern "C" __global__ void __launch_bounds__(256)
    attention_combine(const float* partials, T* output, int splits, Index queries, Index head_size) {
    const Index query = thread_number() / head_size, each = head_size + 2;
    if (query >= queries) return;
    const float* first = partials + query * splits * each;
    float largest = minus_infinity(), total = 0.0f, sum = 0.0f;
#pragma unroll 8
    for (int split = 0; split < splits; ++split) largest = fmaxf(largest, first[split * each]);
#pragma unroll 8
    for (int split = 0; split < splits; ++split) {
        const float weight = __expf(first[split * each] - largest);
        total = fmaf(weight, first[split * each + 1], total);
        sum = fmaf(weight, first[split * each + 2 + thread_number() % head_size], sum);
    }
    put(output[thread_number()], sum / total);
}

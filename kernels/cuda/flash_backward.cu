// The gradients of flash attention.
// With P = exp(scale Q K^T - log_sum), delta = dO.O and dS = P (dO V^T - delta):
//
//   dQ = scale dS K      dK = scale dS^T Q      dV = P^T dO
//
// One kernel owns queries and another keys. Both compute dS, but every sum has one owner and a fixed order.
// Together they overwrite all of `qkv_grad`. The queries' kernel must run first: it writes `deltas`.
// Unless it is null, `partials` gets the column sums of each warp's rows of `qkv_grad`: the gradient of a
// bias.
#include "flash.cuh"

// flash.rs has the same sizes.
constexpr int ROWS = HEAD <= 64 ? 32 : 16, BLOCK_ROWS = WARPS * ROWS,
              STEP = HEAD <= 64    ? 64
                     : HEAD <= 128 ? 32
                                   : 16;
// The tokens of a step whose scores fit in registers at once.
constexpr int KEY_SLICE = STEP < 32 ? STEP : 32, QUERY_SLICE = HEAD <= 32 ? 32 : 16;
// Whether a warp's own tokens fit in registers too.
constexpr bool KEPT = HEAD <= 128;

struct QueriesShared {
    Row queries[BLOCK_ROWS], grads[BLOCK_ROWS];
    KeyBuffer<STEP> buffers[2];
};

// A quarter of the dot product of two heads, for each lane of a row's four.
DEVICE float partial_dot(const T* a, const T* b, int size) {
    float sum = 0.0f;
    EACH(pass, HEAD / VEC / 4) {
        const int column = (pass * 4 + lane_number() % 4) * VEC;
        if (column >= size) break;
        const Pack<> x = load(a + column), y = load(b + column);
        EACH(i, VEC) sum = fmaf(x[i], y[i], sum);
    }
    return sum;
}

// Stores a warp's tile of `qkv_grad`, from the token `first` and the column `column` on.
template <class Sums>
DEVICE void write_gradient(Sums& sums, float factor, Row* staging, T* qkv_grad, float* partials,
                           const Layout& shape, Share share, int first, int head, int column = 0) {
    const Extent extent{shape.qkv_stride(), shape.sequence - first, shape.head_size - column};
    const Index split = Index(share.item) * share.tiles * WARPS + first / ROWS;
    column += head * shape.head_size;
    sums.write(factor, staging, qkv_grad + shape.query(share.item, 0) + Index(first) * extent.stride + column,
               extent, partials ? partials + split * extent.stride + column : nullptr);
}

// Grid: batch * heads * ceil(sequence / BLOCK_ROWS). Dynamic shared memory: a `QueriesShared`.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    flash_queries_backward(const T* __restrict__ qkv, const T* __restrict__ output,
                           const T* __restrict__ output_grad, const float* __restrict__ log_sums,
                           float* __restrict__ deltas, T* __restrict__ qkv_grad, float* partials,
                           AttentionShape given) {
    typedef Tile<ROWS, HEAD> Sums;
    QueriesShared& shared = *reinterpret_cast<QueriesShared*>(dynamic_shared());
    const Layout shape(given);
    const Share share(shape, shape.heads, 1, BLOCK_ROWS);
    const int block_first = share.rank * BLOCK_ROWS, own = uniform_warp() * ROWS, first = block_first + own;
    const Index in_output = shape.output(share.item, share.head);

    fetch<BLOCK_ROWS>(shared.queries, qkv + shape.query(share.item, share.head), shape.qkv_stride(),
                      block_first, shape);
    fetch<BLOCK_ROWS>(shared.grads, output_grad + in_output, shape.output_stride(), block_first, shape);
    const auto stream = keys_in_qkv(shared.buffers, qkv, shape, share, block_first, BLOCK_ROWS);
    note_reach<BLOCK_ROWS>(shared.queries, shape, share.item, block_first);

    // Rows past the end repeat the last one, and are never stored.
    float log2_sums[Sums::LINES], delta[Sums::LINES];
    const Index statistics = shape.statistic(share.item, share.head);
    EACH(line, Sums::LINES) {
        const int query = min(first + Sums::row(line), shape.sequence - 1);
        const Index at = in_output + Index(query) * shape.output_stride();
        log2_sums[line] = log_sums[statistics + query] * LOG2_E;
        delta[line] = partial_dot(output + at, output_grad + at, shape.head_size);
    }
    EACH(line, Sums::LINES) {
        const int query = first + Sums::row(line);
        delta[line] = row_sum(delta[line]);
        if (lane_number() % 4 == 0 && query < shape.sequence) deltas[statistics + query] = delta[line];
    }
    await_fetches();

    const Owned<ROWS, KEPT> queries(shared.queries + own), grads(shared.grads + own);
    const float scale_log2 = shape.scale * LOG2_E;
    Sums query_grads;
    stream.each([&](int key, const KeyBuffer<STEP>& buffer) {
        EACH(slice, STEP / KEY_SLICE) {
            const int offset = slice * KEY_SLICE, lag = first - key - offset;
            if (!any_visible<ROWS, KEY_SLICE>(shared.queries + own, lag)) continue;
            Tile<ROWS, KEY_SLICE> scores, score_grads;
            scores.add_dots(queries, buffer.keys + offset);
            if (!all_visible<ROWS, KEY_SLICE>(shared.queries + own, lag))
                scores.mask<false>(shared.queries + own, lag);
            score_grads.add_dots(grads, buffer.values + offset);
            EACH(line, scores.LINES)
                EACH(entry, scores.ENTRIES) {
                    const float weight =
                        fast_exp2(fmaf(scores.at(line, entry), scale_log2, -log2_sums[line]));
                    score_grads.at(line, entry) = weight * (score_grads.at(line, entry) - delta[line]);
                }
            query_grads.add_weighted(score_grads, buffer.keys + offset);
        }
    });
    write_gradient(query_grads, shape.scale, shared.queries + own, qkv_grad, partials, shape, share, first,
                   share.head);
}

struct QueryBuffer {
    Row queries[STEP], grads[STEP];
};

struct KeysShared {
    Row keys[BLOCK_ROWS], values[BLOCK_ROWS];
    QueryBuffer buffers[2];
};

// The sums for a large head's keys and values would not fit in registers, so two blocks take half the columns
// each.
constexpr int COLUMNS = HEAD <= 128 ? HEAD : HEAD / 2;

// Grid: (batch * kv_heads * ceil(sequence / BLOCK_ROWS), HEAD / COLUMNS). Dynamic shared memory: a
// `KeysShared`. Here rows are keys, so scores are transposed. The queries of each head of the group stream
// past in turn. One past the sequence's end is all zeros, and adds nothing.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    flash_keys_backward(const T* __restrict__ qkv, const T* __restrict__ output_grad,
                        const float* __restrict__ log_sums, const float* __restrict__ deltas,
                        T* __restrict__ qkv_grad, float* partials, AttentionShape given) {
    KeysShared& shared = *reinterpret_cast<KeysShared*>(dynamic_shared());
    const Layout shape(given);
    const Share share(shape, shape.kv_heads, shape.group(), BLOCK_ROWS);
    const int block_first = (share.tiles - 1 - share.rank) * BLOCK_ROWS, own = uniform_warp() * ROWS,
              first = block_first + own;
    const int end_query = block_first + min(shape.sequence - block_first, BLOCK_ROWS - 1 + shape.window);
    const int end_head = (share.head + 1) * shape.group();
    const int first_column = COLUMNS == HEAD ? 0 : blockIdx.y * COLUMNS;
    const Index in_keys = shape.key(share.item, share.head), in_values = in_keys + shape.key_to_value();

    // Statistics are not aligned for copy_async. Each waits in a thread's register while the step before it
    // runs.
    const bool carries_log_sum = threadIdx.x < STEP, carries = threadIdx.x < 2 * STEP;
    float carried;
    const auto start = [&](QueryBuffer& to, int head, int query) {
        fetch<STEP>(to.queries, qkv + shape.query(share.item, head), shape.qkv_stride(), query, shape);
        fetch<STEP>(to.grads, output_grad + shape.output(share.item, head), shape.output_stride(), query,
                    shape);
        note_reach<STEP>(to.queries, shape, share.item, query);
        const float* statistics = (carries_log_sum ? log_sums : deltas) + shape.statistic(share.item, head);
        const int token = query + threadIdx.x % STEP;
        carried = carries && token < shape.sequence ? statistics[token] : 0.0f;
    };
    const auto finish = [&](QueryBuffer& to) {
        Row& row = to.queries[threadIdx.x % STEP];
        if (carries_log_sum)
            row.log2_sum = carried * LOG2_E;
        else if (carries)
            row.delta = carried;
        await_fetches();
    };

    int head = share.head * shape.group(), next_query = block_first;
    fetch<BLOCK_ROWS>(shared.keys, qkv + in_keys, shape.qkv_stride(), block_first, shape);
    fetch<BLOCK_ROWS>(shared.values, qkv + in_values, shape.qkv_stride(), block_first, shape);
    start(shared.buffers[0], head, next_query);
    finish(shared.buffers[0]);

    // Keeping the values too, or taking a larger slice, would spill registers.
    const Owned<ROWS, KEPT> keys(shared.keys + own);
    const Owned<ROWS, false> values(shared.values + own);
    const float scale_log2 = shape.scale * LOG2_E;
    Tile<ROWS, COLUMNS> key_grads, value_grads;
    for (int stage = 0;; stage ^= 1) {
        const QueryBuffer& buffer = shared.buffers[stage];
        const int query = next_query;
        if ((next_query += STEP) >= end_query) next_query = block_first, ++head;
        if (head < end_head) start(shared.buffers[stage ^ 1], head, next_query);
        EACH(slice, STEP / QUERY_SLICE) {
            const int offset = slice * QUERY_SLICE, lag = query + offset - first;
            if (!any_visible<QUERY_SLICE, ROWS>(buffer.queries + offset, lag)) continue;
            Tile<ROWS, QUERY_SLICE> weights, score_grads;
            weights.add_dots(keys, buffer.queries + offset);
            if (!all_visible<QUERY_SLICE, ROWS>(buffer.queries + offset, lag))
                weights.mask<true>(buffer.queries + offset, lag);
            score_grads.add_dots(values, buffer.grads + offset);
            EACH(entry, weights.ENTRIES) {
                const Row& own_query = buffer.queries[offset + weights.column(entry)];
                EACH(line, weights.LINES) {
                    float& weight = weights.at(line, entry);
                    weight = fast_exp2(fmaf(weight, scale_log2, -own_query.log2_sum));
                    score_grads.at(line, entry) = weight * (score_grads.at(line, entry) - own_query.delta);
                }
            }
            value_grads.add_weighted(weights, buffer.grads + offset, first_column);
            key_grads.add_weighted(score_grads, buffer.queries + offset, first_column);
        }
        if (head == end_head) break;
        finish(shared.buffers[stage ^ 1]);
    }
    const int key_head = shape.heads + share.head;
    write_gradient(key_grads, shape.scale, shared.keys + own, qkv_grad, partials, shape, share, first,
                   key_head, first_column);
    write_gradient(value_grads, 1.0f, shared.values + own, qkv_grad, partials, shape, share, first,
                   key_head + shape.kv_heads, first_column);
}

// The gradients of flash attention.
// With P = exp(scale Q K^T - log_sum), delta = dO.O and dS = P (dO V^T - delta):
//
//   dQ = scale dS K      dK = scale dS^T Q      dV = P^T dO
//
// One kernel owns queries and another keys. Both compute dS, but every sum has one owner and a fixed order.
// Together they overwrite all of `qkv_grad`. The queries' kernel must run first: it writes `deltas`.
#include "flash.cuh"

constexpr int ROWS = 2048 / HEAD, BLOCK_ROWS = WARPS * ROWS;
// The tokens of a step whose scores fit in registers at once.
constexpr int KEY_SLICE = 32, QUERY_SLICE = HEAD / 4;
typedef Tile<ROWS, HEAD> Sums;

struct QueriesShared {
    Row queries[BLOCK_ROWS], grads[BLOCK_ROWS];
    KeyStream::Buffer buffers[2];
};
static_assert(sizeof(QueriesShared) == (HEAD == 64 ? 73728 : 69632));

// A quarter of the dot product of two heads, for each lane of a row's four.
DEVICE float partial_dot(const Bf16* a, const Bf16* b) {
    float sum = 0.0f;
    const auto add = [&](unsigned x, unsigned y) {
        sum = fmaf(__uint_as_float(x << 16), __uint_as_float(y << 16), sum);
        sum = fmaf(__uint_as_float(x & 0xffff0000u), __uint_as_float(y & 0xffff0000u), sum);
    };
    UNROLLED(pass, CHUNKS / 4) {
        const int chunk = pass * 4 + lane() % 4;
        const uint4 x = reinterpret_cast<const uint4*>(a)[chunk],
                    y = reinterpret_cast<const uint4*>(b)[chunk];
        add(x.x, y.x), add(x.y, y.y), add(x.z, y.z), add(x.w, y.w);
    }
    return sum;
}

// Grid: batch * heads * ceil(sequence / (8192 / HEAD)). Block: 128.
// Dynamic shared bytes: 73,728 for HEAD 64, else 69,632.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    flash_queries_backward(const Bf16* __restrict__ qkv, const Bf16* __restrict__ output,
                           const Bf16* __restrict__ output_grad, const float* __restrict__ log_sums,
                           float* __restrict__ deltas, Bf16* __restrict__ qkv_grad, AttentionShape given) {
    QueriesShared& shared = *reinterpret_cast<QueriesShared*>(dynamic_shared());
    const Layout shape(given);
    const Share share(shape, shape.heads, 1, BLOCK_ROWS);
    const int block_first = share.rank * BLOCK_ROWS, own = warp() * ROWS, first = block_first + own;
    const Index in_qkv = shape.query(share.item, share.head),
                in_output = shape.output(share.item, share.head);

    fetch<BLOCK_ROWS>(shared.queries, qkv + in_qkv, shape.qkv_stride(), block_first, shape.sequence);
    fetch<BLOCK_ROWS>(shared.grads, output_grad + in_output, shape.output_stride(), block_first,
                      shape.sequence);
    const KeyStream stream(shape, qkv, share, block_first, BLOCK_ROWS, shared.buffers);
    note_reach<BLOCK_ROWS>(shared.queries, shape, share.item, block_first);

    // Rows past the end repeat the last one, and are never stored.
    float log2_sums[Sums::LINES], delta[Sums::LINES];
    const Index statistics = shape.statistic(share.item, share.head);
    UNROLLED(line, Sums::LINES) {
        const int query = min(first + Sums::row(line), shape.sequence - 1);
        const Index at = in_output + Index(query) * shape.output_stride();
        log2_sums[line] = log_sums[statistics + query] * LOG2_E;
        delta[line] = partial_dot(output + at, output_grad + at);
    }
    UNROLLED(line, Sums::LINES) {
        const int query = first + Sums::row(line);
        delta[line] = row_sum(delta[line]);
        if (lane() % 4 == 0 && query < shape.sequence) deltas[statistics + query] = delta[line];
    }
    await_fetches();

    const Owned<ROWS, true> queries(shared.queries + own), grads(shared.grads + own);
    const float scale_log2 = shape.scale * LOG2_E;
    Sums query_grads;
    stream.each([&](int key, const KeyStream::Buffer& buffer) {
        UNROLLED(slice, STEP / KEY_SLICE) {
            const int offset = slice * KEY_SLICE, lag = first - key - offset;
            if (!any_visible<ROWS, KEY_SLICE>(shared.queries + own, lag)) continue;
            Tile<ROWS, KEY_SLICE> scores, score_grads;
            scores.add_dots(queries, buffer.keys + offset);
            if (!all_visible<ROWS, KEY_SLICE>(shared.queries + own, lag))
                scores.mask<false>(shared.queries + own, lag);
            score_grads.add_dots(grads, buffer.values + offset);
            UNROLLED(line, scores.LINES)
                UNROLLED(entry, scores.ENTRIES) {
                    const float weight =
                        fast_exp2(fmaf(scores.at(line, entry), scale_log2, -log2_sums[line]));
                    score_grads.at(line, entry) = weight * (score_grads.at(line, entry) - delta[line]);
                }
            query_grads.add_weighted(score_grads, buffer.keys + offset);
        }
    });
    query_grads.write(shape.scale, shared.queries + own, qkv_grad + in_qkv, shape.qkv_stride(), first,
                      shape.sequence);
}

struct QueryBuffer {
    Row queries[STEP], grads[STEP];
    float statistics[2 * STEP]; // log-sum-exps in base 2, then deltas
};

struct KeysShared {
    Row keys[BLOCK_ROWS], values[BLOCK_ROWS];
    QueryBuffer buffers[2];
};
static_assert(sizeof(KeysShared) == (HEAD == 64 ? 74752 : 70144));

// Grid: batch * kv_heads * ceil(sequence / (8192 / HEAD)). Block: 128.
// Dynamic shared bytes: 74,752 for HEAD 64, else 70,144.
// Here rows are keys, so scores are transposed. The queries of each head of the group stream past in turn.
// One past the sequence's end is all zeros, and adds nothing.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    flash_keys_backward(const Bf16* __restrict__ qkv, const Bf16* __restrict__ output_grad,
                        const float* __restrict__ log_sums, const float* __restrict__ deltas,
                        Bf16* __restrict__ qkv_grad, AttentionShape given) {
    KeysShared& shared = *reinterpret_cast<KeysShared*>(dynamic_shared());
    const Layout shape(given);
    const Share share(shape, shape.kv_heads, shape.group(), BLOCK_ROWS);
    const int block_first = (share.tiles - 1 - share.rank) * BLOCK_ROWS, own = warp() * ROWS,
              first = block_first + own;
    const int end_query = block_first + min(shape.sequence - block_first, BLOCK_ROWS - 1 + shape.window);
    const int end_head = (share.head + 1) * shape.group();
    const Index in_keys = shape.key(share.item, share.head), in_values = in_keys + shape.key_to_value();

    // Statistics are not aligned for copy_async. Each waits in a thread's register while the step before it
    // runs.
    const bool carries_log_sum = threadIdx.x < STEP, carries = threadIdx.x < 2 * STEP;
    float carried;
    const auto start = [&](QueryBuffer& to, int head, int query) {
        fetch<STEP>(to.queries, qkv + shape.query(share.item, head), shape.qkv_stride(), query,
                    shape.sequence);
        fetch<STEP>(to.grads, output_grad + shape.output(share.item, head), shape.output_stride(), query,
                    shape.sequence);
        note_reach<STEP>(to.queries, shape, share.item, query);
        const float* statistics = (carries_log_sum ? log_sums : deltas) + shape.statistic(share.item, head);
        const int token = query + threadIdx.x % STEP;
        carried = carries && token < shape.sequence ? statistics[token] : 0.0f;
    };
    const auto finish = [&](QueryBuffer& to) {
        if (carries) to.statistics[threadIdx.x] = carries_log_sum ? carried * LOG2_E : carried;
        await_fetches();
    };

    int head = share.head * shape.group(), next_query = block_first;
    fetch<BLOCK_ROWS>(shared.keys, qkv + in_keys, shape.qkv_stride(), block_first, shape.sequence);
    fetch<BLOCK_ROWS>(shared.values, qkv + in_values, shape.qkv_stride(), block_first, shape.sequence);
    start(shared.buffers[0], head, next_query);
    finish(shared.buffers[0]);

    // Keeping the values too, or taking a larger slice, would spill registers.
    const Owned<ROWS, true> keys(shared.keys + own);
    const Owned<ROWS, false> values(shared.values + own);
    const float scale_log2 = shape.scale * LOG2_E;
    Sums key_grads, value_grads;
    for (int stage = 0;; stage ^= 1) {
        const QueryBuffer& buffer = shared.buffers[stage];
        const int query = next_query;
        if ((next_query += STEP) >= end_query) next_query = block_first, ++head;
        if (head < end_head) start(shared.buffers[stage ^ 1], head, next_query);
        UNROLLED(slice, STEP / QUERY_SLICE) {
            const int offset = slice * QUERY_SLICE, lag = query + offset - first;
            if (!any_visible<QUERY_SLICE, ROWS>(buffer.queries + offset, lag)) continue;
            Tile<ROWS, QUERY_SLICE> weights, score_grads;
            weights.add_dots(keys, buffer.queries + offset);
            if (!all_visible<QUERY_SLICE, ROWS>(buffer.queries + offset, lag))
                weights.mask<true>(buffer.queries + offset, lag);
            score_grads.add_dots(values, buffer.grads + offset);
            UNROLLED(entry, weights.ENTRIES) {
                const float* statistic = buffer.statistics + offset + weights.column(entry);
                UNROLLED(line, weights.LINES) {
                    float& weight = weights.at(line, entry);
                    weight = fast_exp2(fmaf(weight, scale_log2, -statistic[0]));
                    score_grads.at(line, entry) = weight * (score_grads.at(line, entry) - statistic[STEP]);
                }
            }
            value_grads.add_weighted(weights, buffer.grads + offset);
            key_grads.add_weighted(score_grads, buffer.queries + offset);
        }
        if (head == end_head) break;
        finish(shared.buffers[stage ^ 1]);
    }
    key_grads.write(shape.scale, shared.keys + own, qkv_grad + in_keys, shape.qkv_stride(), first,
                    shape.sequence);
    value_grads.write(1.0f, shared.values + own, qkv_grad + in_values, shape.qkv_stride(), first,
                      shape.sequence);
}

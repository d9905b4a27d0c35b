// Plain causal attention with GQA, forward and backward: for f32, for odd head sizes, and as the reference of
// flash attention. A warp has one query, or in `attention_keys_backward` one key.
#include "attention_warp.cuh"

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
        if (shape.starts[row + middle] <= position)
            known = middle + 1;
        else
            viewers = middle;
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

// The sizes of causal attention, passed by value to each of its kernels.
#pragma once

struct AttentionShape {
    const int* starts; // [batch, sequence]: where each token's document starts, or null for one document
    int batch, sequence, heads, kv_heads, head_size;
    int window; // the keys that a query sees, counting its own; `sequence` or more for no limit
    float scale;

    // The window of one query, which its document may shorten. The first key that it sees never moves back.
    __device__ __forceinline__ int reach(long long item, int query) const {
        if (!starts) return window;
        query = min(query, sequence - 1);
        return min(window, query + 1 - starts[item * sequence + query]);
    }
};

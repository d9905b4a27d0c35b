// The sizes of causal attention, passed by value to each of its kernels.
#pragma once

struct AttentionShape {
    int batch, sequence, heads, kv_heads, head_size;
    int window; // the keys that a query sees, counting its own; `sequence` or more for no limit
    float scale;
};

// The table of parameters that the optimizers' kernels read.
#pragma once
#include "prelude.cuh"

constexpr Index CHUNK = 16384;

// One parameter. `first` and `second` are its moments, and `first_chunk` is its first block in the grid.
struct ParameterEntry {
    float *value, *grad, *first, *second;
    Index count, first_chunk;
    float lr, weight_decay;
};

// What gradients are multiplied by, or 0 if their norm is not finite. The 1e-6 is PyTorch's.
DEVICE float clip_factor(double norm, float clip) {
    if (!(norm < 1e300)) return 0.0f;
    return clip > 0.0f ? fminf(float(clip / (norm + 1e-6)), 1.0f) : 1.0f;
}

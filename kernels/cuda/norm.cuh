// The arithmetic of LayerNorm and RMSNorm, for their own kernels and for a matmul that starts with one.
#pragma once
#include "prelude.cuh"

// `normed = (x - mean) * scale`
struct Statistics {
    float mean, scale;
};

// The statistics of `width` values, by a team of `size` threads in which this one is `member`. `total` sums
// over the team.
template <class Total>
DEVICE Statistics statistics(const T* x, Index width, bool centred, float epsilon, int member, int size,
                             Total total) {
    float mean = 0.0f, squares = 0.0f;
    if (centred) {
        for (Index column = member * VEC; column < width; column += size * VEC) {
            const Pack<> values = load(x + column);
            EACH(i, VEC) mean += values[i];
        }
        mean = total(mean) / width;
    }
    for (Index column = member * VEC; column < width; column += size * VEC) {
        const Pack<> values = load(x + column);
        EACH(i, VEC) squares = fmaf(values[i] - mean, values[i] - mean, squares);
    }
    return {mean, rsqrtf(total(squares) / width + epsilon)};
}

DEVICE Pack<> normed(const T* x, Statistics by) {
    Pack<> values = load(x);
    EACH(i, VEC) values[i] = (values[i] - by.mean) * by.scale;
    return values;
}

DEVICE Pack<> gained(Pack<> values, Stored gain, Index column) {
    if (gain.address) {
        const Pack<> gains = gain.at(column);
        EACH(i, VEC) values[i] *= gains[i];
    }
    return values;
}

DEVICE Pack<> affine(Pack<> values, Stored gain, Stored bias, Index column) {
    values = gained(values, gain, column);
    if (bias.address) add_to(values, bias.at(column));
    return values;
}

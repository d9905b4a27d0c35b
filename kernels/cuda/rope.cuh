// The rotation of RoPE.
#pragma once
#include "prelude.cuh"

// Turns the point `(x, y)` by `revolutions`, backwards if `direction` is -1. Whole revolutions are removed in
// f64, so the angle is as exact at position 100,000 as at 1.
DEVICE void rotate(float& x, float& y, double revolutions, float direction = 1.0f) {
    float sine, cosine;
    sincosf(direction * 6.28318531f * float(revolutions - double(Index(revolutions + 0.5))), &sine, &cosine);
    const float along = x * cosine - y * sine;
    y = fmaf(y, cosine, x * sine);
    x = along;
}

// The soft cap on logits. A `cap` of 0 means that logits are not capped.
#pragma once
#include "prelude.cuh"

DEVICE float capped(float logit, float cap) { return cap > 0.0f ? cap * tanhf(logit / cap) : logit; }

// The cap's derivative, from its output `value`.
DEVICE float cap_slope(float value, float cap) {
    return cap > 0.0f ? 1.0f - (value / cap) * (value / cap) : 1.0f;
}

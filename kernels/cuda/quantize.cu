// The host's quantizer (mila-core/src/quantize/search.rs), bit for bit: the same operations in the same
// order, none of them fused.
#include "reduce.cuh"
#include "weights.cuh"

struct Integers {
    int bits, stochastic;
    unsigned key;
};

DEVICE float dither(unsigned key, unsigned index, float value) {
    unsigned bits = (__float_as_uint(value) ^ key) + index * 0x9e3779b9u;
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return float(bits >> 8) * 0x1p-24f - 0.5f;
}

DEVICE float nearest(float value, float half) { return rintf(fminf(fmaxf(value, -half), half - 1.0f)); }

// The code that this attempt maps the group's largest weight to.
DEVICE float reach(int attempt, float half) {
    if (attempt < 9) return -(half + 0.25f * (attempt < 5 ? attempt : 4 - attempt));
    return half - 1.0f + (attempt == 9 ? -0.3f : attempt == 10 ? 0.0f : attempt == 11 ? 0.3f : 0.6f);
}

// Gives the group's multiplier: of 13 candidates, the one with the least squared error.
template <int GROUP>
DEVICE float search(const float (&group)[GROUP], float scale, float half, float top) {
    float extreme = 0.0f, best = 0.0f, least = -minus_infinity();
    EACH(i, GROUP)
        if (fabsf(group[i]) > fabsf(extreme)) extreme = group[i];
#pragma unroll 1
    for (int attempt = 0; attempt < 13; ++attempt) {
        const float exact = extreme / scale / reach(attempt, half);
        const float multiplier = copysignf(fminf(fmaxf(ceilf(fabsf(exact)), 1.0f), top), exact);
        const float step = multiplier * scale, inverse = 1.0f / step;
        float errors[8] = {};
        EACH(i, GROUP) {
            const float off = group[i] - __fmul_rn(nearest(group[i] * inverse, half), step);
            errors[i % 8] += __fmul_rn(off, off);
        }
        EACH(i, 4) errors[i] += errors[i + 4];
        const float error = (errors[0] + errors[2]) + (errors[1] + errors[3]);
        if (error < least) best = multiplier, least = error;
    }
    return best;
}

// The output is codes, multipliers and scales; or, if `rounded` is not null, the dequantized weights.
struct Outputs {
    unsigned char* codes;
    signed char* multipliers;
    float *scales, *rounded;
};

template <int GROUP>
DEVICE void quantize_row(Stored dense, Integers format, Outputs to, Index row, Index columns) {
    const auto weight = [&](Index column) {
        return column < columns ? dense.at<1>(row * columns + column)[0] : 0.0f;
    };
    const float half = float(1 << (format.bits - 1)), top = float(min(1024 >> (format.bits - 1), 127));
    unsigned peak_bits = 0;
    for (Index column = lane_number(); column < columns; column += WARP) {
        peak_bits = Largest{}(peak_bits, __float_as_uint(weight(column)) & 0x7fffffffu);
    }
    const float peak = __uint_as_float(over_warp(peak_bits, Largest{}));
    const float scale = isfinite(peak) ? fmaxf(peak / ((half - 1.0f) * top), 1e-30f) : not_a_number();
    const Index groups = (columns + GROUP - 1) / GROUP;
    if (!to.rounded && lane_number() == 0) to.scales[row] = scale;
    for (Index number = lane_number(); number < groups; number += WARP) {
        float group[GROUP];
        EACH(i, GROUP) group[i] = weight(number * GROUP + i);
        const float multiplier = isnan(scale) ? 0.0f : search(group, scale, half, top);
        const float inverse = 1.0f / (multiplier * scale);
        EACH(i, GROUP) {
            const Index column = number * GROUP + i, at = row * columns + column;
            const float noise = format.stochastic ? dither(format.key, unsigned(at), group[i]) : 0.0f;
            group[i] = column < columns ? nearest(__fmul_rn(group[i], inverse) + noise, half) : 0.0f;
            if (to.rounded && column < columns) to.rounded[at] = group[i] * multiplier * scale;
        }
        if (to.rounded) continue;
        to.multipliers[row * groups + number] = static_cast<signed char>(multiplier);
        constexpr int BYTES = GROUP == 16 ? 8 : 32;
        unsigned char* codes = to.codes + (row * groups + number) * BYTES;
        EACH(i, BYTES) {
            if constexpr (GROUP == 16)
                codes[i] = (int(group[2 * i]) & 15) | (int(group[2 * i + 1]) & 15) << 4;
            else
                codes[i] = int(group[i]) & 255;
        }
    }
}

// A warp for each row, and a lane for each of its groups.
extern "C" __global__ void __launch_bounds__(128, 2)
    quantize(Stored dense, Integers format, Outputs to, Index rows, Index columns) {
    if (warp_number() >= rows) return;
    if (format.bits <= 4) return quantize_row<16>(dense, format, to, warp_number(), columns);
    quantize_row<32>(dense, format, to, warp_number(), columns);
}

// Rounds through bf16, or with `to_f16` through f16. A thread for each element.
extern "C" __global__ void __launch_bounds__(256)
    narrow(const float* dense, float* rounded, int to_f16, Index count) {
    if (thread_number() >= count) return;
    const float value = dense[thread_number()];
    rounded[thread_number()] =
        to_f16 ? widen(f16{float_to_f16_bits(value)}) : widen(bf16{float_to_bf16_bits(value)});
}

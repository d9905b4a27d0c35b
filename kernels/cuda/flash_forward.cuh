// The forward pass of flash attention: softmax(scale Q K^T) V, with an online softmax.
#pragma once
#include "flash.cuh"

// flash.rs has the same sizes.
constexpr int ROWS = HEAD <= 128 ? 32 : 16, BLOCK_ROWS = WARPS * ROWS, STEP = HEAD <= 64 ? 64 : 32;
typedef Tile<ROWS, STEP> Scores;
typedef Tile<ROWS, HEAD> Sums;

struct Shared {
    Row queries[BLOCK_ROWS];
    KeyBuffer<STEP> buffers[2];
};

// Weights are 2^(score - base), with scores scaled by log2(e). Any base near a row's largest score serves, so
// bases move only when a score passes one by HEADROOM. Most steps then need no shuffle and no rescaling.
struct OnlineSoftmax {
    static constexpr float HEADROOM = 6.0f;
    float bases[Scores::LINES], totals[Scores::LINES]; // a total covers this lane's entries only

    // A finite base gives a row that has seen no key yet weights of 0, where -inf would give NaN.
    DEVICE OnlineSoftmax() {
        EACH(line, Scores::LINES) bases[line] = -3e38f, totals[line] = 0.0f;
    }

    // Turns dot products into weights.
    DEVICE void weigh(Scores& scores, float scale_log2, Sums& sums) {
        float largest[Scores::LINES];
        bool outgrown = false;
        EACH(line, Scores::LINES) {
            largest[line] = scores.at(line, 0);
            EACH(entry, Scores::ENTRIES - 1) largest[line] = fmaxf(largest[line], scores.at(line, entry + 1));
            outgrown |= fmaf(largest[line], scale_log2, -bases[line]) > HEADROOM;
        }
        if (__any_sync(ALL_LANES, outgrown)) {
            EACH(line, Scores::LINES) {
                const float base = fmaxf(bases[line], row_max(largest[line]) * scale_log2);
                const float kept = fast_exp2(bases[line] - base);
                bases[line] = base;
                totals[line] *= kept;
                sums.scale_line(line, kept);
            }
        }
        EACH(line, Scores::LINES)
            EACH(entry, Scores::ENTRIES) {
                float& score = scores.at(line, entry);
                score = fast_exp2(fmaf(score, scale_log2, -bases[line]));
                totals[line] += score;
            }
    }
};

// A warp's `queries`, the first of which is at `position`, attend to a stream of keys. Their outputs go to
// `output`, and unless that is null, the natural log of each one's sum of exp(scale q.k) goes to `log_sums`.
template <class Stream>
DEVICE void attend(Row* queries, int position, const Stream& stream, float scale, T* output, Extent extent,
                   float* log_sums) {
    const Owned<ROWS, HEAD <= 64> owned(queries);
    const float scale_log2 = scale * LOG2_E;
    OnlineSoftmax softmax;
    Sums sums;
    stream.each([&](int key, const KeyBuffer<STEP>& buffer) {
        const int lag = position - key;
        if (extent.tokens <= 0 || !any_visible<ROWS, STEP>(queries, lag)) return;
        Scores scores;
        scores.add_dots(owned, buffer.keys);
        if (!all_visible<ROWS, STEP>(queries, lag)) scores.mask<false>(queries, lag);
        softmax.weigh(scores, scale_log2, sums);
        sums.add_weighted(scores, buffer.values);
    });
    EACH(line, Sums::LINES) {
        const float total = row_sum(softmax.totals[line]);
        sums.scale_line(line, __fdividef(1.0f, total));
        if (log_sums && lane_number() % 4 == 0 && Sums::row(line) < extent.tokens)
            log_sums[Sums::row(line)] = (softmax.bases[line] + __log2f(total)) * LN_2;
    }
    sums.write(1.0f, queries, output, extent);
}

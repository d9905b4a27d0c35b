// Causal attention in bf16 on tensor cores: softmax(scale Q K^T) V, with an online softmax.
#include "flash.cuh"

constexpr int ROWS = 32, BLOCK_ROWS = WARPS * ROWS;
typedef Tile<ROWS, STEP> Scores;
typedef Tile<ROWS, HEAD> Sums;

struct Shared {
    Row queries[BLOCK_ROWS];
    KeyStream::Buffer buffers[2];
};
static_assert(sizeof(Shared) == (HEAD == 64 ? 55296 : 69632));

// Weights are 2^(score - base), with scores scaled by log2(e). Any base near a row's largest score serves, so
// bases move only when a score passes one by HEADROOM. Most steps then need no shuffle and no rescaling.
struct OnlineSoftmax {
    static constexpr float HEADROOM = 6.0f;
    float bases[Scores::LINES], totals[Scores::LINES]; // a total covers this lane's entries only

    // A finite base gives a row that has seen no key yet weights of 0, where -inf would give NaN.
    DEVICE OnlineSoftmax() {
        UNROLLED(line, Scores::LINES) bases[line] = -3e38f, totals[line] = 0.0f;
    }

    // Turns dot products into weights.
    DEVICE void weigh(Scores& scores, float scale_log2, Sums& sums) {
        float largest[Scores::LINES];
        bool outgrown = false;
        UNROLLED(line, Scores::LINES) {
            largest[line] = scores.at(line, 0);
            UNROLLED(entry, Scores::ENTRIES - 1)
                largest[line] = fmaxf(largest[line], scores.at(line, entry + 1));
            outgrown |= fmaf(largest[line], scale_log2, -bases[line]) > HEADROOM;
        }
        if (__any_sync(ALL_LANES, outgrown)) {
            UNROLLED(line, Scores::LINES) {
                const float base = fmaxf(bases[line], row_max(largest[line]) * scale_log2);
                const float kept = fast_exp2(bases[line] - base);
                bases[line] = base;
                totals[line] *= kept;
                sums.scale_line(line, kept);
            }
        }
        UNROLLED(line, Scores::LINES)
            UNROLLED(entry, Scores::ENTRIES) {
                float& score = scores.at(line, entry);
                score = fast_exp2(fmaf(score, scale_log2, -bases[line]));
                totals[line] += score;
            }
    }
};

// Grid: batch * heads * ceil(sequence / 128). Block: 128. Dynamic shared bytes: 55,296 for HEAD 64, else
// 69,632. `log_sums` gets the natural log of each row's sum of exp(scale q.k).
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    flash_forward(const Bf16* __restrict__ qkv, Bf16* __restrict__ output, float* __restrict__ log_sums,
                  AttentionShape given) {
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
    const Layout shape(given);
    const Share share(shape, shape.heads, 1, BLOCK_ROWS);
    const int block_first = share.rank * BLOCK_ROWS, own = warp() * ROWS, first = block_first + own;

    fetch<BLOCK_ROWS>(shared.queries, qkv + shape.query(share.item, share.head), shape.qkv_stride(),
                      block_first, shape.sequence);
    const KeyStream stream(shape, qkv, share, block_first, BLOCK_ROWS, shared.buffers);
    note_reach<BLOCK_ROWS>(shared.queries, shape, share.item, block_first);
    await_fetches();

    const Owned<ROWS, HEAD == 64> queries(shared.queries + own);
    const float scale_log2 = shape.scale * LOG2_E;
    OnlineSoftmax softmax;
    Sums sums;
    stream.each([&](int key, const KeyStream::Buffer& buffer) {
        const int lag = first - key;
        if (!any_visible<ROWS, STEP>(shared.queries + own, lag)) return;
        Scores scores;
        scores.add_dots(queries, buffer.keys);
        if (!all_visible<ROWS, STEP>(shared.queries + own, lag)) scores.mask<false>(shared.queries + own, lag);
        softmax.weigh(scores, scale_log2, sums);
        sums.add_weighted(scores, buffer.values);
    });

    log_sums += shape.statistic(share.item, share.head);
    UNROLLED(line, Sums::LINES) {
        const float total = row_sum(softmax.totals[line]);
        const int query = first + Sums::row(line);
        sums.scale_line(line, __fdividef(1.0f, total));
        if (lane() % 4 == 0 && query < shape.sequence)
            log_sums[query] = (softmax.bases[line] + __log2f(total)) * LN_2;
    }
    sums.write(1.0f, shared.queries + own, output + shape.output(share.item, share.head),
               shape.output_stride(), first, shape.sequence);
}

// Grouped matmuls without tensor cores, for any type and size. Each thread has 4 x 4 of the block's tile.
#include "grouped.cuh"

struct Plain {
    static constexpr int TILE = 64, STEP = 16, OWN = 4;

    // A step of one operand, by depth. The padding spreads a transposed copy over the banks.
    struct alignas(16) Staged {
        float values[STEP][TILE + OWN];

        template <bool ALONG_DEPTH>
        DEVICE void fill(Operand<ALONG_DEPTH> from, int first, int depth) {
            EACH(pass, STEP * TILE / 256) {
                const int at = pass * 256 + threadIdx.x;
                const int k = ALONG_DEPTH ? at % STEP : at / TILE, own = ALONG_DEPTH ? at / STEP : at % TILE;
                const Index offset =
                    ALONG_DEPTH ? own * from.stride + first + k : (first + k) * from.stride + own;
                values[k][own] = own < from.count && first + k < depth ? widen(from.values[offset]) : 0.0f;
            }
        }
    };

    template <class Left, class Right, class S, bool ADDS>
    static DEVICE void run(Left left, Right right, int depth, Target<S, ADDS> target) {
        __shared__ Staged lefts, rights;
        const int row = threadIdx.x / (TILE / OWN) * OWN, column = threadIdx.x % (TILE / OWN) * OWN;
        Pack<OWN> sums[OWN] = {};
        for (int first = 0; first < depth; first += STEP) {
            lefts.fill(left, first, depth);
            rights.fill(right, first, depth);
            __syncthreads();
            if (row < left.count && column < right.count) {
                EACH(k, STEP) {
                    const Pack<OWN> a = load<OWN>(&lefts.values[k][row]),
                                    b = load<OWN>(&rights.values[k][column]);
                    EACH(i, OWN) add_to(sums[i], b, a[i]);
                }
            }
            __syncthreads();
        }
        EACH(i, OWN)
            EACH(j, OWN) {
                if (row + i < left.count && column + j < right.count)
                    deliver(target.values + (row + i) * target.stride + column + j, Pack<1>{sums[i][j]},
                            ADDS);
            }
    }
};

GROUPED_KERNELS(Plain)

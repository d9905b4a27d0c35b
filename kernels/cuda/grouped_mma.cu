// Grouped matmuls on tensor cores. The inputs, the outputs and the result's stride must be multiples of 8.
//
// A block's tile is 128 x 128, and each of its 8 warps has 64 x 32 of it. The operands pass through a ring of
// STAGES buffers in shared memory, so that several steps of the depth are on their way at once.
#include "grouped.cuh"
#include "mma.cuh"

struct TensorCores {
    static constexpr int TILE = 128, STEP = 32, STAGES = 4, WARP_ROWS = 64, WARP_COLUMNS = 32;

    // A step of one operand, as it lies in global memory. The padding puts any eight rows in different banks.
    template <bool ALONG_DEPTH>
    struct alignas(16) Staged {
        static constexpr int LINES = ALONG_DEPTH ? TILE : STEP, LENGTH = ALONG_DEPTH ? STEP : TILE;
        T values[LINES][LENGTH + VEC];

        // Starts to copy the step at `first`. What lies past an edge becomes zeros.
        DEVICE void fetch(Operand<ALONG_DEPTH> from, int first, int depth) {
            EACH(pass, STEP * TILE / VEC / 256) {
                const int chunk = pass * 256 + threadIdx.x;
                const int line = chunk / (LENGTH / VEC), along = chunk % (LENGTH / VEC) * VEC;
                const int k = first + (ALONG_DEPTH ? along : line), own = ALONG_DEPTH ? line : along;
                const Index offset = ALONG_DEPTH ? own * from.stride + k : k * from.stride + own;
                copy_async(&values[line][along], from.values + offset, own < from.count && k < depth);
            }
        }

        // 16 rows or columns from `own` on, by 16 of the depth from `k` on, as four 8 x 8 matrices. A left
        // operand has them in the order of its rows first, and a right one in that of the depth.
        template <bool IS_LEFT>
        DEVICE void read(unsigned (&fragment)[4], int own, int k) const {
            const int first = lane_number() & 8, second = lane_number() / 16 * 8, line = lane_number() % 8;
            own += IS_LEFT ? first : second, k += IS_LEFT ? second : first;
            if constexpr (ALONG_DEPTH)
                load_matrices(fragment, &values[own + line][k]);
            else
                load_matrices_transposed(fragment, &values[k + line][own]);
        }
    };

    template <bool LEFT, bool RIGHT, class S, bool ADDS>
    static DEVICE void run(Operand<LEFT> left, Operand<RIGHT> right, int depth, Target<S, ADDS> target) {
        struct Stage {
            Staged<LEFT> left;
            Staged<RIGHT> right;
        };
        static_assert(STAGES * sizeof(Stage) <= 81920, "the launch gives this much shared memory");
        Stage* const stages = reinterpret_cast<Stage*>(dynamic_shared());
        const auto start = [&](int step) {
            if (step * STEP < depth) {
                stages[step % STAGES].left.fetch(left, step * STEP, depth);
                stages[step % STAGES].right.fetch(right, step * STEP, depth);
            }
            commit_copies();
        };
        const int warp = uniform_warp(), row = warp / 4 * WARP_ROWS, column = warp % 4 * WARP_COLUMNS;
        const bool has_work = row < left.count && column < right.count;
        float sums[WARP_ROWS / 16][WARP_COLUMNS / 8][4] = {};

        EACH(step, STAGES - 1) start(step);
        for (int step = 0; step * STEP < depth; ++step) {
            // After the barrier this step has arrived, and no warp still reads the buffer of the one before.
            wait_copies<STAGES - 2>();
            __syncthreads();
            start(step + STAGES - 1);
            if (!has_work) continue;
            const Stage& stage = stages[step % STAGES];
            EACH(k, STEP / 16) {
                unsigned a[4], b[WARP_COLUMNS / 16][4];
                EACH(n, WARP_COLUMNS / 16) stage.right.template read<false>(b[n], column + 16 * n, 16 * k);
                EACH(m, WARP_ROWS / 16) {
                    stage.left.template read<true>(a, row + 16 * m, 16 * k);
                    EACH(n, WARP_COLUMNS / 8)
                        mma(sums[m][n], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
                }
            }
        }

        EACH(line, WARP_ROWS / 8)
            EACH(n, WARP_COLUMNS / 8) {
                const int own_row = row + 8 * line + lane_number() / 4;
                const int own_column = column + 8 * n + lane_number() % 4 * 2;
                const float* pair = sums[line / 2][n] + line % 2 * 2;
                if (own_row < left.count && own_column < right.count)
                    deliver(target.values + own_row * target.stride + own_column, Pack<2>{pair[0], pair[1]},
                            ADDS);
            }
    }
};

GROUPED_KERNELS(TensorCores)

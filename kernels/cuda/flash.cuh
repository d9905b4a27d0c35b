// What the kernels of flash attention share (Dao, 2023, "FlashAttention-2", arXiv:2307.08691). They need
// sm_80, a positive scale, and HEAD of 64 or 128.
//
// Each has the same plan. A block of four warps owns some tokens of one head, each warp its own rows, and
// streams the other side past them through two buffers. Scores never leave the registers.
//
//   qkv, and its gradient      bf16 [batch, sequence, (heads + 2 * kv_heads) * HEAD]: queries, keys, values
//   output, and its gradient   bf16 [batch, sequence, heads * HEAD]
//   log_sums, deltas           f32  [batch, heads, sequence]
#pragma once
#include "attention.cuh"
#include "ptx.cuh"

static_assert(HEAD == 64 || HEAD == 128, "flash attention is written for these head sizes");

#define DEVICE __device__ __forceinline__
#define UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)

typedef unsigned short Bf16;
typedef long long Index;

constexpr int WARPS = 4, THREADS = 32 * WARPS;
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr float LOG2_E = 1.44269504f, LN_2 = 0.693147181f;

// Tokens that are streamed at a time: 8 KB of each of two matrices.
constexpr int STEP = 4096 / HEAD;

// A token's head in shared memory. The padding puts any eight rows in different banks.
struct alignas(16) Row {
    Bf16 values[HEAD];
    int reach, padding[3]; // a query's window is kept here, as no register is free for it
};
constexpr int CHUNKS = HEAD / 8; // of 16 bytes, in a row

DEVICE int lane() { return threadIdx.x % 32; }
// The shuffle tells the compiler that the lanes agree, so that branches on it are uniform.
DEVICE int warp() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// These reduce over the four lanes that share a row of an accumulator.
DEVICE float row_sum(float value) {
    value += __shfl_xor_sync(ALL_LANES, value, 1);
    return value + __shfl_xor_sync(ALL_LANES, value, 2);
}
DEVICE float row_max(float value) {
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

// Offsets of a head's first token, and the strides between tokens.
struct Layout : AttentionShape {
    DEVICE explicit Layout(AttentionShape shape) : AttentionShape(shape) { window = min(window, sequence); }
    DEVICE int group() const { return heads / kv_heads; }
    DEVICE int qkv_stride() const { return (heads + 2 * kv_heads) * HEAD; }
    DEVICE int output_stride() const { return heads * HEAD; }
    DEVICE int key_to_value() const { return kv_heads * HEAD; }
    DEVICE Index query(int item, int head) const {
        return Index(item) * sequence * qkv_stride() + head * HEAD;
    }
    DEVICE Index key(int item, int kv_head) const { return query(item, heads + kv_head); }
    DEVICE Index output(int item, int head) const {
        return Index(item) * sequence * output_stride() + head * HEAD;
    }
    DEVICE Index statistic(int item, int head) const { return (Index(item) * heads + head) * sequence; }
};

// Whether some, or all, of QUERIES `queries` see KEYS keys, the first of which is `lag` before the first query.
template <int QUERIES, int KEYS> DEVICE bool any_visible(const Row* queries, int lag) {
    return lag + QUERIES > 0 && lag - (KEYS - 1) < queries[0].reach;
}
template <int QUERIES, int KEYS> DEVICE bool all_visible(const Row* queries, int lag) {
    return lag >= KEYS - 1 && lag + QUERIES <= queries[QUERIES - 1].reach;
}

// Stores the window of each of ROWS queries from `first` on. The block may read it after `await_fetches`.
template <int ROWS> DEVICE void note_reach(Row* queries, const Layout& shape, int item, int first) {
    static_assert(ROWS <= THREADS);
    if (threadIdx.x < ROWS) queries[threadIdx.x].reach = shape.reach(item, first + threadIdx.x);
}

// A block's share of a grid of batch * heads * tiles. `rank` orders a head's tiles from least work to most.
// Heavy tiles start first, so that light ones fill the end; but only within a set of heads whose streamed
// tokens fit the L2 cache together, or each tile would read them from memory again.
struct Share {
    int item, head, rank, tiles;

    DEVICE Share(const Layout& shape, int heads, int streams_per_head, int tile_rows) {
        constexpr int CACHED_TOKENS = (16 << 20) / (2 * HEAD * sizeof(Bf16));
        tiles = (shape.sequence + tile_rows - 1) / tile_rows;
        const unsigned set_size = max(1, CACHED_TOKENS / shape.sequence / streams_per_head);
        const unsigned from_end = gridDim.x - 1 - blockIdx.x;
        const unsigned first = from_end / (set_size * tiles) * set_size;
        const unsigned within = from_end - first * tiles;
        const unsigned width = min(set_size, shape.batch * heads - first), index = first + within % width;
        item = index / heads, head = index % heads, rank = within / width;
    }
};

// The block starts to copy ROWS tokens from `first` on. Those past the sequence's end become zeros.
template <int ROWS> DEVICE void fetch(Row* to, const Bf16* head, int stride, int first, int sequence) {
    constexpr int AT_ONCE = THREADS / CHUNKS;
    const int row = threadIdx.x / CHUNKS, column = threadIdx.x % CHUNKS * 8;
    const Bf16* from = head + Index(first + row) * stride + column;
    UNROLLED(pass, ROWS / AT_ONCE) {
        copy_async(to[row + pass * AT_ONCE].values + column, from, pass * AT_ONCE < sequence - first - row);
        from += Index(stride) * AT_ONCE;
    }
}

// Waits for all that the block has fetched. No warp is then still reading the buffer of the step before.
DEVICE void await_fetches() {
    commit_copies();
    wait_copies<0>();
    __syncthreads();
}

// A warp's ROWS tokens, as the left operand of mma. They are KEPT in registers, or else read at each use.
template <int ROWS, bool KEPT> struct Owned {
    const Bf16* start;
    unsigned kept[KEPT ? ROWS / 16 : 1][HEAD / 16][4];

    DEVICE explicit Owned(const Row* rows) : start(rows[lane() % 16].values + lane() / 16 * 8) {
        if constexpr (KEPT)
            UNROLLED(m, ROWS / 16)
                UNROLLED(k, HEAD / 16) read(kept[m][k], m, k);
    }
    DEVICE void read(unsigned (&fragment)[4], int m, int k) const {
        load_matrices(fragment, start + m * 16 * (sizeof(Row) / sizeof(Bf16)) + k * 16);
    }
    DEVICE void get(unsigned (&fragment)[4], int m, int k) const {
        if constexpr (KEPT) {
            UNROLLED(i, 4) fragment[i] = kept[m][k][i];
        } else {
            read(fragment, m, k);
        }
    }
};

// A warp's [ROWS, COLUMNS] accumulators, which start at zero. A lane has parts of LINES rows.
template <int ROWS, int COLUMNS> struct Tile {
    static constexpr int LINES = ROWS / 8, ENTRIES = COLUMNS / 4;
    float fragments[ROWS / 16][COLUMNS / 8][4] = {};

    DEVICE float& at(int line, int entry) { return fragments[line / 2][entry / 2][line % 2 * 2 + entry % 2]; }
    static DEVICE int row(int line) { return line * 8 + lane() / 4; }
    static DEVICE int column(int entry) { return entry / 2 * 8 + entry % 2 + lane() % 4 * 2; }

    // += left * right^T, for COLUMNS tokens on the right.
    template <bool KEPT> DEVICE void add_dots(const Owned<ROWS, KEPT>& left, const Row* right) {
        const Row* own = right + lane() % 8 + lane() / 16 * 8;
        UNROLLED(k, HEAD / 16) {
            unsigned a[ROWS / 16][4], b[4];
            UNROLLED(m, ROWS / 16) left.get(a[m], m, k);
            UNROLLED(n, COLUMNS / 16) {
                load_matrices(b, own[n * 16].values + (lane() & 8) + k * 16);
                multiply(n, a, b);
            }
        }
    }

    // += weights * right, for TOKENS tokens on the right. Two accumulators side by side are laid out as one
    // left fragment, so the weights need only be rounded.
    template <int TOKENS> DEVICE void add_weighted(const Tile<ROWS, TOKENS>& weights, const Row* right) {
        static_assert(COLUMNS == HEAD);
        const Row* own = right + lane() % 16;
        UNROLLED(k, TOKENS / 16) {
            unsigned a[ROWS / 16][4], b[4];
            UNROLLED(m, ROWS / 16)
                UNROLLED(i, 4) {
                    const float (&from)[4] = weights.fragments[m][2 * k + i / 2];
                    a[m][i] = pack_bf16(from[i % 2 * 2], from[i % 2 * 2 + 1]);
                }
            UNROLLED(n, COLUMNS / 16) {
                load_matrices_transposed(b, own[k * 16].values + lane() / 16 * 8 + n * 16);
                multiply(n, a, b);
            }
        }
    }

    // Sets hidden scores to -inf. `lag` is query minus key at (0, 0). Rows are queries, unless TRANSPOSED.
    template <bool TRANSPOSED> DEVICE void mask(const Row* queries, int lag) {
        constexpr int SIGN = TRANSPOSED ? -1 : 1;
        const int first = lag + SIGN * (row(0) - column(0));
        UNROLLED(own, TRANSPOSED ? ENTRIES : LINES) {
            const unsigned reach = queries[TRANSPOSED ? column(own) : row(own)].reach;
            UNROLLED(other, TRANSPOSED ? LINES : ENTRIES) {
                const int line = TRANSPOSED ? other : own, entry = TRANSPOSED ? own : other;
                const int distance = first + SIGN * (line * 8 - entry / 2 * 8 - entry % 2);
                if (unsigned(distance) >= reach) at(line, entry) = __uint_as_float(0xff800000u);
            }
        }
    }

    DEVICE void scale_line(int line, float factor) {
        UNROLLED(entry, ENTRIES) at(line, entry) *= factor;
    }

    // Stores `factor` times the tokens from `first` on. They go through the warp's own rows of shared memory,
    // to leave 16 bytes at a time.
    DEVICE void write(float factor, Row* staging, Bf16* head, int stride, int first, int sequence) {
        static_assert(COLUMNS == HEAD);
        __syncwarp();
        UNROLLED(line, LINES)
            UNROLLED(pair, ENTRIES / 2) {
                *reinterpret_cast<unsigned*>(staging[row(line)].values + column(2 * pair)) =
                    pack_bf16(factor * at(line, 2 * pair), factor * at(line, 2 * pair + 1));
            }
        __syncwarp();
        UNROLLED(pass, ROWS * CHUNKS / 32) {
            const int token = pass * (32 / CHUNKS) + lane() / CHUNKS, offset = lane() % CHUNKS * 8;
            const uint4 chunk = *reinterpret_cast<const uint4*>(staging[token].values + offset);
            if (first + token < sequence)
                *reinterpret_cast<uint4*>(head + Index(first + token) * stride + offset) = chunk;
        }
    }

  private:
    // Adds to the 16 columns from 16 * n on.
    DEVICE void multiply(int n, const unsigned (&a)[ROWS / 16][4], const unsigned (&b)[4]) {
        UNROLLED(m, ROWS / 16) {
            mma_bf16(fragments[m][2 * n], a[m], b[0], b[1]);
            mma_bf16(fragments[m][2 * n + 1], a[m], b[2], b[3]);
        }
    }
};

// The keys and values that a block of queries sees, a STEP at a time.
struct KeyStream {
    struct Buffer {
        Row keys[STEP], values[STEP];
    };
    const Layout& shape;
    const Bf16* keys;
    Buffer* buffers;
    int first, end;

    DEVICE KeyStream(const Layout& shape, const Bf16* qkv, Share share, int first_query, int queries,
                     Buffer (&buffers)[2])
        : shape(shape), keys(qkv + shape.key(share.item, share.head / shape.group())), buffers(buffers),
          first(max(0, first_query + 1 - shape.reach(share.item, first_query)) / STEP * STEP),
          end(min(first_query + queries, shape.sequence)) {
        start(first);
    }

    // Calls `use(first key, buffer)` for each step, while the next is fetched. The first must have been
    // awaited.
    template <class Use> DEVICE void each(Use use) const {
        for (int key = first;; key += STEP) {
            const bool more = key + STEP < end;
            if (more) start(key + STEP);
            use(key, buffer(key));
            if (!more) return;
            await_fetches();
        }
    }

  private:
    DEVICE Buffer& buffer(int key) const { return buffers[unsigned(key) / STEP % 2]; }
    DEVICE void start(int key) const {
        fetch<STEP>(buffer(key).keys, keys, shape.qkv_stride(), key, shape.sequence);
        fetch<STEP>(buffer(key).values, keys + shape.key_to_value(), shape.qkv_stride(), key, shape.sequence);
    }
};

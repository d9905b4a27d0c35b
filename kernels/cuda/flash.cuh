// What the kernels of flash attention share (Dao, 2023, "FlashAttention-2", arXiv:2307.08691). They need
// sm_80, a 16-bit type, a positive scale, and a head size that is a multiple of 8. They are compiled for a
// HEAD that is at least that size, and pad with zeros in shared memory.
//
// Each has the same plan. A block of four warps owns some tokens of one head, each warp its own rows, and
// streams the other side past them through two buffers. Scores never leave the registers. Tiles are chosen so
// that nothing spills, and so that a block fits the 99 KiB of shared memory that sm_86 allows.
//
//   qkv, and its gradient     T   [batch, sequence, (heads + 2 * kv_heads) * head_size], in the order q, k, v
//   output, and its gradient  T   [batch, sequence, heads * head_size]
//   log_sums, deltas          f32 [batch, heads, sequence]
#pragma once
#include "attention.cuh"
#include "mma.cuh"

static_assert(HEAD % 32 == 0 && HEAD <= 256, "flash attention is written for these head sizes");

constexpr int WARPS = 4, THREADS = WARP * WARPS;

// A token's head in shared memory. The last 16 bytes put any eight rows in different banks, and hold what a
// query needs and no register is free for.
struct alignas(16) Row {
    T values[HEAD];
    float log2_sum, delta;
    int reach; // its window
};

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
    DEVICE explicit Layout(AttentionShape shape) : AttentionShape(shape) {}
    DEVICE int group() const { return heads / kv_heads; }
    DEVICE int qkv_stride() const { return (heads + 2 * kv_heads) * head_size; }
    DEVICE int output_stride() const { return heads * head_size; }
    DEVICE int key_to_value() const { return kv_heads * head_size; }
    DEVICE Index query(int item, int head) const {
        return Index(item) * sequence * qkv_stride() + head * head_size;
    }
    DEVICE Index key(int item, int kv_head) const { return query(item, heads + kv_head); }
    DEVICE Index output(int item, int head) const {
        return Index(item) * sequence * output_stride() + head * head_size;
    }
    DEVICE Index statistic(int item, int head) const { return (Index(item) * heads + head) * sequence; }
};

// The part of a tile that exists in global memory: `tokens` heads of `size`, which are `stride` apart.
struct Extent {
    int stride, tokens, size;
};

// Whether some, or all, of QUERIES `queries` see KEYS keys, the first of which is `lag` before the first
// query.
template <int QUERIES, int KEYS>
DEVICE bool any_visible(const Row* queries, int lag) {
    return lag + QUERIES > 0 && lag - (KEYS - 1) < queries[0].reach;
}
template <int QUERIES, int KEYS>
DEVICE bool all_visible(const Row* queries, int lag) {
    return lag >= KEYS - 1 && lag + QUERIES <= queries[QUERIES - 1].reach;
}

// Stores the window of each of ROWS queries from `first` on. The block may read it after `await_fetches`.
template <int ROWS>
DEVICE void note_reach(Row* queries, const Layout& shape, int item, int first) {
    static_assert(ROWS <= THREADS);
    if (threadIdx.x < ROWS) queries[threadIdx.x].reach = shape.reach(item, first + threadIdx.x);
}

// A block's share of a grid of batch * heads * tiles. `rank` orders a head's tiles from least work to most.
// Heavy tiles start first, so that light ones fill the end; but only within a set of heads whose streamed
// tokens fit the L2 cache together, or each tile would read them from memory again.
struct Share {
    int item, head, rank, tiles;

    DEVICE Share(const Layout& shape, int heads, int streams_per_head, int tile_rows) {
        constexpr int CACHED_TOKENS = (16 << 20) / (2 * HEAD * sizeof(T));
        tiles = (shape.sequence + tile_rows - 1) / tile_rows;
        const unsigned set_size = max(1, CACHED_TOKENS / shape.sequence / streams_per_head);
        const unsigned from_end = gridDim.x - 1 - blockIdx.x;
        const unsigned first = from_end / (set_size * tiles) * set_size;
        const unsigned within = from_end - first * tiles;
        const unsigned width = min(set_size, shape.batch * heads - first), index = first + within % width;
        item = index / heads, head = index % heads, rank = within / width;
    }
};

// Shares the 16-byte chunks of ROWS rows among TEAM threads. Calls `use(row, column, offset, exists)` for
// those of `member`, where `offset` is in global memory.
template <int ROWS, int COLUMNS, int TEAM, class Use>
DEVICE void each_chunk(int member, Extent extent, Use use) {
    constexpr int ACROSS = COLUMNS % 64 == 0 ? 8 : 4, DOWN = TEAM / ACROSS;
    static_assert(ROWS % DOWN == 0);
    const int row = unsigned(member) / ACROSS, column = unsigned(member) % ACROSS * VEC;
    int offset = row * extent.stride + column;
    EACH(pass, ROWS / DOWN) {
        EACH(part, COLUMNS / VEC / ACROSS) {
            const int along = part * ACROSS * VEC;
            use(row + pass * DOWN, column + along, offset + along,
                pass * DOWN < extent.tokens - row && along < extent.size - column);
        }
        offset += extent.stride * DOWN;
    }
}

// The block starts to copy ROWS tokens. What lies past the extent becomes zeros.
template <int ROWS>
DEVICE void fetch(Row* to, const T* from, Extent extent) {
    each_chunk<ROWS, HEAD, THREADS>(threadIdx.x, extent, [&](int row, int column, int offset, bool exists) {
        copy_async(to[row].values + column, from + offset, exists);
    });
}

// As `fetch`, of the tokens from `first` on of one head of a sequence.
template <int ROWS>
DEVICE void fetch(Row* to, const T* head, int stride, int first, const Layout& shape) {
    fetch<ROWS>(to, head + Index(first) * stride, {stride, shape.sequence - first, shape.head_size});
}

// Waits for all that the block has fetched. No warp is then still reading the buffer of the step before.
DEVICE void await_fetches() {
    commit_copies();
    wait_copies<0>();
    __syncthreads();
}

// A warp's ROWS tokens, as the left operand of mma. They are KEPT in registers, or else read at each use.
template <int ROWS, bool KEPT>
struct Owned {
    const T* start;
    unsigned kept[KEPT ? ROWS / 16 : 1][HEAD / 16][4];

    DEVICE explicit Owned(const Row* rows) : start(rows[lane_number() % 16].values + lane_number() / 16 * 8) {
        if constexpr (KEPT)
            EACH(m, ROWS / 16)
                EACH(k, HEAD / 16) read(kept[m][k], m, k);
    }
    DEVICE void read(unsigned (&fragment)[4], int m, int k) const {
        load_matrices(fragment, start + m * 16 * (sizeof(Row) / sizeof(T)) + k * 16);
    }
    DEVICE void get(unsigned (&fragment)[4], int m, int k) const {
        if constexpr (KEPT) {
            EACH(i, 4) fragment[i] = kept[m][k][i];
        } else {
            read(fragment, m, k);
        }
    }
};

// A warp's [ROWS, COLUMNS] accumulators, which start at zero. A lane has parts of LINES rows.
template <int ROWS, int COLUMNS>
struct Tile {
    static constexpr int LINES = ROWS / 8, ENTRIES = COLUMNS / 4;
    float fragments[ROWS / 16][COLUMNS / 8][4] = {};

    DEVICE float& at(int line, int entry) { return fragments[line / 2][entry / 2][line % 2 * 2 + entry % 2]; }
    static DEVICE int row(int line) { return line * 8 + lane_number() / 4; }
    static DEVICE int column(int entry) { return entry / 2 * 8 + entry % 2 + lane_number() % 4 * 2; }

    // += left * right^T, for COLUMNS tokens on the right.
    template <bool KEPT>
    DEVICE void add_dots(const Owned<ROWS, KEPT>& left, const Row* right) {
        const Row* own = right + lane_number() % 8 + lane_number() / 16 * 8;
        EACH(k, HEAD / 16) {
            unsigned a[ROWS / 16][4], b[4];
            EACH(m, ROWS / 16) left.get(a[m], m, k);
            EACH(n, COLUMNS / 16) {
                load_matrices(b, own[n * 16].values + (lane_number() & 8) + k * 16);
                multiply(n, a, b);
            }
        }
    }

    // += weights * right, for TOKENS tokens on the right, from their column `first` on. Two accumulators side
    // by side are laid out as one left fragment, so the weights need only be rounded.
    template <int TOKENS>
    DEVICE void add_weighted(const Tile<ROWS, TOKENS>& weights, const Row* right, int first = 0) {
        const Row* own = right + lane_number() % 16;
        EACH(k, TOKENS / 16) {
            unsigned a[ROWS / 16][4], b[4];
            EACH(m, ROWS / 16)
                EACH(i, 4) {
                    const float (&from)[4] = weights.fragments[m][2 * k + i / 2];
                    a[m][i] = pair_of(from[i % 2 * 2], from[i % 2 * 2 + 1]);
                }
            EACH(n, COLUMNS / 16) {
                load_matrices_transposed(b, own[k * 16].values + first + lane_number() / 16 * 8 + n * 16);
                multiply(n, a, b);
            }
        }
    }

    // Sets hidden scores to -inf. `lag` is query minus key at (0, 0). Rows are queries, unless TRANSPOSED.
    template <bool TRANSPOSED>
    DEVICE void mask(const Row* queries, int lag) {
        constexpr int SIGN = TRANSPOSED ? -1 : 1;
        const int first = lag + SIGN * (row(0) - column(0));
        EACH(own, TRANSPOSED ? ENTRIES : LINES) {
            const unsigned reach = queries[TRANSPOSED ? column(own) : row(own)].reach;
            EACH(other, TRANSPOSED ? LINES : ENTRIES) {
                const int line = TRANSPOSED ? other : own, entry = TRANSPOSED ? own : other;
                const int distance = first + SIGN * (line * 8 - entry / 2 * 8 - entry % 2);
                if (unsigned(distance) >= reach) at(line, entry) = minus_infinity();
            }
        }
    }

    DEVICE void scale_line(int line, float factor) {
        EACH(entry, ENTRIES) at(line, entry) *= factor;
    }

    // Stores `factor` times the tile. It goes through the warp's own rows of shared memory, to leave 16 bytes
    // at a time. Unless it is null, `sums` gets the sum of each column.
    DEVICE void write(float factor, Row* staging, T* to, Extent extent, float* sums = nullptr) {
        __syncwarp();
        EACH(line, LINES)
            EACH(pair, ENTRIES / 2) {
                *reinterpret_cast<unsigned*>(staging[row(line)].values + column(2 * pair)) =
                    pair_of(factor * at(line, 2 * pair), factor * at(line, 2 * pair + 1));
            }
        __syncwarp();
        each_chunk<ROWS, COLUMNS, WARP>(
            lane_number(), extent, [&](int row, int column, int offset, bool exists) {
                if (exists)
                    store_16_bytes(to + offset,
                                   *reinterpret_cast<const uint4*>(staging[row].values + column));
            });
        if (!sums) return;
        for (int column = 2 * lane_number(); column < min(extent.size, COLUMNS); column += 2 * WARP) {
            Pack<2> sum{};
            for (int row = 0; row < min(extent.tokens, ROWS); ++row)
                add_to(sum, load<2>(staging[row].values + column));
            store(sums + column, sum);
        }
    }

   private:
    // Adds to the 16 columns from 16 * n on.
    DEVICE void multiply(int n, const unsigned (&a)[ROWS / 16][4], const unsigned (&b)[4]) {
        EACH(m, ROWS / 16) {
            mma(fragments[m][2 * n], a[m], b[0], b[1]);
            mma(fragments[m][2 * n + 1], a[m], b[2], b[3]);
        }
    }
};

template <int STEP>
struct KeyBuffer {
    Row keys[STEP], values[STEP];
};

// The keys and values from `first` to `end`, a STEP at a time. `source(key, buffer)` starts to fetch a step.
template <int STEP, class Source>
struct KeyStream {
    KeyBuffer<STEP>* buffers;
    Source source;
    int first, end;

    DEVICE KeyStream(KeyBuffer<STEP> (&buffers)[2], int first_seen, int end, Source source)
        : buffers(buffers), source(source), first(first_seen / STEP * STEP), end(end) {
        source(first, buffer(first));
    }

    // Calls `use(first key, buffer)` for each step, while the next is fetched. The first must have been
    // awaited.
    template <class Use>
    DEVICE void each(Use use) const {
        for (int key = first;; key += STEP) {
            const bool more = key + STEP < end;
            if (more) source(key + STEP, buffer(key + STEP));
            use(key, buffer(key));
            if (!more) return;
            await_fetches();
        }
    }

   private:
    DEVICE KeyBuffer<STEP>& buffer(int key) const { return buffers[unsigned(key) / STEP % 2]; }
};

// The keys and values in `qkv` that `queries` queries from `first_query` on see.
template <int STEP>
DEVICE auto keys_in_qkv(KeyBuffer<STEP> (&buffers)[2], const T* qkv, const Layout& shape, Share share,
                        int first_query, int queries) {
    const T* keys = qkv + shape.key(share.item, share.head / shape.group());
    const auto source = [keys, &shape](int key, KeyBuffer<STEP>& to) {
        fetch<STEP>(to.keys, keys, shape.qkv_stride(), key, shape);
        fetch<STEP>(to.values, keys + shape.key_to_value(), shape.qkv_stride(), key, shape);
    };
    const int first_seen = max(0, first_query + 1 - shape.reach(share.item, first_query));
    return KeyStream<STEP, decltype(source)>(buffers, first_seen, min(first_query + queries, shape.sequence),
                                             source);
}

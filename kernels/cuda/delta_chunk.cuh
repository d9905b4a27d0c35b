// The gated delta rule on one chunk of one head, by one block, in f32. mila-core/src/ops/delta_rule.rs has
// the equations.
//
// All threads of the block call each function here, which ends with a barrier. The matrices lie in global
// memory, and stay in the cache.
#pragma once
#include "functions.cuh"
#include "reduce.cuh"

constexpr int CHUNK = 32;
constexpr int THREADS = 256;

#define BY_THREADS(index, count) for (int index = threadIdx.x; index < (count); index += THREADS)
#define BY_WARPS(index, count) for (int index = warp_in_block(); index < (count); index += THREADS / WARP)
#define BY_LANES(index, count) for (int index = lane_number(); index < (count); index += WARP)

struct Matrix {
    float* values;
    int row_stride, column_stride;
    DEVICE float& operator()(int row, int column) const {
        return values[row * row_stride + column * column_stride];
    }
    DEVICE Matrix transposed() const { return {values, column_stride, row_stride}; }
    DEVICE Matrix from_row(int row) const { return {values + row * row_stride, row_stride, column_stride}; }
};

// Cuts row-major matrices off a block's memory.
struct Memory {
    float* free;
    DEVICE Matrix take(int rows, int columns) {
        free += rows * columns;
        return {free - rows * columns, columns, 1};
    }
};

// Calls `use(row, column, sum)` for each element of `a b`. A thread sums a tile of 4 x 4 in registers. Its
// columns are spread out, so that the threads of a warp read neighbours.
template <class Use>
DEVICE void product(Matrix a, Matrix b, int rows, int columns, int depth, Use use) {
    const int across = (columns + 3) / 4;
    BY_THREADS(tile, (rows + 3) / 4 * across) {
        const int row = tile / across * 4, column = tile % across;
        float sums[4][4] = {};
        for (int k = 0; k < depth; ++k) {
            float right[4];
            EACH(j, 4) right[j] = b(k, min(column + j * across, columns - 1));
            EACH(i, 4) {
                const float left = a(min(row + i, rows - 1), k);
                EACH(j, 4) sums[i][j] = fmaf(left, right[j], sums[i][j]);
            }
        }
        EACH(i, 4)
            EACH(j, 4)
                if (row + i < rows && column + j * across < columns)
                    use(row + i, column + j * across, sums[i][j]);
    }
    __syncthreads();
}

// The dot product of a row of each matrix, by one warp.
DEVICE float row_dot(Matrix a, Matrix b, int row, int columns) {
    float sum = 0.0f;
    BY_LANES(column, columns) sum = fmaf(a(row, column), b(row, column), sum);
    return over_warp(sum);
}

// The inputs.
struct Rule {
    const T *qkv, *projected;
    Stored a_log, dt_bias;
    Index stride; // of `projected`
    int key_heads, value_heads, key_size, value_size;

    DEVICE int group() const { return value_heads / key_heads; }
    DEVICE Index value_width() const { return Index(value_heads) * value_size; }
    DEVICE Index head_state() const { return key_size * value_size + CHUNK * (key_size + value_size + 2); }
    // Where a head's query (0), key (1) or value (2) starts in `qkv`.
    DEVICE Index at(Index row, int head, int part) const {
        const Index keys = Index(key_heads) * key_size;
        return row * (2 * keys + value_width()) + part * keys +
               (part == 2 ? head * value_size : head / group() * key_size);
    }
    // Where a head's `b` (0) or `a` (1) is in `projected`.
    DEVICE Index gate(Index row, int head, int part) const {
        return (row + 1) * stride - (2 - part) * value_heads + head;
    }
    DEVICE float rate(int head) const { return expf(a_log.at<1>(head)[0]); }
    DEVICE float a(Index row, int head) const {
        return widen(projected[gate(row, head, 1)]) + dt_bias.at<1>(head)[0];
    }
    DEVICE float log_alpha(Index row, int head) const {
        const float x = a(row, head);
        return -rate(head) * ((x < 0.0f ? 0.0f : x) + log1pf(expf(-fabsf(x))));
    }
};

// What one head carries from token to token: `S`, and the open chunk's keys, updates, latest row of `D` and
// `gamma`.
struct State {
    Matrix matrix, keys, updates;
    float* decays;

    DEVICE State(const Rule& rule, float* values) {
        Memory memory{values};
        matrix = memory.take(rule.key_size, rule.value_size);
        keys = memory.take(rule.key_size, CHUNK).transposed();
        updates = memory.take(CHUNK, rule.value_size);
        decays = memory.free;
    }
};

// The tokens that are being added to the open chunk. A matrix of `2 * CHUNK` rows has a row for each of their
// queries, and then one for each of their keys.
struct Chunk {
    const Rule& rule;
    int head, filled, count;
    Index first;
    Matrix directions, scores, decays, recalled;
    float *inverse_lengths, *alphas, *betas, *gammas;

    DEVICE Chunk(const Rule& rule, Memory& memory) : rule(rule) {
        directions = memory.take(2 * CHUNK, rule.key_size);
        scores = memory.take(2 * CHUNK, CHUNK);
        decays = memory.take(CHUNK, CHUNK);
        recalled = memory.take(2 * CHUNK, rule.value_size);
        inverse_lengths = memory.take(2, CHUNK).values;
        alphas = memory.take(3, CHUNK).values, betas = alphas + CHUNK, gammas = betas + CHUNK;
    }

    // What a query of length 1, or a key, is multiplied by.
    DEVICE float scale(int index) const { return index < count ? rsqrtf(float(rule.key_size)) : 1.0f; }

    // Takes `tokens` rows from `row` on as those after the chunk's first `before`, and computes all that does
    // not depend on `S`.
    DEVICE void read(Index row, int tokens, int before, const State& state) {
        first = row, count = tokens, filled = before;
        BY_WARPS(index, 2 * count) {
            const T* raw = rule.qkv + rule.at(first + index % count, head, index / count);
            float squares = 0.0f;
            BY_LANES(i, rule.key_size) squares = fmaf(widen(raw[i]), widen(raw[i]), squares);
            const float inverse = rsqrtf(over_warp(squares) + 1e-6f);
            if (lane_number() == 0) inverse_lengths[index] = inverse;
            BY_LANES(i, rule.key_size) {
                directions(index, i) = widen(raw[i]) * (inverse * scale(index));
                if (index >= count) state.keys(filled + index - count, i) = directions(index, i);
            }
        }
        BY_THREADS(token, count) {
            alphas[token] = expf(rule.log_alpha(first + token, head));
            betas[token] = sigmoid(widen(rule.projected[rule.gate(first + token, head, 0)])).value;
        }
        __syncthreads();
        BY_THREADS(column, CHUNK + 1) {
            float running = filled > 0 ? state.decays[column] : float(column == CHUNK);
            for (int token = 0; token < count; ++token) {
                running = column == filled + token ? 1.0f : running * alphas[token];
                (column < CHUNK ? decays(token, column) : gammas[token]) = running;
            }
            state.decays[column] = running;
        }
        __syncthreads();
        product(
            directions, state.keys.transposed(), 2 * count, filled + count, rule.key_size,
            [&](int index, int key, float sum) { scores(index, key) = sum * decays(index % count, key); });
    }

    // Finds the tokens' updates by forward substitution, and then their `output`, unless that is null.
    DEVICE void solve(const State& state, T* output) {
        const int skipped = output ? 0 : count;
        product(
            directions.from_row(skipped), state.matrix, 2 * count - skipped, rule.value_size, rule.key_size,
            [&](int index, int i, float sum) { recalled(skipped + index, i) = sum * gammas[index % count]; });
        BY_THREADS(i, rule.value_size) {
            for (int token = 0; token < count; ++token) {
                float known = recalled(count + token, i);
                for (int earlier = 0; earlier < filled + token; ++earlier)
                    known = fmaf(scores(count + token, earlier), state.updates(earlier, i), known);
                const float value = widen(rule.qkv[rule.at(first + token, head, 2) + i]);
                state.updates(filled + token, i) = (value - known) * betas[token];
            }
        }
        __syncthreads();
        if (!output) return;
        product(scores, state.updates, count, rule.value_size, filled + count,
                [&](int token, int i, float sum) {
                    put(output[(first + token) * rule.value_width() + head * rule.value_size + i],
                        sum + recalled(token, i));
                });
    }

    // Writes the `S` that follows the chunk, which is full, to `next`.
    DEVICE void close(const State& state, Matrix next) {
        const int size = rule.value_size;
        BY_THREADS(at, CHUNK * size)
        recalled(at / size, at % size) = state.updates(at / size, at % size) * state.decays[at / size];
        __syncthreads();
        product(state.keys.transposed(), recalled, rule.key_size, size, CHUNK,
                [&](int row, int i, float sum) {
                    next(row, i) = fmaf(state.decays[CHUNK], state.matrix(row, i), sum);
                });
    }

    // Takes the head through the rows from `row` to `end`, the first of which is at `position` in its
    // document.
    DEVICE void run(Index row, Index end, Index position, const State& state, T* output) {
        while (row < end) {
            const int before = int(position % CHUNK), tokens = int(min(Index(CHUNK - before), end - row));
            read(row, tokens, before, state);
            solve(state, output);
            if (before + tokens == CHUNK) close(state, state.matrix);
            row += tokens, position += tokens;
        }
    }

    DEVICE void clear(Matrix matrix) const {
        BY_THREADS(at, rule.key_size * rule.value_size) matrix.values[at] = 0.0f;
        __syncthreads();
    }
};

// Whole sequences, each of which may hold several documents.
struct Sequences {
    const int* starts; // `[rows]`, or null
    Index count, length;

    // The row after the document that starts at `row`.
    DEVICE Index document_end(Index row) const {
        Index last = row, end = (row / length + 1) * length;
        while (starts && end - last > 1) {
            const Index middle = (last + end) / 2;
            (starts[middle] == starts[row] ? last : end) = middle;
        }
        return end;
    }
};

// Each block's share of the scratch.
struct Scratch {
    float* values;
    Index each;
    DEVICE Memory own() const { return {values + blockIdx.x * each}; }
};

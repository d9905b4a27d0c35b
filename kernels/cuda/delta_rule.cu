// The gated delta rule, in chunks. A block takes one head of one sequence at a time through its tokens.
#include "delta_chunk.cuh"
#include "ragged.cuh"

// Scratch: a `Chunk` and a `State`.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    delta_forward(Rule rule, Sequences sequences, Scratch scratch, T* output) {
    Memory memory = scratch.own();
    Chunk chunk(rule, memory);
    const State state(rule, memory.free);
    for (Index unit = blockIdx.x; unit < sequences.count * rule.value_heads; unit += gridDim.x) {
        chunk.head = int(unit % rule.value_heads);
        const Index first = unit / rule.value_heads * sequences.length;
        for (Index row = first, end; row < first + sequences.length; row = end) {
            end = sequences.document_end(row);
            chunk.clear(state.matrix);
            chunk.run(row, end, 0, state, output);
        }
    }
}

// `runs` gives each sequence's rows, and `states` is `[sequences, value heads, a head's state]`. Scratch: a
// `Chunk`.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    delta_decode(Rule rule, Runs runs, const int* positions, const int* sequences, float* states,
                 Scratch scratch, T* output) {
    Memory memory = scratch.own();
    Chunk chunk(rule, memory);
    for (Index unit = blockIdx.x; unit < runs.count * rule.value_heads; unit += gridDim.x) {
        chunk.head = int(unit % rule.value_heads);
        const int row = runs.starts[unit / rule.value_heads], end = runs.starts[unit / rule.value_heads + 1];
        if (row == end) continue;
        const State state(
            rule, states + (Index(sequences[row]) * rule.value_heads + chunk.head) * rule.head_state());
        chunk.run(row, end, positions[row], state, output);
    }
}

struct RuleGrads {
    const T* output;
    T *qkv, *projected;
    float *a_log, *dt_bias; // `[sequences, value heads]`: each sequence's share
};

// The backward pass of a chunk that has been read. mila-cpu/src/ops/delta_rule/backward.rs has the equations.
struct Backward {
    const Chunk& chunk;
    const RuleGrads& grads;
    Matrix state_grad, incoming, scores_grad, directions_grad;
    // Value times gradient: of the decays from each token to the chunk's end, and of each row's gamma.
    float *to_end, *from_start;

    DEVICE Backward(const Chunk& chunk, const RuleGrads& grads, Memory& memory) : chunk(chunk), grads(grads) {
        state_grad = memory.take(chunk.rule.key_size, chunk.rule.value_size);
        incoming = memory.take(2 * CHUNK, chunk.rule.value_size);
        scores_grad = memory.take(2 * CHUNK, CHUNK);
        directions_grad = memory.take(2 * CHUNK, chunk.rule.key_size);
        to_end = memory.take(3, CHUNK).values, from_start = to_end + CHUNK;
    }

    // Makes `Y`, and the gradients of the values and of `b`. It leaves `dU` in the chunk's `recalled`.
    DEVICE void through_updates(const State& state) const {
        const Rule& rule = chunk.rule;
        const int count = chunk.count, size = rule.value_size;
        const Matrix updates_grad = chunk.recalled;
        BY_THREADS(at, count * size) {
            const Index start = (chunk.first + at / size) * rule.value_width() + chunk.head * size;
            incoming(at / size, at % size) = widen(grads.output[start + at % size]);
        }
        product(chunk.directions.from_row(count), state_grad, count, size, rule.key_size,
                [&](int token, int i, float sum) {
                    updates_grad(token, i) = sum * chunk.decays(count - 1, token);
                });
        BY_WARPS(token, count) {
            const float sum = row_dot(updates_grad, state.updates, token, size);
            if (lane_number() == 0) to_end[token] = sum;
        }
        __syncthreads();
        product(chunk.scores.transposed(), incoming, count, size, count,
                [&](int token, int i, float sum) { updates_grad(token, i) += sum; });
        BY_THREADS(i, size) {
            for (int token = count - 1; token >= 0; --token) {
                float sum = updates_grad(token, i);
                for (int later = token + 1; later < count; ++later)
                    sum = fmaf(chunk.scores(count + later, token), incoming(count + later, i), sum);
                updates_grad(token, i) = sum;
                incoming(count + token, i) = -sum * chunk.betas[token];
                put(grads.qkv[rule.at(chunk.first + token, chunk.head, 2) + i], sum * chunk.betas[token]);
            }
        }
        __syncthreads();
        BY_WARPS(token, count) {
            const float grad =
                row_dot(updates_grad, state.updates, token, size) * (1.0f - chunk.betas[token]);
            if (lane_number() == 0) put(grads.projected[rule.gate(chunk.first + token, chunk.head, 0)], grad);
        }
    }

    // Writes the gradient of `a`, and adds this thread's share of those of `a_log` and `dt_bias`. It leaves
    // `W` in `scores_grad`, and `(gamma * Y) S^T` in `directions_grad`.
    DEVICE void through_decays(const State& state, float& a_log_grad, float& dt_bias_grad) const {
        const Rule& rule = chunk.rule;
        const int count = chunk.count;
        product(incoming, state.updates.transposed(), 2 * count, count, rule.value_size,
                [&](int index, int key, float sum) { scores_grad(index, key) = sum; });
        product(incoming, state.matrix.transposed(), 2 * count, rule.key_size, rule.value_size,
                [&](int index, int i, float sum) {
                    directions_grad(index, i) = sum * chunk.gammas[index % count];
                });
        BY_WARPS(index, 2 * count) {
            const float sum = row_dot(chunk.directions, directions_grad, index, rule.key_size);
            if (lane_number() == 0) from_start[index] = sum;
        }
        float carried = 0.0f;
        BY_THREADS(at, rule.key_size * rule.value_size)
        carried = fmaf(state.matrix.values[at], state_grad.values[at], carried);
        carried = over_block(carried) * chunk.gammas[count - 1];
        BY_WARPS(token, count) {
            // A lane for each earlier token, and for each later one.
            const int other = lane_number();
            float sum = 0.0f;
            if (other < token) {
                sum = to_end[other];
                for (int later = token; later < count; ++later)
                    for (int index = later; index < 2 * count; index += count)
                        sum = fmaf(scores_grad(index, other), chunk.scores(index, other), sum);
            } else if (other < count) {
                sum = from_start[other] + from_start[count + other];
            }
            const float grad = over_warp(sum) + carried;
            if (lane_number() > 0) continue;
            const Index row = chunk.first + token;
            const float a_grad = -grad * rule.rate(chunk.head) * sigmoid(rule.a(row, chunk.head)).value;
            put(grads.projected[rule.gate(row, chunk.head, 1)], a_grad);
            a_log_grad += grad * rule.log_alpha(row, chunk.head), dt_bias_grad += a_grad;
        }
        __syncthreads();
        BY_THREADS(at, 2 * count * count) {
            // A query sees its own token's update, and a key does not.
            const int index = at / count, key = at % count;
            scores_grad(index, key) *= index == count + key ? 0.0f : chunk.decays(index % count, key);
        }
        __syncthreads();
    }

    // Finishes `dX`, and takes `dS` to the chunk's start.
    DEVICE void through_state(const State& state) const {
        const int count = chunk.count, key_size = chunk.rule.key_size, size = chunk.rule.value_size;
        const Matrix keys_grad = directions_grad.from_row(count);
        BY_THREADS(at, 2 * count * size) incoming(at / size, at % size) *= chunk.gammas[at / size % count];
        product(scores_grad, chunk.directions.from_row(count), 2 * count, key_size, count,
                [&](int index, int i, float sum) { directions_grad(index, i) += sum; });
        product(scores_grad.transposed(), chunk.directions, count, key_size, 2 * count,
                [&](int token, int i, float sum) { keys_grad(token, i) += sum; });
        product(state.updates, state_grad.transposed(), count, key_size, size,
                [&](int token, int i, float sum) {
                    keys_grad(token, i) += sum * chunk.decays(count - 1, token);
                });
        product(chunk.directions.transposed(), incoming, key_size, size, 2 * count,
                [&](int row, int i, float sum) {
                    state_grad(row, i) = fmaf(chunk.gammas[count - 1], state_grad(row, i), sum);
                });
    }

    // Takes `dX` through the scaling to length 1. The later heads of a group add to the first one's
    // gradients.
    DEVICE void through_lengths() const {
        const Rule& rule = chunk.rule;
        BY_WARPS(index, 2 * chunk.count) {
            const float scale = chunk.scale(index);
            const float along =
                row_dot(chunk.directions, directions_grad, index, rule.key_size) / (scale * scale);
            T* target =
                grads.qkv + rule.at(chunk.first + index % chunk.count, chunk.head, index / chunk.count);
            BY_LANES(i, rule.key_size) {
                const float sideways = directions_grad(index, i) - chunk.directions(index, i) * along;
                const float earlier = chunk.head % rule.group() > 0 ? widen(target[i]) : 0.0f;
                put(target[i], fmaf(sideways, chunk.inverse_lengths[index] * scale, earlier));
            }
        }
        __syncthreads();
    }
};

// A block takes the value heads of one key head in turn. Each runs forward through a document again, keeping
// every chunk's state, and then back. Scratch: a `Chunk`, a `Backward`, and a `State` for each chunk of a
// sequence.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    delta_backward(Rule rule, Sequences sequences, RuleGrads grads, Scratch scratch) {
    Memory memory = scratch.own();
    Chunk chunk(rule, memory);
    const Backward backward(chunk, grads, memory);
    for (Index unit = blockIdx.x; unit < sequences.count * rule.key_heads; unit += gridDim.x) {
        const Index sequence = unit / rule.key_heads, first = sequence * sequences.length;
        for (int member = 0; member < rule.group(); ++member) {
            chunk.head = int(unit % rule.key_heads) * rule.group() + member;
            float a_log_grad = 0.0f, dt_bias_grad = 0.0f;
            for (Index start = first, end; start < first + sequences.length; start = end) {
                end = sequences.document_end(start);
                const auto state_at = [&](Index row) {
                    return State(rule, memory.free + (row - start) / CHUNK * rule.head_state());
                };
                chunk.clear(state_at(start).matrix);
                chunk.clear(backward.state_grad);
                for (Index row = start; row < end; row += CHUNK) {
                    chunk.read(row, int(min(Index(CHUNK), end - row)), 0, state_at(row));
                    chunk.solve(state_at(row), nullptr);
                    if (row + CHUNK < end) chunk.close(state_at(row), state_at(row + CHUNK).matrix);
                }
                for (Index row = chunk.first; row >= start; row -= CHUNK) {
                    const State state = state_at(row);
                    if (row != chunk.first) chunk.read(row, CHUNK, 0, state);
                    backward.through_updates(state);
                    backward.through_decays(state, a_log_grad, dt_bias_grad);
                    backward.through_state(state);
                    backward.through_lengths();
                }
            }
            a_log_grad = over_block(a_log_grad), dt_bias_grad = over_block(dt_bias_grad);
            if (threadIdx.x > 0) continue;
            grads.a_log[sequence * rule.value_heads + chunk.head] = a_log_grad;
            grads.dt_bias[sequence * rule.value_heads + chunk.head] = dt_bias_grad;
        }
    }
}

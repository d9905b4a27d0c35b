// The short causal convolution: `c * conv(b * x)` of a row `[b | c | x]`, or else `silu(conv(x))`.
#include "functions.cuh"

struct Conv {
    const T* input;    // `[rows, stride]`
    Stored weight;     // `[kernel, channels]`
    Stored bias;       // `[channels]`, or null
    const int* starts; // `[rows]`: where each token's document starts, or null
    Index rows, sequence, channels, kernel, stride, gated;

    // How many tokens of its document come before a row.
    DEVICE Index before(Index row) const { return row % sequence - (starts ? starts[row] : 0); }
    DEVICE Index part(Index row, int index, Index column) const {
        return row * stride + index * channels + column;
    }
    // The weights of the token that is `lag` before the present one.
    DEVICE Pack<> tap(Index lag, Index column) const {
        return weight.at((kernel - 1 - lag) * channels + column);
    }

    // What is convolved: `x`, or `b * x`.
    DEVICE Pack<> signal(Index row, Index column) const {
        Pack<> values = load(input + part(row, 0, column));
        if (gated) {
            const Pack<> x = load(input + part(row, 2, column));
            EACH(i, VEC) values[i] *= x[i];
        }
        return values;
    }

    // The convolution of a token that has this many `earlier` ones. `lagged` gives each one's signal.
    template <class Lagged>
    DEVICE Pack<> sums(Index earlier, Index column, Lagged lagged) const {
        Pack<> total = bias.address ? bias.at(column) : Pack<>{};
        for (Index lag = 0; lag < kernel && lag <= earlier; ++lag) {
            const Pack<> values = lagged(lag), weights = tap(lag, column);
            EACH(i, VEC) total[i] = fmaf(values[i], weights[i], total[i]);
        }
        return total;
    }

    DEVICE Pack<> sums(Cell cell) const {
        return sums(before(cell.row), cell.column,
                    [&](Index lag) { return signal(cell.row - lag, cell.column); });
    }

    DEVICE void finish(Cell cell, Pack<> total, T* output) const {
        const Pack<> gate = gated ? load(input + part(cell.row, 1, cell.column)) : Pack<>{};
        EACH(i, VEC) total[i] *= gated ? gate[i] : sigmoid(total[i]).value;
        store(output + cell.row * channels + cell.column, total);
    }
};

// All kernels but `conv_filters_backward` have a thread for each pack of `[rows, channels]`.
extern "C" __global__ void __launch_bounds__(256) conv_forward(Conv conv, T* output) {
    const Cell cell(conv.channels);
    if (cell.row < conv.rows) conv.finish(cell, conv.sums(cell), output);
}

// Writes the gradient of the sums, `[rows, channels]`, and that of `c`.
extern "C" __global__ void __launch_bounds__(256)
    conv_sums_backward(Conv conv, const T* output_grad, T* sums_grad, T* input_grad) {
    const Cell cell(conv.channels);
    if (cell.row >= conv.rows) return;
    const Index at = cell.row * conv.channels + cell.column;
    Pack<> total = conv.sums(cell), grad = load(output_grad + at);
    if (conv.gated) {
        const Pack<> gate = load(conv.input + conv.part(cell.row, 1, cell.column));
        EACH(i, VEC) total[i] *= grad[i], grad[i] *= gate[i];
        store(input_grad + conv.part(cell.row, 1, cell.column), total);
    } else {
        EACH(i, VEC) grad[i] *= evaluate(SILU, total[i]).slope;
    }
    store(sums_grad + at, grad);
}

// Writes the gradient of `x`, and that of `b`.
extern "C" __global__ void __launch_bounds__(256)
    conv_input_backward(Conv conv, const T* sums_grad, T* input_grad) {
    const Cell cell(conv.channels);
    if (cell.row >= conv.rows) return;
    Pack<> grad{};
    for (Index lag = 0; lag < conv.kernel && cell.row + lag < conv.rows && conv.before(cell.row + lag) >= lag;
         ++lag) {
        const Pack<> later = load(sums_grad + (cell.row + lag) * conv.channels + cell.column);
        const Pack<> weights = conv.tap(lag, cell.column);
        EACH(i, VEC) grad[i] = fmaf(later[i], weights[i], grad[i]);
    }
    const Index first = conv.part(cell.row, 0, cell.column), third = conv.part(cell.row, 2, cell.column);
    if (conv.gated) {
        const Pack<> x = load(conv.input + third);
        Pack<> x_grad = load(conv.input + first);
        EACH(i, VEC) x_grad[i] *= grad[i], grad[i] *= x[i];
        store(input_grad + third, x_grad);
    }
    store(input_grad + first, grad);
}

// Partial sums of the weight's gradient, `[splits, kernel, channels]`. Grid: (the packs of a split, splits).
extern "C" __global__ void __launch_bounds__(256)
    conv_filters_backward(Conv conv, const T* sums_grad, float* partials) {
    const Cell cell(conv.channels);
    if (cell.row >= conv.kernel) return;
    const Index lag = conv.kernel - 1 - cell.row;
    Pack<> total{};
    for (Index row = blockIdx.y; row < conv.rows; row += gridDim.y) {
        if (conv.before(row) < lag) continue;
        const Pack<> values = conv.signal(row - lag, cell.column);
        const Pack<> grad = load(sums_grad + row * conv.channels + cell.column);
        EACH(i, VEC) total[i] = fmaf(values[i], grad[i], total[i]);
    }
    store(partials + (blockIdx.y * conv.kernel + cell.row) * conv.channels + cell.column, total);
}

// A decoding step. `states` is `[sequences, kernel - 1, channels]`, with position `p` in row `p % (kernel -
// 1)`.
struct ConvStep {
    float* states;
    const int *positions, *sequences;

    // The state of the token that is `lag` before a row's.
    DEVICE float* of(const Conv& conv, Cell cell, Index lag) const {
        const Index kept = conv.kernel - 1;
        return states + (sequences[cell.row] * kept + (positions[cell.row] - lag) % kept) * conv.channels +
               cell.column;
    }
};

// With `remembers` it also does the work of `conv_remember`, which needs a step in which each sequence has
// one row.
extern "C" __global__ void __launch_bounds__(256, 2)
    conv_decode(Conv conv, ConvStep step, int remembers, T* output) {
    const Cell cell(conv.channels);
    if (cell.row >= conv.rows) return;
    const auto lagged = [&](Index lag) {
        const bool is_in_step = lag <= cell.row && step.sequences[cell.row - lag] == step.sequences[cell.row];
        return is_in_step ? conv.signal(cell.row - lag, cell.column) : load(step.of(conv, cell, lag));
    };
    conv.finish(cell, conv.sums(step.positions[cell.row], cell.column, lagged), output);
    if (remembers) store(step.of(conv, cell, 0), conv.signal(cell.row, cell.column));
}

// Leaves the last rows of each sequence in its state.
extern "C" __global__ void __launch_bounds__(256) conv_remember(Conv conv, ConvStep step) {
    const Cell cell(conv.channels);
    if (cell.row >= conv.rows) return;
    const Index replacing = cell.row + conv.kernel - 1;
    if (replacing < conv.rows && step.sequences[replacing] == step.sequences[cell.row]) return;
    store(step.of(conv, cell, 0), conv.signal(cell.row, cell.column));
}

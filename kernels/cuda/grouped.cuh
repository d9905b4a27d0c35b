// Grouped matmuls: each group's run of rows has its own weights, and only the GPU knows the runs' lengths.
#pragma once
#include "ragged.cuh"

// The input is `[rows, inputs]`, the output `[rows, outputs]` and the weights `[groups, outputs, inputs]`.
struct Grouped {
    Runs runs;
    int inputs, outputs;
};

// One side of a block's matmul: `count` rows or columns of the result, by the depth. If ALONG_DEPTH, the
// depth runs along its stored rows, and otherwise down them.
template <bool ALONG_DEPTH>
struct Operand {
    const T* values;
    Index stride;
    int count;
};

// A block's tile of the result. With ADDS, the product is added to it.
template <class S, bool ADDS>
struct Target {
    S* values;
    Index stride;
};

// The three kernels are written once, for a `Multiply` with a TILE and a `run(left, right, depth, target)`.
// The tiles of one row of the result vary fastest in the grid, so that they share their left operand in L2.
template <class Multiply>
struct GroupedKernels {
    static constexpr int TILE = Multiply::TILE;

    static DEVICE int tiles(int size) { return (size + TILE - 1) / TILE; }

    // `result = rows * weights^T` if FORWARD, else `rows * weights`. The result's rows are `stride` apart.
    // The grid is (all rows / TILE + groups) times the tiles across the result.
    template <bool FORWARD>
    static DEVICE void project(const T* rows, const T* weights, T* result, Index stride, Grouped shape) {
        const int depth = FORWARD ? shape.inputs : shape.outputs,
                  width = FORWARD ? shape.outputs : shape.inputs;
        const RaggedTile<TILE> tile(shape.runs, blockIdx.x / tiles(width));
        if (tile.rows <= 0) return;
        const int column = blockIdx.x % tiles(width) * TILE;
        weights +=
            Index(tile.run) * shape.outputs * shape.inputs + (FORWARD ? Index(column) * depth : column);
        Multiply::run(Operand<true>{rows + Index(tile.first) * depth, depth, tile.rows},
                      Operand<FORWARD>{weights, shape.inputs, min(width - column, TILE)}, depth,
                      Target<T, false>{result + tile.first * stride + column, stride});
    }

    // `weights_grad += output_grad^T * input`. The grid has a block for each tile of each group's weights.
    static DEVICE void weights_backward(const T* output_grad, const T* input, float* weights_grad,
                                        Grouped shape) {
        const int across = tiles(shape.inputs), down = tiles(shape.outputs),
                  group = blockIdx.x / across / down;
        const int row = blockIdx.x / across % down * TILE, column = blockIdx.x % across * TILE;
        const Index first = shape.runs.starts[group];
        const int depth = shape.runs.starts[group + 1] - int(first);
        if (depth <= 0) return;
        weights_grad += (Index(group) * shape.outputs + row) * shape.inputs + column;
        Multiply::run(Operand<false>{output_grad + first * shape.outputs + row, shape.outputs,
                                     min(shape.outputs - row, TILE)},
                      Operand<false>{input + first * shape.inputs + column, shape.inputs,
                                     min(shape.inputs - column, TILE)},
                      depth, Target<float, true>{weights_grad, shape.inputs});
    }
};

// Defines the kernels. Blocks are 256 threads.
#define GROUPED_KERNELS(Multiply)                                                                     \
    extern "C" __global__ void __launch_bounds__(256, 2)                                              \
        grouped_forward(const T* input, const T* weights, T* output, Index stride, Grouped shape) {   \
        GroupedKernels<Multiply>::project<true>(input, weights, output, stride, shape);               \
    }                                                                                                 \
    extern "C" __global__ void __launch_bounds__(256, 2) grouped_input_backward(                      \
        const T* grad, const T* weights, T* input_grad, Index stride, Grouped shape) {                \
        GroupedKernels<Multiply>::project<false>(grad, weights, input_grad, stride, shape);           \
    }                                                                                                 \
    extern "C" __global__ void __launch_bounds__(256, 2)                                              \
        grouped_weights_backward(const T* grad, const T* input, float* weights_grad, Grouped shape) { \
        GroupedKernels<Multiply>::weights_backward(grad, input, weights_grad, shape);                 \
    }

// A matmul's epilogue: bias, residual and activation, and their gradients.
#include "epilogue.cuh"

// A thread for each pack of `[rows, width]`.
extern "C" __global__ void __launch_bounds__(256)
    apply_epilogue(const T* input, Epilogue epilogue, Index rows, Index width) {
    const Cell cell(width);
    if (cell.row >= rows) return;
    input += cell.row * epilogue.activation.fan * width + cell.column;
    epilogue.finish<VEC>(cell.row, cell.column, width, [&](int half) { return load(input + half * width); });
}

// The tensors of an activation's backward pass. The activation was given `input + bias`, where the bias may
// be absent. `output_grad` has rows `stride` apart, so it can be the first columns of `input_grad`.
struct ActivationBackward {
    const T* input;
    Stored bias;
    const T* output_grad;
    Index stride;
    T* input_grad;
    Index add;
    Activation activation;

    // Writes a pack's gradient in each half of a row, and adds the two to `sums`.
    DEVICE void run(Index row, Index column, Index width, Pack<> (&sums)[2]) const {
        const Index at = row * activation.fan * width + column;
        const auto given = [&](Index offset) {
            Pack<> x = load(input + at + offset);
            if (bias.address) add_to(x, bias.at(column + offset));
            return x;
        };
        Pack<> grad = load(output_grad + row * stride + column), up_grad;
        evaluate_each(activation.function, given(0), [&](int i, Point point) {
            up_grad[i] = grad[i] * point.value;
            grad[i] *= point.slope;
        });
        if (activation.fan == 2) {
            const Pack<> up = given(width);
            EACH(i, VEC) grad[i] *= up[i];
            deliver(input_grad + at + width, up_grad, add);
            add_to(sums[1], up_grad);
        }
        deliver(input_grad + at, grad, add);
        add_to(sums[0], grad);
    }
};

// A thread for each pack of `[rows, width]`.
extern "C" __global__ void __launch_bounds__(256)
    activation_backward(ActivationBackward tensors, Index rows, Index width) {
    const Cell cell(width);
    Pack<> unused[2] = {};
    if (cell.row < rows) tensors.run(cell.row, cell.column, width, unused);
}

// The first stage of a sum down columns: the rows are shared among `gridDim.y` splits, each of which leaves a
// row of partial sums. Blocks are 256 threads, 32 packs across and 8 rows down. The grid is (groups of 32
// packs, splits).
struct ColumnSplit {
    static constexpr int DOWN = 8;
    Index column, first_row, row_step;

    DEVICE ColumnSplit()
        : column((Index(blockIdx.x) * WARP + lane_number()) * VEC),
          first_row(Index(blockIdx.y) * DOWN + warp_in_block()),
          row_step(Index(gridDim.y) * DOWN) {}

    // Sums the block's packs down its rows, into the `width` columns at `to`.
    DEVICE void leave(float* to, Index width, Pack<> sum) const {
        __shared__ float sums[DOWN][VEC][WARP];
        EACH(i, VEC) sums[warp_in_block()][i][lane_number()] = sum[i];
        __syncthreads();
        if (warp_in_block() == 0 && column < width) {
            for (int other = 1; other < DOWN; ++other)
                EACH(i, VEC) sum[i] += sums[other][i][lane_number()];
            store(to + column, sum);
        }
        __syncthreads();
    }
};

// `activation_backward` that also leaves its result's partial column sums, `[splits, fan * width]`.
extern "C" __global__ void __launch_bounds__(256)
    activation_backward_with_sums(ActivationBackward tensors, float* partials, Index rows, Index width) {
    const ColumnSplit split;
    Pack<> sums[2] = {};
    for (Index row = split.first_row; row < rows && split.column < width; row += split.row_step)
        tensors.run(row, split.column, width, sums);
    partials += blockIdx.y * tensors.activation.fan * width;
    split.leave(partials, width, sums[0]);
    if (tensors.activation.fan == 2) split.leave(partials + width, width, sums[1]);
}

// Partial column sums, `[splits, width]`, where no other kernel has left them.
extern "C" __global__ void __launch_bounds__(256)
    sum_columns(const T* input, float* partials, Index rows, Index width) {
    const ColumnSplit split;
    Pack<> sum{};
    if (split.column < width) {
#pragma unroll 4
        for (Index row = split.first_row; row < rows; row += split.row_step)
            add_to(sum, load(input + row * width + split.column));
    }
    split.leave(partials + blockIdx.y * width, width, sum);
}

struct PartialSums {
    const float* partials; // [splits, width]
    float* grad;           // [width]
};

// The second stage: adds the partial sums to a gradient. The grid is (groups of 32 columns, 1 or 2
// gradients), and a block's warps share the splits.
extern "C" __global__ void __launch_bounds__(1024)
    add_partials(PartialSums first, PartialSums second, Index splits, Index width) {
    __shared__ float sums[WARP][WARP];
    const PartialSums own = blockIdx.y == 0 ? first : second;
    const Index column = Index(blockIdx.x) * WARP + lane_number();
    float sum = 0.0f;
    if (column < width) {
#pragma unroll 8
        for (Index split = warp_in_block(); split < splits; split += warps_in_block())
            sum += own.partials[split * width + column];
    }
    sums[warp_in_block()][lane_number()] = sum;
    __syncthreads();
    if (warp_in_block() != 0 || column >= width) return;
    for (int other = 1; other < warps_in_block(); ++other) sum += sums[other][lane_number()];
    own.grad[column] += sum;
}

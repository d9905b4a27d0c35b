// LayerNorm and RMSNorm.
#include "norm.cuh"
#include "reduce.cuh"

// `groups` runs of `width` columns, from column `offset` of rows that are `stride` wide.
struct NormShape {
    Index rows, groups, width, offset, stride;
    float epsilon;
    int centred;

    // Groups are numbered through all rows.
    DEVICE Index start(Index group) const {
        return groups == 1 ? group * stride + offset
                           : group / groups * stride + offset + group % groups * width;
    }
};

#define ACROSS(column, shape) \
    for (Index column = lane_number() * VEC; column < shape.width; column += WARP * VEC)

// By one warp.
DEVICE Statistics statistics(const T* x, const NormShape& shape) {
    return statistics(x, shape.width, shape.centred, shape.epsilon, lane_number(), WARP,
                      [](float part) { return over_warp(part); });
}

// A warp for each group. With a `residual`, the input is a GEMM's raw output, and first becomes
// `input + linear_bias + residual` in place. A lane reads back only what it wrote itself.
extern "C" __global__ void __launch_bounds__(128)
    norm_forward(T* input, Stored linear_bias, const T* residual, Stored gain, Stored bias, T* output,
                 NormShape shape) {
    if (warp_number() >= shape.rows * shape.groups) return;
    const Index start = shape.start(warp_number());
    if (residual) {
        ACROSS(column, shape) {
            Pack<> sum = load(input + start + column);
            if (linear_bias.address) add_to(sum, linear_bias.at(column));
            add_to(sum, load(residual + start + column));
            store(input + start + column, sum);
        }
    }
    const Statistics by = statistics(input + start, shape);
    ACROSS(column, shape)
        store(output + start + column, affine(normed(input + start + column, by), gain, bias, column));
}

// What a group's gradient needs of the whole group. With g = dy * gain:
// dx = scale * (g - mean(g) - normed * mean(g * normed)).
struct GroupMeans {
    Index start;
    Statistics by;
    float grad, along; // mean(g), or 0 for RMSNorm, and mean(g * normed)
};

// By one warp.
DEVICE GroupMeans group_means(const T* input, Stored gain, const T* output_grad, Index group,
                              const NormShape& shape) {
    const Index start = shape.start(group);
    const Statistics by = statistics(input + start, shape);
    float sum = 0.0f, along = 0.0f;
    ACROSS(column, shape) {
        const Pack<> n = normed(input + start + column, by);
        const Pack<> g = gained(load(output_grad + start + column), gain, column);
        EACH(i, VEC) sum += g[i], along = fmaf(g[i], n[i], along);
    }
    return {start, by, shape.centred ? over_warp(sum) / shape.width : 0.0f, over_warp(along) / shape.width};
}

// Partial column sums, `[splits, width]` each or null: of the gradients of the gain and the bias, and of
// `input_grad`, which is the gradient of a bias that was added to the input.
struct NormSums {
    float *gain, *bias, *input_grad;
};

constexpr int MOST_WARPS = 16;

// `input_grad = addend + dx`, where `addend` may be null or `input_grad` itself. The grid is (splits, groups
// of a block's packs). In each round a warp finds the means of one group. Then a thread takes its own pack of
// all those groups, from the L1 cache, so its column sums stay in registers.
extern "C" __global__ void __launch_bounds__(MOST_WARPS* WARP, 1)
    norm_backward(const T* input, Stored gain, const T* output_grad, const T* addend, T* input_grad,
                  NormSums partials, NormShape shape) {
    // Rounds take turns, so that a warp can start the next while others finish this one.
    __shared__ GroupMeans both[2][MOST_WARPS];
    const Index groups = shape.rows * shape.groups,
                column = (Index(blockIdx.y) * blockDim.x + threadIdx.x) * VEC;
    const int warps = warps_in_block();
    Pack<> gain_sum{}, bias_sum{}, grad_sum{};
    int turn = 0;
    for (Index first = Index(blockIdx.x) * warps; first < groups; first += Index(gridDim.x) * warps) {
        GroupMeans* const round = both[turn ^= 1];
        const int count = int(min(groups - first, Index(warps)));
        if (warp_in_block() < count) {
            const GroupMeans means = group_means(input, gain, output_grad, first + warp_in_block(), shape);
            if (lane_number() == 0) round[warp_in_block()] = means;
        }
        __syncthreads();
        for (int member = 0; member < count && column < shape.width; ++member) {
            const GroupMeans means = round[member];
            const Index at = means.start + column;
            Pack<> grad = addend ? load(addend + at) : Pack<>{};
            const Pack<> n = normed(input + at, means.by), dy = load(output_grad + at);
            const Pack<> g = gained(dy, gain, column);
            EACH(i, VEC) {
                grad[i] = fmaf(g[i] - fmaf(n[i], means.along, means.grad), means.by.scale, grad[i]);
                gain_sum[i] = fmaf(dy[i], n[i], gain_sum[i]);
            }
            store(input_grad + at, grad);
            add_to(bias_sum, dy);
            add_to(grad_sum, grad);
        }
    }
    if (column >= shape.width) return;
    const Index at = blockIdx.x * shape.width + column;
    if (partials.gain) store(partials.gain + at, gain_sum);
    if (partials.bias) store(partials.bias + at, bias_sum);
    if (partials.input_grad) store(partials.input_grad + at, grad_sum);
}

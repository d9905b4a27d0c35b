// Sorting tokens by expert, and moving rows into and out of that order.
//
// A pick is one of a token's choices, numbered `token * top_k + rank`. `sorted_rows` is `[picks]`, and gives
// each pick's row once the picks are sorted by expert.
#include "reduce.cuh"

struct Picks {
    Index tokens, top_k, width;
};

// A stable counting sort, with a block for each expert. `starts` is `[experts + 1]`.
extern "C" __global__ void __launch_bounds__(1024, 1)
    sort_picks(const int* choices, int* starts, int* sorted_rows, Index picks) {
    const int expert = blockIdx.x;
    int earlier = 0;
    for (Index pick = threadIdx.x; pick < picks; pick += blockDim.x) earlier += choices[pick] < expert;
    int next = over_block(earlier);
    for (Index first = 0; first < picks; first += blockDim.x) {
        const Index pick = first + threadIdx.x;
        const int own = pick < picks && choices[pick] == expert;
        int found;
        const int before = sum_before(own, found);
        if (own) sorted_rows[pick] = next + before;
        next += found;
    }
    if (threadIdx.x == 0) starts[expert + 1] = next;
    if (threadIdx.x == 0 && expert == 0) starts[0] = 0;
}

// Copies each token's row to its sorted rows, times its gates unless they are null. A thread for each pack.
extern "C" __global__ void __launch_bounds__(256)
    permute_rows(const T* tokens, const T* gates, const int* sorted_rows, T* sorted, Picks shape) {
    const Cell cell(shape.width);
    if (cell.row >= shape.tokens) return;
    const Pack<> values = load(tokens + cell.row * shape.width + cell.column);
    for (Index pick = cell.row * shape.top_k; pick < (cell.row + 1) * shape.top_k; ++pick) {
        Pack<> gated{};
        add_to(gated, values, gates ? widen(gates[pick]) : 1.0f);
        store(sorted + sorted_rows[pick] * shape.width + cell.column, gated);
    }
}

// Sums each token's sorted rows, times their gates, onto `addend`, which may be null or `tokens`. With no
// `sorted_rows`, the rows are in the order of the picks.
extern "C" __global__ void __launch_bounds__(256)
    unpermute_rows(const T* sorted, const T* gates, const int* sorted_rows, const T* addend, T* tokens,
                   Picks shape) {
    const Cell cell(shape.width);
    if (cell.row >= shape.tokens) return;
    Pack<> sum{};
    for (Index pick = cell.row * shape.top_k; pick < (cell.row + 1) * shape.top_k; ++pick) {
        const Index row = sorted_rows ? sorted_rows[pick] : pick;
        add_to(sum, load(sorted + row * shape.width + cell.column), gates ? widen(gates[pick]) : 1.0f);
    }
    if (addend) add_to(sum, load(addend + cell.row * shape.width + cell.column));
    store(tokens + cell.row * shape.width + cell.column, sum);
}

// A gate's gradient is its expert's result dotted with the output's gradient. A warp for each pick.
extern "C" __global__ void __launch_bounds__(128, 4)
    gates_backward(const T* results, const T* output_grad, const int* sorted_rows, T* gates_grad,
                   Picks shape) {
    const Index pick = warp_number(), token = pick / shape.top_k;
    if (token >= shape.tokens) return;
    float sum = 0.0f;
    results += sorted_rows[pick] * shape.width, output_grad += token * shape.width;
#pragma unroll 2
    for (Index at = lane_number() * VEC; at < shape.width; at += WARP * VEC) {
        const Pack<> result = load(results + at), grad = load(output_grad + at);
        EACH(i, VEC) sum = fmaf(result[i], grad[i], sum);
    }
    sum = over_warp(sum);
    if (lane_number() == 0) put(gates_grad[pick], sum);
}

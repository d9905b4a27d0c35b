// Token and position embeddings. The host refuses the bad ids that it has seen; any other gives a row of NaN.
#include "weights.cuh"

struct Tables {
    Index vocab, context, width;
};

// `tokens[id] + position_table[position]`, a thread for each pack. `position_table` may be null.
extern "C" __global__ void __launch_bounds__(256)
    embedding_forward(const int* ids, Weights tokens, Weights position_table, Positions positions, T* output,
                      Index rows, Tables tables) {
    const Cell cell(tables.width);
    if (cell.row >= rows) return;
    const auto look_up = [&](const Weights& table, Index row, Index height) {
        if (row >= 0 && row < height) return table.at(row, cell.column);
        Pack<> missing;
        EACH(i, VEC) missing[i] = not_a_number();
        return missing;
    };
    Pack<> sum = look_up(tokens, ids[cell.row], tables.vocab);
    if (position_table.values.address)
        add_to(sum, look_up(position_table, positions.of(cell.row), tables.context));
    store(output + cell.row * tables.width + cell.column, sum);
}

// A warp owns 32 packs of the ids that equal its number modulo `owners`, a power of two, and adds their rows
// in order. So no two warps write one element, and the sums repeat exactly, without atomics.
// The id `padding` is left out.
extern "C" __global__ void __launch_bounds__(128)
    tokens_backward(const int* ids, const T* output_grad, float* table_grad, Index rows, Index owners,
                    int padding, Tables tables) {
    const int owner = int(warp_number() % owners);
    const Index first_column = warp_number() / owners * WARP * VEC,
                column = first_column + lane_number() * VEC;
    if (first_column >= tables.width) return;
    // A common token comes many times running, so its sum stays in registers until another one comes.
    int held = -1;
    Pack<> sum{};
    const auto flush = [&] {
        if (held >= 0 && column < tables.width) deliver(table_grad + held * tables.width + column, sum, true);
        sum = Pack<>{};
    };
    for (Index first = 0; first < rows; first += WARP) {
        const int own = first + lane_number() < rows ? ids[first + lane_number()] : -1;
        const bool owned =
            own >= 0 && own < tables.vocab && own != padding && (own & int(owners - 1)) == owner;
        for (unsigned found = __ballot_sync(ALL_LANES, owned); found; found &= found - 1) {
            const Index row = first + __ffs(found) - 1;
            if (ids[row] != held) flush(), held = ids[row];
            if (column < tables.width) add_to(sum, load(output_grad + row * tables.width + column));
        }
    }
    flush();
}

// The position table's gradient: a sum over the batch, a thread for each pack of `[sequence, width]`.
extern "C" __global__ void __launch_bounds__(256)
    positions_backward(const T* output_grad, float* table_grad, Index batch, Index sequence, Index width) {
    const Index at = thread_number() * VEC, each = sequence * width;
    if (at >= each) return;
    Pack<> sum{};
#pragma unroll 4
    for (Index item = 0; item < batch; ++item) add_to(sum, load(output_grad + item * each + at));
    deliver(table_grad + at, sum, true);
}

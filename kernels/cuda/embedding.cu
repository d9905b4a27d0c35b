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

// A table's gradient is a sum for each id over the rows that have it, in a fixed order and without atomics.
// The rows are sorted by id, and cut into pieces of a warp's size. So the commonest id, which may be a tenth
// of the text, is summed by many warps at once.

// A row's id and then its number. The rows that add nothing sort last.
typedef unsigned long long Key;
constexpr unsigned NO_ID = 0xffffffffu;
constexpr int SORTED_CHUNK = 1024;

DEVICE unsigned id_of(Key key) { return unsigned(key >> 32); }

// How many of `count` sorted keys are below `key`.
DEVICE int count_below(const Key* keys, int count, Key key) {
    int low = 0;
    while (low < count) {
        const int middle = low + (count - low) / 2;
        if (keys[middle] < key)
            low = middle + 1;
        else
            count = middle;
    }
    return low;
}

// Sorts each chunk by counting, a block for each and a thread for each row. The id `padding` is left out.
extern "C" __global__ void __launch_bounds__(SORTED_CHUNK)
    sort_ids(const int* ids, Key* sorted, int rows, int height, int padding) {
    __shared__ Key keys[SORTED_CHUNK];
    const int first = blockIdx.x * SORTED_CHUNK, count = min(rows - first, SORTED_CHUNK), own = threadIdx.x;
    if (own < count) {
        const int id = ids[first + own];
        keys[own] = Key(id >= 0 && id < height && id != padding ? unsigned(id) : NO_ID) << 32 | (first + own);
    }
    __syncthreads();
    if (own >= count) return;
    const Key key = keys[own];
    int place = 0;
#pragma unroll 8
    for (int other = 0; other < count; ++other) place += keys[other] < key;
    sorted[first + place] = key;
}

// Merges each MERGED runs of `run` sorted keys into one, a thread for each key.
constexpr int MERGED = 32;

extern "C" __global__ void __launch_bounds__(256)
    merge_ids(const Key* runs, Key* merged, int rows, Index run) {
    if (thread_number() >= rows) return;
    const Key key = runs[thread_number()];
    const Index start = thread_number() / (MERGED * run) * (MERGED * run),
                end = min(start + MERGED * run, Index(rows));
    Index place = start;
    for (Index first = start; first < end; first += run)
        place += count_below(runs + first, int(min(end - first, run)), key);
    merged[place] = key;
}

// A warp's share: 32 packs of one piece of the sorted rows.
struct Piece {
    Index number, column;
    int first;

    DEVICE explicit Piece(Index width) {
        const Index across = (width / VEC + WARP - 1) / WARP;
        number = warp_number() / across;
        column = (warp_number() % across * WARP + lane_number()) * VEC;
        first = int(number * WARP);
    }
};

// Adds each run of one id to the table, if it starts in this piece. A run that goes on from the piece before
// goes to this piece's row of `carries` instead.
extern "C" __global__ void __launch_bounds__(128)
    sum_pieces(const Key* sorted, const T* output_grad, float* table_grad, float* carries, int rows,
               Index width) {
    const Piece piece(width);
    if (piece.first >= rows || piece.column >= width) return;
    const int end = min(piece.first + WARP, rows);
    const unsigned id_before = piece.first > 0 ? id_of(sorted[piece.first - 1]) : NO_ID;
    Pack<> sum{};
    for (int at = piece.first; at < end && id_of(sorted[at]) != NO_ID; ++at) {
        const unsigned id = id_of(sorted[at]), row = unsigned(sorted[at]);
        add_to(sum, load(output_grad + row * width + piece.column));
        if (at + 1 < end && id_of(sorted[at + 1]) == id) continue;
        float* to = id == id_before ? carries + piece.number * width : table_grad + id * width;
        deliver(to + piece.column, sum, id != id_before);
        sum = Pack<>{};
    }
}

// The first piece that carries an id adds all that id's carries to the table.
extern "C" __global__ void __launch_bounds__(128)
    add_carries(const Key* sorted, const float* carries, float* table_grad, int rows, Index width) {
    const Piece piece(width);
    if (piece.first == 0 || piece.first >= rows || piece.column >= width) return;
    const unsigned id = id_of(sorted[piece.first]);
    const auto carries_it = [&](int first) { return first > 0 && id_of(sorted[first - 1]) == id; };
    if (id == NO_ID || !carries_it(piece.first) || carries_it(piece.first - WARP)) return;
    const int last = (count_below(sorted, rows, Key(id + 1) << 32) - 1) / WARP;
    Pack<> sum{};
#pragma unroll 8
    for (Index number = piece.number; number <= last; ++number)
        add_to(sum, load(carries + number * width + piece.column));
    deliver(table_grad + id * width + piece.column, sum, true);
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

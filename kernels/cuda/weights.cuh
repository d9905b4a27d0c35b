// A matrix of weights, as floats or quantized.
#pragma once
#include "prelude.cuh"

// N codes of CELL bits, in two's complement with the low half of a byte first.
template <int CELL, int N>
DEVICE Pack<N> load_codes(const unsigned char* row, Index column) {
    constexpr int BYTES = (N * CELL + 7) / 8;
    const Run<unsigned char, BYTES> run =
        *reinterpret_cast<const Run<unsigned char, BYTES>*>(row + column * CELL / 8);
    Pack<N> codes;
    EACH(i, N) {
        const int skipped = int((N == 1 ? column : i) * CELL % 8);
        codes[i] = float(int(unsigned(run.lanes[i * CELL / 8]) << (32 - CELL - skipped)) >> (32 - CELL));
    }
    return codes;
}

// With `multipliers`, `values` are codes of `cell` bits, and a weight is `code * multiplier * scale`. A row
// has a scale, and a multiplier for each group of `4 * cell` columns. Or a row is blocks of
// `block` columns, each with `floats` in `scales`, and a weight is `code * scale + offset`.
struct Weights {
    Stored values;
    const signed char* multipliers;
    const float* scales;
    Index cell, columns;
    int block, floats;

    template <int CELL, int N, class Use>
    DEVICE auto quantized_row(Index row, Use use) const {
        const Index groups = (columns + 4 * CELL - 1) / (4 * CELL);
        const unsigned char* codes =
            static_cast<const unsigned char*>(values.address) + row * groups * (CELL * CELL / 2);
        const signed char* own = multipliers + row * groups;
        const float scale = scales[row];
        return use([=](Index column) {
            Pack<N> weights = load_codes<CELL, N>(codes, column);
            const float multiplier = own[column / (4 * CELL)];
            EACH(i, N) weights[i] = weights[i] * multiplier * scale;
            return weights;
        });
    }

    template <int CELL, int N, class Use>
    DEVICE auto row_of_blocks(Index row, Use use) const {
        const unsigned char* codes =
            static_cast<const unsigned char*>(values.address) + row * (columns * CELL / 8);
        const int shift = block == 16 ? 4 : 5, count = floats;
        const float* own = scales + row * (columns >> shift) * count;
        // Beside offsets, codes of four bits are unsigned.
        const float wrap = CELL == 4 && count == 2 ? 16.0f : 0.0f;
        return use([=](Index column) {
            Pack<N> weights = load_codes<CELL, N>(codes, column);
            const float* pair = own + (column >> shift) * count;
            const float scale = pair[0], offset = count == 2 ? pair[1] : 0.0f;
            EACH(i, N) weights[i] = fmaf(weights[i] + (weights[i] < 0.0f ? wrap : 0.0f), scale, offset);
            return weights;
        });
    }

    // Calls `use` with a function from a column to the pack there, so that a loop over a row has no branch.
    template <int N = VEC, class Use>
    DEVICE auto with_row(Index row, Use use) const {
        if (block) return cell == 4 ? row_of_blocks<4, N>(row, use) : row_of_blocks<8, N>(row, use);
        if (multipliers) return cell == 4 ? quantized_row<4, N>(row, use) : quantized_row<8, N>(row, use);
        return values.typed([&](auto* dense) {
            return use([=](Index column) { return load<N>(dense + row * columns + column); });
        });
    }

    template <int N = VEC>
    DEVICE Pack<N> at(Index row, Index column) const {
        return with_row<N>(row, [&](auto read) { return read(column); });
    }
};

// The paged KV cache.
#pragma once
#include "prelude.cuh"

constexpr int PAGE = 64;

// `table` is `[sequences, table_width]`, and lists each sequence's pages in `pool`. A page is
// `[PAGE, 2 * key_width]`: each token's keys, and then its values, as they stand in `qkv`.
struct Cache {
    Stored pool;
    const int *positions, *sequences, *table;
    Index table_width;

    // Where a token of a row's sequence starts in the pool.
    DEVICE Index token(Index row, int position, Index width) const {
        return (Index(table[sequences[row] * table_width + position / PAGE]) * PAGE + position % PAGE) *
               width;
    }
};

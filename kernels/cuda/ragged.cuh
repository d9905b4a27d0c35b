// Tiles of runs of rows whose lengths only the GPU knows: the sequences of a step, or the experts' tokens.
#pragma once
#include "prelude.cuh"

// Run `r` is the rows from `starts[r]` to `starts[r + 1]`.
struct Runs {
    const int* starts;
    Index count;
};

// A tile of up to ROWS rows of one run. Run `r`'s tiles are numbered from `starts[r] / ROWS + r`, so a grid
// of `rows / ROWS + runs` blocks covers them all. A number that no tile has gives `rows <= 0`.
template <int ROWS>
struct RaggedTile {
    int run = 0, first, rows;

    DEVICE RaggedTile(Runs runs, int number) {
        const auto first_number = [&](int run) { return runs.starts[run] / ROWS + run; };
        for (int after = int(runs.count); after - run > 1;) {
            const int middle = (run + after) / 2;
            (first_number(middle) <= number ? run : after) = middle;
        }
        first = runs.starts[run] + (number - first_number(run)) * ROWS;
        rows = min(runs.starts[run + 1] - first, ROWS);
    }
};

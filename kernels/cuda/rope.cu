// Rotary position embeddings (RoPE), in place.
#include "prelude.cuh"

// A thread for each pack of pairs of the first `heads` heads of a row. `revolutions` is each pair's frequency
// in revolutions per position, and `direction` is 1, or -1 for the gradient.
extern "C" __global__ void __launch_bounds__(256)
    rope(T* qkv, Positions positions, const double* revolutions, float direction, Index rows, Index heads,
         Index pairs, Index stride) {
    const Cell cell(heads * pairs);
    if (cell.row >= rows) return;
    const Index pair = cell.column % pairs;
    T* first = qkv + cell.row * stride + 2 * (cell.column - pair) + pair;
    const double position = double(positions.of(cell.row));
    Pack<> x = load(first), y = load(first + pairs);
    EACH(i, VEC) {
        // Whole revolutions are removed in f64, so the angle is as exact at position 100,000 as at 1.
        const double turned = position * revolutions[pair + i];
        float sine, cosine;
        sincosf(direction * 6.28318531f * float(turned - double(Index(turned + 0.5))), &sine, &cosine);
        const float along = x[i] * cosine - y[i] * sine;
        y[i] = fmaf(y[i], cosine, x[i] * sine);
        x[i] = along;
    }
    store(first, x);
    store(first + pairs, y);
}

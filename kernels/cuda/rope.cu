// Rotary position embeddings (RoPE), in place.
#include "rope.cuh"

// A thread for each pack of pairs of the first `heads` heads of a row. `revolutions` is each pair's frequency
// in revolutions per position, and `direction` is 1, or -1 for the gradient.
extern "C" __global__ void __launch_bounds__(256)
    rope(T* qkv, Positions positions, const double* revolutions, float direction, float magnitude, Index rows,
         Index heads, Index head_size, Index pairs, Index stride) {
    const Cell cell(heads * pairs);
    if (cell.row >= rows) return;
    const Index pair = cell.column % pairs;
    T* first = qkv + cell.row * stride + cell.column / pairs * head_size + pair;
    const double position = double(positions.of(cell.row));
    Pack<> x = load(first), y = load(first + pairs);
    EACH(i, VEC) {
        rotate(x[i], y[i], position * revolutions[pair + i], direction);
        x[i] *= magnitude, y[i] *= magnitude;
    }
    store(first, x);
    store(first + pairs, y);
}

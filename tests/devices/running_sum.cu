// `y = gain * (the sum of x over the sequence so far)`, a thread for each column of `[rows, width]`.
#include "prelude.cuh"

extern "C" __global__ void running_sum(const T* x, const int* sequences, T* y, float* totals, float gain,
                                       Index rows, int width) {
    const Index column = thread_number();
    for (Index row = 0; row < rows && column < width; ++row) {
        float& total = totals[sequences[row] * width + column];
        total += widen(x[row * width + column]);
        put(y[row * width + column], gain * total);
    }
}

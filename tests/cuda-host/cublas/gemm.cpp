#include "gemm.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "../api.h"
#include "../shim/abi.h"

namespace cuda_host {
namespace {

constexpr int TILE_ROWS = 16, TILE_COLUMNS = 4;

long long position(const Operand& x, int matrix, long long row, long long column) {
    return matrix * x.stride + (x.transposed ? row * x.leading + column : column * x.leading + row);
}

float read(const Operand& x, long long at) {
    if (x.type == CUDA_R_32F) return static_cast<const float*>(x.data)[at];
    const unsigned short bits = static_cast<const unsigned short*>(x.data)[at];
    return x.type == CUDA_R_16BF ? from_bf16(bits) : from_f16(bits);
}

void write(const Operand& x, long long at, float value) {
    void* data = const_cast<void*>(x.data);
    if (x.type == CUDA_R_32F)
        static_cast<float*>(data)[at] = value;
    else
        static_cast<unsigned short*>(data)[at] = x.type == CUDA_R_16BF ? to_bf16(value) : to_f16(value);
}

// Keeps 10 bits of the fraction.
float to_tf32(float value) {
    return value != value ? value
                          : std::bit_cast<float>((std::bit_cast<unsigned>(value) + 0x1000) & ~0x1fffu);
}

// op(x)[rows, k] as f32 panels of [k, WIDTH], padded with zeros.
template <int WIDTH> std::vector<float> pack(const Operand x, int matrix, int rows, int k, bool tf32) {
    std::vector<float> panels(size_t(rows + WIDTH - 1) / WIDTH * WIDTH * k);
    for (int first = 0; first < rows; first += WIDTH)
        for (int i = 0; i < k; i++)
            for (int row = 0; row < std::min(WIDTH, rows - first); row++)
                panels[size_t(first) * k + i * WIDTH + row] = read(x, position(x, matrix, first + row, i));
    if (tf32) std::transform(panels.begin(), panels.end(), panels.begin(), to_tf32);
    return panels;
}

void multiply_tile(const Gemm& gemm, int matrix, int top, int left, const float* a, const float* b, int k) {
    using Eight = float __attribute__((vector_size(32), aligned(4)));
    Eight sums[TILE_COLUMNS][TILE_ROWS / 8] = {};
    for (int i = 0; i < k; i++, a += TILE_ROWS, b += TILE_COLUMNS)
        for (int column = 0; column < TILE_COLUMNS; column++)
            for (int part = 0; part < TILE_ROWS / 8; part++)
                sums[column][part] += reinterpret_cast<const Eight*>(a)[part] * b[column];
    for (int column = 0; column < std::min(TILE_COLUMNS, gemm.n - left); column++) {
        for (int row = 0; row < std::min(TILE_ROWS, gemm.m - top); row++) {
            const long long at = position(gemm.c, matrix, top + row, left + column);
            const float kept = gemm.beta == 0 ? 0 : gemm.beta * read(gemm.c, at);
            write(gemm.c, at, gemm.alpha * sums[column][row / 8][row % 8] + kept);
        }
    }
}

} // namespace

void multiply(const Gemm& gemm) {
    const int k = gemm.alpha == 0 ? 0 : gemm.k;
    Operand b_transposed = gemm.b;
    b_transposed.transposed = !gemm.b.transposed;
    for (int matrix = 0; matrix < gemm.batch; matrix++) {
        const auto a = pack<TILE_ROWS>(gemm.a, matrix, gemm.m, k, gemm.tf32);
        const auto b = pack<TILE_COLUMNS>(b_transposed, matrix, gemm.n, k, gemm.tf32);
        for (int top = 0; top < gemm.m; top += TILE_ROWS)
            for (int left = 0; left < gemm.n; left += TILE_COLUMNS)
                multiply_tile(gemm, matrix, top, left, a.data() + size_t(top) * k,
                              b.data() + size_t(left) * k, k);
    }
}

} // namespace cuda_host

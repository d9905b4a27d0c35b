// What a warp does together: shuffles, votes, and the PTX ISA's ldmatrix and mma.
#include <bit>
#include <cstring>

#include "block.h"

namespace cuda_host {
namespace {

// mma.m16n8k16. The ISA numbers a lane's 16-bit elements i from low to high, and places them by the
// lane's group of four and its place in that group.
template <float widen(unsigned short)> void multiply(Thread* warp) {
    float a[16][16], b[16][8], product[16][8] = {};
    for (int lane = 0; lane < 32; lane++) {
        const Request& request = warp[lane].request;
        const int group = lane / 4, pair = lane % 4 * 2;
        unsigned short a_bits[8], b_bits[4];
        memcpy(a_bits, request.input, sizeof a_bits);
        memcpy(b_bits, request.b, sizeof b_bits);
        for (int i = 0; i < 8; i++) a[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = widen(a_bits[i]);
        for (int i = 0; i < 4; i++) b[pair + i % 2 + i / 2 * 8][group] = widen(b_bits[i]);
    }
    for (int row = 0; row < 16; row++)
        for (int k = 0; k < 16; k++)
            for (int column = 0; column < 8; column++) product[row][column] += a[row][k] * b[k][column];
    for (int lane = 0; lane < 32; lane++) {
        float* acc = static_cast<float*>(warp[lane].request.output);
        for (int i = 0; i < 4; i++) acc[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
}

// ldmatrix.m8n8.x4: eight lanes give the rows of each matrix, and each group of four lanes gets one row.
void distribute_matrices(Thread* warp, bool transposed) {
    unsigned short matrices[4][8][8];
    for (int lane = 0; lane < 32; lane++) memcpy(matrices[lane / 8][lane % 8], warp[lane].request.input, 16);
    for (int lane = 0; lane < 32; lane++) {
        unsigned* registers = static_cast<unsigned*>(warp[lane].request.output);
        const int row = lane / 4, column = lane % 4 * 2;
        for (int i = 0; i < 4; i++) {
            const auto at = [&](int c) -> unsigned {
                return transposed ? matrices[i][c][row] : matrices[i][row][c];
            };
            registers[i] = at(column) | at(column + 1) << 16;
        }
    }
}

template <class Visit> void for_each_lane(unsigned lanes, Visit visit) {
    for (; lanes; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

unsigned lanes_with(const Thread* warp, unsigned lanes, unsigned long long value) {
    unsigned found = 0;
    for_each_lane(lanes, [&](int lane) { found |= unsigned(warp[lane].request.value == value) << lane; });
    return found;
}

} // namespace

void answer(Thread* warp, unsigned lanes) {
    const Collective kind = warp[std::countr_zero(lanes)].request.kind;
    switch (kind) {
    case Collective::Sync: return;
    case Collective::Shuffle:
        // What an absent lane gives is undefined, so it gives NaN.
        return for_each_lane(lanes, [&](int lane) {
            Request& request = warp[lane].request;
            request.result = lanes >> request.source & 1 ? warp[request.source].request.value : ~0ull;
        });
    case Collective::Ballot:
        return for_each_lane(
            lanes, [&, votes = lanes_with(warp, lanes, 1)](int lane) { warp[lane].request.result = votes; });
    case Collective::Match:
        return for_each_lane(lanes, [&](int lane) {
            warp[lane].request.result = lanes_with(warp, lanes, warp[lane].request.value);
        });
    case Collective::MmaBf16:
    case Collective::MmaF16:
    case Collective::LoadMatrices:
    case Collective::LoadMatricesTransposed:
        if (lanes != ~0u) fail("mma and ldmatrix need a whole warp, but got lanes %08x", lanes);
        if (kind == Collective::MmaBf16) return multiply<from_bf16>(warp);
        if (kind == Collective::MmaF16) return multiply<from_f16>(warp);
        return distribute_matrices(warp, kind == Collective::LoadMatricesTransposed);
    }
}

unsigned long long exchange(Collective kind, unsigned mask, unsigned long long value, int source) {
    running->request = {.kind = kind, .mask = mask, .value = value, .source = source};
    join_warp();
    return running->request.result;
}

void mma(Collective kind, float* acc, const unsigned* a, unsigned b0, unsigned b1) {
    running->request = {.kind = kind, .mask = ~0u, .input = a, .output = acc, .b = {b0, b1}};
    join_warp();
}

void load_matrices(Collective kind, unsigned* registers, const void* row) {
    check_shared_row(row, "ldmatrix");
    running->request = {.kind = kind, .mask = ~0u, .input = row, .output = registers};
    join_warp();
}

} // namespace cuda_host

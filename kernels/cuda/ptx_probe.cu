// Shows what each wrapper of ptx.cuh does, lane by lane, so that a GPU can be compared with the emulator.
#include "ptx.cuh"

// A thread for each of `count` values. Blocks of up to 256. Each fills eight words of `out`: its value as
// bf16; its value packed below the next one (the first, after the last); those two in f16; the f32 bits of
// its low 16 bits, read as f16; the f32 bits of 2^value, the only one that may differ, by 2 ulp; its bits
// masked by the next one's and flipped by 0x12345678; and its own number.
extern "C" __global__ void __launch_bounds__(256) probe_scalars(const float* values, uint4* out, int count) {
    const int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= count) return;
    const float value = values[at], next = values[(at + 1) % count];
    const unsigned bits = __float_as_uint(value);
    store_16_bytes(out + 2 * at, make_uint4(float_to_bf16_bits(value), pack_bf16(value, next),
                                            float_to_f16_bits(value), pack_f16(value, next)));
    store_16_bytes(out + 2 * at + 1, make_uint4(__float_as_uint(f16_bits_to_float(bits & 0xffff)),
                                                __float_as_uint(fast_exp2(value)),
                                                mask_and_flip(bits, __float_as_uint(next), 0x12345678), at));
}

#if __CUDA_ARCH__ >= 800

// One block of 32. Each lane has three words of `words`, and gives one.
extern "C" __global__ void __launch_bounds__(32)
    probe_fma_pairs(const unsigned* words, unsigned* out, int in_f16) {
    const unsigned* own = words + 3 * threadIdx.x;
    out[threadIdx.x] =
        in_f16 ? fma_f16_pairs(own[0], own[1], own[2]) : fma_bf16_pairs(own[0], own[1], own[2]);
}

// One block of 32. `a` is [32, 4], `b` is [32, 2] and `acc`, which is added to, is [32, 4]: each lane's
// registers.
extern "C" __global__ void __launch_bounds__(32)
    probe_mma(const unsigned* a, const unsigned* b, float* acc, int in_f16) {
    const int lane = threadIdx.x;
    unsigned left[4];
    float sums[4];
    for (int i = 0; i < 4; ++i) left[i] = a[lane * 4 + i], sums[i] = acc[lane * 4 + i];
    if (in_f16)
        mma_f16(sums, left, b[lane * 2], b[lane * 2 + 1]);
    else
        mma_bf16(sums, left, b[lane * 2], b[lane * 2 + 1]);
    for (int i = 0; i < 4; ++i) acc[lane * 4 + i] = sums[i];
}

// One block of 32, with 512 bytes of dynamic shared memory. Lane i points to row i of `rows`, [32, 4] words.
// `out` is [32, 8]: each lane's plain registers, then its transposed ones.
extern "C" __global__ void __launch_bounds__(32) probe_load_matrices(const uint4* rows, uint4* out) {
    const int lane = threadIdx.x;
    // Rows are scattered, as each has its own address.
    uint4* own = reinterpret_cast<uint4*>(dynamic_shared()) + lane * 5 % 32;
    *own = rows[lane];
    __syncthreads();
    unsigned r[4];
    load_matrices(r, own);
    out[lane * 2] = make_uint4(r[0], r[1], r[2], r[3]);
    load_matrices_transposed(r, own);
    out[lane * 2 + 1] = make_uint4(r[0], r[1], r[2], r[3]);
}

// One block of 32, with 1,024 bytes of dynamic shared memory. Copies `rows`, [64, 4] words, to `out` in two
// groups. Each third row, from the first, is absent and must become zeros.
extern "C" __global__ void __launch_bounds__(32) probe_copy_async(const uint4* rows, uint4* out) {
    const int lane = threadIdx.x, other = 31 - lane;
    uint4* shared = reinterpret_cast<uint4*>(dynamic_shared());
    for (int row = lane; row < 64; row += 32) {
        shared[row] = make_uint4(1, 2, 3, 4);
        __syncthreads();
        copy_async(shared + row, rows + row, row % 3 != 0);
        commit_copies();
    }
    wait_copies<1>();
    __syncthreads();
    out[other] = shared[other];
    wait_copies<0>();
    __syncthreads();
    out[32 + other] = shared[32 + other];
}

#endif

// Correct kernels, most with arguments that plant a bug.
#include "ptx.cuh"

struct Affine {
    float scale;
    long long count;
    int shift;
};

extern "C" __global__ void __launch_bounds__(BLOCK) affine(int first, float* x, Affine f, float extra) {
    const long long i = first + 1ll * blockIdx.x * blockDim.x + threadIdx.x;
    if (i < f.count) x[i] = x[i] * f.scale + f.shift + extra;
}

__global__ void mangled(float*) {}

extern "C" __global__ void positions(unsigned* out) {
    const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    out[1 + block * blockDim.x * blockDim.y * blockDim.z + thread] = atomicAdd(out, 1u);
}

// Each thread reads the value of the thread `distance` after it, if there is one.
template <int COUNT> __device__ __forceinline__ float neighbour(float value, int distance, bool synchronize) {
    __shared__ float unused[3], values[COUNT];
    values[threadIdx.x] = value;
    if (synchronize) __syncthreads();
    const unsigned other = threadIdx.x + distance;
    return other < COUNT ? values[other] : value;
}

extern "C" __global__ void shift(float* x, int distance, int synchronize) {
    float& own = x[blockIdx.x * BLOCK + threadIdx.x];
    own = neighbour<BLOCK>(own, distance, synchronize);
}

extern "C" __global__ void warp_functions(unsigned* out) {
    const unsigned lane = threadIdx.x % 32, half = lane < 16 ? 0xffff : 0xffff0000;
    out += threadIdx.x * 10;
    out[0] = __shfl_sync(~0u, threadIdx.x, 11, 8);
    out[1] = __shfl_up_sync(~0u, threadIdx.x, 3, 16);
    out[2] = __shfl_down_sync(~0u, threadIdx.x, 3, 16);
    out[3] = __shfl_xor_sync(~0u, 1ull * threadIdx.x << 32, 5) >> 32;
    out[4] = __ballot_sync(half, lane % 4 == 0);
    out[5] = __any_sync(half, lane == 3) + 2 * __all_sync(half, lane != 3);
    out[6] = __match_any_sync(~0u, lane / 8);
    out[7] = __syncthreads_count(lane < 5);
    if (lane >= 20) return;
    out[8] = __ballot_sync(~0u, true);
    out[9] = __shfl_down_sync(~0u, lane, 1);
}

extern "C" __global__ void convert(const float* x, unsigned* out) {
    const float value = x[threadIdx.x];
    out += threadIdx.x * 3;
    out[0] = pack_bf16(value, 1.0f);
    out[1] = float_to_f16_bits(value);
    out[2] = __float_as_uint(f16_bits_to_float(out[1]));
}

// c[16, 16] = a[16, k] * b[k, 16], by one warp, through two buffers. Rows of `a` from `rows` on count as
// zero.
template <int PENDING>
__device__ void matmul(const unsigned short* a, const unsigned short* b, float* c, int k, int rows) {
    auto tiles = reinterpret_cast<unsigned short (*)[2][16][16]>(dynamic_shared());
    const int lane = threadIdx.x, row = lane % 16, column = lane / 16 * 8;
    auto fetch = [&](int step) {
        if (step * 16 < k) {
            copy_async(&tiles[step % 2][0][row][column], a + row * k + step * 16 + column, row < rows);
            copy_async(&tiles[step % 2][1][row][column], b + (step * 16 + row) * 16 + column, true);
        }
        commit_copies();
    };
    float acc[2][4] = {};
    fetch(0);
    for (int step = 0; step * 16 < k; step++) {
        fetch(step + 1);
        wait_copies<PENDING>();
        __syncthreads();
        unsigned left[4], right[4];
        load_matrices(left, &tiles[step % 2][0][row][column]);
        load_matrices_transposed(right, &tiles[step % 2][1][row][column]);
        mma_bf16(acc[0], left, right[0], right[1]);
        mma_bf16(acc[1], left, right[2], right[3]);
        __syncthreads();
    }
    for (int half = 0; half < 2; half++)
        for (int i = 0; i < 4; i++)
            c[(lane / 4 + i / 2 * 8) * 16 + half * 8 + lane % 4 * 2 + i % 2] = acc[half][i];
}

extern "C" __global__ void mma_matmul(const unsigned short* a, const unsigned short* b, float* c, int k,
                                      int rows, int pending) {
    pending == 1 ? matmul<1>(a, b, c, k, rows) : matmul<2>(a, b, c, k, rows);
}

extern "C" __global__ void read_shared(float* out) {
    __shared__ float fixed[2];
    float* dynamic = reinterpret_cast<float*>(dynamic_shared());
    out[2 * blockIdx.x] = fixed[1];
    out[2 * blockIdx.x + 1] = dynamic[1];
    fixed[1] = dynamic[1] = 0;
}

extern "C" __global__ void write_global(float* x, int at) { x[at] = 1; }

extern "C" __global__ void read_global(float* x, int at) { x[0] = x[at]; }

extern "C" __global__ void write_dynamic(int at) { reinterpret_cast<float*>(dynamic_shared())[at] = 1; }

extern "C" __global__ void write_static(int row, int column) {
    __shared__ float tile[3][5];
    tile[row][column] = 1;
}

extern "C" __global__ void write_four_shared(int aligned) {
    __shared__ float plain[8];
    __shared__ __align__(16) float wide[8];
    *reinterpret_cast<float4*>(aligned ? wide : plain) = make_float4(1, 2, 3, 4);
}

extern "C" __global__ void copy_four(float* x, int from) {
    *reinterpret_cast<float4*>(x) = *reinterpret_cast<const float4*>(x + from);
}

extern "C" __global__ void load_from(const unsigned char* global, int offset) {
    unsigned registers[4];
    load_matrices(registers, (global ? global : dynamic_shared()) + offset);
}

extern "C" __global__ void diverge(int how) {
    if (threadIdx.x < 40) {
        __syncthreads();
    } else if (how == 1) {
        __syncthreads();
    } else if (how == 2) {
        __syncwarp();
    }
}

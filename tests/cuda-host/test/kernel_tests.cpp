// Correct kernels give the right results, and planted bugs are caught.
#include <bit>

#include "harness.h"

namespace {

constexpr int BLOCK = 96;

void threads_run_in_order() {
    constexpr unsigned THREADS = 2 * 3 * 2 * 5 * 7 * 2;
    unsigned* out = upload(std::vector<unsigned>(1 + THREADS));
    void* arguments[] = {&out};
    OK(cuLaunchKernel(kernel("positions"), 2, 3, 2, 5, 7, 2, 0, stream(), arguments, nullptr));
    const auto turns = download(out + 1, THREADS);
    const bool reverse = !strcmp(getenv("CUDA_HOST_ORDER"), "reverse");
    for (unsigned i = 0; i < THREADS; i++) CHECK(turns[i] == (reverse ? THREADS - 1 - i : i));
}

void shift(int distance, bool synchronize) {
    const auto x = small_numbers(3 * BLOCK, 1);
    float* out = upload(x);
    run("shift", {3, BLOCK}, out, distance, int(synchronize));
    const auto shifted = download(out, x.size());
    for (int i = 0; i < 3 * BLOCK; i++)
        CHECK(shifted[i] == x[unsigned(i % BLOCK + distance) < BLOCK ? i + distance : i]);
}

void warp_functions() {
    unsigned* out = allocate<unsigned>(64 * 10);
    run("warp_functions", {1, 64}, out);
    for (unsigned t = 0; t < 64; t++) {
        const unsigned lane = t % 32, unwritten = ~0u, undefined = ~0u;
        const std::vector<unsigned> expected = {t / 8 * 8 + 3,
                                                t % 16 >= 3 ? t - 3 : t,
                                                t % 16 < 13 ? t + 3 : t,
                                                t ^ 5,
                                                lane < 16 ? 0x1111u : 0x11110000u,
                                                lane < 16 ? 1u : 2u,
                                                0xffu << lane / 8 * 8,
                                                10,
                                                lane < 20 ? 0xfffff : unwritten,
                                                lane < 19 ? lane + 1 : undefined};
        CHECK(download(out + t * 10, 10) == expected);
    }
}

void conversions() {
    const struct {
        float value;
        unsigned bf16, f16;
        float from_f16;
    } cases[] = {
        {1 + 0x1p-8f, 0x3f80, 0x3c04, 1 + 0x1p-8f}, // ties go to even
        {1 + 0x3p-8f, 0x3f82, 0x3c0c, 1 + 0x3p-8f},
        {1 + 0x1p-11f, 0x3f80, 0x3c00, 1},
        {-1 - 0x3p-11f, 0xbf80, 0xbc02, -1 - 0x1p-9f},
        {0x1p-24f, 0x3380, 0x0001, 0x1p-24f},
        {65520, 0x4780, 0x7c00, INFINITY},
        {0x1.fffffep127f, 0x7f80, 0x7c00, INFINITY},
        {-NAN, 0x7fff, 0x7fff, std::bit_cast<float>(0x7fffe000)},
    };
    for (const auto& [value, bf16, f16, from_f16] : cases) {
        unsigned* out = allocate<unsigned>(3);
        run("convert", {1, 1}, upload<float>({value}), out);
        CHECK(download(out, 3) == std::vector{0x3f800000 | bf16, f16, std::bit_cast<unsigned>(from_f16)});
    }
}

unsigned short* upload_bf16(const std::vector<float>& values) {
    std::vector<unsigned short> bits;
    for (float value : values) bits.push_back(std::bit_cast<unsigned>(value) >> 16);
    return upload(bits);
}

void mma_matmul(int pending, int rows = 13) {
    constexpr int K = 48, ROWS = 13;
    const auto a = small_numbers(ROWS * K, 2), b = small_numbers(K * 16, 3);
    std::vector<float> expected(16 * 16);
    for (int i = 0; i < ROWS * 16; i++)
        for (int k = 0; k < K; k++) expected[i] += a[i / 16 * K + k] * b[k * 16 + i % 16];
    float* c = allocate<float>(16 * 16);
    run("mma_matmul", {1, 32, 2048}, upload_bf16(a), upload_bf16(b), c, K, rows, pending);
    CHECK(download(c, 16 * 16) == expected);
}

void shared_memory_starts_as_nan() {
    float* out = upload(std::vector<float>(4));
    run("read_shared", {2, 1, 8}, out);
    for (float value : download(out, 4)) CHECK(std::isnan(value));
}

void write_global(int count, int at) { run("write_global", {1, 1}, allocate<float>(count), at); }

void write_after_free() {
    float* x = allocate<float>(64);
    OK(cuMemFree_v2(x));
    allocate<float>(64);
    run("write_global", {1, 1}, x, 0);
}

void accesses_at_the_edges() {
    for (int count : {5, 64}) write_global(count, count - 1);
    for (int count : {5, 8}) run("write_dynamic", {1, 1, 4u * count}, count - 1);
    run("write_static", {1, 1}, 2, 4);
    run("write_four_shared", {1, 1}, 1);
    run("copy_four", {1, 1}, allocate<float>(8), 4);
    run("load_from", {1, 32, 32}, nullptr, 16);
    run("diverge", {1, 40}, 0);
}

constexpr const char *FORWARD = "CUDA_HOST_ORDER=forward", *REVERSE = "CUDA_HOST_ORDER=reverse";
constexpr const char* OVERRUN = CUDA_HOST_SANITIZE ? "AddressSanitizer: use-after-poison" : "a write outside";
constexpr const char* STATIC_OVERRUN = CUDA_HOST_SANITIZE ? "out of bounds" : "a write outside";
constexpr const char* FAULT = "illegal or misaligned address";

} // namespace

const std::vector<Test> KERNEL_TESTS = {
    {"threads run in the order asked for", threads_run_in_order},
    {"a barrier orders shared memory", [] { shift(32, true), shift(-32, true), shift(1, true); }},
    {"warp functions", warp_functions},
    {"conversions", conversions},
    {"a matmul on tensor cores", [] { mma_matmul(1); }},
    {"shared memory starts as NaN in each block", shared_memory_starts_as_nan},
    {"accesses at the edges are allowed", accesses_at_the_edges},

    {"write past global memory, onto the guard", [] { write_global(64, 64); }, FAULT},
    {"write past global memory, within its alignment", [] { write_global(5, 5); }, OVERRUN},
    {"write before global memory", [] { write_global(5, -1); }, OVERRUN},
    {"write to freed memory", write_after_free, FAULT},
    {"read past global memory", [] { run("read_global", {1, 1}, allocate<float>(5), 5); }, OVERRUN, nullptr,
     true},
    {"write past dynamic shared memory, onto the guard", [] { run("write_dynamic", {1, 1, 32}, 8); }, FAULT},
    {"write past dynamic shared memory, within its alignment", [] { run("write_dynamic", {1, 1, 20}, 5); },
     OVERRUN},
    {"write before static shared memory", [] { run("write_static", {1, 1}, 0, -1); }, STATIC_OVERRUN},
    {"write past static shared memory", [] { run("write_static", {1, 1}, 2, 5); },
     CUDA_HOST_SANITIZE ? STATIC_OVERRUN : FAULT},
    {"write past a row of static shared memory", [] { run("write_static", {1, 1}, 0, 5); }, STATIC_OVERRUN,
     nullptr, true},
    {"float4 in a shared array without __align__", [] { run("write_four_shared", {1, 1}, 0); },
     "requires 16 byte alignment", nullptr, true},
    {"misaligned float4", [] { run("copy_four", {1, 1}, allocate<float>(8), 2); },
     "requires 16 byte alignment", nullptr, true},
    {"missing barrier, reading a later warp", [] { shift(32, false); }, "shifted[i]", FORWARD},
    {"missing barrier, reading an earlier warp", [] { shift(-32, false); }, "shifted[i]", REVERSE},
    {"missing barrier, reading a later lane", [] { shift(1, false); }, "shifted[i]", FORWARD},
    {"missing barrier, reading an earlier lane", [] { shift(-1, false); }, "shifted[i]", REVERSE},
    {"a barrier that some threads skip", [] { run("diverge", {1, 64}, 0); },
     "only 40 of 64 threads reach kernels.cu"},
    {"a barrier in each branch", [] { run("diverge", {1, 64}, 1); }, "divergent code: threads wait at"},
    {"a warp split between two kinds of wait", [] { run("diverge", {1, 64}, 2); }, "deadlock"},
    {"wrong cp.async wait count", [] { mma_matmul(2); }, "== expected"},
    {"cp.async past global memory", [] { mma_matmul(1, 14); }, "not in global memory"},
    {"misaligned ldmatrix", [] { run("load_from", {1, 32, 32}, nullptr, 8); }, "not 16-byte aligned"},
    {"ldmatrix from global memory", [] { run("load_from", {1, 32}, allocate<float>(8), 0); },
     "not in shared"},
    {"ldmatrix by half a warp", [] { run("load_from", {1, 16, 32}, nullptr, 0); }, "need a whole warp"},
    {"static and dynamic shared memory together exceed the limit",
     [] { run("read_shared", {1, 1, 48 << 10}, allocate<float>(2)); }, "too much shared memory"},
};

// What compiled kernels and the emulator's driver share. Like all of the shim, it needs no standard header.
#pragma once

struct uint3 {
    unsigned x, y, z;
};

namespace cuda_host {

constexpr int MAX_PARAMETERS = 64;

// Each kernel exports one, as cuda_host_kernel_NAME.
struct Kernel {
    void (*call)(const char* arguments);
    unsigned max_threads;
    unsigned parameters, bytes;
    unsigned offsets[MAX_PARAMETERS], sizes[MAX_PARAMETERS];
};

// Where the running CUDA thread is.
struct Place {
    uint3 thread, block, block_size, grid_size;
    int lane;
};
extern Place place;

enum class Collective { Sync, Shuffle, Ballot, Match, MmaBf16, MmaF16, LoadMatrices, LoadMatricesTransposed };

// __syncthreads. Returns how many threads voted.
int barrier(bool vote, const char* file, int line);
// Waits for the lanes of `mask`, and combines their values. A shuffle reads lane `source`.
unsigned long long exchange(Collective kind, unsigned mask, unsigned long long value, int source);
void mma(Collective kind, float* acc, const unsigned* a, unsigned b0, unsigned b1);
void load_matrices(Collective kind, unsigned* registers, const void* row);

// Called once for each __shared__ variable, and then whenever a thread passes its declaration.
void* new_shared(unsigned long bytes, unsigned long alignment);
bool declare_shared(const volatile void* start);
unsigned char* dynamic_shared();
void copy_async(void* shared, const void* global, bool present);
void commit_copies();
void wait_copies(int pending);

// Prints the message, with the running kernel and thread, and aborts.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...);

// Conversions round to nearest even, and turn every NaN into 0x7fff, as PTX's cvt does.
inline unsigned short to_bf16(float value) {
    const unsigned bits = __builtin_bit_cast(unsigned, value);
    if (value != value) return 0x7fff;
    const unsigned kept = bits >> 16, dropped = bits & 0xffff;
    return kept + (dropped > 0x8000 || (dropped == 0x8000 && kept % 2 == 1));
}
inline float from_bf16(unsigned short bits) { return __builtin_bit_cast(float, unsigned(bits) << 16); }
inline unsigned short to_f16(float value) {
    return value != value ? 0x7fff : __builtin_bit_cast(unsigned short, _Float16(value));
}
inline float from_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

} // namespace cuda_host

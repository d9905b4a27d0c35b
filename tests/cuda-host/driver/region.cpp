#include "region.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

namespace cuda_host {
namespace {

constexpr size_t PAGE = 4096, GUARD = 64 << 10;
constexpr int RESERVED = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// A NaN too, so that a stray read shows, but one that no arithmetic on NAN_BYTE gives.
char canary(const char* address) { return uintptr_t(address) % 2 ? char(0x7f) : char(0xdb); }

void lay_canaries(char* from, char* to) {
    for (; from < to; from++) *from = canary(from);
}

bool has_canaries(const char* from, const char* to) {
    char changed = 0;
    for (; from < to; from++) changed |= *from ^ canary(from);
    return !changed;
}

void set_poison([[maybe_unused]] char* from, [[maybe_unused]] char* to, [[maybe_unused]] bool poisoned) {
#if CUDA_HOST_SANITIZE
    (poisoned ? __asan_poison_memory_region : __asan_unpoison_memory_region)(from, to - from);
#endif
}

} // namespace

bool Region::map(size_t capacity) {
    const size_t size = round_up(capacity, PAGE);
    void* mapping = mmap(nullptr, size + 2 * GUARD, PROT_NONE, RESERVED, -1, 0);
    if (mapping == MAP_FAILED) return false;
    low = static_cast<char*>(mapping) + GUARD;
    high = low + size;
    return mprotect(low, size, PROT_READ | PROT_WRITE) == 0;
}

void Region::place(size_t size, size_t alignment, size_t gap) {
    bytes = size;
    start = high - round_up(size, alignment) - gap;
    canaries = std::max(low, start - 512);
    lay_canaries(canaries, start);
    lay_canaries(start + bytes, high);
    set_poison(low, start, true);
    set_poison(start, high, false);
    set_poison(start + bytes, high, true);
}

void Region::fill_with_nan() const { memset(start, NAN_BYTE, bytes); }

void Region::retire() { mmap(low, high - low, PROT_NONE, RESERVED | MAP_FIXED, -1, 0); }

bool Region::holds(const void* address, size_t size) const {
    const size_t offset = uintptr_t(address) - uintptr_t(start);
    return offset <= bytes && size <= bytes - offset;
}

bool Region::margins_are_intact() const {
    return has_canaries(canaries, start) && has_canaries(start + bytes, high);
}

} // namespace cuda_host

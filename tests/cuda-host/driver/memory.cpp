// Device and pinned memory, copies and fills.
#include <algorithm>
#include <cstring>
#include <map>

#include "driver.h"
#include "region.h"

namespace cuda_host {
namespace {

// The driver stages a pageable upload of up to this size without waiting for the stream.
constexpr size_t STAGED_BYTES = 64 << 10;

struct Allocation : Region {
    Context* context;
};
using Allocations = std::map<const void*, Allocation>;
Allocations &device = *new Allocations, &pinned = *new Allocations;

const Allocation* find(const Allocations& allocations, const void* address, size_t bytes) {
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) return nullptr;
    const Allocation& allocation = (--after)->second;
    return allocation.holds(address, bytes) ? &allocation : nullptr;
}

CUresult allocate(Allocations& allocations, void** start, size_t bytes) {
    TRY(check_not_capturing("allocating"));
    REQUIRE(bytes > 0, CUDA_ERROR_INVALID_VALUE, "an allocation of 0 bytes");
    Allocation allocation{{}, current_context};
    if (!allocation.map(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    allocation.place(bytes, 256);
    if (settings().broken_kernel != "*") allocation.fill_with_nan();
    allocations.emplace(*start = allocation.start, allocation);
    counter("allocations")++;
    return CUDA_SUCCESS;
}

CUresult release(Allocations& allocations, void* start) {
    if (!start) return CUDA_SUCCESS;
    TRY(check_not_capturing("freeing"));
    const auto found = allocations.find(start);
    REQUIRE(found != allocations.end(), CUDA_ERROR_INVALID_VALUE, "%p is not the start of an allocation",
            start);
    counter("waits")++;
    finish_all_work();
    check_margins(start);
    if (&allocations == &device) found->second.context->allocated -= found->second.bytes;
    found->second.retire();
    allocations.erase(found);
    return CUDA_SUCCESS;
}

CUresult check_device_range(const void* start, size_t bytes) {
    REQUIRE(is_device_memory(start, bytes), CUDA_ERROR_INVALID_VALUE,
            "%zu bytes at %p are not within a device allocation", bytes, start);
    return CUDA_SUCCESS;
}

CUresult check_host_range(const void* start, size_t bytes, Stream* stream) {
    REQUIRE(start && !is_device_memory(start, 1), CUDA_ERROR_INVALID_VALUE, "%p is not host memory", start);
    if (find(pinned, start, 1))
        REQUIRE(find(pinned, start, bytes), CUDA_ERROR_INVALID_VALUE, "a copy overruns its pinned memory");
    else
        REQUIRE(!is_capturing(stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "capturing a pageable copy");
    return CUDA_SUCCESS;
}

// A graph's copies and fills are bound to their allocations, whose addresses are never used again here.
void expect_not_freed(const void* address) {
    if (!is_device_memory(address, 1)) fail("a graph copies or fills memory that was freed");
}

template <class T> CUresult fill(T* start, T value, size_t count, Stream* stream) {
    ENTER();
    if (count == 0) return CUDA_SUCCESS;
    REQUIRE(size_t(start) % sizeof(T) == 0, CUDA_ERROR_INVALID_VALUE, "a misaligned fill");
    TRY(check_device_range(start, count * sizeof(T)));
    counter("fills")++;
    return submit(stream, [=] {
        expect_not_freed(start);
        if (starts("fill")) std::fill_n(start, count, value);
    });
}

} // namespace

bool is_device_memory(const void* start, size_t bytes) { return find(device, start, bytes); }

void check_margins(const void* address) {
    for (const Allocations* allocations : {&device, &pinned}) {
        const Allocation* allocation = find(*allocations, address, 0);
        if (allocation && !allocation->margins_are_intact())
            fail("a write outside an allocation of %zu bytes", allocation->bytes);
    }
}

extern "C" {

CUresult cuMemAlloc_v2(void** start, size_t bytes) {
    ENTER();
    if (bytes > settings().memory - current_context->allocated) return CUDA_ERROR_OUT_OF_MEMORY;
    TRY(allocate(device, start, bytes));
    current_context->allocated += bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(void* start) {
    ENTER();
    return release(device, start);
}

CUresult cuMemAllocHost_v2(void** start, size_t bytes) {
    ENTER();
    return allocate(pinned, start, bytes);
}

CUresult cuMemHostAlloc(void** start, size_t bytes, unsigned) { return cuMemAllocHost_v2(start, bytes); }

CUresult cuMemFreeHost(void* start) {
    ENTER();
    return release(pinned, start);
}

CUresult cuMemGetInfo_v2(size_t* free, size_t* total) {
    ENTER();
    *total = settings().memory;
    *free = *total - current_context->allocated;
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    ENTER();
    if (bytes == 0) return CUDA_SUCCESS;
    TRY(check_device_range(to, bytes));
    TRY(check_host_range(from, bytes, stream));
    if (find(pinned, from, bytes)) return submit(stream, [=] { memcpy(to, from, bytes); });
    if (bytes <= STAGED_BYTES) {
        const std::string staged(static_cast<const char*>(from), bytes);
        return submit(stream, [=] { memcpy(to, staged.data(), bytes); });
    }
    TRY(wait_for(stream));
    memcpy(to, from, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    ENTER();
    if (bytes == 0) return CUDA_SUCCESS;
    TRY(check_device_range(from, bytes));
    TRY(check_host_range(to, bytes, stream));
    if (find(pinned, to, bytes)) return submit(stream, [=] { memcpy(to, from, bytes); });
    TRY(wait_for(stream));
    memcpy(to, from, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
    ENTER();
    if (bytes == 0) return CUDA_SUCCESS;
    TRY(check_device_range(to, bytes));
    TRY(check_device_range(from, bytes));
    REQUIRE(to + bytes <= from || from + bytes <= to, CUDA_ERROR_INVALID_VALUE, "a copy overlaps its source");
    counter("copies")++;
    return submit(stream, [=] {
        expect_not_freed(to), expect_not_freed(from);
        if (starts("copy")) memcpy(to, from, bytes);
    });
}

CUresult cuMemsetD8Async(unsigned char* start, unsigned char value, size_t count, Stream* stream) {
    return fill(start, value, count, stream);
}

CUresult cuMemsetD32Async(unsigned* start, unsigned value, size_t count, Stream* stream) {
    return fill(start, value, count, stream);
}

} // extern "C"
} // namespace cuda_host

// Shared memory, and cp.async's copies into it.
#include <cstdint>
#include <cstring>
#include <map>

#include "block.h"
#include "region.h"

namespace cuda_host {
namespace {

Region dynamic;
auto& variables = *new std::map<const volatile void*, Region>;
auto& declared = *new std::vector<const Region*>; // by this block
size_t static_bytes, limit;

} // namespace

void prepare_shared(const Launch& launch) {
    if (!dynamic.start && !dynamic.map(settings().shared_limit)) fail("there is no room for shared memory");
    dynamic.place(launch.shared_bytes, 16);
    limit = launch.shared_limit;
}

void begin_block_shared() {
    dynamic.fill_with_nan();
    declared.clear();
    static_bytes = 0;
}

void end_block_shared() {
    if (!dynamic.margins_are_intact())
        fail("a write outside %zu bytes of dynamic shared memory", dynamic.bytes);
    for (const Region* variable : declared)
        if (!variable->margins_are_intact())
            fail("a write outside a __shared__ variable of %zu bytes", variable->bytes);
}

unsigned char* dynamic_shared() { return reinterpret_cast<unsigned char*>(dynamic.start); }

// A variable is aligned as it asks and no better, so that a missing __align__ shows.
void* new_shared(size_t bytes, size_t alignment) {
    if (!running) fail("the emulator takes __shared__ variables only within functions");
    Region variable;
    if (!variable.map(bytes + 2 * alignment)) fail("there is no room for shared memory");
    variable.place(bytes, alignment);
    if (uintptr_t(variable.start) % (2 * alignment) == 0) variable.place(bytes, alignment, alignment);
    variables[variable.start] = variable;
    return variable.start;
}

bool declare_shared(const volatile void* start) {
    for (const Region* variable : declared)
        if (variable->start == start) return true;
    const Region& variable = variables.at(start);
    declared.push_back(&variable);
    static_bytes += variable.bytes;
    if (static_bytes > DEFAULT_SHARED_LIMIT || static_bytes + dynamic.bytes > limit)
        fail("too much shared memory: %zu static and %zu dynamic bytes", static_bytes, dynamic.bytes);
    variable.fill_with_nan();
    return true;
}

void check_shared_row(const void* address, const char* instruction) {
    if (uintptr_t(address) % 16) fail("%s: a shared address is not 16-byte aligned", instruction);
    if (dynamic.holds(address, 16)) return;
    for (const Region* variable : declared)
        if (variable->holds(address, 16)) return;
    fail("%s: %p is not in shared memory", instruction, address);
}

// The target may change at any time from now until the wait, so it is NaN for all of that time.
void copy_async(void* shared, const void* global, bool present) {
    check_shared_row(shared, "cp.async");
    if (uintptr_t(global) % 16) fail("cp.async: a global address is not 16-byte aligned");
    if (present && !is_device_memory(global, 16)) fail("cp.async: %p is not in global memory", global);
    memset(shared, NAN_BYTE, 16);
    running->copies.push_back({shared, present ? global : nullptr, running->committed_groups});
}

void commit_copies() { running->committed_groups++; }

void wait_copies(int pending) {
    std::erase_if(running->copies, [&](const PendingCopy& copy) {
        if (copy.group >= running->committed_groups - pending) return false;
        copy.from ? memcpy(copy.to, copy.from, 16) : memset(copy.to, 0, 16);
        return true;
    });
}

} // namespace cuda_host

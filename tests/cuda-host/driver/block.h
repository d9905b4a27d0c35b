// The running block: what the scheduler, the warp functions and shared memory share.
#pragma once
#include <vector>

#include "driver.h"
#include "fiber.h"

namespace cuda_host {

// One lane's part in a warp function.
struct Request {
    Collective kind;
    unsigned mask;
    unsigned long long value = 0, result = 0;
    int source = 0;
    const void* input = nullptr;
    void* output = nullptr;
    unsigned b[2] = {};
};

struct PendingCopy {
    void* to;
    const void* from; // null for zeros
    int group;
};

struct Thread {
    uint3 index;
    Fiber* fiber; // null until it starts
    Request request;
    const char* file; // of the barrier that it waits at
    int line;
    std::vector<PendingCopy> copies;
    int committed_groups;
};
extern Thread* running;

// scheduler.cpp: suspends the running thread until its request is answered.
void join_warp();

// warp.cpp: answers the requests of `lanes`, which all wait in the same function.
void answer(Thread* warp, unsigned lanes);

// shared.cpp
void prepare_shared(const Launch& launch);
void begin_block_shared();
void end_block_shared();
void check_shared_row(const void* address, const char* instruction);

} // namespace cuda_host

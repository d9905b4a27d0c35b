// Stacks that take turns on one host thread.
#pragma once
#include <cstddef>

namespace cuda_host {

// A default one stands for the host thread's own stack.
struct Fiber {
    void* stack_pointer = nullptr;
    const void* bottom = nullptr;
    size_t size = 0;
    void (*body)() = nullptr;
};

// `body` must never return.
Fiber* new_fiber(void (*body)());
void switch_fiber(Fiber* from, Fiber* to);

} // namespace cuda_host

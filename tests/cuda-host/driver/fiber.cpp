#include "fiber.h"

#include <sanitizer/common_interface_defs.h>

#include "../shim/abi.h"
#include "region.h"

#ifndef __x86_64__
#error "the emulator's context switch is written for x86-64"
#endif

// Saves the registers that a call must keep, and continues on the other stack. swapcontext would also make a
// system call each time.
extern "C" __attribute__((visibility("hidden"))) void swap_stacks(void** save, void* resume);
asm(R"(
    .pushsection .text
swap_stacks:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

namespace cuda_host {
namespace {

constexpr size_t STACK_BYTES = 256 << 10;
constexpr int SAVED_REGISTERS = 6;
Fiber *left, *entered;

void arrive() {
#if CUDA_HOST_SANITIZE
    __sanitizer_finish_switch_fiber(nullptr, &left->bottom, &left->size);
#endif
}

void begin() {
    arrive();
    entered->body();
}

} // namespace

Fiber* new_fiber(void (*body)()) {
    static size_t count;
    Region stack;
    if (!stack.map(STACK_BYTES)) fail("there is no memory for a thread's stack");
    stack.place(STACK_BYTES, 16);
    // Staggered, so that the tops of the stacks don't compete for the same cache sets.
    void** top = reinterpret_cast<void**>(stack.start + STACK_BYTES - count++ % 64 * 320);
    *--top = nullptr; // begin's return address, which ends a backtrace
    *--top = reinterpret_cast<void*>(begin);
    return new Fiber{top - SAVED_REGISTERS, stack.start, STACK_BYTES, body};
}

void switch_fiber(Fiber* from, Fiber* to) {
    left = from;
    entered = to;
#if CUDA_HOST_SANITIZE
    void* fake_stack; // unused while detect_stack_use_after_return is off
    __sanitizer_start_switch_fiber(&fake_stack, to->bottom, to->size);
#endif
    swap_stacks(&from->stack_pointer, to->stack_pointer);
    arrive();
}

} // namespace cuda_host

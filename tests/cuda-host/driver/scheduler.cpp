// Runs a grid: block after block, and within one, each warp as far ahead of the others as its barriers let
// it. Lanes run ahead in the same way, between warp functions. So code that lacks a barrier reads too early,
// in forward or in reverse order.
#include <bit>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "block.h"

namespace cuda_host {

Place place;
Thread* running;

namespace {

// Masks of lanes. A live lane is ready, in a warp function, or else at a barrier.
struct Warp {
    unsigned live, ready, requesting;
};

Thread* const threads = new Thread[1024];
Warp warps[32];
int thread_count, warp_count;
int warps_passed; // how many, in running order, can't go on before the next barrier
int votes, barrier_result;
bool reverse;

thread_local const Launch* launched;
const Launch* active; // the running launch again, for fibers, which outlive the host threads that they run on
Fiber host;
std::vector<Fiber*>& idle_fibers = *new std::vector<Fiber*>;

Warp& warp_of(const Thread* thread) { return warps[(thread - threads) / 32]; }

// Completes each warp function that all of its live lanes have reached.
void answer_requests(Warp& warp, Thread* lanes) {
    for (unsigned rest = warp.requesting; rest;) {
        const Request& first = lanes[std::countr_zero(rest)].request;
        unsigned alike = 0;
        for (unsigned others = rest; others; others &= others - 1) {
            const int lane = std::countr_zero(others);
            if (lanes[lane].request.kind == first.kind && lanes[lane].request.mask == first.mask)
                alike |= 1u << lane;
        }
        rest &= ~alike;
        if (alike != (first.mask & warp.live)) continue;
        answer(lanes, alike);
        warp.requesting &= ~alike;
        warp.ready |= alike;
    }
}

// With no thread ready, all must have ended, or wait at one barrier. False if they have ended.
bool pass_barrier() {
    int live = 0;
    for (int w = 0; w < warp_count; w++) {
        live += std::popcount(warps[w].live);
        if (warps[w].requesting)
            fail("deadlock: lanes %08x of warp %d wait in a warp function that the rest of their mask misses",
                 warps[w].requesting, w);
    }
    if (live == 0) return false;
    const Thread* first = nullptr;
    for (const Thread* thread = threads; thread < threads + thread_count; thread++) {
        if (!(warp_of(thread).live >> (thread - threads) % 32 & 1)) continue;
        if (!first) first = thread;
        if (thread->line != first->line || (thread->file != first->file && strcmp(thread->file, first->file)))
            fail("barrier in divergent code: threads wait at %s:%d and at %s:%d", first->file, first->line,
                 thread->file, thread->line);
    }
    if (live < thread_count)
        fail("barrier in divergent code: only %d of %d threads reach %s:%d", live, thread_count, first->file,
             first->line);
    for (int w = 0; w < warp_count; w++) warps[w].ready = warps[w].live;
    barrier_result = votes;
    votes = warps_passed = 0;
    return true;
}

// Sets `running` to the thread that goes next, or to null at the end of the block.
void pick_thread() {
    running = nullptr;
    while (warps_passed < warp_count || pass_barrier()) {
        const int w = reverse ? warp_count - 1 - warps_passed : warps_passed;
        Warp& warp = warps[w];
        if (!warp.ready) answer_requests(warp, threads + 32 * w);
        if (!warp.ready) {
            warps_passed++;
            continue;
        }
        place.lane = reverse ? 31 - std::countl_zero(warp.ready) : std::countr_zero(warp.ready);
        warp.ready &= ~(1u << place.lane);
        running = threads + 32 * w + place.lane;
        place.thread = running->index;
        return;
    }
}

// A fiber's life. It goes straight on to a thread that has not started, so a kernel without barriers or warp
// functions never switches stacks.
void run_threads() {
    for (;;) {
        Fiber* self = running->fiber;
        active->kernel->call(active->arguments.data());
        warp_of(running).live &= ~(1u << place.lane);
        pick_thread();
        if (running && !running->fiber) {
            running->fiber = self;
            continue;
        }
        idle_fibers.push_back(self);
        switch_fiber(self, running ? running->fiber : &host);
    }
}

void switch_to_next(Fiber* self) {
    pick_thread();
    if (!running->fiber) {
        if (idle_fibers.empty()) idle_fibers.push_back(new_fiber(run_threads));
        running->fiber = idle_fibers.back();
        idle_fibers.pop_back();
    }
    if (running->fiber != self) switch_fiber(self, running->fiber);
}

void run_block() {
    for (Thread* thread = threads; thread < threads + thread_count; thread++) {
        thread->fiber = nullptr;
        thread->copies.clear();
        thread->committed_groups = 0;
    }
    for (int w = 0; w < warp_count; w++) {
        const unsigned lanes = ~0u >> std::max(0, 32 * (w + 1) - thread_count);
        warps[w] = {lanes, lanes, 0};
    }
    votes = warps_passed = 0;
    begin_block_shared();
    switch_to_next(&host);
    end_block_shared();
}

uint3 unflatten(size_t index, uint3 size) {
    return {unsigned(index % size.x), unsigned(index / size.x % size.y), unsigned(index / size.x / size.y)};
}

void report(const char* problem) {
    if (!launched) return explain("%s", problem);
    const uint3 &block = place.block, &thread = place.thread;
    char who[64] = "";
    if (running) snprintf(who, sizeof who, ", thread (%u, %u, %u)", thread.x, thread.y, thread.z);
    explain("%s, block (%u, %u, %u)%s: %s", launched->name.c_str(), block.x, block.y, block.z, who, problem);
}

struct sigaction earlier_handler;

// Names the kernel, then lets the fault happen again under the earlier handler.
void on_fault(int, siginfo_t* fault, void*) {
    if (launched) {
        char problem[96];
        snprintf(problem, sizeof problem, "illegal or misaligned address %p", fault->si_addr);
        report(problem);
    }
    sigaction(SIGSEGV, &earlier_handler, nullptr);
}

} // namespace

void run(const Launch& launch) {
    active = launched = &launch;
    reverse = settings().reverse;
    place.block_size = launch.block;
    place.grid_size = launch.grid;
    thread_count = launch.block.x * launch.block.y * launch.block.z;
    warp_count = (thread_count + 31) / 32;
    for (int i = 0; i < thread_count; i++) threads[i].index = unflatten(i, launch.block);
    prepare_shared(launch);
    const size_t blocks = size_t(launch.grid.x) * launch.grid.y * launch.grid.z;
    for (size_t i = 0; i < blocks; i++) {
        place.block = unflatten(reverse ? blocks - 1 - i : i, launch.grid);
        run_block();
    }
    // Any word of the arguments may be a pointer. Other allocations are checked when they are freed.
    for (size_t offset = 0; offset + sizeof(void*) <= launch.arguments.size(); offset += sizeof(void*)) {
        void* word;
        memcpy(&word, &launch.arguments[offset], sizeof word);
        check_margins(word);
    }
    active = launched = nullptr;
}

int barrier(bool vote, const char* file, int line) {
    running->file = file;
    running->line = line;
    votes += vote;
    switch_to_next(running->fiber);
    return barrier_result;
}

void join_warp() {
    const unsigned lane = 1u << place.lane, mask = running->request.mask;
    if (!(mask & lane)) fail("a warp function's mask %08x lacks the calling lane", mask);
    warp_of(running).requesting |= lane;
    switch_to_next(running->fiber);
}

void report_faults() {
    struct sigaction action = {};
    action.sa_sigaction = on_fault;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGSEGV, &action, &earlier_handler);
}

void fail(const char* format, ...) {
    char problem[384];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem, sizeof problem, format, arguments);
    va_end(arguments);
    report(problem);
    abort();
}

} // namespace cuda_host

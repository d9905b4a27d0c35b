// What the parts of the driver, cuBLAS and NCCL share. One lock covers every call and all device work.
#pragma once
#include <functional>
#include <mutex>
#include <set>
#include <string>

#include "../api.h"
#include "../shim/abi.h"

namespace cuda_host {

struct Settings {
    bool reverse;
    int arch, driver, gpus;
    size_t memory, shared_limit;
    std::string broken_kernel, log;
};
const Settings& settings();

// A block may use this much shared memory without opting in.
constexpr size_t DEFAULT_SHARED_LIMIT = 48 << 10;

struct Context {
    int gpu, references;
    size_t allocated;
};
extern thread_local Context* current_context;
CUresult check_context();

extern std::mutex big_lock;
// The calling thread's counter of that name.
unsigned long long& counter(const std::string& what);
// Logs that the kernel, GEMM, copy or fill of this name has its turn, and says whether it is to have an effect.
bool starts(const std::string& name);
// Says on stderr why a call was refused, which a result code can't.
__attribute__((format(printf, 1, 2))) void explain(const char* format, ...);

#define REQUIRE(condition, result, ...) \
    do { \
        if (!(condition)) return cuda_host::explain(__VA_ARGS__), result; \
    } while (false)
#define TRY(call) \
    do { \
        if (const auto result = (call)) return result; \
    } while (false)
// Starts each entry point that needs a context.
#define ENTER() \
    const std::lock_guard lock(cuda_host::big_lock); \
    TRY(cuda_host::check_context())

// The live objects of a type, so that a stale handle is an error. Like all the driver's containers, it is
// never destroyed: other threads may still call in while the process exits.
template <class T> std::set<T*>& live() {
    static auto& objects = *new std::set<T*>;
    return objects;
}
template <class T> T* create(T object) { return *live<T>().insert(new T(std::move(object))).first; }
template <class T> void destroy(T* object) {
    live<T>().erase(object);
    delete object;
}
template <class T> CUresult check_handle(T* object, const char* kind) {
    REQUIRE(live<T>().contains(object), CUDA_ERROR_INVALID_HANDLE, "%p is no live %s", (void*)object, kind);
    REQUIRE(object->context == current_context, CUDA_ERROR_INVALID_HANDLE, "the %s is of another GPU", kind);
    return CUDA_SUCCESS;
}

// memory.cpp
bool is_device_memory(const void* start, size_t bytes);
// Aborts if the bytes around the allocation that holds `address`, if any does, were written.
void check_margins(const void* address);

// stream.cpp
using Work = std::function<void()>;
// Queues the work, or records it if the stream is capturing.
CUresult submit(Stream* stream, Work work);
CUresult wait_for(Stream* stream);
bool is_capturing(Stream* stream);
// What waiting for the whole context does to the captures of any thread. Gives an error if there were some.
CUresult spoil_all_captures();
// Fails, and spoils the capture, if one forbids this thread to allocate or wait.
CUresult check_not_capturing(const char* action);
// What freeing does first: runs the queued work of every stream.
void finish_all_work();

// scheduler.cpp
struct Launch {
    std::string name, arguments;
    const Kernel* kernel;
    uint3 grid, block;
    size_t shared_bytes, shared_limit;
};
void run(const Launch& launch);
void report_faults();

} // namespace cuda_host

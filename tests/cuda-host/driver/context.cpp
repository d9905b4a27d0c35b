// Settings, GPUs, contexts, counters and error texts.
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>

#include "driver.h"

namespace cuda_host {

std::mutex big_lock;
thread_local Context* current_context;

namespace {

constexpr int MAX_GPUS = 16;
Context contexts[MAX_GPUS];
bool initialized;

std::string text_setting(const char* name, const char* otherwise) {
    const char* text = getenv(name);
    return text && *text ? text : otherwise;
}

size_t number_setting(const char* name, const char* otherwise) {
    const std::string text = text_setting(name, otherwise);
    if (text.find_first_not_of("0123456789") != text.npos) fail("%s must be a whole number", name);
    return strtoull(text.c_str(), nullptr, 10);
}

Settings read_settings() {
    const std::string order = text_setting("CUDA_HOST_ORDER", "forward");
    if (order != "forward" && order != "reverse") fail("CUDA_HOST_ORDER must be forward or reverse");
    const size_t arch = number_setting("CUDA_HOST_ARCH", "90"),
                 gpus = number_setting("CUDA_HOST_GPUS", "1");
    const size_t shared_kb = arch == 75 ? 64 : arch == 80 ? 163 : arch == 86 ? 99 : arch == 90 ? 227 : 0;
    if (!shared_kb) fail("CUDA_HOST_ARCH must be 75, 80, 86 or 90");
    if (gpus > MAX_GPUS) fail("CUDA_HOST_GPUS must be at most %d", MAX_GPUS);
    return {.reverse = order == "reverse",
            .arch = int(arch),
            .driver = int(number_setting("CUDA_HOST_DRIVER", "13000")),
            .gpus = int(gpus),
            .memory = number_setting("CUDA_HOST_MEMORY", "4294967296"),
            .shared_limit = shared_kb << 10,
            .broken_kernel = text_setting("CUDA_HOST_BREAK", ""),
            .log = text_setting("CUDA_HOST_LOG", "")};
}

CUresult check_initialized() {
    REQUIRE(initialized, CUDA_ERROR_NOT_INITIALIZED, "cuInit has not succeeded");
    return CUDA_SUCCESS;
}

#define ENTER_GPU(gpu) \
    const std::lock_guard lock(big_lock); \
    TRY(check_initialized()); \
    if (gpu < 0 || gpu >= settings().gpus) return CUDA_ERROR_INVALID_DEVICE

} // namespace

const Settings& settings() {
    static const Settings& settings = *new Settings(read_settings());
    return settings;
}

CUresult check_context() {
    TRY(check_initialized());
    REQUIRE(current_context, CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context");
    REQUIRE(current_context->references > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED, "the context was released");
    return CUDA_SUCCESS;
}

unsigned long long& counter(const std::string& what) {
    thread_local auto& counts = *new std::map<std::string, unsigned long long>;
    return counts[what];
}

bool starts(const std::string& name) {
    static FILE* const log = settings().log.empty() ? nullptr : fopen(settings().log.c_str(), "a");
    if (log) fprintf(log, "%s\n", name.c_str());
    return settings().broken_kernel != name && settings().broken_kernel != "*";
}

void explain(const char* format, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "cuda-host: %s\n", text);
}

extern "C" {

unsigned long long cuda_host_count(const char* what) { return counter(what); }

CUresult cuInit(unsigned flags) {
    const std::lock_guard lock(big_lock);
    REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE, "cuInit takes no flags");
    if (settings().gpus == 0) return CUDA_ERROR_NO_DEVICE;
    if (!initialized) report_faults();
    initialized = true;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
    *version = settings().driver;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
    ENTER_GPU(0);
    *count = settings().gpus;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(int* device, int gpu) {
    ENTER_GPU(gpu);
    *device = gpu;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int length, int gpu) {
    ENTER_GPU(gpu);
    REQUIRE(length > 0, CUDA_ERROR_INVALID_VALUE, "there is no room for the GPU's name");
    snprintf(name, length, "mila CUDA emulator");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(char* uuid, int gpu) {
    ENTER_GPU(gpu);
    memcpy(uuid, "mila-emulator-", 14);
    uuid[14] = char(settings().arch);
    uuid[15] = char(gpu);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(char* uuid, int gpu) { return cuDeviceGetUuid_v2(uuid, gpu); }

CUresult cuDeviceTotalMem_v2(size_t* bytes, int gpu) {
    ENTER_GPU(gpu);
    *bytes = settings().memory;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, int attribute, int gpu) {
    ENTER_GPU(gpu);
    const int arch = settings().arch, shared = int(settings().shared_limit);
    const std::pair<int, int> attributes[] = {
        {1, 1024},                 // MAX_THREADS_PER_BLOCK
        {2, 1024},                 // MAX_BLOCK_DIM_X
        {3, 1024},                 // MAX_BLOCK_DIM_Y
        {4, 64},                   // MAX_BLOCK_DIM_Z
        {5, 0x7fffffff},           // MAX_GRID_DIM_X
        {6, 65535},                // MAX_GRID_DIM_Y
        {7, 65535},                // MAX_GRID_DIM_Z
        {8, DEFAULT_SHARED_LIMIT}, // MAX_SHARED_MEMORY_PER_BLOCK
        {10, 32},                  // WARP_SIZE
        {16, 4},                   // MULTIPROCESSOR_COUNT
        {38, 4 << 20},             // L2_CACHE_SIZE
        {39, arch == 75   ? 1024
             : arch == 86 ? 1536
                          : 2048},                 // MAX_THREADS_PER_MULTIPROCESSOR
        {75, arch / 10},                           // COMPUTE_CAPABILITY_MAJOR
        {76, arch % 10},                           // COMPUTE_CAPABILITY_MINOR
        {81, arch == 75 ? shared : shared + 1024}, // MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
        {97, shared},                              // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        {115, 0},                                  // MEMORY_POOLS_SUPPORTED
    };
    for (const auto& [known, answer] : attributes) {
        if (known != attribute) continue;
        *value = answer;
        return CUDA_SUCCESS;
    }
    explain("the emulator lacks device attribute %d", attribute);
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxRetain(Context** context, int gpu) {
    ENTER_GPU(gpu);
    *context = &contexts[gpu];
    contexts[gpu].gpu = gpu;
    contexts[gpu].references++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(int gpu) {
    ENTER_GPU(gpu);
    REQUIRE(contexts[gpu].references > 0, CUDA_ERROR_INVALID_CONTEXT, "the context is not retained");
    if (--contexts[gpu].references == 0) finish_all_work();
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(Context* context) {
    ENTER_GPU(0);
    const bool known = context >= contexts && context < contexts + settings().gpus;
    REQUIRE(!context || known, CUDA_ERROR_INVALID_CONTEXT, "%p is no context", (void*)context);
    current_context = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(Context** context) {
    ENTER_GPU(0);
    *context = current_context;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(int* gpu) {
    ENTER();
    *gpu = current_context->gpu;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult result, const char** name) {
#define NAME(code, value, text) result == code ? #code:
    *name = DRIVER_RESULTS(NAME) nullptr;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult result, const char** description) {
#define TEXT(code, value, text) result == code ? text:
    *description = DRIVER_RESULTS(TEXT) nullptr;
    return *description ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

} // extern "C"
} // namespace cuda_host

// Modules, functions, and the checks of a launch.
#include <cstring>
#include <dlfcn.h>
#include <map>
#include <memory>
#include <sys/mman.h>
#include <unistd.h>

#include "../cubin.h"
#include "driver.h"

namespace cuda_host {

struct Function {
    Context* context;
    std::string name;
    const Kernel* kernel;
    std::weak_ptr<bool> module_lives;
    size_t shared_opt_in = 0;
};

struct Module {
    Context* context;
    void* library;
    std::map<std::string, Function*> functions = {};
    std::shared_ptr<bool> lives = std::make_shared<bool>();
};

namespace {

// Each image is opened once and kept, with its file: dlopen knows a library by its path, which holds the
// descriptor's number.
void* open_library(std::string_view image, uint64_t checksum) {
    static auto& libraries = *new std::map<uint64_t, void*>;
    void*& library = libraries[checksum];
    if (library) return library;
    const int file = memfd_create("kernels", MFD_CLOEXEC);
    if (file < 0 || write(file, image.data(), image.size()) != ssize_t(image.size()))
        fail("can't store a module: %s", strerror(errno));
    library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) fail("can't open a module: %s", dlerror());
    return library;
}

CUresult check_sizes(const Launch& launch) {
    const auto& [grid, block] = std::pair(launch.grid, launch.block);
    const char* name = launch.name.c_str();
    const size_t threads = size_t(block.x) * block.y * block.z;
    REQUIRE(grid.x && grid.y && grid.z && grid.x <= 0x7fffffff && grid.y <= 65535 && grid.z <= 65535,
            CUDA_ERROR_INVALID_VALUE, "%s: a grid of %u x %u x %u", name, grid.x, grid.y, grid.z);
    REQUIRE(threads && threads <= 1024 && block.x <= 1024 && block.y <= 1024 && block.z <= 64,
            CUDA_ERROR_INVALID_VALUE, "%s: a block of %u x %u x %u", name, block.x, block.y, block.z);
    REQUIRE(threads <= launch.kernel->max_threads, CUDA_ERROR_INVALID_VALUE,
            "%s: %zu threads exceed its launch bound of %u", name, threads, launch.kernel->max_threads);
    return CUDA_SUCCESS;
}

CUresult copy_arguments(Launch& launch, void** pointers, void** extra) {
    const Kernel& kernel = *launch.kernel;
    const char* name = launch.name.c_str();
    REQUIRE(!pointers || !extra, CUDA_ERROR_INVALID_VALUE, "%s: both kernelParams and extra are given", name);
    if (pointers) {
        launch.arguments.resize(kernel.bytes);
        for (unsigned i = 0; i < kernel.parameters; i++)
            memcpy(&launch.arguments[kernel.offsets[i]], pointers[i], kernel.sizes[i]);
        return CUDA_SUCCESS;
    }
    const char* buffer = nullptr;
    size_t bytes = 0;
    for (; extra && size_t(extra[0]) != CU_LAUNCH_PARAM_END; extra += 2) {
        const size_t key = size_t(extra[0]);
        REQUIRE(key <= CU_LAUNCH_PARAM_BUFFER_SIZE, CUDA_ERROR_INVALID_VALUE, "%s: unknown extra key", name);
        if (key == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = static_cast<char*>(extra[1]);
        if (key == CU_LAUNCH_PARAM_BUFFER_SIZE) bytes = *static_cast<size_t*>(extra[1]);
    }
    if (!buffer) bytes = 0;
    REQUIRE(bytes == kernel.bytes, CUDA_ERROR_INVALID_VALUE,
            "%s takes %u bytes of arguments (no padding after the last) but got %zu", name, kernel.bytes,
            bytes);
    if (buffer) launch.arguments.assign(buffer, bytes);
    return CUDA_SUCCESS;
}

} // namespace

extern "C" {

CUresult cuModuleLoadData(Module** module, const char* cubin) {
    ENTER();
    CubinHeader header;
    REQUIRE(cubin && !strncmp(cubin, reinterpret_cast<const char*>(&CubinHeader::MAGIC), sizeof header.magic),
            CUDA_ERROR_INVALID_IMAGE, "the image is not from this build of the emulator");
    memcpy(&header, cubin, sizeof header);
    const std::string_view image(cubin + sizeof header, header.bytes);
    REQUIRE(checksum(image) == header.checksum, CUDA_ERROR_INVALID_IMAGE, "the image is damaged");
    const int arch = int(header.arch), gpu_arch = settings().arch;
    REQUIRE(arch / 10 == gpu_arch / 10 && arch <= gpu_arch, CUDA_ERROR_NO_BINARY_FOR_GPU,
            "an image for sm_%d can't run on sm_%d", arch, gpu_arch);
    *module = create(Module{current_context, open_library(image, header.checksum)});
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(Module* module) {
    ENTER();
    TRY(check_handle(module, "module"));
    finish_all_work();
    for (const auto& [name, function] : module->functions) destroy(function);
    destroy(module);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(Function** function, Module* module, const char* name) {
    ENTER();
    TRY(check_handle(module, "module"));
    const void* kernel = dlsym(module->library, (std::string("cuda_host_kernel_") + name).c_str());
    // Without extern "C", the kernel's own symbol is mangled, and the real driver would not find it either.
    if (!kernel || !dlsym(module->library, name)) return CUDA_ERROR_NOT_FOUND;
    Function*& known = module->functions[name];
    if (!known)
        known = create(Function{current_context, name, static_cast<const Kernel*>(kernel), module->lives});
    *function = known;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetParamInfo(Function* function, size_t index, size_t* offset, size_t* size) {
    ENTER();
    TRY(check_handle(function, "function"));
    if (index >= function->kernel->parameters) return CUDA_ERROR_INVALID_VALUE;
    if (offset) *offset = function->kernel->offsets[index];
    if (size) *size = function->kernel->sizes[index];
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(Function* function, int attribute, int value) {
    ENTER();
    TRY(check_handle(function, "function"));
    if (attribute == CU_FUNC_PREFERRED_SHARED_MEMORY_CARVEOUT && value >= -1 && value <= 100)
        return CUDA_SUCCESS;
    REQUIRE(attribute == CU_FUNC_MAX_DYNAMIC_SHARED_SIZE_BYTES, CUDA_ERROR_INVALID_VALUE,
            "can't set function attribute %d to %d", attribute, value);
    REQUIRE(size_t(value) <= settings().shared_limit, CUDA_ERROR_INVALID_VALUE,
            "%s asks for %d bytes of shared memory but the GPU has %zu", function->name.c_str(), value,
            settings().shared_limit);
    function->shared_opt_in = value;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        Stream* stream, void** pointers, void** extra) {
    ENTER();
    TRY(check_handle(function, "function"));
    const size_t opt_in = function->shared_opt_in, allowed = opt_in ? opt_in : DEFAULT_SHARED_LIMIT;
    REQUIRE(shared_bytes <= allowed, CUDA_ERROR_INVALID_VALUE,
            "%s is launched with %u bytes of shared memory but may use %zu", function->name.c_str(),
            shared_bytes, allowed);
    Launch launch{.name = function->name,
                  .arguments = {},
                  .kernel = function->kernel,
                  .grid = {grid_x, grid_y, grid_z},
                  .block = {block_x, block_y, block_z},
                  .shared_bytes = shared_bytes,
                  .shared_limit = opt_in ? settings().shared_limit : DEFAULT_SHARED_LIMIT};
    TRY(check_sizes(launch));
    TRY(copy_arguments(launch, pointers, extra));
    counter("launches")++;
    counter(launch.name)++;
    return submit(stream, [launch = std::move(launch), module = function->module_lives] {
        if (module.expired()) fail("a graph launches %s, whose module was unloaded", launch.name.c_str());
        if (starts(launch.name)) run(launch);
    });
}

} // extern "C"
} // namespace cuda_host

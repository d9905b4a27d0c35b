// The driver and NVRTC keep their contracts, and refuse what the real ones refuse.
#include <thread>

#include "harness.h"

namespace {

using Floats = std::vector<float>;

struct Affine {
    float scale;
    long long count;
    int shift;
};

// x = x * scale + 3, for three values.
CUresult affine(float* x, float scale, Sizes sizes = {1, 32}, Function* function = kernel("affine")) {
    return launch(function, sizes, 0, x, Affine{scale, 3, 1}, 2.0f);
}

float* pinned_float(float value) {
    void* start;
    stream();
    OK(cuMemAllocHost_v2(&start, sizeof value));
    return new (start) float(value);
}

void packed_arguments() {
    struct {
        int first;
        float* x;
        Affine f;
        float extra;
    } arguments = {1, upload(Floats{1, 2, 3}), {10, 3, 1}, 2};
    Function* function = kernel("affine");
    size_t offset, size;
    OK(cuFuncGetParamInfo(function, 2, &offset, &size));
    CHECK(offset == 16 && size == 24);
    CHECK(cuFuncGetParamInfo(function, 4, &offset, &size) == CUDA_ERROR_INVALID_VALUE);
    for (size_t bytes : {40, 44, 48}) {
        void* extra[] = {(void*)CU_LAUNCH_PARAM_BUFFER_POINTER, &arguments,
                         (void*)CU_LAUNCH_PARAM_BUFFER_SIZE, &bytes, nullptr};
        const CUresult result = cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, stream(), nullptr, extra);
        CHECK(result == (bytes == 44 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE));
    }
    CHECK(download(arguments.x, 3) == Floats{1, 23, 33});
}

void launch_limits() {
    float* x = allocate<float>(3);
    for (Sizes sizes : {Sizes{0, 32}, {1, 0}, {1, 97}, {1u << 31, 32}, {1, 32, (48 << 10) + 1}})
        CHECK(affine(x, 1, sizes) == CUDA_ERROR_INVALID_VALUE);
    Function* function = kernel("affine");
    CHECK(cuFuncSetAttribute(function, CU_FUNC_MAX_DYNAMIC_SHARED_SIZE_BYTES, (227 << 10) + 1) != 0);
    OK(cuFuncSetAttribute(function, CU_FUNC_MAX_DYNAMIC_SHARED_SIZE_BYTES, 227 << 10));
    OK(affine(x, 1, {1, 96, 227 << 10}, function));
    OK(cuCtxSynchronize());
}

void memory() {
    float *x = allocate<float>(150), host[151];
    CHECK(size_t(x) % 256 == 0 && std::isnan(download(x, 150)[149]));
    CHECK(cuMemcpyHtoDAsync_v2(x, host, sizeof host, stream()) == CUDA_ERROR_INVALID_VALUE);
    CHECK(cuMemcpyDtoHAsync_v2(host, x, sizeof host, stream()) == CUDA_ERROR_INVALID_VALUE);
    CHECK(cuMemcpyDtoDAsync_v2(x, x + 1, 8, stream()) == CUDA_ERROR_INVALID_VALUE);
    CHECK(cuMemsetD32Async(x + 1, 0, 150, stream()) == CUDA_ERROR_INVALID_VALUE);
    void* more;
    CHECK(cuMemAlloc_v2(&more, 401) == CUDA_ERROR_OUT_OF_MEMORY);
    OK(cuMemFree_v2(x));
    CHECK(cuMemFree_v2(x) == CUDA_ERROR_INVALID_VALUE);
    OK(cuMemAlloc_v2(&more, 1000));
    CHECK(cuda_host_count("allocations") == 2);
}

void pinned_copies_run_late() {
    float *staging = pinned_float(1), *back = pinned_float(0), *x = allocate<float>(1), milliseconds;
    Event* event;
    OK(cuEventCreate(&event, 0));
    OK(cuMemcpyHtoDAsync_v2(x, staging, 4, stream()));
    OK(cuMemcpyDtoHAsync_v2(back, x, 4, stream()));
    OK(cuEventRecord(event, stream()));
    *staging = 2;
    CHECK(*back == 0 && cuEventElapsedTime_v2(&milliseconds, event, event) == CUDA_ERROR_NOT_READY);
    OK(cuEventSynchronize(event));
    CHECK(*back == 2 && cuda_host_count("waits") == 1);
}

void streams_are_ordered_only_by_events() {
    float *x = upload(Floats{5}), seen;
    Stream* other;
    Event* event;
    OK(cuStreamCreate(&other, CU_STREAM_NON_BLOCKING));
    OK(cuMemcpyDtoHAsync_v2(&seen, x, 4, other));
    CHECK(std::isnan(seen));
    OK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    OK(cuEventRecord(event, stream()));
    OK(cuStreamWaitEvent(other, event, 0));
    OK(cuMemcpyDtoHAsync_v2(&seen, x, 4, other));
    CHECK(seen == 5);
}

void graphs_replay() {
    float *x = upload(Floats{1, 2, 3}), *staging = pinned_float(0);
    Graph* graph;
    GraphExec* executable;
    OK(cuStreamBeginCapture_v2(stream(), CU_CAPTURE_THREAD_LOCAL));
    OK(cuMemcpyHtoDAsync_v2(x, staging, 4, stream()));
    OK(cuMemsetD32Async(x + 1, 0, 1, stream()));
    OK(affine(x, 2));
    OK(cuStreamEndCapture(stream(), &graph));
    CHECK(download(x, 3) == Floats{1, 2, 3});
    OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    OK(cuGraphDestroy(graph));
    *staging = 10;
    for (int replay = 0; replay < 2; replay++) OK(cuGraphLaunch(executable, stream()));
    CHECK(download(x, 3) == Floats{23, 3, 21});
    CHECK(cuda_host_count("launches") == 1 && cuda_host_count("graph_launches") == 2);
}

void captures_forbid_waiting_and_allocating() {
    static void *x = allocate<float>(1), *other;
    CUresult (*const forbidden[])() = {
        [] { return cuStreamSynchronize(stream()); },
        [] { return cuCtxSynchronize(); },
        [] { return cuMemAlloc_v2(&other, 4); },
        [] { return cuMemFree_v2(x); },
    };
    for (const auto action : forbidden) {
        Graph* graph;
        OK(cuStreamBeginCapture_v2(stream(), CU_CAPTURE_THREAD_LOCAL));
        CHECK(action() == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        CHECK(cuStreamEndCapture(stream(), &graph) == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED && !graph);
    }
}

void only_a_global_capture_binds_other_threads() {
    for (int mode : {CU_CAPTURE_GLOBAL, CU_CAPTURE_THREAD_LOCAL}) {
        Graph* graph;
        OK(cuStreamBeginCapture_v2(stream(), mode));
        std::thread([&] {
            CHECK((cuStreamSynchronize(stream()) != 0) == (mode == CU_CAPTURE_GLOBAL));
        }).join();
        CHECK((cuStreamEndCapture(stream(), &graph) != 0) == (mode == CU_CAPTURE_GLOBAL));
    }
}

void threads_work_at_once() {
    const auto work = [](float seed) {
        void* unused;
        CHECK(cuMemAlloc_v2(&unused, 4) == CUDA_ERROR_INVALID_CONTEXT);
        for (int round = 0; round < 50; round++) {
            Floats values(96);
            values[32] = seed + round;
            float* x = upload(values);
            run("shift", {1, 96}, x, 32, 1);
            CHECK(download(x, 1)[0] == seed + round);
            OK(cuMemFree_v2(x));
        }
        CHECK(cuda_host_count("launches") == 50);
    };
    stream();
    std::jthread first(work, 100), second(work, 200), third(work, 300);
}

void gpus_keep_their_own_handles() {
    Stream* first = stream();
    Context* second;
    CHECK(cuDevicePrimaryCtxRetain(&second, 2) == CUDA_ERROR_INVALID_DEVICE);
    OK(cuDevicePrimaryCtxRetain(&second, 1));
    OK(cuCtxSetCurrent(second));
    CHECK(cuStreamSynchronize(first) == CUDA_ERROR_INVALID_HANDLE);
}

void modules() {
    Module* module;
    Function* function;
    stream();
    OK(cuModuleLoadData(&module, test_kernels.cubin.data()));
    for (const char* name : {"absent", "mangled"})
        CHECK(cuModuleGetFunction(&function, module, name) == CUDA_ERROR_NOT_FOUND);
    CHECK(cuModuleLoadData(&module, "junk") == CUDA_ERROR_INVALID_IMAGE);
    test_kernels.cubin.back() ^= 1;
    CHECK(cuModuleLoadData(&module, test_kernels.cubin.data()) == CUDA_ERROR_INVALID_IMAGE);
}

void another_architecture() {
    Module* module;
    stream();
    CHECK(cuModuleLoadData(&module, test_kernels.cubin.data()) == CUDA_ERROR_NO_BINARY_FOR_GPU);
    const Compiled compiled = compile("static_assert(__CUDA_ARCH__ == 750);", {"--gpu-architecture=sm_75"});
    OK(cuModuleLoadData(&module, compiled.cubin.data()));
    CHECK(cuda_host_count("compiles") == 2);
}

void compile_errors() {
    for (const char* source :
         {"\n#include <stdint.h>", "\n__global__ void f(float* x) { atomicAdd(x, 1.0f); }",
          "\n__global__ void f() { commit_copies(); }"}) {
        const Compiled compiled = compile(source, {"--gpu-architecture=sm_75"});
        CHECK(compiled.result == NVRTC_ERROR_COMPILATION &&
              compiled.log.find("kernels.cu:2") != std::string::npos);
    }
    CHECK(compile("", {"--no-such-option"}).result == NVRTC_ERROR_INVALID_OPTION);
}

void broken_kernel() {
    float* x = upload(Floats{1, 2, 3});
    OK(affine(x, 2));
    run("write_global", {1, 1}, x, 2);
    CHECK(download(x, 3) == Floats{1, 2, 1});
}

void old_driver() {
    int number;
    OK(cuDriverGetVersion(&number));
    CHECK(number == 11080 && cuDeviceGetCount(&number) == CUDA_ERROR_NOT_INITIALIZED);
}

} // namespace

const std::vector<Test> DRIVER_TESTS = {
    {"packed arguments must have the kernel's size", packed_arguments},
    {"grid, block and shared memory limits", launch_limits},
    {"memory is NaN, bounded and finite", memory, nullptr, "CUDA_HOST_MEMORY=1000"},
    {"pinned copies run late", pinned_copies_run_late},
    {"streams are ordered only by events", streams_are_ordered_only_by_events},
    {"graphs replay", graphs_replay},
    {"captures forbid waiting and allocating", captures_forbid_waiting_and_allocating},
    {"only a global capture binds other threads", only_a_global_capture_binds_other_threads},
    {"threads work at once, each with a context", threads_work_at_once},
    {"GPUs keep their own handles", gpus_keep_their_own_handles, nullptr, "CUDA_HOST_GPUS=2"},
    {"no GPU", [] { CHECK(cuInit(0) == CUDA_ERROR_NO_DEVICE); }, nullptr, "CUDA_HOST_GPUS=0"},
    {"an old driver", old_driver, nullptr, "CUDA_HOST_DRIVER=11080"},
    {"bad images and names", modules},
    {"another architecture", another_architecture, nullptr, "CUDA_HOST_ARCH=75"},
    {"compile errors", compile_errors},
    {"a broken kernel does nothing", broken_kernel, nullptr, "CUDA_HOST_BREAK=affine"},
};

// The emulator's own tests. Each runs in a process of its own, with its own settings, and may be meant to
// die.
#pragma once
#include <cmath>
#include <cstring>
#include <string>
#include <vector>

#include "../api.h"

using namespace cuda_host;

extern "C" {
unsigned long long cuda_host_count(const char*);
CUresult cuInit(unsigned);
CUresult cuDriverGetVersion(int*);
CUresult cuDeviceGetCount(int*);
CUresult cuDevicePrimaryCtxRetain(Context**, int);
CUresult cuCtxSetCurrent(Context*);
CUresult cuCtxSynchronize();
CUresult cuMemAlloc_v2(void**, size_t);
CUresult cuMemAllocHost_v2(void**, size_t);
CUresult cuMemFree_v2(void*);
CUresult cuMemcpyHtoDAsync_v2(void*, const void*, size_t, Stream*);
CUresult cuMemcpyDtoHAsync_v2(void*, const void*, size_t, Stream*);
CUresult cuMemcpyDtoDAsync_v2(void*, const void*, size_t, Stream*);
CUresult cuMemsetD32Async(void*, unsigned, size_t, Stream*);
CUresult cuStreamCreate(Stream**, unsigned);
CUresult cuStreamSynchronize(Stream*);
CUresult cuStreamWaitEvent(Stream*, Event*, unsigned);
CUresult cuEventCreate(Event**, unsigned);
CUresult cuEventRecord(Event*, Stream*);
CUresult cuEventSynchronize(Event*);
CUresult cuEventElapsedTime_v2(float*, Event*, Event*);
CUresult cuStreamBeginCapture_v2(Stream*, int);
CUresult cuStreamEndCapture(Stream*, Graph**);
CUresult cuGraphInstantiateWithFlags(GraphExec**, Graph*, unsigned long long);
CUresult cuGraphLaunch(GraphExec*, Stream*);
CUresult cuGraphDestroy(Graph*);
CUresult cuModuleLoadData(Module**, const void*);
CUresult cuModuleGetFunction(Function**, Module*, const char*);
CUresult cuFuncGetParamInfo(Function*, size_t, size_t*, size_t*);
CUresult cuFuncSetAttribute(Function*, int, int);
CUresult cuLaunchKernel(Function*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        Stream*, void**, void**);
cublasStatus cublasCreate_v2(Blas**);
cublasStatus cublasSetStream_v2(Blas*, Stream*);
cublasStatus cublasGemmEx(Blas*, int, int, int, int, int, const float*, const void*, int, int, const void*,
                          int, int, const float*, void*, int, int, int, int);
cublasStatus cublasGemmStridedBatchedEx(Blas*, int, int, int, int, int, const float*, const void*, int, int,
                                        long long, const void*, int, int, long long, const float*, void*, int,
                                        int, long long, int, int, int);
nvrtcResult nvrtcCreateProgram(Program**, const char*, const char*, int, const char* const*,
                               const char* const*);
nvrtcResult nvrtcCompileProgram(Program*, int, const char* const*);
nvrtcResult nvrtcGetProgramLogSize(Program*, size_t*);
nvrtcResult nvrtcGetProgramLog(Program*, char*);
nvrtcResult nvrtcGetCUBINSize(Program*, size_t*);
nvrtcResult nvrtcGetCUBIN(Program*, char*);
nvrtcResult nvrtcDestroyProgram(Program**);
}

struct Test {
    const char* name;
    void (*body)();
    const char* dies_with = nullptr; // what its output must hold; null if it must pass
    const char* setting = nullptr;   // NAME=value; without CUDA_HOST_ORDER, it runs in both orders
    bool needs_sanitizers = false;
};
extern const std::vector<Test> KERNEL_TESTS, DRIVER_TESTS, CUBLAS_TESTS;

void check(bool holds, const char* text, const char* file, int line);
#define CHECK(...) check(__VA_ARGS__, #__VA_ARGS__, __FILE__, __LINE__)
#define OK(...) CHECK((__VA_ARGS__) == 0)

struct Compiled {
    nvrtcResult result;
    std::string log, cubin;
};
Compiled compile(const std::string& source, const std::vector<const char*>& options);
extern Compiled test_kernels; // kernels.cu, for sm_90

// Gives this thread the first GPU's context, and a stream. A test's first use of the GPU calls it.
Stream* stream();
Function* kernel(const char* name);

template <class T> T* allocate(size_t count) {
    void* start;
    stream();
    OK(cuMemAlloc_v2(&start, count * sizeof(T)));
    return static_cast<T*>(start);
}

template <class T> T* upload(const std::vector<T>& values) {
    T* start = allocate<T>(values.size());
    OK(cuMemcpyHtoDAsync_v2(start, values.data(), values.size() * sizeof(T), stream()));
    return start;
}

template <class T> std::vector<T> download(const T* start, size_t count) {
    std::vector<T> values(count);
    OK(cuMemcpyDtoHAsync_v2(values.data(), start, count * sizeof(T), stream()));
    return values;
}

struct Sizes {
    unsigned grid, block, shared = 0;
};

template <class... Arguments> CUresult launch(Function* function, Sizes sizes, Arguments... arguments) {
    void* pointers[] = {&arguments...};
    return cuLaunchKernel(function, sizes.grid, 1, 1, sizes.block, 1, 1, sizes.shared, stream(), pointers,
                          nullptr);
}

template <class... Arguments> void run(const char* name, Sizes sizes, Arguments... arguments) {
    OK(launch(kernel(name), sizes, arguments...));
    OK(cuStreamSynchronize(stream()));
}

// Whole numbers from -4 to 4: small sums of their products are exact in every type.
std::vector<float> small_numbers(size_t count, unsigned seed);

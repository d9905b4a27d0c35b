#include "harness.h"

#include <cstdio>
#include <fstream>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

Compiled test_kernels;

void check(bool holds, const char* text, const char* file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, text);
    _exit(1);
}

static std::string read_file(const char* path) {
    std::ifstream file(path);
    CHECK(file.is_open());
    return {std::istreambuf_iterator<char>(file), {}};
}

Compiled compile(const std::string& source, const std::vector<const char*>& options) {
    const std::string ptx = read_file("../../kernels/cuda/ptx.cuh");
    const char *header = ptx.c_str(), *header_name = "ptx.cuh";
    Program* program;
    OK(nvrtcCreateProgram(&program, source.c_str(), "kernels.cu", 1, &header, &header_name));
    Compiled compiled{nvrtcCompileProgram(program, options.size(), options.data()), {}, {}};
    size_t bytes;
    OK(nvrtcGetProgramLogSize(program, &bytes));
    compiled.log.resize(bytes - 1);
    OK(nvrtcGetProgramLog(program, compiled.log.data()));
    OK(nvrtcGetCUBINSize(program, &bytes));
    compiled.cubin.resize(bytes);
    OK(nvrtcGetCUBIN(program, compiled.cubin.data()));
    OK(nvrtcDestroyProgram(&program));
    return compiled;
}

Stream* stream() {
    thread_local Stream* own;
    if (own) return own;
    Context* context;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    OK(cuStreamCreate(&own, CU_STREAM_NON_BLOCKING));
    return own;
}

Function* kernel(const char* name) {
    Module* module;
    Function* function;
    stream();
    OK(cuModuleLoadData(&module, test_kernels.cubin.data()));
    OK(cuModuleGetFunction(&function, module, name));
    return function;
}

std::vector<float> small_numbers(size_t count, unsigned seed) {
    std::vector<float> numbers(count);
    for (float& number : numbers) number = int(((seed = seed * 1664525 + 1013904223) >> 16) % 9) - 4;
    return numbers;
}

static bool behaves(const Test& test, const char* order) {
    int ends[2];
    OK(pipe(ends));
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        dup2(ends[1], STDERR_FILENO);
        putenv(const_cast<char*>(order));
        if (test.setting) putenv(const_cast<char*>(test.setting));
        test.body();
        _exit(0);
    }
    close(ends[1]);
    std::string output;
    char chunk[4096];
    for (ssize_t bytes; (bytes = read(ends[0], chunk, sizeof chunk)) > 0;) output.append(chunk, bytes);
    close(ends[0]);
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    if (test.dies_with ? status != 0 && output.find(test.dies_with) != output.npos : status == 0) return true;
    printf("FAILED: %s (%s)\n", test.name, test.setting ? test.setting : order);
    if (test.dies_with) printf("It should have died with \"%s\".\n", test.dies_with);
    printf("%s\n", output.c_str());
    return false;
}

int main() {
    const rlimit no_core_dumps = {0, 0};
    setrlimit(RLIMIT_CORE, &no_core_dumps);
    for (const char* name : {"ARCH", "MEMORY", "DRIVER", "GPUS", "BREAK"})
        unsetenv((std::string("CUDA_HOST_") + name).c_str());
    test_kernels =
        compile(read_file("test/kernels.cu"), {"--gpu-architecture=sm_90", "--std=c++17", "-DBLOCK=96"});
    fputs(test_kernels.log.c_str(), stderr);
    OK(test_kernels.result);
    int passed = 0, failed = 0, skipped = 0;
    for (const auto* tests : {&KERNEL_TESTS, &DRIVER_TESTS, &CUBLAS_TESTS}) {
        for (const Test& test : *tests) {
            if (test.needs_sanitizers && !CUDA_HOST_SANITIZE)
                skipped++;
            else if (behaves(test, "CUDA_HOST_ORDER=forward") && behaves(test, "CUDA_HOST_ORDER=reverse"))
                passed++;
            else
                failed++;
        }
    }
    printf("emulator: %d passed, %d failed, %d need SANITIZE=1\n", passed, failed, skipped);
    return failed != 0;
}

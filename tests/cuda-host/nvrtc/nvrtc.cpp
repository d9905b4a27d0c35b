// NVRTC's interface, compiling for the host with g++.
#include <algorithm>
#include <cstring>
#include <dlfcn.h>
#include <fcntl.h>
#include <filesystem>
#include <fstream>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vector>

#include "../cubin.h"
#include "../driver/driver.h"
#include "rewrite.h"

namespace cuda_host {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

struct Program {
    std::vector<std::pair<std::string, std::string>> files; // the source, then its headers
    std::string log = {}, cubin = {};
};

namespace {

constexpr int ARCHS[] = {75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121};

// Options that change nothing on the host. One that ends in '=' takes a value.
constexpr std::string_view IGNORED[] = {"--ptxas-options=",
                                        "-Xptxas=",
                                        "--maxrregcount=",
                                        "--ftz=",
                                        "--prec-div=",
                                        "--prec-sqrt=",
                                        "--fmad=",
                                        "--dopt=",
                                        "--diag-suppress=",
                                        "--diag-error=",
                                        "--use_fast_math",
                                        "-use_fast_math",
                                        "--generate-line-info",
                                        "-lineinfo",
                                        "--restrict",
                                        "-restrict",
                                        "--extra-device-vectorization",
                                        "--device-as-default-execution-space",
                                        "-default-device",
                                        "--disable-warnings",
                                        "-w",
                                        "--minimal",
                                        "-minimal",
                                        "--no-cache"};

struct Options {
    int arch = 75;
    bool makes_cubin = false; // a virtual architecture gives only PTX
    std::string standard = "-std=c++17";
    Words preprocessor;
};

bool parse(std::string_view option, Options& options) {
    std::string value;
    const auto is = [&](std::string_view prefix) {
        if (option.starts_with(prefix)) value = option.substr(prefix.size());
        return option.starts_with(prefix);
    };
    if (is("-D") || is("--define-macro=")) {
        options.preprocessor.push_back("-D" + value);
    } else if (is("-I") || is("--include-path=")) {
        options.preprocessor.push_back("-I" + fs::absolute(value).string());
    } else if (is("--std=") || is("-std=")) {
        options.standard = "-std=" + value;
        return value == "c++17" || value == "c++20";
    } else if (is("--gpu-architecture=") || is("-arch=")) {
        options.makes_cubin = value.starts_with("sm_");
        options.arch = atoi(value.c_str() + value.find('_') + 1);
        return (options.makes_cubin || value.starts_with("compute_")) &&
               std::ranges::count(ARCHS, options.arch);
    } else {
        return std::ranges::any_of(
            IGNORED, [&](auto name) { return name.ends_with('=') ? is(name) : option == name; });
    }
    return true;
}

std::string read_file(const fs::path& path) {
    std::ifstream file(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
}

void write_file(const fs::path& path, const std::string& text) {
    fs::create_directories(path.parent_path());
    std::ofstream(path, std::ios::binary) << text;
}

// Where the libraries and the shim were built.
fs::path build_folder() {
    Dl_info library;
    dladdr(reinterpret_cast<void*>(build_folder), &library);
    return fs::canonical(library.dli_fname).parent_path();
}

// Runs g++ in `folder`, adding its messages to the file "log" there.
bool run_compiler(const fs::path& folder, Words words) {
    words.insert(words.begin(), "g++");
    std::vector<char*> arguments, environment;
    for (std::string& word : words) arguments.push_back(word.data());
    for (char** variable = environ; *variable; variable++)
        if (!std::string_view(*variable).starts_with("LD_PRELOAD=")) environment.push_back(*variable);
    arguments.push_back(nullptr);
    environment.push_back(nullptr);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addchdir_np(&actions, folder.c_str());
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "log", O_WRONLY | O_CREAT | O_APPEND, 0600);
    pid_t child;
    const int error = posix_spawnp(&child, "g++", &actions, nullptr, arguments.data(), environment.data());
    posix_spawn_file_actions_destroy(&actions);
    if (error) fail("can't run g++: %s", strerror(error));
    int status = -1;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
    return status == 0;
}

// Leaves "module.so" in `folder`. Like NVRTC, it offers no standard headers.
bool compile(const Program& program, const Options& options, const fs::path& folder) {
    for (const auto& [name, text] : program.files) write_file(folder / name, text);
    const fs::path build = build_folder();
    Words preprocess = {"-E",
                        options.standard,
                        "-nostdinc",
                        "-I.",
                        "-DMILA_EMULATED_PTX",
                        "-D__CUDACC__",
                        "-D__CUDACC_RTC__",
                        "-D__CUDA_ARCH__=" + std::to_string(options.arch * 10)};
    for (const char* header : {"language.h", "arithmetic.h", "emulated_ptx.h"})
        preprocess.insert(preprocess.end(), {"-include", build / "shim" / header});
    preprocess.insert(preprocess.end(), options.preprocessor.begin(), options.preprocessor.end());
    preprocess.insert(preprocess.end(), {"-x", "c++", program.files[0].first, "-o", "cuda.ii"});
    if (!run_compiler(folder, preprocess)) return false;
    write_file(folder / "host.ii", rewrite(read_file(folder / "cuda.ii")));

    Words link = {"host.ii",
                  "-o",
                  "module.so",
                  options.standard,
                  "-march=x86-64-v3",
                  "-pipe",
                  "-shared",
                  "-fPIC",
                  "-fvisibility=hidden",
                  "-fno-exceptions",
                  "-fno-threadsafe-statics",
                  "-fno-strict-aliasing",
                  "-fno-math-errno",
                  "-Werror=return-type",
                  "-fmax-errors=5",
                  "-Wl,-Bsymbolic,-z,defs",
                  build / "libcuda.so.1"};
    const Words sanitized = {"-O1", "-g1", "-fsanitize=address,undefined,bounds-strict", "-fno-sanitize=vptr",
                             "-fno-sanitize-recover=all"};
    const Words& mode = CUDA_HOST_SANITIZE ? sanitized : Words{"-O2"};
    link.insert(link.end(), mode.begin(), mode.end());
    return run_compiler(folder, link);
}

bool stays_in_folder(const std::string& name) {
    return !name.empty() && name[0] != '/' && name.find("..") == name.npos;
}

} // namespace

extern "C" {

nvrtcResult nvrtcVersion(int* major, int* minor) {
    *major = 13;
    *minor = 0;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
    *count = std::size(ARCHS);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* archs) {
    std::ranges::copy(ARCHS, archs);
    return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult result) {
#define NAME(code, value, text) result == code ? #code:
    return NVRTC_RESULTS(NAME) "NVRTC_ERROR unknown";
}

nvrtcResult nvrtcCreateProgram(Program** program, const char* source, const char* name, int header_count,
                               const char* const* headers, const char* const* header_names) {
    if (!program) return NVRTC_ERROR_INVALID_PROGRAM;
    if (!source || header_count < 0 || (header_count && !(headers && header_names)))
        return NVRTC_ERROR_INVALID_INPUT;
    Program made{{{name && *name ? name : "default_program", source}}};
    for (int i = 0; i < header_count; i++) made.files.emplace_back(header_names[i], headers[i]);
    for (const auto& [file, text] : made.files)
        REQUIRE(stays_in_folder(file), NVRTC_ERROR_INVALID_INPUT,
                "the emulator needs plain relative file names");
    *program = new Program(std::move(made));
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(Program* program, int option_count, const char* const* option_texts) {
    if (!program) return NVRTC_ERROR_INVALID_PROGRAM;
    program->cubin.clear();
    Options options;
    for (int i = 0; i < option_count; i++) {
        if (parse(option_texts[i], options)) continue;
        program->log = std::string("the emulator does not know the option ") + option_texts[i];
        return NVRTC_ERROR_INVALID_OPTION;
    }
    counter("compiles")++;
    std::string folder = fs::temp_directory_path() / "cuda-host-XXXXXX";
    REQUIRE(mkdtemp(folder.data()), NVRTC_ERROR_INTERNAL_ERROR, "can't make %s", folder.c_str());
    const bool compiled = compile(*program, options, folder);
    program->log = read_file(folder + "/log");
    if (compiled && options.makes_cubin) {
        const std::string image = read_file(folder + "/module.so");
        const CubinHeader header{CubinHeader::MAGIC, uint64_t(options.arch), image.size(), checksum(image)};
        program->cubin = std::string(reinterpret_cast<const char*>(&header), sizeof header) + image;
    }
    fs::remove_all(folder);
    return compiled ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcGetProgramLogSize(Program* program, size_t* bytes) {
    if (!program) return NVRTC_ERROR_INVALID_PROGRAM;
    *bytes = program->log.size() + 1;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(Program* program, char* log) {
    if (!program) return NVRTC_ERROR_INVALID_PROGRAM;
    memcpy(log, program->log.c_str(), program->log.size() + 1);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(Program* program, size_t* bytes) {
    if (!program) return NVRTC_ERROR_INVALID_PROGRAM;
    *bytes = program->cubin.size();
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(Program* program, char* cubin) {
    if (!program) return NVRTC_ERROR_INVALID_PROGRAM;
    std::ranges::copy(program->cubin, cubin);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(Program** program) {
    if (!program || !*program) return NVRTC_ERROR_INVALID_PROGRAM;
    delete *program;
    *program = nullptr;
    return NVRTC_SUCCESS;
}

} // extern "C"
} // namespace cuda_host

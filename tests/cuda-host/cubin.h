// The emulator's "cubin": this header, then a shared library for the host.
#pragma once
#include <cstdint>
#include <string_view>

namespace cuda_host {

struct CubinHeader {
    static constexpr uint64_t MAGIC = 0x74736f68616c696d + CUDA_HOST_SANITIZE; // "milahost"
    uint64_t magic, arch, bytes, checksum;
};

// FNV-1a.
inline uint64_t checksum(std::string_view bytes) {
    uint64_t hash = 0xcbf29ce484222325;
    for (unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
    return hash;
}

} // namespace cuda_host

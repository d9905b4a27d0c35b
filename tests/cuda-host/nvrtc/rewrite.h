#pragma once
#include <string>
#include <string_view>

namespace cuda_host {

// Turns preprocessed CUDA into C++, keeping its line numbers. It does what macros can't:
// - each __global__ function is followed by its Kernel, for the driver to find;
// - each __shared__ variable becomes a reference to guarded memory of the driver's.
std::string rewrite(std::string_view source);

} // namespace cuda_host

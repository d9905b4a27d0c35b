// Memory that shows its misuse: NaN inside, canaries around that, and guard pages around those.
#pragma once
#include <cstddef>

namespace cuda_host {

constexpr int NAN_BYTE = 0xff; // NaN in f32, bf16 and f16

class Region {
  public:
    char* start = nullptr;
    size_t bytes = 0;

    // Maps room for `capacity` bytes. False if the host has none.
    bool map(size_t capacity);
    // Puts `size` bytes as close to the upper guard as their alignment allows, and then `gap` lower.
    void place(size_t size, size_t alignment, size_t gap = 0);
    void fill_with_nan() const;
    // The addresses stay reserved, so that a later use faults.
    void retire();

    bool holds(const void* address, size_t size) const;
    bool margins_are_intact() const;

  private:
    char *low = nullptr, *high = nullptr; // the mapping, without its guards
    char* canaries = nullptr;             // they lie in [canaries, start) and [start + bytes, high)
};

} // namespace cuda_host

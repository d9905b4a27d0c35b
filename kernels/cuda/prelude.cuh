// Element types and 16-byte accesses, with no toolkit header.
//
// A module is compiled for one ELEMENT type, `T`. With WIDE its threads move 16 bytes at a time, and every
// width must be a multiple of VEC. Without it they move one element, and the module is the reference that
// the WIDE one is checked against. Arithmetic is always in f32.
#pragma once
#include "ptx.cuh"

#define DEVICE __device__ __forceinline__

// Sizes and offsets. 43,008 x 50,257 logits is an ordinary size, and is past 32 bits.
typedef long long Index;

struct bf16 {
    unsigned short bits;
};
struct f16 {
    unsigned short bits;
};
typedef float f32;
typedef ELEMENT T;

constexpr int VEC = WIDE ? 16 / sizeof(T) : 1;
constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }
DEVICE float not_a_number() { return __uint_as_float(0x7fffffffu); }

DEVICE float widen(float value) { return value; }
DEVICE float widen(bf16 value) { return __uint_as_float(unsigned(value.bits) << 16); }
DEVICE float widen(f16 value) { return f16_bits_to_float(value.bits); }

DEVICE void put(float& to, float value) { to = value; }
DEVICE void put(bf16& to, float value) { to.bits = float_to_bf16_bits(value); }
DEVICE void put(f16& to, float value) { to.bits = float_to_f16_bits(value); }

// N adjacent elements, in registers. `Pack<>{}` is zeros.
template <int N = VEC>
struct Pack {
    float lanes[N];
    DEVICE float& operator[](int lane) { return lanes[lane]; }
    DEVICE float operator[](int lane) const { return lanes[lane]; }
};

#define EACH(lane, count) _Pragma("unroll") for (int lane = 0; lane < (count); ++lane)

// N adjacent elements of type S, in memory. The alignment is what makes a copy of it one access.
template <class S, int N>
struct alignas(sizeof(S) * N < 16 ? sizeof(S) * N : 16) Run {
    S lanes[N];
};

template <int N = VEC, class S>
DEVICE Pack<N> load(const S* from) {
    const Run<S, N> run = *reinterpret_cast<const Run<S, N>*>(from);
    Pack<N> pack;
    EACH(i, N) pack[i] = widen(run.lanes[i]);
    return pack;
}

template <int N, class S>
DEVICE void store(S* to, const Pack<N>& pack) {
    Run<S, N> run;
    EACH(i, N) put(run.lanes[i], pack[i]);
    *reinterpret_cast<Run<S, N>*>(to) = run;
}

// `sum += factor * term`
template <int N>
DEVICE void add_to(Pack<N>& sum, const Pack<N>& term, float factor = 1.0f) {
    EACH(i, N) sum[i] = fmaf(factor, term[i], sum[i]);
}

// Stores a pack, or with `add` adds it to what is there.
template <int N, class S>
DEVICE void deliver(S* to, Pack<N> pack, bool add) {
    if (add) add_to(pack, load<N>(to));
    store(to, pack);
}

// A parameter in whichever type it is stored in. A null one is absent.
struct Stored {
    const void* address;
    Index kind;

    // Calls `use` with a pointer of the right type.
    template <class Use>
    DEVICE auto typed(Use use) const {
        if (kind == 0) return use(static_cast<const f32*>(address));
        if (kind == 1) return use(static_cast<const bf16*>(address));
        return use(static_cast<const f16*>(address));
    }

    template <int N = VEC>
    DEVICE Pack<N> at(Index offset) const {
        return typed([&](auto* values) { return load<N>(values + offset); });
    }
};

// The position of each row: from a list, or counting up from `start` in each sequence.
struct Positions {
    const int* rows;
    Index start, sequence;
    DEVICE Index of(Index row) const { return rows ? rows[row] : start + row % sequence; }
};

DEVICE Index thread_number() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }
DEVICE Index warp_number() { return thread_number() / WARP; }
DEVICE int lane_number() { return threadIdx.x % WARP; }

// This thread's pack of a `[rows, width]` matrix, in a launch with a thread for each.
struct Cell {
    Index row, column;
    DEVICE explicit Cell(Index width) {
        const Index packs = width / VEC;
        row = thread_number() / packs;
        column = (thread_number() - row * packs) * VEC;
    }
};

template <int N>
struct Lanes {
    static constexpr int count = N;
};

// Calls `work(Lanes<N>, offset)` for the VEC elements from `first`, singly if `end` cuts them short.
template <class Work>
DEVICE void pack_or_tail(Index first, Index end, Work work) {
    if (first + VEC <= end) return work(Lanes<VEC>{}, first);
    for (Index at = first; at < end; ++at) work(Lanes<1>{}, at);
}

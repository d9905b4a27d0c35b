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
constexpr float LOG2_E = 1.44269504f, LN_2 = 0.693147181f;

DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }
DEVICE float not_a_number() { return __uint_as_float(0x7fffffffu); }

DEVICE float widen(float value) { return value; }
DEVICE float widen(bf16 value) { return __uint_as_float(unsigned(value.bits) << 16); }
DEVICE float widen(f16 value) { return f16_bits_to_float(value.bits); }

DEVICE void put(float& to, float value) { to = value; }
DEVICE void put(bf16& to, float value) { to.bits = float_to_bf16_bits(value); }
DEVICE void put(f16& to, float value) { to.bits = float_to_f16_bits(value); }

// What a value becomes by being stored as a `T`.
DEVICE float rounded(float value) {
    T stored;
    put(stored, value);
    return widen(stored);
}

// A word of two adjacent 16-bit elements, the low half first in memory. The first argument gives their type.
DEVICE float2 widen_pair(bf16, unsigned word) {
    return make_float2(__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u));
}
DEVICE float2 widen_pair(f16, unsigned word) {
    return make_float2(f16_bits_to_float(word & 0xffff), f16_bits_to_float(word >> 16));
}
DEVICE unsigned narrow_pair(bf16, float low, float high) { return pack_bf16(low, high); }
DEVICE unsigned narrow_pair(f16, float low, float high) { return pack_f16(low, high); }

// N adjacent elements, in registers. `Pack<>{}` is zeros.
template <int N = VEC>
struct Pack {
    static constexpr int SIZE = N;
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
    Pack<N> pack;
    if constexpr (sizeof(S) == 2 && N % 2 == 0) {
        // Whole words take one instruction for each element, and halves take more.
        const Run<unsigned, N / 2> words = *reinterpret_cast<const Run<unsigned, N / 2>*>(from);
        EACH(i, N / 2) {
            const float2 pair = widen_pair(S{}, words.lanes[i]);
            pack[2 * i] = pair.x, pack[2 * i + 1] = pair.y;
        }
    } else {
        const Run<S, N> run = *reinterpret_cast<const Run<S, N>*>(from);
        EACH(i, N) pack[i] = widen(run.lanes[i]);
    }
    return pack;
}

// The `part`th 16 bytes of a pack that is stored as S.
template <class S, int N>
DEVICE uint4 bytes_of(const Pack<N>& pack, int part = 0) {
    unsigned words[4];
    EACH(i, 4) {
        const int at = 4 * part + i;
        if constexpr (sizeof(S) == 2)
            words[i] = narrow_pair(S{}, pack[2 * at], pack[2 * at + 1]);
        else
            words[i] = __float_as_uint(pack[at]);
    }
    return make_uint4(words[0], words[1], words[2], words[3]);
}

// Stores to global memory.
template <int N, class S>
DEVICE void store(S* to, const Pack<N>& pack) {
    if constexpr (sizeof(S) * N % 16 == 0) {
        EACH(part, int(sizeof(S)) * N / 16)
            store_16_bytes(reinterpret_cast<uint4*>(to) + part, bytes_of<S>(pack, part));
    } else {
        Run<S, N> run;
        EACH(i, N) put(run.lanes[i], pack[i]);
        *reinterpret_cast<Run<S, N>*>(to) = run;
    }
}

DEVICE void store_shared(T* to, const Pack<>& pack) {
    if constexpr (WIDE)
        *reinterpret_cast<uint4*>(to) = bytes_of<T>(pack);
    else
        put(*to, pack[0]);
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
DEVICE int warp_in_block() { return threadIdx.x / WARP; }
DEVICE int warps_in_block() { return blockDim.x / WARP; }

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

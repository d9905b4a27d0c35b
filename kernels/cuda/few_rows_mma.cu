// The matmul for few rows on tensor cores, for weights in the activations' type or quantized. The depth must
// be a multiple of 32.
//
// Weights go from global memory straight into mma's left operand, 16 rows at a time, and 8 tokens are its
// right operand. A dot product is the same in any order of its terms, so a lane takes the 16 bytes that lie
// together, and the inputs of the same columns. Codes become floats two at a time, by bit operations and
// paired arithmetic; a row's scale waits for the end.
#include "few_rows.cuh"
#include "mma.cuh"

constexpr int TOKENS = 8, MOST_WARPS = 8;

// Two equal halves, from the bits of one in each type.
constexpr unsigned twice(unsigned as_bf16, unsigned as_f16) {
    return (IS_BF16<T> ? as_bf16 : as_f16) * 0x10001u;
}
constexpr unsigned MINUS_ONES = twice(0xbf80, 0xbc00);

DEVICE unsigned difference(unsigned a, unsigned b) { return fma_pairs(b, MINUS_ONES, a); }
DEVICE unsigned product(unsigned a, unsigned b) { return fma_pairs(a, b, twice(0x8000, 0x8000)); }

// 16 bytes of a row, and the multiplier of each of their groups, twice in a word.
struct Chunk {
    Run<unsigned, 4> words;
    unsigned multipliers[2];
};

// Each format says how many COLUMNS a chunk has, how many GROUPS, and how many chunks of a row a lane loads
// AT_ONCE. `pair(chunk, i)` is its ith pair of weights, and `inputs(x, i)` the pair that they multiply.

struct Floats {
    static constexpr int COLUMNS = 8, GROUPS = 0, AT_ONCE = 4;
    static DEVICE unsigned pair(const Chunk& chunk, int i) { return chunk.words.lanes[i]; }
    static DEVICE unsigned inputs(const unsigned* x, int i) { return x[i]; }
};

struct Int8 : Floats {
    static constexpr int COLUMNS = 16, GROUPS = 1, AT_ONCE = 4;

    // Under the exponent of 128 in bf16, or of 1024 in f16, a fraction's bits count ones.
    static DEVICE unsigned pair(const Chunk& chunk, int i) {
        const unsigned word = chunk.words.lanes[i / 2], places = i % 2 ? 0x4342 : 0x4140;
        unsigned codes;
        if constexpr (IS_BF16<T>) {
            // The fraction has only 7 bits. The sign bit falls on the exponent, and makes 256 of 128.
            const unsigned both = __byte_perm(word, 0x43, places);
            codes = difference(both & 0xff7fff7fu, both & 0xff80ff80u);
        } else {
            codes = difference(__byte_perm(word ^ 0x80808080u, 0x64, places), twice(0, 0x6480));
        }
        return product(codes, chunk.multipliers[0]);
    }
};

// A pair is the codes that lie 16 bits apart, which are four columns apart.
struct Int4 {
    static constexpr int COLUMNS = 32, GROUPS = 2, AT_ONCE = 2;

    static DEVICE unsigned pair(const Chunk& chunk, int i) {
        // As for int8. Flipping the sign bit adds 8.
        constexpr unsigned OFFSET = twice(0x4308, 0x6408);
        const unsigned codes = mask_and_flip(chunk.words.lanes[i / 4] >> i % 4 * 4, 0x000f000fu, OFFSET);
        return product(difference(codes, OFFSET), chunk.multipliers[i / 8]);
    }

    static DEVICE unsigned inputs(const unsigned* x, int i) {
        const int first = i / 4 * 4 + i % 4 / 2;
        return __byte_perm(x[first], x[first + 2], i % 2 ? 0x7632 : 0x5410);
    }
};

// One row of the weights.
template <class Format>
struct Row {
    const Run<unsigned, 4>* chunks;
    const signed char* multipliers = nullptr;
    float scale = 1.0f;

    DEVICE Row(const Weights& weights, Index row) {
        const Index count = weights.columns / Format::COLUMNS;
        chunks = static_cast<const Run<unsigned, 4>*>(weights.values.address) + row * count;
        if constexpr (Format::GROUPS > 0) {
            multipliers = weights.multipliers + row * (weights.columns / (4 * weights.cell));
            scale = weights.scales[row];
        }
    }

    // Unless `is_inside`, quantized weights come out as zeros.
    DEVICE Chunk at(unsigned index, bool is_inside) const {
        Chunk chunk{chunks[index], {}};
        EACH(group, Format::GROUPS) {
            // A group of int8 spans two chunks.
            const float multiplier = multipliers[Format::GROUPS == 1 ? index / 2 : 2 * index + group];
            chunk.multipliers[group] = is_inside ? pair_of(multiplier, multiplier) : 0;
        }
        return chunk;
    }
};

// Adds this warp's share of the depth to `sums`. Each lane gives two rows of weights, and a token's inputs.
template <class Format>
DEVICE void add_products(float (&sums)[4], const Row<Format> (&rows)[2], const T* x, int depth) {
    constexpr int PAIRS = Format::COLUMNS / 2, SHARE = 4 * Format::AT_ONCE;
    const unsigned count = depth / Format::COLUMNS;
#pragma unroll 1
    for (unsigned first = uniform_warp() * SHARE; first < count; first += warps_in_block() * SHARE) {
        // All the loads start before any is used. One past the end reads the last chunk, and adds nothing.
        Chunk chunks[Format::AT_ONCE][2];
        Run<unsigned, PAIRS> inputs[Format::AT_ONCE];
        EACH(step, Format::AT_ONCE) {
            const unsigned wanted = first + 4 * step + lane_number() % 4, index = min(wanted, count - 1);
            EACH(half, 2) chunks[step][half] = rows[half].at(index, wanted < count);
            inputs[step] = reinterpret_cast<const Run<unsigned, PAIRS>*>(x)[index];
            if (Format::GROUPS == 0 && wanted >= count) inputs[step] = {};
        }
        EACH(step, Format::AT_ONCE)
            EACH(k, PAIRS / 2) {
                unsigned left[4];
                EACH(i, 4) left[i] = Format::pair(chunks[step][i % 2], 2 * k + i / 2);
                const unsigned* own = inputs[step].lanes;
                mma(sums, left, Format::inputs(own, 2 * k), Format::inputs(own, 2 * k + 1));
            }
    }
}

// A block has 16 rows of weights, which with a gate are 8 of each half, and up to 8 tokens; with `choices`,
// one. Its warps share the depth. The tiles of tokens vary fastest, so all but the first find the weights in
// L2.
template <class Format>
DEVICE void multiply(const FewRows& matmul, const InputNorm& norm, const Epilogue& epilogue) {
    const T* input = norm.apply(matmul);
    const bool gated = epilogue.activation.fan == 2;
    const int width = matmul.width, each = matmul.choices ? 1 : TOKENS,
              tiles = (matmul.rows + each - 1) / each;
    const int first_token = blockIdx.x % tiles * each, tokens = min(matmul.rows - first_token, each);
    const int group = lane_number() / 4, column = blockIdx.x / tiles * (gated ? 8 : 16) + group;
    const Index matrix = matmul.choices ? matmul.choices[first_token] : 0;

    // A lane past an edge repeats the last row or token, and stores nothing.
    const Index first_row = matrix * epilogue.activation.fan * width;
    const Row<Format> rows[2] = {
        {matmul.weights, first_row + min(column, width - 1)},
        {matmul.weights, first_row + (gated ? width : 0) + min(column + (gated ? 0 : 8), width - 1)}};
    const Index token = (first_token + min(group, tokens - 1)) / matmul.repeat;
    float sums[4] = {};
    add_products(sums, rows, input + token * matmul.depth, matmul.depth);

    __shared__ float parts[MOST_WARPS][4][WARP];
    EACH(i, 4) parts[warp_in_block()][i][lane_number()] = sums[i];
    __syncthreads();
    const auto total = [&](int half, int next_token) {
        float sum = 0.0f;
        for (int warp = 0; warp < warps_in_block(); ++warp)
            sum += parts[warp][2 * half + next_token][lane_number()];
        return Pack<1>{sum * (half == 0 ? rows[0].scale : rows[1].scale)};
    };
    // The warps share a lane's results: four, or with a gate two.
    for (int result = warp_in_block(); result < (gated ? 2 : 4); result += warps_in_block()) {
        const int own_token = lane_number() % 4 * 2 + result % 2, own_column = column + result / 2 * 8;
        if (own_token >= tokens || own_column >= width) continue;
        epilogue.finish<1>(first_token + own_token, own_column, width,
                           [&](int half) { return total(half + result / 2, result % 2); });
    }
}

extern "C" __global__ void __launch_bounds__(MOST_WARPS* WARP, 2)
    few_rows_floats(FewRows matmul, InputNorm norm, Epilogue epilogue) {
    multiply<Floats>(matmul, norm, epilogue);
}

extern "C" __global__ void __launch_bounds__(MOST_WARPS* WARP, 2)
    few_rows_int8(FewRows matmul, InputNorm norm, Epilogue epilogue) {
    multiply<Int8>(matmul, norm, epilogue);
}

extern "C" __global__ void __launch_bounds__(MOST_WARPS* WARP, 2)
    few_rows_int4(FewRows matmul, InputNorm norm, Epilogue epilogue) {
    multiply<Int4>(matmul, norm, epilogue);
}

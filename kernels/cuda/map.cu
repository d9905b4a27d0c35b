// Fused elementwise steps of lazy tensors, and reductions of their result. A thread runs the whole program on one
// element at a time. Every thread takes the same branches, so the program costs no divergence.
#include "reduce.cuh"

enum Storage { F32, BF16, F16, I32 };
enum Action { LOAD, CONSTANT, CAST, UNARY, BINARY, COMPARE, CHOOSE };
enum Unary { NEG, ABS, SQRT, EXP, LN, SIN, COS, TANH, SIGMOID, EXP_M1, LN_1P, NORMAL_CDF };
enum Binary { ADD, SUB, MUL, DIV, REM, MAX, MIN, POW };
enum Comparison { EQUAL, UNEQUAL, BELOW, AT_MOST };

// The bits of an i32, or of an f32, which stands for the 16-bit types too.
typedef unsigned Register;

// A view of a tensor. Its axes are `[size, stride]`, innermost first.
struct StridedView {
    void* address;
    Index storage, offset, rank;
    Index axes[6][2];

    DEVICE Index offset_of(Index element) const {
        Index at = offset;
        for (int axis = 0; axis + 1 < rank; ++axis) {
            at += element % axes[axis][0] * axes[axis][1];
            element /= axes[axis][0];
        }
        return at + element * axes[rank - 1][1];
    }

    DEVICE Register read(Index element) const {
        const Index at = offset_of(element);
        if (storage == BF16) return __float_as_uint(widen(static_cast<const bf16*>(address)[at]));
        if (storage == F16) return __float_as_uint(widen(static_cast<const f16*>(address)[at]));
        return static_cast<const Register*>(address)[at];
    }

    DEVICE void write(Index element, Register value) const {
        const Index at = offset_of(element);
        if (storage == BF16) return put(static_cast<bf16*>(address)[at], __uint_as_float(value));
        if (storage == F16) return put(static_cast<f16*>(address)[at], __uint_as_float(value));
        static_cast<Register*>(address)[at] = value;
    }
};

// `detail` is the read, the constant's bits, the type to cast to, or the function.
struct Instruction {
    int action, detail, on_integers;
    unsigned char from[3], to;
};

DEVICE Register cast(Register bits, bool integer, int storage) {
    const float x = integer ? float(int(bits)) : __uint_as_float(bits);
    if (storage == BF16) return __float_as_uint(widen(bf16{float_to_bf16_bits(x)}));
    if (storage == F16) return __float_as_uint(widen(f16{float_to_f16_bits(x)}));
    if (storage == F32) return __float_as_uint(x);
    return x != x ? 0u : x >= 0x1p31f ? 0x7fffffffu : Register(int(fmaxf(x, -0x1p31f)));
}

DEVICE float unary(int function, float x) {
    switch (function) {
        case NEG: return -x;
        case ABS: return fabsf(x);
        case SQRT: return sqrtf(x);
        case EXP: return expf(x);
        case LN: return logf(x);
        case SIN: return sinf(x);
        case COS: return cosf(x);
        case TANH: return tanhf(x);
        case SIGMOID: return 1.0f / (1.0f + expf(-x));
        case EXP_M1: return expm1f(x);
        case LN_1P: return log1pf(x);
        default: return 0.5f * erfcf(-0.70710678f * x);
    }
}

DEVICE float binary(int function, float a, float b) {
    switch (function) {
        case ADD: return a + b;
        case SUB: return a - b;
        case MUL: return a * b;
        case DIV: return a / b;
        case REM: return fmodf(a, b);
        case MAX: return a > b || a != a ? a : b;
        case MIN: return a < b || a != a ? a : b;
        default: return powf(a, b);
    }
}

// Unsigned arithmetic wraps. Dividing by -1 could overflow, so that is a negation.
DEVICE Register integer_binary(int function, Register a, Register b) {
    switch (function) {
        case ADD: return a + b;
        case SUB: return a - b;
        case MUL: return a * b;
        case DIV: return b == 0 ? 0u : int(b) == -1 ? 0u - a : Register(int(a) / int(b));
        case REM: return b == 0 || int(b) == -1 ? 0u : Register(int(a) % int(b));
        case MAX: return int(a) > int(b) ? a : b;
        default: return int(a) < int(b) ? a : b;
    }
}

template <class V>
DEVICE bool compare(int test, V a, V b) {
    return test == EQUAL ? a == b : test == UNEQUAL ? a != b : test == BELOW ? a < b : a <= b;
}

// A program with its tensors. `views` holds the output's view, and then one for each input.
struct Map {
    const StridedView* views;
    const Instruction* program;
    Index steps;
};

// How values meet in one element of the output: `function` is ADD, MAX or MIN.
struct Reduction {
    int function, on_integers, accumulates;
    Register identity;

    DEVICE Register operator()(Register a, Register b) const {
        return on_integers ? integer_binary(function, a, b)
                           : __float_as_uint(binary(function, __uint_as_float(a), __uint_as_float(b)));
    }
};

DEVICE Register evaluate(Map map, Index element) {
    Register registers[256], result = 0;
    // A step's unused operands all name register 0, so it must hold a value.
    registers[0] = 0;
    for (int index = 0; index < map.steps; ++index) {
        const Instruction step = map.program[index];
        const Register a = registers[step.from[0]], b = registers[step.from[1]];
        const float x = __uint_as_float(a), y = __uint_as_float(b);
        switch (step.action) {
            case LOAD: result = map.views[1 + step.detail].read(element); break;
            case CONSTANT: result = step.detail; break;
            case CAST: result = cast(a, step.on_integers, step.detail); break;
            case UNARY:
                result = !step.on_integers                  ? __float_as_uint(unary(step.detail, x))
                         : step.detail == NEG || int(a) < 0 ? 0u - a
                                                            : a;
                break;
            case BINARY:
                result = step.on_integers ? integer_binary(step.detail, a, b)
                                          : __float_as_uint(binary(step.detail, x, y));
                break;
            case COMPARE:
                result = step.on_integers ? compare(step.detail, int(a), int(b)) : compare(step.detail, x, y);
                break;
            default: result = a != 0 ? b : registers[step.from[2]];
        }
        registers[step.to] = result;
    }
    return result;
}

DEVICE void deliver(Map map, Reduction reduction, Index element, Register value) {
    const StridedView& output = map.views[0];
    output.write(element, reduction.accumulates ? reduction(output.read(element), value) : value);
}

// Asking for only four blocks at a time keeps the compiler from spilling to fit more.
extern "C" __global__ void __launch_bounds__(256, 4) map_elements(Map map, Reduction reduction, Index count) {
    const Index element = thread_number();
    if (element < count) deliver(map, reduction, element, evaluate(map, element));
}

// Each result is of `depth` consecutive elements. With `teams` a block makes each, and without, a thread.
extern "C" __global__ void __launch_bounds__(1024)
    reduce_elements(Map map, Reduction reduction, Index results, Index depth, int teams) {
    const Index result = teams ? Index(blockIdx.x) : thread_number();
    if (result >= results) return;
    const Index first = teams ? threadIdx.x : 0, step = teams ? blockDim.x : 1;
    // Floats are summed in doubles, as a long sum of floats would stop growing.
    const bool in_doubles = reduction.function == ADD && !reduction.on_integers;
    double sum = 0;
    Register total = reduction.identity;
    for (Index at = first; at < depth; at += step) {
        const Register value = evaluate(map, result * depth + at);
        if (in_doubles) {
            sum += __uint_as_float(value);
        } else {
            total = reduction(total, value);
        }
    }
    if (in_doubles) {
        total = __float_as_uint(float(teams ? over_block(sum) : sum));
    } else if (teams) {
        total = over_block(total, reduction);
    }
    if (first == 0) deliver(map, reduction, result * depth, total);
}

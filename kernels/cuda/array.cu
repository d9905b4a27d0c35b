// Gathering, sliding windows and looking back, for lazy tensors. Their floats are f32.
#include "reduce.cuh"

extern "C" __global__ void __launch_bounds__(256) count_up(int* results, Index count) {
    const Index at = thread_number();
    if (at < count) results[at] = int(at);
}

// Picking along the middle axis of `[outer, length, inner]`. If `shared`, one list of indices serves all.
struct Picks {
    Index outer, length, inner, picks, shared;
};

// An element is `halves` of 16 bits. One whose index is out of range gets all bits set, which is NaN.
// Unless it is null, `fault` starts at -1, and ends as the first bad index's position.
extern "C" __global__ void __launch_bounds__(256)
    gather_axis(const unsigned short* values, const int* indices, unsigned short* results,
                unsigned long long* fault, Picks axis, int halves) {
    const Index at = thread_number(), slab = axis.picks * axis.inner;
    if (at >= axis.outer * slab) return;
    const Index place = axis.shared ? at % slab / axis.inner : at, index = indices[place];
    const bool is_bad = index < 0 || index >= axis.length;
    if (is_bad && fault) atomicMin(fault, static_cast<unsigned long long>(place));
    const Index from = (at / slab * axis.length + index) * axis.inner + at % axis.inner;
    for (int half = 0; half < halves; ++half)
        results[at * halves + half] = is_bad ? 0xffff : values[from * halves + half];
}

// A thread adds all the values of one column in order, so the sums need no atomics. `results` starts as zeros.
extern "C" __global__ void __launch_bounds__(256, 4)
    scatter_axis(const float* values, const int* indices, float* results, Picks axis) {
    const Index slab = thread_number() / axis.inner, column = thread_number() % axis.inner;
    if (slab >= axis.outer) return;
    for (Index pick = 0; pick < axis.picks; ++pick) {
        const Index at = (slab * axis.picks + pick) * axis.inner + column;
        const Index index = indices[axis.shared ? pick : at];
        if (index >= 0 && index < axis.length) results[(slab * axis.length + index) * axis.inner + column] += values[at];
    }
}

// Along an axis, tap `k` of window `w` is at `w * stride + k * dilation - padding`.
struct Windows {
    Index volumes, size[3], taps[3], windows[3], stride[3], dilation[3], padding[3];
};

DEVICE Index product(const Index (&sizes)[3]) { return sizes[0] * sizes[1] * sizes[2]; }

// Takes the three innermost digits off `index`.
DEVICE void take_digits(Index& index, const Index (&sizes)[3], Index (&digits)[3]) {
    EACH(step, 3) {
        digits[2 - step] = index % sizes[2 - step];
        index /= sizes[2 - step];
    }
}

// The place in its volume of a window's tap, or -1 in the padding.
DEVICE Index place_of(const Windows& spec, const Index (&window)[3], const Index (&tap)[3]) {
    Index place = 0;
    bool is_inside = true;
    EACH(axis, 3) {
        const Index at = window[axis] * spec.stride[axis] + tap[axis] * spec.dilation[axis] - spec.padding[axis];
        is_inside &= at >= 0 && at < spec.size[axis];
        place = place * spec.size[axis] + at;
    }
    return is_inside ? place : -1;
}

// A thread for each element of `[volumes, taps.., windows..]`.
extern "C" __global__ void __launch_bounds__(256)
    unfold_windows(const float* folded, float* unfolded, Windows spec, float fill) {
    Index volume = thread_number(), window[3], tap[3];
    take_digits(volume, spec.windows, window);
    take_digits(volume, spec.taps, tap);
    if (volume >= spec.volumes) return;
    const Index place = place_of(spec, window, tap);
    unfolded[thread_number()] = place < 0 ? fill : folded[volume * product(spec.size) + place];
}

// A thread for each element of `[volumes, windows..]`.
extern "C" __global__ void __launch_bounds__(256) argmax_windows(const float* values, int* places, Windows spec) {
    Index volume = thread_number(), window[3], found = -1;
    take_digits(volume, spec.windows, window);
    if (volume >= spec.volumes) return;
    float largest = 0.0f;
    for (Index number = 0; number < product(spec.taps) && largest == largest; ++number) {
        Index rest = number, tap[3];
        take_digits(rest, spec.taps, tap);
        const Index place = place_of(spec, window, tap);
        if (place < 0) continue;
        const float value = values[volume * product(spec.size) + place];
        if (found >= 0 && value <= largest) continue;
        largest = value;
        found = place;
    }
    places[thread_number()] = int(found);
}

// A thread for each element of `[volumes, size..]`, which sums the taps that fall on it.
extern "C" __global__ void __launch_bounds__(256) fold_windows(const float* unfolded, float* folded, Windows spec) {
    Index volume = thread_number(), at[3];
    take_digits(volume, spec.size, at);
    if (volume >= spec.volumes) return;
    const Index taps = product(spec.taps);
    float sum = 0.0f;
    for (Index number = 0; number < taps; ++number) {
        Index rest = number, tap[3], from = volume * taps + number;
        take_digits(rest, spec.taps, tap);
        bool is_hit = true;
        EACH(axis, 3) {
            const Index start = at[axis] + spec.padding[axis] - tap[axis] * spec.dilation[axis];
            const Index window = start / spec.stride[axis];
            is_hit &= start >= 0 && window * spec.stride[axis] == start && window < spec.windows[axis];
            from = from * spec.windows[axis] + window;
        }
        if (is_hit) sum += unfolded[from];
    }
    folded[thread_number()] = sum;
}

// Which of `rows` tokens of `width` belong together. In decoding, each row has a sequence, which has a state.
// Otherwise the rows are sequences of `time`, in which `starts`, unless null, gives where each row's document starts.
struct History {
    const int *starts, *sequences;
    float* state;
    Index time, rows, width;

    // How many tokens of its document come before a row, in whole sequences.
    DEVICE Index reach(Index row) const { return row % time - (starts ? starts[row] : 0); }

    // Whether a row follows on from the one before it.
    DEVICE bool continues(Index row) const {
        if (row == 0 || row >= rows) return false;
        return sequences ? sequences[row] == sequences[row - 1] : reach(row) > 0;
    }
};

// These kernels have a thread for each element of `[rows, width]`. Where rows depend on each other, the thread of the
// first does all that follow on from it.

extern "C" __global__ void __launch_bounds__(256) window_forward(const float* x, float* y, History history, Index taps) {
    const Index width = history.width, column = thread_number() % width;
    Index row = thread_number() / width;
    if (row >= history.rows) return;
    if (!history.sequences) {
        for (Index tap = 0; tap < taps; ++tap)
            y[(row * taps + tap) * width + column] = tap <= history.reach(row) ? x[(row - tap) * width + column] : 0.0f;
        return;
    }
    if (history.continues(row)) return;
    float* state = history.state + history.sequences[row] * (taps - 1) * width + column;
    do {
        float* window = y + row * taps * width + column;
        window[0] = x[row * width + column];
        for (Index tap = 1; tap < taps; ++tap) {
            window[tap * width] = state[(tap - 1) * width];
            state[(tap - 1) * width] = window[(tap - 1) * width];
        }
    } while (history.continues(++row));
}

extern "C" __global__ void __launch_bounds__(256)
    window_backward(const float* y_grad, float* x_grad, History history, Index taps) {
    const Index width = history.width, row = thread_number() / width, column = thread_number() % width;
    if (row >= history.rows) return;
    float sum = 0.0f;
    for (Index tap = 0; tap < taps && (tap == 0 || history.continues(row + tap)); ++tap)
        sum += y_grad[((row + tap) * taps + tap) * width + column];
    x_grad[thread_number()] = sum;
}

extern "C" __global__ void __launch_bounds__(256)
    scan_forward(const float* decay, const float* x, float* h, History history) {
    const Index width = history.width, column = thread_number() % width;
    Index row = thread_number() / width;
    if (row >= history.rows || history.continues(row)) return;
    float* state = history.sequences ? history.state + history.sequences[row] * width + column : nullptr;
    float carried = state ? *state : 0.0f;
    do {
        const Index at = row * width + column;
        h[at] = carried = decay[at] * carried + x[at];
    } while (history.continues(++row));
    if (state) *state = carried;
}

extern "C" __global__ void __launch_bounds__(256)
    scan_backward(const float* decay, const float* h_grad, float* x_grad, History history) {
    const Index width = history.width, column = thread_number() % width;
    Index row = thread_number() / width;
    if (row >= history.rows || history.continues(row + 1)) return;
    float carried = 0.0f;
    do {
        const Index at = row * width + column;
        x_grad[at] = carried + h_grad[at];
        carried = decay[at] * x_grad[at];
    } while (history.continues(row--));
}

// Stream compaction by one block, which scans the mask a chunk at a time. `indices` starts as -1.
extern "C" __global__ void __launch_bounds__(1024)
    nonzero_indices(const int* mask, int* indices, Index length, Index size) {
    for (Index start = 0, found = 0; start < length && found < size; start += blockDim.x) {
        const Index at = start + threadIdx.x;
        const int chosen = at < length && mask[at] != 0;
        int total;
        const Index number = found + sum_before(chosen, total);
        if (chosen && number < size) indices[number] = int(at);
        found += total;
    }
}

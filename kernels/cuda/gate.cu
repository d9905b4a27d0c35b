// An output gate, whose values are some columns of a projection: `heads * f(gates)`.
#include "functions.cuh"

// Rows of the projection are `stride` wide. The gates of head `h` start at `offset + h * (head_size + gap)`.
struct GateShape {
    Index rows, heads, head_size, offset, gap, stride;
    Activation activation;

    DEVICE Index width() const { return heads * head_size; }
    // Where the gates of a pack of the heads are, in the projection.
    DEVICE Index gates_of(Cell cell) const {
        return cell.row * stride + offset + cell.column + cell.column / head_size * gap;
    }
    // Where a pack of the columns that are no gates is, in the projection.
    DEVICE Index other_of(Cell cell) const {
        const Index passed = cell.column < offset ? 0 : gap == 0 ? heads : (cell.column - offset) / gap + 1;
        return cell.row * stride + cell.column + min(passed, heads) * head_size;
    }
};

// A thread for each pack of `[rows, width]`.
extern "C" __global__ void __launch_bounds__(256)
    gate_forward(const T* projected, const T* heads, T* output, GateShape shape) {
    const Cell cell(shape.width());
    if (cell.row >= shape.rows) return;
    const Index at = cell.row * shape.width() + cell.column;
    Pack<> values = load(heads + at);
    evaluate_each(shape.activation.function, load(projected + shape.gates_of(cell)),
                  [&](int i, Point gate) { values[i] *= gate.value; });
    store(output + at, values);
}

// A thread for each pack of `[rows, width]`.
extern "C" __global__ void __launch_bounds__(256)
    gate_backward(const T* projected, const T* heads, const T* output_grad, T* projected_grad, T* heads_grad,
                  GateShape shape) {
    const Cell cell(shape.width());
    if (cell.row >= shape.rows) return;
    const Index at = cell.row * shape.width() + cell.column;
    Pack<> grad = load(output_grad + at), gates_grad = load(heads + at);
    evaluate_each(shape.activation.function, load(projected + shape.gates_of(cell)), [&](int i, Point gate) {
        gates_grad[i] *= grad[i] * gate.slope;
        grad[i] *= gate.value;
    });
    store(projected_grad + shape.gates_of(cell), gates_grad);
    store(heads_grad + at, grad);
}

// A thread for each pack of `[rows, stride - width]`. It copies from the projection, or `backward` to it.
extern "C" __global__ void __launch_bounds__(256)
    gate_strip(const T* from, T* to, int backward, GateShape shape) {
    const Index width = shape.stride - shape.width();
    const Cell cell(width);
    if (cell.row >= shape.rows) return;
    const Index stripped = cell.row * width + cell.column, whole = shape.other_of(cell);
    store(to + (backward ? whole : stripped), load(from + (backward ? stripped : whole)));
}

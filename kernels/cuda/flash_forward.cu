// Flash attention over whole sequences.
#include "flash_forward.cuh"

// Grid: batch * heads * ceil(sequence / BLOCK_ROWS). Dynamic shared memory: a `Shared`.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    flash_forward(const T* __restrict__ qkv, T* __restrict__ output, float* __restrict__ log_sums,
                  AttentionShape given) {
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
    const Layout shape(given);
    const Share share(shape, shape.heads, 1, BLOCK_ROWS);
    const int block_first = share.rank * BLOCK_ROWS, own = uniform_warp() * ROWS, first = block_first + own;

    fetch<BLOCK_ROWS>(shared.queries, qkv + shape.query(share.item, share.head), shape.qkv_stride(),
                      block_first, shape);
    const auto stream = keys_in_qkv(shared.buffers, qkv, shape, share, block_first, BLOCK_ROWS);
    note_reach<BLOCK_ROWS>(shared.queries, shape, share.item, block_first);
    await_fetches();

    output += shape.output(share.item, share.head) + Index(first) * shape.output_stride();
    attend(shared.queries + own, first, stream, shape.scale, output,
           {shape.output_stride(), shape.sequence - first, shape.head_size},
           log_sums + shape.statistic(share.item, share.head) + first);
}

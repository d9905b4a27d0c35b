// Flash attention of a step's rows to the paged KV cache, which has their keys and values already.
#include "cache.cuh"
#include "flash_forward.cuh"
#include "ragged.cuh"

static_assert(PAGE % STEP == 0, "a step of keys lies within one page");

// Starts to fetch a step from the pool. A cache of another type is converted on the way, without overlap.
DEVICE void fetch_cached(Row* to, Stored pool, Index start, Extent extent) {
    if (pool.kind == (IS_BF16<T> ? 1 : 2))
        return fetch<STEP>(to, static_cast<const T*>(pool.address) + start, extent);
#pragma unroll 1
    for (int chunk = threadIdx.x; chunk < STEP * HEAD / VEC; chunk += THREADS) {
        const int row = chunk / (HEAD / VEC), column = chunk % (HEAD / VEC) * VEC;
        const bool exists = row < extent.tokens && column < extent.size;
        store_shared(to[row].values + column,
                     exists ? pool.at(start + row * extent.stride + column) : Pack<>{});
    }
}

// `runs` gives each sequence's rows. Grid: heads * (rows / BLOCK_ROWS + runs), where later tiles, which see
// more keys, start first. Dynamic shared memory: a `Shared`.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    flash_prefill(const T* __restrict__ qkv, Cache cache, Runs runs, T* __restrict__ output,
                  AttentionShape given) {
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
    const Layout shape(given);
    const RaggedTile<BLOCK_ROWS> tile(runs, (gridDim.x - 1 - blockIdx.x) / shape.heads);
    if (tile.rows <= 0) return;
    const int head = blockIdx.x % shape.heads, own = uniform_warp() * ROWS;
    const int position = cache.positions[tile.first], end = position + tile.rows;

    fetch<BLOCK_ROWS>(shared.queries, qkv + Index(tile.first) * shape.qkv_stride() + head * shape.head_size,
                      {shape.qkv_stride(), tile.rows, shape.head_size});
    const auto source = [&](int key, KeyBuffer<STEP>& to) {
        const Extent extent{2 * shape.key_to_value(), end - key, shape.head_size};
        const Index start =
            cache.token(tile.first, key, extent.stride) + head / shape.group() * shape.head_size;
        fetch_cached(to.keys, cache.pool, start, extent);
        fetch_cached(to.values, cache.pool, start + shape.key_to_value(), extent);
    };
    const KeyStream<STEP, decltype(source)> stream(shared.buffers, max(0, position + 1 - shape.window), end,
                                                   source);
    note_reach<BLOCK_ROWS>(shared.queries, shape, 0, 0);
    await_fetches();

    output += Index(tile.first + own) * shape.output_stride() + head * shape.head_size;
    attend(shared.queries + own, position + own, stream, shape.scale, output,
           {shape.output_stride(), tile.rows - own, shape.head_size}, nullptr);
}

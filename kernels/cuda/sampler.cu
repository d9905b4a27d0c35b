// From logits to a token, with no sort. Each row is cut into slices, a block of 256 threads for each, so the
// grid is (slices, rows). In each kernel, a row's last block to finish joins the slices' results.
//
// Weights are fixed-point, so their sums are exact in any order and integer atomics can take them.
#include "reduce.cuh"

typedef unsigned long long Weight;

constexpr int THREADS = 256, ALTERNATIVES = 20, DIGIT = 11, BINS = 1 << DIGIT;

struct Draw {
    double uniform, top_p;
    float temperature, min_p, penalty;
    int top_k;
    int first_bias, end_bias;
};

struct Bias {
    int row, id;
    float value;
};

struct Pick {
    int id;
    float logprob;
};

// The two filters that keep the likeliest ids, in the order in which they apply.
enum Filter { TOP_K, TOP_P };

// What the kernels pass on about a row. sampler.rs has the sizes of this and of `Slice`.
struct Progress {
    Rank lowest[2]; // the lowest key that each filter keeps, as far as its digits are known
    Weight need;    // what the keys that start with those digits must still add
    float top, log_sum;
    int is_drawn, is_cut; // whether the choice is made, and whether more digits would change nothing
    Weight weights[BINS];
    unsigned members[BINS];
};
static_assert(sizeof(Progress) == 24616);

struct Slice {
    float largest, sum;
    Weight kept;
    Rank best, likeliest[ALTERNATIVES];
};
static_assert(sizeof(Slice) == 184);

// Only the first `real` of a row's `vocab` ids can be drawn. A row has `each` picks: its choice, and then the
// likeliest ids. It has a bit in `seen` for each real id, which is read only under a penalty, and
// one in `allowed`, unless that is null. Its biases are sorted by id.
struct Rows {
    const T* logits;
    const Draw* draws;
    const unsigned* seen;
    const Bias* biases;
    const unsigned* allowed;
    Pick* picks;
    Progress* progress;
    Slice* slices;
    unsigned* arrivals;
    int each, vocab, real, id_bits;
};

// The block's row.
struct Row : Rows {
    Draw draw;

    DEVICE explicit Row(const Rows& all) : Rows(all), draw(all.draws[blockIdx.y]) {
        const Index row = blockIdx.y;
        logits += row * vocab, seen += row * ((real + 31) / 32), picks += row * each;
        if (allowed) allowed += row * ((real + 31) / 32);
        progress += row, slices += row * gridDim.x, arrivals += row;
    }

    DEVICE int slice_start(int slice) const { return int(Index(vocab) * slice / gridDim.x); }
    DEVICE bool is_last() const { return is_last_block(arrivals, gridDim.x); }

    // Calls `use` with this thread's ids of the block's slice that are below `end`.
    template <class Use>
    DEVICE void each_id(int end, Use use) const {
        end = min(end, slice_start(blockIdx.x + 1));
        for (int id = slice_start(blockIdx.x) + threadIdx.x; id < end; id += THREADS) use(id);
    }

    DEVICE float raw(int id) const { return widen(logits[id]); }

    DEVICE float penalized(int id) const {
        const float logit = raw(id);
        if (draw.penalty == 1.0f || !(seen[id / 32] >> id % 32 & 1)) return logit;
        return logit > 0.0f ? logit / draw.penalty : logit * draw.penalty;
    }

    // The logit that the draw goes by.
    DEVICE float adjusted(int id) const {
        if (allowed && !(allowed[id / 32] >> id % 32 & 1)) return minus_infinity();
        int low = draw.first_bias, high = draw.end_bias;
        while (low < high) {
            const int middle = low + (high - low) / 2;
            if (biases[middle].id == id) return penalized(id) + biases[middle].value;
            if (biases[middle].id < id) {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        return penalized(id);
    }

    // The id's rank, without the bits that all ids share.
    DEVICE Rank key(int id) const {
        const Rank rank = rank_of(adjusted(id), id);
        return rank >> 32 << id_bits | (rank & ((Rank(1) << id_bits) - 1));
    }

    // Its probability over the likeliest's, or 0 if its key is below `lowest` or that share below `floor`.
    DEVICE Weight weight(int id, Rank lowest, float floor) const {
        if (key(id) < lowest) return 0;
        const float share = expf((adjusted(id) - progress->top) / draw.temperature);
        return share < floor ? Weight(0) : Weight(share * 0x1p38f);
    }
};

// Calls `found(place, rank)` with the block's `count` highest ranks, in order. `each(use)` lists this
// thread's.
template <class Each, class Found>
DEVICE void find_highest(int count, Each each, Found found) {
    Rank above = ~Rank(0);
    for (int place = 0; place < count; ++place) {
        Rank next = 0;
        each([&](Rank rank) { next = rank < above ? Largest{}(next, rank) : next; });
        above = over_block(next, Largest{});
        if (threadIdx.x == 0) found(place, above);
    }
}

// Finds the log-sum-exp, the alternatives and the likeliest id, which at temperature 0 is the choice.
extern "C" __global__ void __launch_bounds__(THREADS) sample_scan(Rows all) {
    const Row row(all);
    Slice& own = row.slices[blockIdx.x];
    // Finite, so that a slice of -inf has a sum of 0, not NaN.
    float largest = -3e38f, sum = 0.0f;
    Rank best = 0;
    row.each_id(row.vocab, [&](int id) { largest = fmaxf(largest, row.raw(id)); });
    row.each_id(row.real, [&](int id) { best = Largest{}(best, rank_of(row.adjusted(id), id)); });
    largest = over_block(largest, Largest{}), best = over_block(best, Largest{});
    row.each_id(row.vocab, [&](int id) { sum += __expf(row.raw(id) - largest); });
    sum = over_block(sum);
    if (threadIdx.x == 0) own.largest = largest, own.sum = sum, own.best = best;
    find_highest(
        row.each - 1,
        [&](auto use) { row.each_id(row.real, [&](int id) { use(rank_of(row.raw(id), id)); }); },
        [&](int place, Rank rank) { own.likeliest[place] = rank; });
    for (int bin = blockIdx.x * THREADS + threadIdx.x; bin < BINS; bin += gridDim.x * THREADS)
        row.progress->weights[bin] = row.progress->members[bin] = 0;
    if (!row.is_last()) return;

    // A thread for each slice.
    const Slice* slice = threadIdx.x < gridDim.x ? row.slices + threadIdx.x : nullptr;
    largest = over_block(slice ? slice->largest : minus_infinity(), Largest{});
    best = over_block(slice ? slice->best : 0, Largest{});
    const float log_sum =
        largest + logf(over_block(slice ? slice->sum * __expf(slice->largest - largest) : 0.0f));
    const auto pick = [&](Rank rank) { return Pick{index_of(rank), row.raw(index_of(rank)) - log_sum}; };
    find_highest(
        row.each - 1,
        [&](auto use) {
            for (int place = 0; slice && place < row.each - 1; ++place) use(slice->likeliest[place]);
        },
        [&](int place, Rank rank) { row.picks[1 + place] = pick(rank); });
    if (threadIdx.x != 0) return;
    Progress& progress = *row.progress;
    progress.lowest[TOP_K] = progress.lowest[TOP_P] = 0;
    progress.top = row.adjusted(index_of(best));
    progress.log_sum = log_sum;
    progress.is_drawn = row.draw.temperature == 0.0f || !isfinite(progress.top - log_sum);
    row.picks[0] = pick(best);
}

// One step of a radix select, which finds the key down to which a filter keeps the ids: the DIGIT bits from
// `shift` up. The steps go from the highest bits down, and `is_first` marks the first of them.
// A multiprocessor gets two blocks, and saying so keeps the compiler from spilling to make room for more.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    sample_filter(Rows all, int filter, int shift, int is_first) {
    const Row row(all);
    Progress& progress = *row.progress;
    const bool applies =
        filter == TOP_K ? row.draw.top_k > 0 && row.draw.top_k < row.real : row.draw.top_p < 1.0;
    if (progress.is_drawn || !applies || (!is_first && progress.is_cut)) return;
    const Rank prefix = progress.lowest[filter];
    Weight need = progress.need;

    // In halves, since shared memory adds 32 bits at once but 64 only by a loop of retries.
    __shared__ unsigned lows[BINS], highs[BINS], members[BINS];
    for (int bin = threadIdx.x; bin < BINS; bin += THREADS) lows[bin] = highs[bin] = members[bin] = 0;
    __syncthreads();
    row.each_id(row.real, [&](int id) {
        const Rank key = row.key(id);
        if ((key ^ prefix) >> shift >> DIGIT) return;
        const Weight own = filter == TOP_K ? 1 : row.weight(id, progress.lowest[TOP_K], 0.0f);
        if (own == 0) return;
        const unsigned bin = key >> shift & (BINS - 1);
        const unsigned high = unsigned((own + atomicAdd(&lows[bin], unsigned(own))) >> 32);
        if (high) atomicAdd(&highs[bin], high);
        atomicAdd(&members[bin], 1u);
    });
    __syncthreads();
    for (int bin = threadIdx.x; bin < BINS; bin += THREADS) {
        if (members[bin] == 0) continue;
        atomicAdd(&progress.weights[bin], Weight(highs[bin]) << 32 | lows[bin]);
        atomicAdd(&progress.members[bin], members[bin]);
    }
    if (!row.is_last()) return;

    // Each thread takes a run of the bins, from the highest down, and leaves them empty for the next step.
    constexpr int RUN = BINS / THREADS;
    const int highest = BINS - 1 - threadIdx.x * RUN;
    Weight own = 0, total;
    EACH(i, RUN) own += progress.weights[highest - i];
    Weight above = sum_before(own, total);
    if (is_first && filter == TOP_K) {
        need = row.draw.top_k;
    } else if (is_first) {
        const double exact = row.draw.top_p * double(total);
        need = min(max(Weight(exact) + (double(Weight(exact)) < exact), Weight(1)), total);
    }
    for (int bin = highest; bin > highest - RUN; --bin) {
        if (above < need && need <= above + progress.weights[bin]) {
            progress.lowest[filter] = prefix | Rank(bin) << shift;
            progress.need = need - above;
            progress.is_cut = progress.members[bin] == 1;
        }
        above += progress.weights[bin];
        progress.weights[bin] = progress.members[bin] = 0;
    }
}

// The draw falls on the kept ids, laid end to end in their order.
extern "C" __global__ void __launch_bounds__(THREADS) sample_draw(Rows all) {
    const Row row(all);
    if (row.progress->is_drawn) return;
    const Rank lowest = Largest{}(row.progress->lowest[TOP_K], row.progress->lowest[TOP_P]);
    const auto weight = [&](int id) { return row.weight(id, lowest, row.draw.min_p); };
    Weight own = 0, total;
    row.each_id(row.real, [&](int id) { own += weight(id); });
    own = over_block(own);
    if (threadIdx.x == 0) row.slices[blockIdx.x].kept = own;
    if (!row.is_last()) return;

    // First the slice that it falls in, with a thread for each.
    own = threadIdx.x < gridDim.x ? row.slices[threadIdx.x].kept : 0;
    Weight passed = sum_before(own, total);
    Weight point = min(Weight(row.draw.uniform * double(total)), total - 1);
    const bool has_it = passed <= point && point < passed + own;
    const int slice = over_block(has_it ? int(threadIdx.x) : 0);
    point -= over_block(has_it ? passed : 0);

    // Then the id, with a run of that slice for each thread.
    const int start = row.slice_start(slice), end = min(row.slice_start(slice + 1), row.real);
    const int run = (end - start + THREADS - 1) / THREADS;
    int id = start + threadIdx.x * run;
    const int last = min(id + run, end) - 1;
    own = 0;
    for (int other = id; other <= last; ++other) own += weight(other);
    passed = sum_before(own, total);
    if (point < passed || point >= passed + own) return;
    while (id < last && (passed += weight(id)) <= point) ++id;
    row.picks[0] = {id, row.raw(id) - row.progress->log_sum};
}

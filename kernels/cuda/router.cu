// The MoE router: top-k routing, the load-balancing loss and the router z-loss, and their gradients.
#include "reduce.cuh"

struct RouterShape {
    Index batch, sequence, experts, top_k, normalize;
};

// The coefficients of the two losses, and each sequence's length without padding. `lengths` may be null.
struct AuxLoss {
    const int* lengths;
    double balance, z;

    DEVICE Index tokens(Index item, const RouterShape& shape) const {
        return lengths ? min(max(lengths[item], 0), int(shape.sequence)) : shape.sequence;
    }
};

// A warp for each token. Ranks order NaN too, so the choices are always distinct experts.
extern "C" __global__ void __launch_bounds__(128)
    route(const T* logits, int* choices, T* gates, RouterShape shape) {
    if (warp_number() >= shape.batch * shape.sequence) return;
    const T* row = logits + warp_number() * shape.experts;
    choices += warp_number() * shape.top_k, gates += warp_number() * shape.top_k;
    const float log_sum = log_sum_exp(row, shape.experts);
    float chosen = 0.0f;
    Rank last = 0;
    for (Index pick = 0; pick < shape.top_k; ++pick) {
        Rank best = 0;
        for (Index expert = lane_number(); expert < shape.experts; expert += WARP) {
            const Rank rank = rank_of(widen(row[expert]), expert);
            if ((pick == 0 || rank < last) && rank > best) best = rank;
        }
        last = over_warp(best, Largest{});
        chosen += expf(widen(row[index_of(last)]) - log_sum);
        if (pick % WARP == lane_number()) choices[pick] = index_of(last);
    }
    for (Index pick = lane_number(); pick < shape.top_k; pick += WARP) {
        put(gates[pick], expf(widen(row[choices[pick]]) - log_sum) / (shape.normalize ? chosen : 1.0f));
    }
}

// A warp for each token.
extern "C" __global__ void __launch_bounds__(128)
    router_log_sums(const T* logits, float* log_sums, RouterShape shape) {
    if (warp_number() >= shape.batch * shape.sequence) return;
    const float log_sum = log_sum_exp(logits + warp_number() * shape.experts, shape.experts);
    if (lane_number() == 0) log_sums[warp_number()] = log_sum;
}

// One expert in one sequence: its choices, its summed probability, and the sequence's summed z.
struct Usage {
    float choices, mass, z;
};

// A warp for each sequence and expert.
extern "C" __global__ void __launch_bounds__(128)
    router_usage(const T* logits, const float* log_sums, const int* choices, AuxLoss aux, Usage* usage,
                 RouterShape shape) {
    const Index item = warp_number() / shape.experts, expert = warp_number() % shape.experts;
    if (item >= shape.batch) return;
    Usage own{};
    for (Index token = lane_number(); token < aux.tokens(item, shape); token += WARP) {
        const Index row = item * shape.sequence + token;
        for (Index pick = 0; pick < shape.top_k; ++pick)
            own.choices += choices[row * shape.top_k + pick] == expert;
        own.mass += expf(widen(logits[row * shape.experts + expert]) - log_sums[row]);
        own.z = fmaf(log_sums[row], log_sums[row], own.z);
    }
    own = {over_warp(own.choices), over_warp(own.mass), over_warp(own.z)};
    if (lane_number() == 0) usage[warp_number()] = own;
}

// By one warp. `totals` is the weighted loss, the sequences, their balance and z-losses, then each expert's
// tokens.
extern "C" __global__ void __launch_bounds__(32)
    router_tally(const Usage* usage, AuxLoss aux, double* totals, RouterShape shape) {
    for (Index item = 0; item < shape.batch; ++item, usage += shape.experts) {
        const double tokens = double(aux.tokens(item, shape));
        if (tokens == 0.0) continue;
        double balance = 0.0;
        for (Index expert = lane_number(); expert < shape.experts; expert += WARP) {
            balance += double(usage[expert].choices) * usage[expert].mass;
            totals[4 + expert] += usage[expert].choices;
        }
        balance = over_warp(balance) * shape.experts / (tokens * tokens);
        if (lane_number() == 0) {
            const double z = usage[0].z / tokens;
            totals[0] += aux.balance * balance + aux.z * z, totals[1] += 1.0, totals[2] += balance,
                totals[3] += z;
        }
    }
}

// A warp for each token.
extern "C" __global__ void __launch_bounds__(128)
    router_backward(const T* logits, const float* log_sums, const int* choices, const T* gates,
                    const T* gates_grad, const Usage* usage, AuxLoss aux, T* logits_grad, RouterShape shape) {
    const Index row = warp_number(), item = row / shape.sequence;
    if (item >= shape.batch) return;
    choices += row * shape.top_k, gates += row * shape.top_k, gates_grad += row * shape.top_k;
    usage += item * shape.experts;
    const auto probability = [&](Index expert) {
        return expf(widen(logits[row * shape.experts + expert]) - log_sums[row]);
    };

    // The balance loss pulls on a real token's probabilities by `unit` for each choice of that expert.
    const float tokens = float(aux.tokens(item, shape));
    const bool real = row % shape.sequence < aux.tokens(item, shape);
    const float unit = real ? float(aux.balance) * shape.experts / (tokens * tokens) : 0.0f;
    float mean_pull = 0.0f, mean = 0.0f;
    for (Index expert = lane_number(); expert < shape.experts; expert += WARP) {
        mean_pull = fmaf(probability(expert), unit * usage[expert].choices, mean_pull);
    }
    for (Index pick = 0; pick < shape.top_k; ++pick)
        mean = fmaf(widen(gates[pick]), widen(gates_grad[pick]), mean);
    // A gate is a softmax over the chosen if it is normalised, and over all if not.
    const float over_chosen = shape.normalize ? mean : 0.0f, over_all = mean - over_chosen;
    const float common =
        (real ? 2.0f * float(aux.z) * log_sums[row] / tokens : 0.0f) - over_warp(mean_pull) - over_all;

    for (Index expert = lane_number(); expert < shape.experts; expert += WARP) {
        float grad = probability(expert) * fmaf(unit, usage[expert].choices, common);
        for (Index pick = 0; pick < shape.top_k; ++pick) {
            if (choices[pick] == expert)
                grad = fmaf(widen(gates[pick]), widen(gates_grad[pick]) - over_chosen, grad);
        }
        put(logits_grad[row * shape.experts + expert], grad);
    }
}

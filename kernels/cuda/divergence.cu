// The loss of distillation and its gradient, from a student's logits and a teacher's.
#include "reduce.cuh"
#include "soft_cap.cuh"

// One model's raw logits. Only the first `vocab` of a row count, and each as `capped(scale * logit)`.
struct Side {
    T* logits;
    Index stride, vocab;
    float scale, cap;

    DEVICE T* row() const { return logits + blockIdx.x * stride; }
    DEVICE float operator()(int at) const { return capped(scale * widen(row()[at]), cap); }
};

// A block for each row. The teacher has no more ids than the student, whose scale is 1.
//
// `terms` is [3, rows], from this launch's first row: the cross-entropy, KL(teacher, student) at `temperature`, and
// whether both have the same likeliest token. `with_grad`, the student's row then becomes the gradient of
// `scale * ((1 - label_weight) * temperature^2 * KL + label_weight * cross-entropy)`. A row whose target is
// negative gets zeros throughout.
extern "C" __global__ void __launch_bounds__(512, 2)
    divergence(Side student, Side teacher, const int* targets, float* terms, Index rows, float temperature,
               float label_weight, int with_grad, float scale) {
    T* row = student.row();
    const int vocab = student.vocab, shared = teacher.vocab;
    const int target = targets[blockIdx.x];
    if (target < 0) {
        if (with_grad)
            for (int at = threadIdx.x; at < vocab; at += blockDim.x) put(row[at], 0.0f);
        if (threadIdx.x < 3) terms[threadIdx.x * rows + blockIdx.x] = 0.0f;
        return;
    }

    Rank own_best = 0, taught_best = 0;
    for (int at = threadIdx.x; at < vocab; at += blockDim.x) {
        own_best = Largest{}(own_best, rank_of(student(at), at));
        if (at < shared) taught_best = Largest{}(taught_best, rank_of(teacher(at), at));
    }
    const int own_top = index_of(over_block(own_best, Largest{}));
    const int taught_top = index_of(over_block(taught_best, Largest{}));
    const float own_shift = student(own_top), taught_shift = teacher(taught_top);
    const float chosen = target < vocab ? student(target) : not_a_number();
    const float coolness = 1.0f / temperature;

    float plain_sum = 0.0f, own_sum = 0.0f, taught_sum = 0.0f, gap = 0.0f;
    for (int at = threadIdx.x; at < vocab; at += blockDim.x) {
        const float own = student(at) - own_shift;
        plain_sum += expf(own);
        own_sum += expf(own * coolness);
        if (at < shared) {
            const float theirs = teacher(at) - taught_shift, weight = expf(theirs * coolness);
            taught_sum += weight;
            gap = fmaf(weight, theirs - own, gap);
        }
    }
    // These wait for the whole block, so no thread writes a logit that another has yet to read.
    plain_sum = over_block(plain_sum);
    own_sum = over_block(own_sum);
    taught_sum = over_block(taught_sum);
    gap = over_block(gap);

    if (threadIdx.x == 0) {
        terms[blockIdx.x] = logf(plain_sum) + own_shift - chosen;
        terms[rows + blockIdx.x] = gap * coolness / taught_sum + logf(own_sum / taught_sum);
        terms[2 * rows + blockIdx.x] = own_top == taught_top;
    }
    if (!with_grad) return;
    const float soft = scale * (1.0f - label_weight) * temperature, hard = scale * label_weight;
    for (int at = threadIdx.x; at < vocab; at += blockDim.x) {
        const float logit = student(at), own = logit - own_shift;
        const float wanted = at < shared ? expf((teacher(at) - taught_shift) * coolness) / taught_sum : 0.0f;
        const float of_soft = expf(own * coolness) / own_sum - wanted;
        const float of_hard = expf(own) / plain_sum - float(at == target);
        put(row[at], cap_slope(logit, student.cap) * (soft * of_soft + hard * of_hard));
    }
}

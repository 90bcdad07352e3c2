// Activation functions, alone and as gates.
#pragma once

#include "stretches.h"

namespace llamakv::ISA {

// x times the sigmoid of y. That stops at 2 to the -60, well before results get denormal and slow.
INLINE Floats times_sigmoid(Floats x, Floats y) {
    return x / (1.0f + exp2(-max(splat(-60.0f), y * kLog2E)));
}

INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

// The approximation by tanh, as in ggml. Its factor is twice the root of 2 over pi.
INLINE Floats gelu(Floats x) {
    return times_sigmoid(x, 1.59576912f * x * (1.0f + 0.044715f * x * x));
}

// x times the normal distribution's share below x, by Abramowitz and Stegun's formula 7.1.26.
// That share is within 1e-7. Like a sigmoid, it stops at 2 to the -60.
INLINE Floats exact_gelu(Floats x) {
    const Floats t = 1.0f / (1.0f + 0.23164189f * abs(x));
    const Floats series =
        t * (0.254829592f +
             t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    const Floats tail = series * exp2(max(splat(-60.0f), x * x * (-0.5f * kLog2E)), 0.5f);
    return x * (x < 0.0f ? tail : 1.0f - tail);
}

// A lane at a time, as a model has only one such number for each head. Like a sigmoid, it stops at
// about 2 to the -60.
INLINE Floats softplus(Floats x) {
    for (int i = 0; i < kLanes; i++) {
        if (x[i] <= 20) x[i] = __builtin_log1pf(__builtin_expf(x[i] < -42 ? -42 : x[i]));
    }
    return x;
}

inline void activate_stretch(const ActivationJob& job, int64_t row, Range columns, float* to) {
    const float* xs = job.node->src[0]->row<float>(row) + job.input_at;
    const float* factors =
        job.factors->row<float>(job.factors->rows() == 1 ? 0 : row) + job.factors_at;
    constexpr int kAhead = 512;  // Floats. The CPU does not prefetch into the next page by itself.
    auto map = [&](auto function) {
        for (int64_t i = columns.begin; i < columns.end; i += kLanes) {
            prefetch(xs + i + kAhead);
            prefetch(factors + i + kAhead);
            store(to + i, function(load<Floats>(xs + i), load<Floats>(factors + i)));
        }
    };
    const Floats limit = splat(job.limit);
    const float alpha = job.alpha;
    auto at_most = [&](Floats x) { return -max(-limit, -x); };
    switch (job.function) {
        case Activation::kProduct:
            return map([](Floats x, Floats factor) { return x * factor; });
        case Activation::kSilu:
            return map([](Floats x, Floats) { return silu(x); });
        case Activation::kSoftplus:
            return map([](Floats x, Floats) { return softplus(x); });
        case Activation::kTanh:
            return map([](Floats x, Floats) { return tanh(x); });
        case Activation::kSigmoid:
            return map([](Floats x, Floats) { return times_sigmoid(splat(1.0f), x); });
        case Activation::kGelu:
            return map([](Floats x, Floats) { return gelu(x); });
        case Activation::kQuickGelu:
            return map([](Floats x, Floats) { return times_sigmoid(x, 1.702f * x); });
        case Activation::kExactGelu:
            return map([](Floats x, Floats) { return exact_gelu(x); });
        case Activation::kGatedGelu:
            return map([](Floats x, Floats factor) { return gelu(x) * factor; });
        case Activation::kSwiglu:
            return map([](Floats x, Floats factor) { return silu(x) * factor; });
        case Activation::kClampedSwiglu:
            return map([&](Floats x, Floats factor) {
                x = at_most(x);
                return times_sigmoid(x, alpha * x) * (max(-limit, at_most(factor)) + 1.0f);
            });
    }
}

inline void activate(const ActivationJob& job, const Worker& worker) {
    if (job.one_row) {
        const Range mine = worker.share(job.node->ne[0] * job.node->rows() / kLanes);
        return activate_stretch(job, 0, {mine.begin * kLanes, mine.end * kLanes},
                                job.node->at<float>(0));
    }
    for_each_stretch(*job.node, worker, [&](int64_t row, Range columns) {
        activate_stretch(job, row, columns, job.node->row<float>(row));
    });
}

}  // namespace llamakv::ISA

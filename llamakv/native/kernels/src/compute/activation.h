// Activation functions, alone and as gates.
#pragma once

#include "../jobs.h"
#include "../simd/vector.h"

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

// Threads share vectors and not rows, since a step of one token has one row.
template <class Function>
INLINE void map_vectors(const ActivationJob& job, const Worker& worker, Function function) {
    const Tensor& node = *job.node;
    const int64_t size = node.ne[0];
    const Range mine = worker.share(node.rows() * size / kLanes);
    for (int64_t row = mine.begin * kLanes / size; row * size < mine.end * kLanes; row++) {
        const float* xs = node.src[0]->row<float>(row) + job.input_at;
        const float* factors = job.factors->row<float>(row) + job.factors_at;
        float* to = node.row<float>(row);
        const int64_t begin = mine.begin * kLanes - row * size;
        const int64_t end = smaller(mine.end * kLanes - row * size, size);
        for (int64_t i = begin > 0 ? begin : 0; i < end; i += kLanes) {
            store(to + i, function(load<Floats>(xs + i), load<Floats>(factors + i)));
        }
    }
}

inline void activate(const ActivationJob& job, const Worker& worker) {
    const Floats limit = splat(job.limit);
    const float alpha = job.alpha;
    auto at_most = [&](Floats x) { return -max(-limit, -x); };
    switch (job.function) {
        case Activation::kTanh:
            return map_vectors(job, worker, [](Floats x, Floats) { return tanh(x); });
        case Activation::kSigmoid:
            return map_vectors(job, worker,
                               [](Floats x, Floats) { return times_sigmoid(splat(1.0f), x); });
        case Activation::kGatedGelu:
            return map_vectors(job, worker,
                               [](Floats x, Floats factor) { return gelu(x) * factor; });
        case Activation::kClampedSwiglu:
            return map_vectors(job, worker, [&](Floats x, Floats factor) {
                x = at_most(x);
                return times_sigmoid(x, alpha * x) * (max(-limit, at_most(factor)) + 1.0f);
            });
    }
}

}  // namespace llamakv::ISA

// RMS norm, and the multiplications that follow it.
#pragma once

#include "../jobs.h"
#include "../simd/vector.h"

namespace llamakv::ISA {

inline void normalize(const NormJob& job, const Worker& worker) {
    const Tensor& input = *job.node->src[0];
    const int64_t size = input.ne[0];
    const Range mine = worker.share(input.rows());
    for (int64_t row = mine.begin; row < mine.end; row++) {
        const float* from = input.row<float>(row);
        float* to = job.node->at<float>(0) + row * size;
        Floats squares{};
        for (int64_t i = 0; i < size; i += kLanes) {
            prefetch(from + i + 1024);
            squares += load<Floats>(from + i) * load<Floats>(from + i);
        }
        const float factor = job.scale / __builtin_sqrtf(sum_of(squares) / size + job.epsilon);
        for (int64_t i = 0; i < size; i += kLanes) {
            const Floats normal = load<Floats>(from + i) * factor;
            store(to + i, job.weights ? normal * load<Floats>(job.weights + i) : normal);
        }
    }
}

}  // namespace llamakv::ISA

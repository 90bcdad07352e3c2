// Multiplies each row by a number, which may be the same along any of the axes.
#pragma once

#include "../jobs.h"
#include "../simd/vector.h"

namespace llamakv::ISA {

inline void scale_rows(const Tensor& node, const Worker& worker) {
    Tensor factors = *node.src[1];
    for (int axis = 1; axis < 4; axis++) {
        if (factors.ne[axis] == 1) factors.ne[axis] = node.ne[axis], factors.nb[axis] = 0;
    }
    const int64_t size = node.ne[0];
    const Range mine = worker.share(node.rows());
    for (int64_t row = mine.begin; row < mine.end; row++) {
        const float* from = node.src[0]->row<float>(row);
        const float factor = *factors.row<float>(row);
        float* to = node.row<float>(row);
        for (int64_t i = 0; i < size; i += kLanes) {
            prefetch(from + i + 1024);
            store(to + i, load<Floats>(from + i) * factor);
        }
    }
}

inline void shift_and_scale(float* row, const float* bias, float factor, Range columns) {
    for (int64_t i = columns.begin; i < columns.end; i += kLanes) {
        const Floats x = load<Floats>(row + i);
        store(row + i, (bias ? x + load<Floats>(bias + i) : x) * factor);
    }
}

}  // namespace llamakv::ISA

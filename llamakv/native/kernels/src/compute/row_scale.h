// Multiplies each row by a number of its own.
#pragma once

#include "../jobs.h"
#include "../simd/vector.h"

namespace llamakv::ISA {

inline void scale_rows(const Tensor& node, const Worker& worker) {
    const int64_t size = node.ne[0];
    const Range mine = worker.share(node.rows());
    for (int64_t row = mine.begin; row < mine.end; row++) {
        const float *from = node.src[0]->row<float>(row), factor = *node.src[1]->row<float>(row);
        float* to = node.row<float>(row);
        for (int64_t i = 0; i < size; i += kLanes) {
            prefetch(from + i + 1024);
            store(to + i, load<Floats>(from + i) * factor);
        }
    }
}

}  // namespace llamakv::ISA

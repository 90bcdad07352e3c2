// Rounds rows of floats to halves.
#pragma once

#include "../jobs.h"
#include "../simd/vector.h"

namespace llamakv::ISA {

// It has at least a vector.
INLINE void halve_row(const float* from, Half* to, int64_t size) {
    const int64_t whole = size / kLanes * kLanes;
    for (int64_t i = 0; i < whole; i += kLanes) store_halves(to + i, load<Floats>(from + i));
    if (whole < size) store_halves(to + size - kLanes, load<Floats>(from + size - kLanes));
}

// The third axis is walked first, which for keys and values reads each cell's heads in order.
inline void halve(const Tensor& node, const Worker& worker) {
    const Tensor& source = *node.src[0];
    const int64_t size = node.ne[0];
    const Range mine = worker.share(node.ne[1]);
    for (int64_t i3 = 0; i3 < node.ne[3]; i3++) {
        for (int64_t i1 = mine.begin; i1 < mine.end; i1++) {
            for (int64_t i2 = 0; i2 < node.ne[2]; i2++)
                halve_row(source.at<float>(i1, i2, i3), node.at<Half>(i1, i2, i3), size);
        }
    }
}

// Each row goes to the place that the node's second source gives, if the node has such a row.
inline void store_rows(const Tensor& node, const Worker& worker) {
    const Tensor& rows = *node.src[0];
    const Range mine = worker.share(rows.ne[1]);
    for (int64_t row = mine.begin; row < mine.end; row++) {
        const int64_t place = node.src[1]->at<int64_t>(0)[row];
        if (place >= 0 && place < node.ne[1])
            halve_row(rows.at<float>(row), node.at<Half>(place), node.ne[0]);
    }
}

}  // namespace llamakv::ISA

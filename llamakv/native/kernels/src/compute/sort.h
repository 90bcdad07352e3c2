// Lists each row's indices from its largest number down. Equal numbers keep their order.
//
// A number's place is how many come before it. For a short row, counting that on vectors beats a
// sort, whose branches cannot be predicted.
#pragma once

#include "../jobs.h"
#include "../simd/vector.h"

namespace llamakv::ISA {

inline void sort_rows(const Tensor& node, const Worker& worker) {
    const int size = node.ne[0];
    Ints lanes;
    for (int i = 0; i < kLanes; i++) lanes[i] = i;
    const Range mine = worker.share(node.rows());
    for (int64_t row = mine.begin; row < mine.end; row++) {
        // As integers even NaNs have an order, so every index gets a place of its own.
        int32_t keys[kMaxSorted];
        const float* from = node.src[0]->row<float>(row);
        for (int first = 0; first < size; first += kLanes) {
            const Ints bits = load<Ints>(from + first), magnitudes = bits & INT32_MAX;
            store(keys + first, bits < 0 ? -magnitudes : magnitudes);
        }
        int32_t* to = node.row<int32_t>(row);
        for (int first = 0; first < size; first += kLanes) {
            const Ints own = load<Ints>(keys + first);
            Ints places{};  // A comparison that holds gives -1.
            for (int i = 0; i < first; i++) places -= keys[i] >= own;
            // Earlier lanes win ties. No key is INT32_MIN, so one can be taken off.
            for (int i = 0; i < kLanes; i++) places -= keys[first + i] > own + (i < lanes);
            for (int i = first + kLanes; i < size; i++) places -= keys[i] > own;
            for (int i = 0; i < kLanes; i++) to[places[i]] = first + i;
        }
    }
}

}  // namespace llamakv::ISA

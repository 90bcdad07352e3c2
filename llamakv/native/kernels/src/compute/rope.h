// Turns pairs of a head's numbers by their token's angles.
#pragma once

#include "../jobs.h"
#include "../simd/vector.h"

namespace llamakv::ISA {

INLINE void turn_neighbours(const float* from, const float* cosines, int size, float* to) {
    for (int i = 0; i < size; i += kLanes) {
        const Floats x = load<Floats>(from + i);
        const Floats partner = shuffle(x, x, [](int lane) { return lane ^ 1; });
        store(to + i, x * load<Floats>(cosines + i) + partner * load<Floats>(cosines + size + i));
    }
}

INLINE void turn_halves(const float* from, const float* cosines, int half, float* to) {
    for (int i = 0; i < half; i += kLanes) {
        const Floats x = load<Floats>(from + i), y = load<Floats>(from + half + i);
        const Floats cosine = load<Floats>(cosines + i), sine = load<Floats>(cosines + half + i);
        store(to + i, x * cosine - y * sine);
        store(to + half + i, y * cosine + x * sine);
    }
}

inline void rope(const RopeJob& job, const Worker& worker) {
    constexpr int kPage = 1024;  // In floats. The CPU does not prefetch into the next by itself.
    const Tensor &node = *job.node, &input = *node.src[0];
    const int64_t heads = node.ne[1], end = job.first + job.size;
    const Range mine = worker.share(heads * node.ne[2]);
    for (int64_t token = mine.begin / heads; token * heads < mine.end; token++) {
        const float* cosines = job.table + token * job.token_floats();
        const int64_t begin = mine.begin - token * heads;
        for (int64_t head = begin > 0 ? begin : 0; head < smaller(mine.end - token * heads, heads);
             head++) {
            const float* from = input.at<float>(head, token);
            float* to = node.at<float>(head, token);
            for (int i = 0; i < job.size; i += 16) prefetch(from + job.first + i + kPage);
            if (job.neighbours) {
                turn_neighbours(from + job.first, cosines, job.size, to + job.first);
            } else {
                turn_halves(from + job.first, cosines, job.size / 2, to + job.first);
            }
            if (to == from || job.size == node.ne[0]) continue;
            std::memcpy(to, from, job.first * sizeof(float));
            std::memcpy(to + end, from + end, (node.ne[0] - end) * sizeof(float));
        }
    }
}

}  // namespace llamakv::ISA

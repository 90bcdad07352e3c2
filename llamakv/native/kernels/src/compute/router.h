// A few rows of floats times each token, read as they lie in the file.
//
// A router has too few rows to repay packing them. So a row's columns lie along the lanes, and each
// product ends with a sum across those. That does not depend on the token's batch.
#pragma once

#include "../jobs.h"
#include "../simd/vector.h"

namespace llamakv::ISA {
namespace router {

constexpr int kTokens = kRegisters == 32 ? 6 : 2;  // With kRouterRows sums each.
constexpr int64_t kCachedTokens = 48;              // All the rows pass so many before the next.

// The last row stands in for any after it. `ahead` is how far on to prefetch the weights.
template <int kCount>
__attribute__((noinline)) void score(const Tensor& node, int64_t row, int64_t token, size_t ahead) {
    const Tensor &matrix = *node.src[0], &input = *node.src[1];
    const int64_t rows = smaller<int64_t>(kRouterRows, matrix.ne[1] - row), size = matrix.ne[0];
    const float *weights[kRouterRows], *inputs[kCount];
    for (int r = 0; r < kRouterRows; r++)
        weights[r] = matrix.at<float>(row + smaller<int64_t>(r, rows - 1));
    for (int t = 0; t < kCount; t++) inputs[t] = input.row<float>(token + t);
    Floats sums[kCount][kRouterRows] = {};
    ROLLED
    for (int64_t c = 0; c < size; c += kLanes) {
        Floats own[kRouterRows];
        UNROLL
        for (int r = 0; r < kRouterRows; r++) own[r] = load<Floats>(weights[r] + c);
        if (ahead) {
            UNROLL
            for (int r = 0; r < kRouterRows; r++)
                prefetch(weights[0] + ahead + kRouterRows * c + r * kLanes);
        }
        UNROLL
        for (int t = 0; t < kCount; t++) {
            const Floats x = load<Floats>(inputs[t] + c);
            UNROLL
            for (int r = 0; r < kRouterRows; r++) sums[t][r] += own[r] * x;
        }
    }
    UNROLL
    for (int t = 0; t < kCount; t++) {
        float scores[kRouterRows];
        store_sums(scores, sums[t][0], sums[t][1], sums[t][2], sums[t][3]);
        float* to = node.row<float>(token + t) + row;
        if (rows == kRouterRows) {
            std::memcpy(to, scores, sizeof scores);
        } else {
            for (int r = 0; r < rows; r++) to[r] = scores[r];
        }
    }
}

}  // namespace router

inline void score_experts(const Tensor& node, Range rows, Range tokens) {
    const int64_t parts = divide_up(tokens.size(), router::kCachedTokens);
    for (int64_t part = 0; part < parts; part++) {
        const Range cached = tokens.part(part, parts);
        const int64_t batches = divide_up(cached.size(), router::kTokens);
        for (int64_t row = rows.begin; row < rows.end; row += kRouterRows) {
            for (int64_t b = 0; b < batches; b++) {
                const Range batch = cached.part(b, batches);
                const size_t ahead = b ? 0 : kRouterRows * node.src[0]->ne[0];
                with_count<router::kTokens>(batch.size(), [&](auto count) {
                    router::score<count.value>(node, row, batch.begin, ahead);
                });
            }
        }
    }
}

}  // namespace llamakv::ISA

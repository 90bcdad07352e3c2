// What both attention kernels need: where a row's query and result are, and how to read the cache.
//
// Scores are kept in units of log 2, so that the softmax needs only exp2.
#pragma once

#include "../jobs.h"
#include "../simd/vector.h"

namespace llamakv::ISA {

constexpr float kHidden = -__builtin_inff();
constexpr float kNoScore = -1e30f;  // The top score before any cell. Finite, so that it subtracts.

// Each reads kLanes values of one head of one cell, from dimension `d`.
struct F16Cache {
    static INLINE Floats read(const char* head, int d) {
        return load_halves(reinterpret_cast<const Half*>(head) + d);
    }
};

struct Q8Cache {
    static INLINE Floats read(const char* head, unsigned d) {
        const BlockQ8_0& block = reinterpret_cast<const BlockQ8_0*>(head)[d / 32];
        return to_floats(load_bytes(block.values + d % 32)) * to_float(block.scale);
    }
};

template <class Function>
INLINE void with_cache(const Tensor& cache, Function function) {
    cache.type == Type::F16 ? function(F16Cache{}) : function(Q8Cache{});
}

inline int head_bytes(const Tensor& cache) {
    return static_cast<int>(cache.nb[0] *
                            (cache.type == Type::F16 ? cache.ne[0] : cache.ne[0] / 32));
}

INLINE void prefetch_head(const char* head, int bytes) {
    for (int offset = 0; offset < bytes; offset += 64) prefetch(head + offset);
}

struct Partial {
    float* values;
    int size;

    float& top() const { return values[size]; }
    float& total() const { return values[size + 1]; }
};

struct AttentionView {
    const AttentionJob& job;
    const Tensor &queries = *job.node->src[kQueries], &keys = *job.node->src[kKeys],
                 &values = *job.node->src[kValues];
    const int key_size = static_cast<int>(keys.ne[0]), value_size = static_cast<int>(values.ne[0]);
    const int heads = static_cast<int>(queries.ne[2]), kv_heads = static_cast<int>(keys.ne[2]);
    const int group = heads / kv_heads;
    const int slice_tokens = static_cast<int>(queries.ne[1]);
    const bool capped = job.params.soft_cap != 0;
    // What a query's dot product with a key is multiplied by.
    const float scale = capped ? job.params.scale / job.params.soft_cap : job.params.scale * kLog2E;

    const float* query(const Piece& piece, int kv_head, int row) const {
        const int token = piece.tokens[row / group];
        return queries.at<float>(token % slice_tokens, kv_head * group + row % group,
                                 token / slice_tokens);
    }

    Partial partial(int64_t slot, int head) const {
        return {job.partials + (slot * heads + head) * partial_floats(value_size), value_size};
    }

    Partial partial(const Piece& piece, int kv_head, int row) const {
        return partial(piece.first_slot + row / group, kv_head * group + row % group);
    }

    INLINE Floats soft_cap(Floats scores) const {
        return tanh(scores) * (job.params.soft_cap * kLog2E);
    }
};

}  // namespace llamakv::ISA

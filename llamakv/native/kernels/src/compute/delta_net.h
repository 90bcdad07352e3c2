// The recurrence of a gated delta net. For each token, a head's state S becomes
//
//     S' = decay * S + delta * key',   where delta = rate * (value - decay * S key)
//
// and its output is S' query. The rows of S do not depend on each other, so a few at a time go
// through a block of tokens while they are in the L1 cache. Memory is read and written once.
#pragma once

#include "../jobs.h"
#include "../simd/vector.h"

namespace llamakv::ISA {

class DeltaNet {
  public:
    static void run(const DeltaNetJob& job, const Worker& worker) {
        const Tensor& values = *job.node->src[kDeltaValues];
        const int64_t size = values.ne[0];
        const int64_t bands = values.ne[1] * values.ne[3] * size / kRows;
        worker.share_and_help(bands, divide_up(size, kRows), [&](Range some) {
            for (int64_t row = some.begin * kRows, end; row < some.end * kRows; row = end) {
                end = smaller(some.end * kRows, (row / size + 1) * size);
                DeltaNet(job, row / size).advance({row % size, row % size + end - row});
            }
        });
    }

  private:
    static constexpr int kRows = 16, kTokens = 16;

    struct Token {
        alignas(64) float query[kMaxHeadSize], key[kMaxHeadSize], value[kMaxHeadSize];
        float decay, rate;
    };

    // `state` counts across all the heads and sequences.
    DeltaNet(const DeltaNetJob& job, int64_t state)
        : job_(job),
          values_(*job.node->src[kDeltaValues]),
          size_(static_cast<int>(values_.ne[0])),
          head_(state % values_.ne[1]),
          sequence_(state / values_.ne[1]) {}

    // The node holds the outputs, and then the new states.
    StateMove place_of_state() const {
        if (job_.states) return job_.states[sequence_];
        const int64_t floats = values_.ne[1] * size_, at = sequence_ * floats * size_;
        return {job_.node->src[kStates]->at<float>(0) + at,
                job_.node->at<float>(0) + values_.ne[3] * values_.ne[2] * floats + at};
    }

    void advance(Range rows) {
        const int64_t heads = values_.ne[1], tokens = values_.ne[2];
        const StateMove state = place_of_state();
        for (int64_t first = 0; first < tokens; first += kTokens) {
            const int count = smaller<int64_t>(kTokens, tokens - first);
            gather(first, count);
            for (int64_t row = rows.begin; row < rows.end; row += kRows) {
                const int64_t at = (head_ * size_ + row) * size_;
                float* output = job_.node->at<float>(0) +
                                ((sequence_ * tokens + first) * heads + head_) * size_ + row;
                for (int t = 0; t < count; t++, output += heads * size_) {
                    const bool cold = first + t == 0;
                    const float* from = (cold ? state.from : state.to) + at;
                    auto update = [&](auto size, auto fetching) {
                        step<fetching.value>(tokens_[t], row, from, state.to + at, output, size);
                    };
                    if (tokens > kTokens) fetch(first + kTokens + t, row, output);
                    // The usual size is a constant, so that its loops unroll.
                    if (size_ != 128) {
                        update(size_, Count<0>{});
                    } else {
                        cold ? update(Count<128>{}, Count<1>{}) : update(Count<128>{}, Count<0>{});
                    }
                }
            }
        }
    }

    // Queries and keys may be shared by several heads, or sequences.
    INLINE const float* source(int index, int64_t token) const {
        const Tensor& from = *job_.node->src[index];
        const bool whole = from.ne[1] == values_.ne[1] && from.ne[3] == values_.ne[3];
        if (whole) return from.at<const float>(head_, token, sequence_);
        return from.at<const float>(head_ % from.ne[1], token,
                                    sequence_ * from.ne[3] / values_.ne[3]);
    }

    // In their tensors the tokens lie a power of two apart, where they would share cache sets.
    void gather(int64_t first, int count) {
        for (int t = 0; t < count; t++) {
            Token& token = tokens_[t];
            std::memcpy(token.query, source(kDeltaQueries, first + t), size_ * sizeof(float));
            std::memcpy(token.key, source(kDeltaKeys, first + t), size_ * sizeof(float));
            std::memcpy(token.value, source(kDeltaValues, first + t), size_ * sizeof(float));
            token.decay = __builtin_expf(*source(kLogDecays, first + t));
            token.rate = *source(kRates, first + t);
        }
    }

    // Each band of rows fetches its own cache line of a token in the next block.
    INLINE void fetch(int64_t token, int64_t row, const float* output) const {
        for (int index = kDeltaQueries; index <= kDeltaValues; index++) {
            prefetch(source(index, token) + row);
        }
        prefetch(output + kTokens * values_.ne[1] * size_);
    }

    template <bool kFetching, class Size>
    static INLINE void step(const Token& token, int64_t row, const float* from, float* to,
                            float* output, Size size) {
        const int length = size;
        float deltas[kRows], sums[kRows];
        for (int r = 0; r < kRows; r += 8) {
            Floats dots[8] = {};
            for (int d = 0; d < length; d += kLanes) {
                const Floats key = load<Floats>(token.key + d);
                UNROLL
                for (int i = 0; i < 8; i++) {
                    if (kFetching && i % 2) prefetch(from + (2 * kRows + r + i) * length + d);
                    dots[i] += load<Floats>(from + (r + i) * length + d) * key;
                }
            }
            store_sums(sums + r, dots[0], dots[1], dots[2], dots[3]);
            store_sums(sums + r + 4, dots[4], dots[5], dots[6], dots[7]);
        }
        for (int r = 0; r < kRows; r += 4) {
            const Four value = load<Four>(token.value + row + r);
            store(deltas + r, (value - token.decay * load<Four>(sums + r)) * token.rate);
        }
        const Floats decay = splat(token.decay);
        const float scale = 1 / __builtin_sqrtf(static_cast<float>(length));
        for (int r = 0; r < kRows; r += 4) {
            Floats dots[4] = {};
            for (int d = 0; d < length; d += kLanes) {
                const Floats key = load<Floats>(token.key + d),
                             query = load<Floats>(token.query + d);
                UNROLL
                for (int i = 0; i < 4; i++) {
                    const int at = (r + i) * length + d;
                    if (kFetching && i % 2 == 0) prefetch(from + at + 2 * kRows * length);
                    const Floats next = load<Floats>(from + at) * decay + key * deltas[r + i];
                    store(to + at, next);
                    dots[i] += next * query;
                }
            }
            store_sums(sums + r, dots[0], dots[1], dots[2], dots[3]);
            store(output + r, load<Four>(sums + r) * scale);
        }
    }

    typedef float Four __attribute__((vector_size(16)));

    const DeltaNetJob& job_;
    const Tensor& values_;
    const int size_;
    const int64_t head_, sequence_;
    Token tokens_[kTokens];
};

}  // namespace llamakv::ISA

// The recurrence of a gated delta net. For each token, a head's state S becomes
//
//     S' = decay * S + delta * key',   where delta = rate * (value - decay * S key)
//
// and its output is S' query. The rows of S do not depend on each other, so a few at a time go
// through the step's tokens while they are in the L1 cache. Memory is read and written once.
#pragma once

#include "delta_net_wide.h"

namespace llamakv::ISA {

class NarrowDeltaNet {
  public:
    static constexpr int kRows = 16;  // In a band.

    explicit NarrowDeltaNet(const DeltaHead& head) : head_(head) {}

    void advance(Range rows) {
        const int size = head_.size;
        for (int64_t row = rows.begin; row < rows.end; row += kRows) {
            for (int64_t t = 0; t < head_.tokens; t++) {
                const Token token{head_.source(kDeltaQueries, t), head_.source(kDeltaKeys, t),
                                  head_.source(kDeltaValues, t), head_.decay(t), head_.rate(t)};
                const float* from = (t ? head_.state.to : head_.state.from) + row * size;
                auto update = [&](auto length, auto fetching) {
                    step<fetching.value>(token, row, from, head_.state.to + row * size,
                                         head_.output(t) + row, length);
                };
                // The usual size is a constant, so that its loops unroll.
                if (size != 128) {
                    update(size, Count<0>{});
                } else {
                    t ? update(Count<128>{}, Count<0>{}) : update(Count<128>{}, Count<1>{});
                }
            }
        }
    }

  private:
    struct Token {
        const float *query, *key, *value;
        float decay, rate;
    };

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
                    if (kFetching && i % 2)
                        prefetch_stream(from + (2 * kRows + r + i) * length + d);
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
                    if (kFetching && i % 2 == 0) prefetch_stream(from + at + 2 * kRows * length);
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

    const DeltaHead head_;
};

template <class Kernel>
void advance_bands(const RecurrenceJob& job, const Worker& worker) {
    const Tensor& values = *job.node->src[kDeltaValues];
    const int64_t size = values.ne[0], height = Kernel::kRows;
    const int64_t bands = values.ne[1] * values.ne[3] * size / height;
    worker.share_and_help(bands, size / height, [&](Range some) {
        for (int64_t row = some.begin * height, end; row < some.end * height; row = end) {
            end = smaller(some.end * height, (row / size + 1) * size);
            Kernel(DeltaHead(job, row / size)).advance({row % size, row % size + end - row});
        }
    });
}

inline void delta_net(const RecurrenceJob& job, const Worker& worker) {
    const int64_t* counts = job.node->src[kDeltaValues]->ne;
    const bool wide = counts[2] >= WideDeltaNet::kMinTokens && counts[0] % WideDeltaNet::kRows == 0;
    (wide ? advance_bands<WideDeltaNet> : advance_bands<NarrowDeltaNet>)(job, worker);
}

}  // namespace llamakv::ISA

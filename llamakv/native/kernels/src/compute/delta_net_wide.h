// A delta net's recurrence for many tokens, a few at a time. With S as it was before those few,
//
//     delta[t]  = rate[t] * (value[t] - kept[t] * S key[t] - sum of (key[s] . key[t]) * d[s][t])
//     output[t] = kept[t] * S query[t] + sum of (key[s] . query[t]) * d[s][t]
//
// where kept[t] is the product of the decays up to t, and d[s][t] is an earlier delta as it has
// decayed by then. So S is read twice and written once for them all. It is transposed for the
// step, with its rows along the lanes, so that no sum crosses lanes.
#pragma once

#include "delta_net_head.h"

namespace llamakv::ISA {

class WideDeltaNet {
  public:
    static constexpr int kRows = 2 * kLanes;  // In a band.
    static constexpr int kMinTokens = 12;     // With fewer, transposing costs more than it saves.

    explicit WideDeltaNet(const DeltaHead& head) : head_(head), size_(head.size) {}

    void advance(Range rows) {
        for (first_ = 0; first_ < head_.tokens; first_ += kTokens) {
            count_ = smaller<int64_t>(kTokens, head_.tokens - first_);
            gather();
            for (int64_t row = rows.begin; row < rows.end; row += kRows) {
                float* band = head_.state.to + row * size_;
                if (first_ == 0) transpose_band<true>(head_.state.from + row * size_, band);
                step(row, band);
                if (first_ + kTokens >= head_.tokens) transpose_band<false>(band, band);
            }
        }
    }

  private:
    static constexpr int kTokens = kRegisters == 32 ? 6 : 3;

    // From kRows rows of size_ to size_ columns of kRows, or back.
    template <bool kToColumns>
    void transpose_band(const float* from, float* to) {
        for (int row = 0; row < kRows; row += kLanes) {
            for (int d = 0; d < size_; d += kLanes) {
                auto place = [&](bool in_columns, int i) {
                    return in_columns ? (d + i) * kRows + row : (row + i) * size_ + d;
                };
                Ints square[kLanes];
                UNROLL
                for (int i = 0; i < kLanes; i++)
                    square[i] = load<Ints>(from + place(!kToColumns, i));
                transpose(square);
                UNROLL
                for (int i = 0; i < kLanes; i++) store(spare_ + place(kToColumns, i), square[i]);
            }
        }
        std::memcpy(to, spare_, kRows * size_ * sizeof(float));
    }

    // A missing token has no key and no decay, so it changes nothing.
    void gather() {
        for (int t = 0; t < kTokens; t++) {
            for (int d = 0; d < size_; d += kLanes) {
                for (int which = kDeltaQueries; which <= kDeltaKeys; which++) {
                    store(
                        probes_[which][t] + d,
                        t < count_ ? load<Floats>(head_.source(which, first_ + t) + d) : Floats{});
                }
            }
            const float decay = t < count_ ? head_.decay(first_ + t) : 1;
            // What has all but vanished is dropped, since subnormal numbers are slow.
            auto decayed = [&](float x) { return x * decay > 1e-20f ? x * decay : 0; };
            kept_[t] = decayed(t ? kept_[t - 1] : 1);
            for (int s = 0; s <= t; s++) left_[s] = s < t ? decayed(left_[s]) : 1;
            for (int s = 0; s <= t; s += 2) {
                const int other = smaller(s + 1, t);
                Floats dots[4] = {};
                for (int d = 0; d < size_; d += kLanes) {
                    UNROLL
                    for (int i = 0; i < 4; i++) {
                        dots[i] += load<Floats>(probes_[kDeltaKeys][i < 2 ? s : other] + d) *
                                   load<Floats>(probes_[i % 2][t] + d);
                    }
                }
                store_sums(overlaps_[t][s], dots[0] * left_[s], dots[1] * left_[s],
                           dots[2] * left_[other], dots[3] * left_[other]);
            }
        }
    }

    void step(int64_t row, float* band) {
        Floats dots[2][kTokens][2] = {};
        for (int d = 0; d < size_; d++) {
            const Floats low = load<Floats>(band + d * kRows),
                         high = load<Floats>(band + d * kRows + kLanes);
            UNROLL
            for (int i = 0; i < 2 * kTokens; i++) {
                const Floats probe = splat(probes_[i % 2][i / 2][d]);
                dots[i % 2][i / 2][0] += low * probe, dots[i % 2][i / 2][1] += high * probe;
            }
        }
        const float scale = 1 / __builtin_sqrtf(static_cast<float>(size_));
        Floats deltas[kTokens][2] = {};
        UNROLL
        for (int t = 0; t < kTokens; t++) {
            if (t >= count_) continue;
            UNROLL
            for (int half = 0; half < 2; half++) {
                const int64_t at = row + half * kLanes;
                Floats error = load<Floats>(head_.source(kDeltaValues, first_ + t) + at) -
                               kept_[t] * dots[kDeltaKeys][t][half];
                Floats output = kept_[t] * dots[kDeltaQueries][t][half];
                UNROLL
                for (int s = 0; s < t; s++) error -= overlaps_[t][s][kDeltaKeys] * deltas[s][half];
                deltas[t][half] = error * head_.rate(first_ + t);
                UNROLL
                for (int s = 0; s <= t; s++)
                    output += overlaps_[t][s][kDeltaQueries] * deltas[s][half];
                store(head_.output(first_ + t) + at, output * scale);
                // Tokens lie far apart, where the CPU will not look.
                const int64_t later = first_ + kTokens + t;
                for (int which = kDeltaQueries; which <= kDeltaValues; which++) {
                    prefetch(head_.source(which, later) + at);
                }
                prefetch(head_.output(later) + at);
            }
        }
        UNROLL
        for (int t = 0; t < kTokens; t++) deltas[t][0] *= left_[t], deltas[t][1] *= left_[t];
        const Floats kept = splat(kept_[kTokens - 1]);
        const float* next = head_.state.from + (row + kRows) * size_;
        const bool cold = first_ == 0;
        for (int d = 0, size = size_; d < size; d++, band += kRows) {
            for (int at = 0; cold && at < kRows; at += 16) prefetch(next + d * kRows + at);
            Floats low = load<Floats>(band) * kept, high = load<Floats>(band + kLanes) * kept;
            UNROLL
            for (int t = 0; t < kTokens; t++) {
                const Floats key = splat(probes_[kDeltaKeys][t][d]);
                low += deltas[t][0] * key, high += deltas[t][1] * key;
            }
            store(band, low), store(band + kLanes, high);
        }
    }

    const DeltaHead head_;
    const int size_;
    int64_t first_;  // The tokens in hand.
    int count_;
    // Their queries and keys. The padding keeps them from falling into the same few cache sets.
    alignas(64) float probes_[2][kTokens][kMaxStateSize + 16];
    float kept_[kTokens], left_[kTokens];  // What is left of S at each, and of each at the last.
    float overlaps_[kTokens][kTokens + 1][2];  // Of token t's query and key with key s, decayed.
    alignas(64) float spare_[kRows * kMaxStateSize];
};

}  // namespace llamakv::ISA

// Weights in blocks of 32 under one scale: Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL and MXFP4.
#pragma once

#include "panel.h"

namespace llamakv::ISA {

template <class Block>
struct Panel32 {
    using Source = Block;
    using Code = Encoding<Block>;
    // Shorter runs get scales of their own, which makes up for their activations' wider range.
    static constexpr int kRun = kRunColumns<Code>;
    using Bytes = Activations<32, Code::kZero, kRun, kRun>;
    using Input = std::conditional_t<Code::kHasMins, WithTotal<Bytes>, Bytes>;
    static_assert(kRun == 32 || !Code::kHasMins);

    template <class Sources>
    INLINE void set_rows(int half, Sources source) {
        DecodedBlock blocks[kLanes];
        ROLLED
        for (int lane = 0; lane < kLanes; lane++) {
            const int row = half * kLanes + lane;
            const Source& block = source(row);
            decode(block, blocks[lane]);
            scales_[0][row] = block.scale;
            if constexpr (Code::kHasMins) scales_[1][row] = block.least;
        }
        Strip<Code>::template set_rows<1>(&strip_, half, blocks);
    }

    INLINE void get_row(int row, float* to) const {
        int8_t levels[32];
        strip_.get_row(row, levels);
        const float own = scale(row / kLanes)[row % kLanes];
        if constexpr (Code::kHasMins) {
            const float least = to_float(scales_[1][row]);
            for (int i = 0; i < 32; i++) to[i] = own * (levels[i] + Code::kZero) + least;
        } else {
            for (int i = 0; i < 32; i++) to[i] = own * levels[i];
        }
    }

    using Unpacked = UnpackedStrip;
    static constexpr unsigned kParts = 1;
    static constexpr bool kUnpackable = Code::kBits < 8;

    template <Reading kReading, int kTokens>
    INLINE void multiply(unsigned, Unpacked& unpacked, const Input* inputs,
                         Totals<kTokens>& totals) const {
        auto& sums = totals.sums;
        Floats own, firsts[kTokens][2];
        auto add = [&](int t, int half, Ints run, int first) {
            const Floats dot = to_floats(add_scaled(Ints{}, run, splat(kPairedRuns ? 0x10001 : 1)));
            const float theirs = inputs[t].scales[first / kRun];
            if (t == 0 && first + kRun == 32) own = scale(half);
            if (kRun == 32) {
                sums[t][half] += dot * (own * theirs);
            } else if (first == 0) {
                firsts[t][half] = dot * theirs;
            } else {
                sums[t][half] += (dot * theirs + firsts[t][half]) * own;
            }
        };
        for_each_run<kTokens, kRun>(read<kReading>(strip_, unpacked), 0, inputs, add);
    }

    template <int kTokens>
    INLINE void finish(const Input* inputs, Totals<kTokens>& totals) const {
        if constexpr (Code::kHasMins) {
            UNROLL
            for (int half = 0; half < 2; half++) {
                const Floats own = middle(half);
                UNROLL
                for (int t = 0; t < kTokens; t++) totals.sums[t][half] += own * inputs[t].total;
            }
        }
    }

    template <class Take>
    INLINE void weights(int half, Take take) const {
        if constexpr (Code::kHasMins) {
            const Floats own = middle(half);
            strip_.weights(half, scale(half), [&](int pair, Floats even, Floats odd) {
                take(pair, even + own, odd + own);
            });
        } else {
            strip_.weights(half, scale(half), take);
        }
    }

    INLINE Ints levels(int step, int half) const { return strip_.levels(step, half); }

    INLINE Floats scale(int half) const { return load_scales(scales_[0] + half * kLanes); }

  private:
    // The weight of level kZero, where there are minimums.
    INLINE Floats middle(int half) const {
        return load_halves(scales_[1] + half * kLanes) + scale(half) * float(Code::kZero);
    }

    Strip<Code> strip_;
    decltype(Block::scale) scales_[1 + Code::kHasMins][kPanelRows];  // And then the minimums.
};

// With AVX2 its sums then lie in memory, and yet that is 3% faster on Zen 3.
template <>
inline constexpr int kBatchTokensOf<Panel32<BlockQ4_0>> = kRegisters == 32 || kPairedRuns ? 6 : 4;

}  // namespace llamakv::ISA

// Weights in blocks of 32 under one scale: Q4_0, Q5_0, Q8_0, IQ4_NL and MXFP4.
#pragma once

#include "panel.h"

namespace llamakv::ISA {

template <class Block>
struct Panel32 {
    using Source = Block;
    using Code = Encoding<Block>;
    // Shorter runs get scales of their own, which makes up for their activations' wider range.
    static constexpr int kRun = kRunColumns<Code>;
    using Input = Activations<32, Code::kZero, kRun, kRun>;

    INLINE void set_row(int row, const Source& source) {
        DecodedBlock block;
        decode(source, block);
        strip_.set_row(row, block.codes);
        scales_[row] = source.scale;
    }

    INLINE void get_row(int row, float* to) const {
        int8_t levels[32];
        strip_.get_row(row, levels);
        const float own = scale(row / kLanes)[row % kLanes];
        for (int i = 0; i < 32; i++) to[i] = own * levels[i];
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
    INLINE void finish(const Input*, Totals<kTokens>&) const {}

    template <class Take>
    INLINE void weights(int half, Take take) const {
        strip_.weights(half, scale(half), take);
    }

    INLINE Ints levels(int step, int half) const { return strip_.levels(step, half); }

    INLINE Floats scale(int half) const {
        if constexpr (sizeof scales_[0] == sizeof(Half)) {
            return load_halves(scales_ + half * kLanes);
        } else {
            // MXFP4's is an exponent. Its levels are doubled, so this is half of that power of two.
            const Ints bytes = load_bytes(reinterpret_cast<const int8_t*>(scales_) + half * kLanes);
            return Floats(shift_left(bytes & 0xff, 23)) * 0.5f;
        }
    }

  private:
    Strip<Code> strip_;
    decltype(Block::scale) scales_[kPanelRows];
};

}  // namespace llamakv::ISA

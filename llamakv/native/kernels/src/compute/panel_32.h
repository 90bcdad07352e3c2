// Weights in blocks of 32 under one scale: Q4_0, Q5_0, Q8_0, IQ4_NL and MXFP4.
#pragma once

#include "panel.h"

namespace llamakv::ISA {

template <class Block>
struct Panel32 {
    using Source = Block;
    using Code = Encoding<Block>;
    using Input = Activations32<Code::kZero>;

    INLINE void set_row(int row, const Source& source) {
        DecodedBlock block;
        decode(source, block);
        strip_.set_row(row, block.codes);
        scales_[row] = source.scale;
    }

    template <int kTokens>
    INLINE void multiply(const Input* inputs, Floats (&sums)[kTokens][2], Lookahead& ahead) const {
        ahead.pass<sizeof(Panel32)>();
        auto start = [&](int t) { return Code::kZero ? splat(inputs[t].unbias) : Ints{}; };
        Ints dots[kTokens][2];
        UNROLL
        for (int t = 0; t < kTokens; t++) dots[t][0] = dots[t][1] = start(t);
        strip_.template multiply<kTokens, 8>(
            0, [&](int t) { return inputs[t].values; }, start,
            [&](int t, int half, Ints run) {
                dots[t][half] =
                    strip_.kPlain ? run : add_scaled(dots[t][half], run, run_scale(splat(1)));
            });
        UNROLL
        for (int half = 0; half < 2; half++) {
            const Floats scale = this->scale(half);
            UNROLL
            for (int t = 0; t < kTokens; t++) {
                sums[t][half] += to_floats(dots[t][half]) * (scale * inputs[t].scale);
            }
        }
    }

    template <class Take>
    INLINE void weights(int half, Take take) const {
        strip_.weights(half, scale(half), take);
    }

  private:
    INLINE Floats scale(int half) const {
        if constexpr (sizeof scales_[0] == sizeof(Half)) {
            return load_halves(scales_ + half * kLanes);
        } else {
            // MXFP4's is an exponent. Its levels are doubled, so this is half of that power of two.
            const Ints bytes = load_bytes(reinterpret_cast<const int8_t*>(scales_) + half * kLanes);
            return Floats(shift_left(bytes & 0xff, 23)) * 0.5f;
        }
    }

    Strip<Code> strip_;
    decltype(Block::scale) scales_[kPanelRows];
};

}  // namespace llamakv::ISA

// Q8_0 weights: 32 signed bytes under one scale.
#pragma once

#include "panel.h"

namespace llamakv::ISA {

struct PanelQ8 {
    using Source = BlockQ8_0;
    using Input = Activations32;
    static constexpr int kMaxTokens = kRegisters == 32 ? 6 : 4;

    uint32_t values[8][kPanelRows];
    Half scales[kPanelRows];

    INLINE void set_row(int row, const Source& source) {
        UNROLL
        for (int step = 0; step < 8; step++) {
            values[step][row] = load<uint32_t>(source.values + 4 * step) ^ kByteBias * 0x01010101u;
        }
        scales[row] = source.scale;
    }

    template <int kTokens>
    INLINE void multiply(const Input* inputs, Floats (&sums)[kTokens][2], Lookahead& ahead) const {
        ahead.pass<sizeof(PanelQ8)>();
        Ints dots[kTokens][2];
        UNROLL
        for (int t = 0; t < kTokens; t++) {
            dots[t][0] = dots[t][1] = kByteBias ? splat(inputs[t].unbias) : Ints{};
        }
        UNROLL
        for (int step = 0; step < 8; step++) {
            const Ints w[2] = {load<Ints>(values[step]), load<Ints>(values[step] + kLanes)};
            UNROLL
            for (int t = 0; t < kTokens; t++) {
                const Ints a = splat_word(inputs[t].values + 4 * step);
                dots[t][0] = dot_bytes(dots[t][0], w[0], a);
                dots[t][1] = dot_bytes(dots[t][1], w[1], a);
            }
        }
        UNROLL
        for (int half = 0; half < 2; half++) {
            const Floats scale = load_halves(scales + half * kLanes);
            UNROLL
            for (int t = 0; t < kTokens; t++) {
                sums[t][half] += to_floats(dots[t][half]) * (scale * inputs[t].scale);
            }
        }
    }
};

}  // namespace llamakv::ISA

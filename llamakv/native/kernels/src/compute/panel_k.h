// Q4_K, Q5_K and Q6_K weights: 256 values of kBits each, in groups with integer scales.
#pragma once

#include "k_quants.h"
#include "panel.h"

namespace llamakv::ISA {

template <class SourceBlock, int kBits>
struct PanelK {
    using Source = SourceBlock;
    using Input = Activations256;
    static constexpr int kMaxTokens = kRegisters == 32 ? 6 : 4;

    static constexpr bool kHasMins = kBits < 6;
    static constexpr int kGroups = kHasMins ? 8 : 16;
    static constexpr int kSteps = 64 / kGroups;  // A step is four columns.
    static constexpr int kHighBits = kBits - 4;
    // How many steps a running sum can take, from a whole group down.
    static constexpr int kStepMost = 4 * 127 * ((1 << kBits) - 1);
    static constexpr int kRunSteps = kRunLimit / kStepMost >= kSteps ? kSteps : kSteps / 2;
    static_assert(kRunSteps * kStepMost <= kRunLimit);

    // words[i] has the nibbles of steps 2i and 2i + 1. If there are higher bits, one more word has
    // those of all the steps.
    struct Group {
        uint32_t words[kSteps / 2 + (kHighBits > 0)][kPanelRows];
    };
    // The scales of two groups lie side by side, as dot_pairs wants them. Minimums follow scales.
    int8_t pairs[8][kPanelRows][2];
    Half scales[kHasMins ? 2 : 1][kPanelRows];
    Group groups[kGroups];

    INLINE void set_row(int row, const Source& source) {
        DecodedBlock block;
        decode(source, block);
        for (int g = 0; g < kGroups; g++) {
            uint32_t high = 0;
            UNROLL
            for (int step = 0; step < kSteps; step += 2) {
                const uint8_t* values = block.values + 4 * (g * kSteps + step);
                const uint32_t even = load<uint32_t>(values), odd = load<uint32_t>(values + 4);
                groups[g].words[step / 2][row] = (even & 0x0f0f0f0f) | (odd & 0x0f0f0f0f) << 4;
                high |= (even >> 4 & 0x03030303) << step * kHighBits;
                high |= (odd >> 4 & 0x03030303) << (step + 1) * kHighBits;
            }
            if constexpr (kHighBits > 0) groups[g].words[kSteps / 2][row] = high;
            pairs[g / 2][row][g % 2] = block.group_scales[g];
            if constexpr (kHasMins) pairs[4 + g / 2][row][g % 2] = block.group_mins[g];
        }
        scales[0][row] = block.scale;
        if constexpr (kHasMins) scales[1][row] = block.min_scale;
    }

    template <int kTokens>
    INLINE void multiply(const Input* inputs, Floats (&sums)[kTokens][2], Lookahead& ahead) const {
        ahead.pass<sizeof pairs + sizeof scales>();
        subtract_offsets<kTokens>(inputs, sums);
        Ints dots[kTokens][2] = {};
        for (int g = 0; g < kGroups; g++) {
            ahead.pass<sizeof(Group)>();
            add_group<kTokens>(g, inputs, dots);
        }
        UNROLL
        for (int half = 0; half < 2; half++) {
            const Floats scale = load_halves(scales[0] + half * kLanes);
            UNROLL
            for (int t = 0; t < kTokens; t++) {
                sums[t][half] += to_floats(dots[t][half]) * (scale * inputs[t].scale);
            }
        }
    }

  private:
    INLINE Ints values_at(int g, int step, int half) const {
        const Ints nibbles = load<Ints>(groups[g].words[step / 2] + half * kLanes);
        const Ints low = nibbles >> step % 2 * 4 & 0x0f0f0f0f;
        if constexpr (kHighBits == 0) {
            return low;
        } else {
            const Ints high = load<Ints>(groups[g].words[kSteps / 2] + half * kLanes);
            const int from = step * kHighBits;
            const Ints moved = from < 4 ? shift_left(high, 4 - from) : high >> (from - 4);
            return low | (moved & (kHighBits == 1 ? 0x10101010 : 0x30303030));
        }
    }

    INLINE Ints group_scale(int g, int half) const {
        const Ints pair = load_byte_pairs(pairs[g / 2][half * kLanes]);
        return run_scale(shift_left(pair, g % 2 ? 0 : 16) >> 16);
    }

    template <int kTokens>
    INLINE void add_group(int g, const Input* inputs, Ints (&dots)[kTokens][2]) const {
        UNROLL
        for (int first = 0; first < kSteps; first += kRunSteps) {
            Ints runs[kTokens][2] = {};
            UNROLL
            for (int step = first; step < first + kRunSteps; step++) {
                const Ints w[2] = {values_at(g, step, 0), values_at(g, step, 1)};
                UNROLL
                for (int t = 0; t < kTokens; t++) {
                    const Ints a = splat_word(inputs[t].values + 4 * (g * kSteps + step));
                    runs[t][0] = dot_small(runs[t][0], w[0], a);
                    runs[t][1] = dot_small(runs[t][1], w[1], a);
                }
            }
            UNROLL
            for (int half = 0; half < 2; half++) {
                const Ints scale = group_scale(g, half);
                UNROLL
                for (int t = 0; t < kTokens; t++) {
                    dots[t][half] = add_scaled(dots[t][half], runs[t][half], scale);
                }
            }
        }
    }

    // A group's offset is the same for all its weights, so it multiplies the activations' sum.
    template <int kTokens>
    INLINE void subtract_offsets(const Input* inputs, Floats (&sums)[kTokens][2]) const {
        UNROLL
        for (int half = 0; half < 2; half++) {
            Ints dots[kTokens] = {};
            UNROLL
            for (int g = 0; g < kGroups; g += 2) {
                const Ints offsets =
                    load_byte_pairs(pairs[(kHasMins ? 4 : 0) + g / 2][half * kLanes]);
                UNROLL
                for (int t = 0; t < kTokens; t++) {
                    const int16_t* totals = kHasMins ? inputs[t].sums_of_32 : inputs[t].sums_of_16;
                    dots[t] = dot_pairs(dots[t], offsets, splat_word(totals + g));
                }
            }
            const Floats scale =
                load_halves(scales[kHasMins] + half * kLanes) * (kHasMins ? 1.0f : 32.0f);
            UNROLL
            for (int t = 0; t < kTokens; t++) {
                sums[t][half] -= to_floats(dots[t]) * (scale * inputs[t].scale);
            }
        }
    }
};

}  // namespace llamakv::ISA

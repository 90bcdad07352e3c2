// Weights in blocks of 256, in groups with integer scales: Q3_K to Q6_K, and IQ4_XS.
#pragma once

#include <type_traits>

#include "group_scales.h"

namespace llamakv::ISA {

template <class Block>
struct PanelK {
    using Source = Block;
    using Code = Encoding<Block>;
    using Input = std::conditional_t<Code::kHasMins, ActivationsWithSums,
                                     Activations<256, Code::kZero, kRunColumns<Code>, 256>>;

    INLINE void set_row(int row, const Source& source) {
        DecodedBlock block;
        decode(source, block);
        for (int s = 0; s < kStrips; s++) strips_[s].set_row(row, block.codes + 32 * s);
        groups_.set_row(row, block);
        scales_[0][row] = block.scale;
        if constexpr (kHasMins) scales_[1][row] = block.min_scale;
    }

    INLINE void get_row(int row, float* to) const {
        int8_t levels[256];
        ROLLED
        for (int s = 0; s < kStrips; s++) strips_[s].get_row(row, levels + 32 * s);
        ROLLED
        for (int g = 0; g < kGroups; g++) {
            const float scale = factor(g, row / kLanes)[row % kLanes];
            const float least = minimum(g, row / kLanes)[row % kLanes];
            for (int i = g * Code::kGroup; i < (g + 1) * Code::kGroup; i++)
                to[i] = scale * levels[i] - least;
        }
    }

    struct Unpacked {
        UnpackedStrip strips[8];
        Ints group_scales[256 / Code::kGroup][2];
    };
    static constexpr unsigned kParts = 8;
    static constexpr bool kUnpackable = true;

    template <Reading kReading, int kTokens>
    INLINE void multiply(unsigned s, Unpacked& unpacked, const Input* inputs,
                         Totals<kTokens>& totals) const {
        Ints scale;
        auto add = [&](int t, int half, Ints run, int first) {
            const unsigned g = s * kStripGroups + first / Code::kGroup;
            if (t == 0) {
                scale = kReading == Reading::kUnpacked ? unpacked.group_scales[g][half]
                                                       : groups_.for_runs(g, half);
                if (kReading == Reading::kUnpacking) unpacked.group_scales[g][half] = scale;
            }
            totals.dots[t][half] = add_scaled(totals.dots[t][half], run, scale);
        };
        for_each_run<kTokens, kRunColumns<Code>>(read<kReading>(strips_[s], unpacked.strips[s]), s,
                                                 inputs, add);
    }

    template <int kTokens>
    INLINE void finish(const Input* inputs, Totals<kTokens>& totals) const {
        UNROLL
        for (int half = 0; half < 2; half++) {
            UNROLL
            for (int t = 0; t < kTokens; t++) {
                Floats product = to_floats(totals.dots[t][half]) * scale(0, half);
                if constexpr (kHasMins) product -= offset(inputs[t], half) * scale(1, half);
                totals.sums[t][half] += product * inputs[t].scales[0];
                totals.dots[t][half] = Ints{};
            }
        }
    }

    // The scale under which a row's weights fit bytes. Its steps are about a quarter of those in
    // Q6_K's coarsest group, and a 16th of Q4_K's.
    INLINE Floats byte_scale(int half) const {
        Floats most = splat(1e-30f);
        for (int g = 0; g < kGroups; g++) {
            const Floats scale = factor(g, half), minimum = this->minimum(g, half);
            const Floats lowest = scale * float(Code::kLeast) - minimum;
            const Floats highest = scale * float(Code::kMost) - minimum;
            most = max(most, max(abs(lowest), abs(highest)));
        }
        // Rounding the factors in `bytes` may add half a step, so one is kept spare.
        return most * (1.0f / 126);
    }

    // Calls take(step, four) with a strip's weights times `inverse`, rounded to bytes.
    template <class Take>
    INLINE void bytes(int strip, int half, Floats inverse, Take take) const {
        // The arithmetic is on 16-bit halves, with eight bits of fraction. It may wrap on the way.
        typedef uint16_t Words __attribute__((vector_size(sizeof(Ints))));
        const Floats unit = inverse * 256.0f;
        // Levels are read as unsigned, so signed ones get the bias that they have with VNNI.
        constexpr int kBias = Code::kLeast + Code::kZero < 0 ? 128 : 0;
        UNROLL
        for (int part = 0; part < kStripGroups; part++) {
            const int g = strip * kStripGroups + part;
            const Ints scale = round_to_int(factor(g, half) * unit);
            const Ints shift =
                128 - scale * (Code::kZero + kBias) - round_to_int(minimum(g, half) * unit);
            const Words times = Words(twice(scale)), plus = Words(twice(shift));
            UNROLL
            for (int step = part * kSteps; step < (part + 1) * kSteps; step++) {
                const Words levels =
                    Words(strips_[strip].levels(step, half)) ^ uint16_t(kBias * 0x101);
                const Words even = (levels & 255) * times + plus,
                            odd = (levels >> 8) * times + plus;
                take(step, Ints(even >> 8) | (Ints(odd) & int32_t(0xff00ff00)));
            }
        }
    }

  private:
    static constexpr bool kHasMins = Code::kHasMins;
    static constexpr int kStrips = 8, kGroups = 256 / Code::kGroup;
    static constexpr int kStripGroups = kGroups / kStrips, kSteps = Code::kGroup / 4;

    INLINE Floats scale(int which, int half) const {
        return load_halves(scales_[which] + half * kLanes);
    }

    static INLINE Floats of_group(Ints pair, int g) {
        return to_floats(shift_left(pair, g % 2 ? 0 : 16) >> 16);
    }

    INLINE Floats factor(int g, int half) const {
        return scale(0, half) * of_group(groups_.scales(g / 2, half), g);
    }

    INLINE Floats minimum(int g, int half) const {
        if constexpr (kHasMins) return scale(1, half) * of_group(groups_.mins(g / 2, half), g);
        return Floats{};
    }

    // A group's minimum is the same for all its weights, so it multiplies the activations' sum.
    INLINE Floats offset(const Input& input, int half) const {
        Ints total{};
        UNROLL
        for (int g = 0; g < kGroups; g += 2) {
            total = dot_pairs(total, groups_.mins(g / 2, half), splat_word(input.sums + g));
        }
        return to_floats(total);
    }

    // Without VNNI, taking six bits apart costs wide steps as much as it saves a stream.
    std::conditional_t<kHasMins && !kPairedRuns, SixBitScales, ByteScales<kGroups, kHasMins>>
        groups_;
    Half scales_[kHasMins ? 2 : 1][kPanelRows];
    Strip<Code> strips_[kStrips];
};

}  // namespace llamakv::ISA

// Weights in blocks of 256, in groups with integer scales: Q2_K to Q6_K, and IQ2 to IQ4_XS.
#pragma once

#include <type_traits>

#include "group_scales.h"

namespace llamakv::ISA {

// The types that may be rounded to bytes. In Q2_K and the IQ2 types, that takes SmolLM2-135M's
// perplexity 2 to 4% from llama.cpp's. In IQ3_XXS it adds 0.5%.
template <class Block>
constexpr bool kRoundsWell = std::is_same_v<Block, BlockQ3_K> || std::is_same_v<Block, BlockQ4_K> ||
                             std::is_same_v<Block, BlockQ5_K> || std::is_same_v<Block, BlockQ6_K> ||
                             std::is_same_v<Block, BlockIQ4_XS>;

template <class Block>
struct PanelK {
    using Source = Block;
    using Code = Encoding<Block>;
    using Input = std::conditional_t<Code::kHasMins, ActivationsWithSums<Code::kGroup>,
                                     Activations<256, Code::kZero, kRunColumns<Code>, 256>>;

    template <class Sources>
    INLINE void set_rows(int half, Sources source) {
        DecodedBlock blocks[kLanes];
        ROLLED
        for (int lane = 0; lane < kLanes; lane++)
            decode(source(half * kLanes + lane), blocks[lane]);
        // A load would stall if it followed at once on the smaller stores that it spans.
        ROLLED
        for (int lane = 0; lane < kLanes; lane++) {
            const int row = half * kLanes + lane;
            groups_.set_row(row, blocks[lane]);
            scales_[0][row] = blocks[lane].scale;
            if constexpr (kHasMins) scales_[1][row] = blocks[lane].min_scale;
        }
        Strip<Code>::template set_rows<kStrips>(strips_, half, blocks);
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
        Ints offsets[kTokens][2] = {};
        if constexpr (kHasMins) add_offsets(inputs, offsets);
        UNROLL
        for (int half = 0; half < 2; half++) {
            UNROLL
            for (int t = 0; t < kTokens; t++) {
                Floats product = to_floats(totals.dots[t][half]) * scale(0, half);
                if constexpr (kHasMins) product -= to_floats(offsets[t][half]) * scale(1, half);
                totals.sums[t][half] += product * inputs[t].scales[0];
                totals.dots[t][half] = Ints{};
            }
        }
    }

    // One strip, which gives its weights as a block of 32 does.
    struct Part {
        const PanelK& panel;
        int s;

        template <class Take>
        INLINE void weights(int half, Take take) const {
            Floats factors[kStripGroups], minimums[kStripGroups];
            UNROLL
            for (int g = 0; g < kStripGroups; g++) {
                factors[g] = panel.factor(s * kStripGroups + g, half);
                minimums[g] = panel.minimum(s * kStripGroups + g, half);
            }
            panel.strips_[s].weights(half, splat(1.0f), [&](int pair, Floats even, Floats odd) {
                const int g = 2 * pair / Code::kGroup;
                take(pair, even * factors[g] - minimums[g], odd * factors[g] - minimums[g]);
            });
        }
    };

    // Calls take(strip, step, four) with half of the rows rounded to signed bytes, and returns
    // their scale. Its steps are about a quarter of those in Q6_K's coarsest group, and a 16th of
    // Q4_K's.
    template <class Take>
    INLINE Floats to_bytes(int half, Take take) const {
        Floats factors[kGroups], minimums[kGroups], most = splat(1e-30f);
        UNROLL
        for (int g = 0; g < kGroups; g++) {
            factors[g] = factor(g, half), minimums[g] = minimum(g, half);
            if constexpr (kHasMins) {
                static_assert(Code::kLeast == 0);
                const Floats highest = factors[g] * float(Code::kMost) - minimums[g];
                most = max(most, max(abs(minimums[g]), abs(highest)));
            } else {
                most = max(most, abs(factors[g] * float(std::max(-Code::kLeast, Code::kMost))));
            }
        }
        // Rounding the factors may add half a step, so one is kept spare.
        const Floats own = most * (1.0f / 126), unit = 256.0f / own;
        // The arithmetic is on 16-bit halves, with eight bits of fraction. It may wrap on the way.
        typedef uint16_t Words __attribute__((vector_size(sizeof(Ints))));
        // Levels are read as unsigned, so signed ones get the bias that they have with VNNI.
        constexpr int kBias = Code::kLeast + Code::kZero < 0 ? 128 : 0;
        ROLLED
        for (unsigned s = 0; s < kStrips; s++) {
            UNROLL
            for (int part = 0; part < kStripGroups; part++) {
                const int g = s * kStripGroups + part;
                const Words times = Words(twice(round_to_int(factors[g] * unit)));
                Words plus = 128 - times * uint16_t(Code::kZero + kBias);
                if constexpr (kHasMins) plus -= Words(twice(round_to_int(minimums[g] * unit)));
                UNROLL
                for (int step = part * kSteps; step < (part + 1) * kSteps; step++) {
                    const Words levels =
                        Words(strips_[s].levels(step, half)) ^ uint16_t(kBias * 0x101);
                    const Words even = (levels & 255) * times + plus,
                                odd = (levels >> 8) * times + plus;
                    take(s, step, high_bytes(Ints(even), Ints(odd)));
                }
            }
        }
        return own;
    }

  private:
    static constexpr bool kHasMins = Code::kHasMins;
    static constexpr int kStrips = 8, kGroups = 256 / Code::kGroup;
    static constexpr int kStripGroups = kGroups / kStrips, kSteps = Code::kGroup / 4;

    INLINE Floats scale(int which, int half) const {
        return load_halves(scales_[which] + half * kLanes) * Code::kUnit;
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
    template <int kTokens>
    INLINE void add_offsets(const Input* inputs, Ints (&offsets)[kTokens][2]) const {
        UNROLL
        for (int g = 0; g < kGroups; g += 2) {
            const Ints mins[2] = {groups_.mins(g / 2, 0), groups_.mins(g / 2, 1)};
            UNROLL
            for (int t = 0; t < kTokens; t++) {
                const Ints sums = splat_word(inputs[t].sums + g);
                offsets[t][0] = dot_pairs(offsets[t][0], mins[0], sums);
                offsets[t][1] = dot_pairs(offsets[t][1], mins[1], sums);
            }
        }
    }

    // Without VNNI, taking six bits apart costs wide steps as much as it saves a stream.
    using WithMins = std::conditional_t<kPairedRuns, ByteScales<8, true>, SixBitScales>;
    std::conditional_t<kHasMins, std::conditional_t<kGroups == 16, NibbleScales, WithMins>,
                       ByteScales<kGroups, false>>
        groups_;
    Half scales_[kHasMins ? 2 : 1][kPanelRows];
    Strip<Code> strips_[kStrips];
};

}  // namespace llamakv::ISA

// The integer scales of a panel's groups, in one block of 256 columns.
//
// They are read two groups at a time, as a 16-bit pair for each row, which is what dot_pairs takes.
#pragma once

#include "panel.h"

namespace llamakv::ISA {

template <int kGroups, bool kHasMins>
class ByteScales {
  public:
    INLINE void set_row(int row, const DecodedBlock& block) {
        UNROLL
        for (int g = 0; g < kGroups; g += 2) {
            std::memcpy(pairs_[g / 2][row], block.group_scales + g, 2);
            if (kHasMins) std::memcpy(pairs_[kFirstMin + g / 2][row], block.group_mins + g, 2);
        }
    }

    INLINE Ints scales(unsigned pair, int half) const {
        return load_byte_pairs(pairs_[pair][half * kLanes]);
    }

    // One group's, as add_scaled takes it.
    INLINE Ints for_runs(unsigned g, int half) const {
        return run_scale(scales(g / 2, half), g % 2);
    }

    INLINE Ints mins(unsigned pair, int half) const { return scales(kFirstMin + pair, half); }

  private:
    static constexpr int kFirstMin = kHasMins ? kGroups / 2 : 0;

    int8_t pairs_[kFirstMin + kGroups / 2][kPanelRows][2];
};

// Sixteen scales and sixteen minimums, in four bits each.
class NibbleScales {
  public:
    INLINE void set_row(int row, const DecodedBlock& block) {
        UNROLL
        for (int g = 0; g < 16; g += 2) {
            const int two =
                load<uint16_t>(block.group_scales + g) | load<uint16_t>(block.group_mins + g) << 4;
            store(pairs_[g / 2][row], static_cast<uint16_t>(two));
        }
    }

    INLINE Ints scales(unsigned pair, int half) const { return both(pair, half) & kNibbles; }

    INLINE Ints for_runs(unsigned g, int half) const {
        return run_scale(scales(g / 2, half), g % 2);
    }

    INLINE Ints mins(unsigned pair, int half) const { return both(pair, half) >> 4 & kNibbles; }

  private:
    static constexpr int32_t kNibbles = 0x000f000f;

    INLINE Ints both(unsigned pair, int half) const {
        return load_byte_pairs(pairs_[pair][half * kLanes]);
    }

    int8_t pairs_[8][kPanelRows][2];
};

// Eight scales and eight minimums, in six bits each as in the file: a stream's time is its bytes.
// Each half of a word has two of them, and four bits of the last minimums.
class SixBitScales {
  public:
    INLINE void set_row(int row, const DecodedBlock& block) {
        auto pair = [](const int8_t* two) { return uint32_t(two[0] | two[1] << 16); };
        const int8_t *scales = block.group_scales, *mins = block.group_mins;
        uint32_t spare = 0;
        UNROLL
        for (int w = 0; w < 2; w++) {
            const uint32_t split = pair(mins + 4 + 2 * w);
            words_[w][row] =
                pair(scales + 4 * w) | pair(scales + 4 * w + 2) << 6 | (split & kLowBits) << 12;
            spare |= (split & kHighBits) << (8 + 2 * w);
        }
        words_[2][row] = pair(mins) | pair(mins + 2) << 6 | spare;
    }

    INLINE Ints scales(unsigned pair, int half) const {
        return (word(pair / 2, half) >> int(pair % 2 * 6)) & (kLowBits | kHighBits);
    }

    // A plain integer, so this class is not for paired runs.
    INLINE Ints for_runs(unsigned g, int half) const {
        static constexpr int32_t kShifts[4] = {0, 16, 6, 22};
        return (word(g / 4, half) >> kShifts[g % 4]) & 63;
    }

    INLINE Ints mins(unsigned pair, int half) const {
        if (pair < 2) return scales(4 + pair, half);
        const int w = pair - 2;
        return ((word(w, half) >> 12) & kLowBits) | ((word(2, half) >> (8 + 2 * w)) & kHighBits);
    }

  private:
    static constexpr int32_t kLowBits = 0x000f000f, kHighBits = 0x00300030;

    INLINE Ints word(int w, int half) const { return load<Ints>(words_[w] + half * kLanes); }

    uint32_t words_[3][kPanelRows];
};

}  // namespace llamakv::ISA

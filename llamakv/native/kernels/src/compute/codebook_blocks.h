// Decodes the blocks that index a codebook, to the form in encodings.h.
#pragma once

#include "encodings.h"

namespace llamakv::ISA {

// Each bit of a byte, moved to a byte of its own. Of seven signs, an eighth makes their count even.
struct Signs {
    uint64_t of_eight[256], of_seven[128];

    constexpr Signs() : of_eight{}, of_seven{} {
        for (int bits = 0; bits < 256; bits++) {
            for (int i = 0; i < 8; i++) of_eight[bits] |= uint64_t(bits >> i & 1) << 8 * i;
            if (!__builtin_parity(bits)) of_seven[bits & 127] = of_eight[bits];
        }
    }
};
inline constexpr Signs kSigns;

// Writes the codes of the weights from 8 * `at` on. Four-wide entries come in twos.
template <class Book>
INLINE void decode_eight(DecodedBlock& out, int at, uint64_t signs, int index, int second = 0) {
    uint64_t places;
    if constexpr (Book::kWidth == 8) {
        places = load<uint64_t>(Book::entries[index]);
    } else {
        places = load<uint32_t>(Book::entries[index]) |
                 uint64_t{load<uint32_t>(Book::entries[second])} << 32;
    }
    store(out.codes + 8 * at, places + signs * (sizeof Book::kSizes / sizeof(int)));
}

INLINE int8_t odd_scale(unsigned nibble) { return static_cast<int8_t>(2 * (nibble & 15) + 1); }

template <int kBytes>
INLINE void decode_odd_scales(const uint8_t (&nibbles)[kBytes], DecodedBlock& out) {
    UNROLL
    for (int at = 0; at < kBytes; at += 4) {
        // Each step moves half of the nibbles apart, until each has a byte.
        uint64_t x = load<uint32_t>(nibbles + at);
        x = (x | x << 16) & 0x0000ffff0000ffff;
        x = (x | x << 8) & 0x00ff00ff00ff00ff;
        x = (x | x << 4) & 0x0f0f0f0f0f0f0f0f;
        store(out.group_scales + 2 * at, 2 * x + 0x0101010101010101);
    }
}

// Shifting down turns place p among the three sizes into place 2 - p among their negatives.
INLINE void decode_shifted(DecodedBlock& out, int at, int index, uint64_t down) {
    const uint64_t places = load<uint64_t>(OneBitCodebook::entries[index]);
    store(out.codes + 8 * at, places + ((0x0505050505050505 - 2 * places) & -down));
}

INLINE void decode(const BlockIQ1_S& block, DecodedBlock& out) {
    out.scale = block.scale;
    ROLLED
    for (int s = 0; s < 8; s++) {
        const unsigned bits = block.high[s];
        out.group_scales[s] = odd_scale(bits >> 12 & 7);
        UNROLL
        for (int i = 0; i < 4; i++) {
            decode_shifted(out, 4 * s + i, block.low[4 * s + i] | (bits >> 3 * i & 7) << 8,
                           bits >> 15);
        }
    }
}

INLINE void decode(const BlockIQ1_M& block, DecodedBlock& out) {
    out.scale = 0;
    ROLLED
    for (int quarter = 0; quarter < 4; quarter++) {
        const unsigned groups = block.groups[quarter],
                       high = load<uint32_t>(block.high + 4 * quarter);
        out.scale |= groups >> 12 << 4 * quarter;
        UNROLL
        for (int i = 0; i < 4; i++)
            out.group_scales[4 * quarter + i] = odd_scale(groups >> 3 * i & 7);
        UNROLL
        for (int i = 0; i < 8; i++) {
            const int at = 8 * quarter + i;
            decode_shifted(out, at, block.low[at] | (high >> 4 * i & 7) << 8,
                           high >> (4 * i + 3) & 1);
        }
    }
}

INLINE void decode(const BlockIQ2_XXS& block, DecodedBlock& out) {
    out.scale = block.scale;
    ROLLED
    for (int s = 0; s < 8; s++) {
        const uint32_t bits = load<uint32_t>(block.strips[s].signs_and_group);
        out.group_scales[s] = odd_scale(bits >> 28);
        UNROLL
        for (int i = 0; i < 4; i++) {
            decode_eight<BlockIQ2_XXS::Book>(out, 4 * s + i, kSigns.of_seven[bits >> 7 * i & 127],
                                             block.strips[s].indices[i]);
        }
    }
}

INLINE void decode(const BlockIQ2_XS& block, DecodedBlock& out) {
    out.scale = block.scale;
    decode_odd_scales(block.groups, out);
    for (int i = 0; i < 32; i++) {
        const unsigned bits = block.indices_and_signs[i];
        decode_eight<BlockIQ2_XS::Book>(out, i, kSigns.of_seven[bits >> 9], bits & 511);
    }
}

INLINE void decode(const BlockIQ2_S& block, DecodedBlock& out) {
    out.scale = block.scale;
    decode_odd_scales(block.groups, out);
    ROLLED
    for (int s = 0; s < 8; s++) {
        UNROLL
        for (int i = 0; i < 4; i++) {
            const int index = block.low[4 * s + i] | (block.high[s] >> 2 * i & 3) << 8;
            decode_eight<BlockIQ2_S::Book>(out, 4 * s + i, kSigns.of_eight[block.signs[4 * s + i]],
                                           index);
        }
    }
}

INLINE void decode(const BlockIQ3_XXS& block, DecodedBlock& out) {
    out.scale = block.scale;
    ROLLED
    for (int s = 0; s < 8; s++) {
        const uint32_t bits = load<uint32_t>(block.signs_and_group[s]);
        out.group_scales[s] = odd_scale(bits >> 28);
        UNROLL
        for (int i = 0; i < 4; i++) {
            const uint8_t* two = block.indices + 8 * s + 2 * i;
            decode_eight<BlockIQ3_XXS::Book>(out, 4 * s + i, kSigns.of_seven[bits >> 7 * i & 127],
                                             two[0], two[1]);
        }
    }
}

INLINE void decode(const BlockIQ3_S& block, DecodedBlock& out) {
    out.scale = block.scale;
    decode_odd_scales(block.groups, out);
    ROLLED
    for (int s = 0; s < 8; s++) {
        auto index = [&](int i) { return block.low[8 * s + i] | (block.high[s] >> i & 1) << 8; };
        UNROLL
        for (int i = 0; i < 4; i++) {
            decode_eight<BlockIQ3_S::Book>(out, 4 * s + i, kSigns.of_eight[block.signs[4 * s + i]],
                                           index(2 * i), index(2 * i + 1));
        }
    }
}

}  // namespace llamakv::ISA

// Decodes GGUF's K-quant blocks to one form, in which weight i of group g is
//
//     scale * group_scales[g] * values[i] - min_scale * group_mins[g]
//
// Q6_K has no minimums. Its values are offset by 32 instead.
#pragma once

#include "../simd/vector.h"

namespace llamakv::ISA {

struct DecodedBlock {
    uint8_t values[256];
    int8_t group_scales[16], group_mins[8];
    Half scale, min_scale;
};

// Q4_K and Q5_K keep eight 6-bit scales and minimums in 12 bytes. The first four of each have a
// byte apiece, whose two spare bits top up the last four's nibbles.
template <class Block>
INLINE void decode_groups_and_nibbles(const Block& block, DecodedBlock& out) {
    out.scale = block.scale;
    out.min_scale = block.min_scale;
    const uint32_t scales = load<uint32_t>(block.groups), mins = load<uint32_t>(block.groups + 4);
    const uint32_t nibbles = load<uint32_t>(block.groups + 8);
    store(out.group_scales, scales & 0x3f3f3f3f);
    store(out.group_mins, mins & 0x3f3f3f3f);
    store(out.group_scales + 4, (nibbles & 0x0f0f0f0f) | (scales >> 2 & 0x30303030));
    store(out.group_mins + 4, (nibbles >> 4 & 0x0f0f0f0f) | (mins >> 2 & 0x30303030));
    UNROLL
    for (int g = 0; g < 8; g++) {
        for (int i = 0; i < 32; i++) {
            out.values[32 * g + i] = block.low[g / 2 * 32 + i] >> g % 2 * 4 & 15;
        }
    }
}

INLINE void decode(const BlockQ4_K& block, DecodedBlock& out) {
    decode_groups_and_nibbles(block, out);
}

INLINE void decode(const BlockQ5_K& block, DecodedBlock& out) {
    decode_groups_and_nibbles(block, out);
    UNROLL
    for (int g = 0; g < 8; g++) {
        for (int i = 0; i < 32; i++) out.values[32 * g + i] |= (block.high[i] >> g & 1) << 4;
    }
}

INLINE void decode(const BlockQ6_K& block, DecodedBlock& out) {
    out.scale = block.scale;
    std::memcpy(out.group_scales, block.groups, sizeof block.groups);
    UNROLL
    for (int run = 0; run < 8; run++) {
        const int half = run / 4, quarter = run % 4;
        const uint8_t *low = block.low + 64 * half + quarter % 2 * 32,
                      *high = block.high + 32 * half;
        for (int i = 0; i < 32; i++) {
            out.values[32 * run + i] =
                (low[i] >> quarter / 2 * 4 & 15) | (high[i] >> 2 * quarter & 3) << 4;
        }
    }
}

}  // namespace llamakv::ISA

// Decodes GGUF's quantized blocks to one form, in which weight i of group g is
//
//     scale * kUnit * group_scales[g] * (level(codes[i]) - kZero) - min_scale * group_mins[g]
//
// A code is its own level, unless the type has a table. A block of 32 is one group, of scale one.
// If it has a minimum, that is the weight of level zero.
#pragma once

#include <algorithm>

#include "../simd/vector.h"

namespace llamakv::ISA {

struct DecodedBlock {
    uint8_t codes[256];
    int8_t group_scales[16], group_mins[16];
    Half scale, min_scale;
};

template <int kCodeBits, int kZeroLevel, int kGroupWeights = 32, bool kMins = false>
struct Linear {
    static constexpr int kBits = kCodeBits, kZero = kZeroLevel, kGroup = kGroupWeights;
    static constexpr int kTopLevel = (1 << kBits) - 1;
    static constexpr int kLeast = -kZero, kMost = kTopLevel - kZero;  // Of level - kZero.
    static constexpr bool kHasMins = kMins;
    static constexpr float kUnit = 1;

    static INLINE Ints levels(Ints codes) { return codes; }
};

template <int kZeroLevel, int kTop, int kGroupWeights, int... kValues>
struct Tabled : Linear<(sizeof...(kValues) > 8 ? 4 : 3), kZeroLevel, kGroupWeights> {
    static constexpr int kTopLevel = kTop;
    static constexpr int kLeast = std::min({kValues...}), kMost = std::max({kValues...});
    static constexpr uint8_t kTable[16] = {static_cast<uint8_t>(kValues + kZeroLevel)...};

    static INLINE Ints levels(Ints codes) { return look_up(kTable, codes); }
};

using NonLinear = Tabled<kByteBias, 255, 32,  //
                         -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>;
using TwiceE2M1 = Tabled<12, 24, 32, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12>;

// A codebook's sizes, and then their negatives.
template <class Book, int kGroupWeights>
struct Signed;
template <int kEntries, int kWidth, int kDivisor, int... kSizes, int kGroupWeights>
struct Signed<Codebook<kEntries, kWidth, kDivisor, kSizes...>, kGroupWeights>
    : Tabled<std::max({kSizes...}), 2 * std::max({kSizes...}), kGroupWeights, kSizes...,
             -kSizes...> {
    static constexpr float kUnit = 1.0f / kDivisor;
};

template <class Block>
struct Encoding;
// clang-format off
template <> struct Encoding<BlockQ4_0> : Linear<4, 8> {};
template <> struct Encoding<BlockQ5_0> : Linear<5, 16> {};
template <> struct Encoding<BlockQ4_1> : Linear<4, 8, 32, true> {};
template <> struct Encoding<BlockQ5_1> : Linear<5, 16, 32, true> {};
template <> struct Encoding<BlockQ8_0> : Linear<8, kByteBias> {};
template <> struct Encoding<BlockIQ4_NL> : NonLinear {};
template <> struct Encoding<BlockMXFP4> : TwiceE2M1 {};
template <> struct Encoding<BlockQ2_K> : Linear<2, 0, 16, true> {};
template <> struct Encoding<BlockQ3_K> : Linear<3, 4, 16> {};
template <> struct Encoding<BlockQ4_K> : Linear<4, 0, 32, true> {};
template <> struct Encoding<BlockQ5_K> : Linear<5, 0, 32, true> {};
template <> struct Encoding<BlockQ6_K> : Linear<6, 32, 16> {};
template <> struct Encoding<BlockIQ4_XS> : NonLinear {};
template <> struct Encoding<BlockIQ1_S> : Signed<BlockIQ1_S::Book, 32> {};
template <> struct Encoding<BlockIQ1_M> : Signed<BlockIQ1_M::Book, 16> {};
template <> struct Encoding<BlockIQ2_XXS> : Signed<BlockIQ2_XXS::Book, 32> {};
template <> struct Encoding<BlockIQ2_XS> : Signed<BlockIQ2_XS::Book, 16> {};
template <> struct Encoding<BlockIQ2_S> : Signed<BlockIQ2_S::Book, 16> {};
template <> struct Encoding<BlockIQ3_XXS> : Signed<BlockIQ3_XXS::Book, 32> {};
template <> struct Encoding<BlockIQ3_S> : Signed<BlockIQ3_S::Book, 32> {};
// clang-format on

typedef uint8_t Sixteen __attribute__((vector_size(16)));

INLINE void decode_nibbles(const uint8_t* bytes, uint8_t* codes) {
    typedef uint64_t Four __attribute__((vector_size(32)));
    const uint64_t first = load<uint64_t>(bytes), second = load<uint64_t>(bytes + 8);
    const Four both = Four{first, second, first, second} >> Four{0, 0, 4, 4} & 0x0f0f0f0f0f0f0f0f;
    std::memcpy(codes, &both, sizeof both);
}

// Of Q2_K's or Q3_K's weights from `at` on.
INLINE Sixteen two_bits(const uint8_t* low, int at) {
    return load<Sixteen>(low + at / 128 * 32 + at % 32) >> at / 32 % 4 * 2 & 3;
}

INLINE void decode(const BlockQ4_0& block, DecodedBlock& out) {
    decode_nibbles(block.low, out.codes);
}

INLINE void decode(const BlockMXFP4& block, DecodedBlock& out) {
    decode_nibbles(block.low, out.codes);
}

INLINE void decode(const BlockQ4_1& block, DecodedBlock& out) {
    decode_nibbles(block.low, out.codes);
}

template <class Block>
INLINE void decode_five_bits(const Block& block, DecodedBlock& out) {
    typedef uint64_t Two __attribute__((vector_size(16)));
    constexpr uint64_t kEach = 0x0101010101010101, kBits = 0x8040201008040201;
    UNROLL
    for (int half = 0; half < 2; half++) {
        const Two copies{block.high[2 * half] * kEach, block.high[2 * half + 1] * kEach};
        const Sixteen high = Sixteen(Sixteen(copies & kBits) != 0) & 16;
        store(out.codes + 16 * half, (load<Sixteen>(block.low) >> 4 * half & 15) | high);
    }
}

INLINE void decode(const BlockQ5_0& block, DecodedBlock& out) { decode_five_bits(block, out); }
INLINE void decode(const BlockQ5_1& block, DecodedBlock& out) { decode_five_bits(block, out); }

INLINE void decode(const BlockQ8_0& block, DecodedBlock& out) {
    for (int i = 0; i < 32; i++) out.codes[i] = static_cast<uint8_t>(block.values[i] + kByteBias);
}

INLINE void decode(const BlockQ2_K& block, DecodedBlock& out) {
    out.scale = block.scale;
    out.min_scale = block.min_scale;
    store(out.group_scales, load<Sixteen>(block.groups) & 15);
    store(out.group_mins, load<Sixteen>(block.groups) >> 4);
    UNROLL
    for (int at = 0; at < 256; at += 16) store(out.codes + at, two_bits(block.low, at));
}

INLINE void decode(const BlockQ3_K& block, DecodedBlock& out) {
    out.scale = block.scale;
    UNROLL
    for (int g = 0; g < 16; g += 4) {
        const uint32_t low = load<uint32_t>(block.groups + g % 8) >> g / 8 * 4 & 0x0f0f0f0f;
        const uint32_t high = load<uint32_t>(block.groups + 8) >> g / 4 * 2 & 0x03030303;
        // Takes 32 from each byte, with no borrow.
        store(out.group_scales + g, ((low | high << 4) + 0x60606060) ^ 0x80808080);
    }
    UNROLL
    for (int at = 0; at < 256; at += 16) {
        const Sixteen high = load<Sixteen>(block.high + at % 32) >> at / 32 & 1;
        store(out.codes + at, two_bits(block.low, at) | high << 2);
    }
}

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
            out.codes[32 * g + i] = block.low[g / 2 * 32 + i] >> g % 2 * 4 & 15;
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
        for (int i = 0; i < 32; i++) out.codes[32 * g + i] |= (block.high[i] >> g & 1) << 4;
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
            out.codes[32 * run + i] =
                (low[i] >> quarter / 2 * 4 & 15) | (high[i] >> 2 * quarter & 3) << 4;
        }
    }
}

INLINE void decode(const BlockIQ4_XS& block, DecodedBlock& out) {
    out.scale = block.scale;
    UNROLL
    for (int g = 0; g < 8; g++) {
        const int low = block.groups_low[g / 2] >> g % 2 * 4 & 15;
        const int high = block.groups_high >> 2 * g & 3;
        out.group_scales[g] = static_cast<int8_t>((low | high << 4) - 32);
        decode_nibbles(block.low + 16 * g, out.codes + 32 * g);
    }
}

}  // namespace llamakv::ISA

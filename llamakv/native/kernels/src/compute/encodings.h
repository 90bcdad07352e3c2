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

// Those of kLanes blocks of 32.
INLINE Floats load_scales(const Half* from) { return load_halves(from); }

// MXFP4's is an exponent. Its levels are doubled, so this is half of that power of two.
INLINE Floats load_scales(const uint8_t* from) {
    const Ints bytes = load_bytes(reinterpret_cast<const int8_t*>(from));
    return Floats(shift_left(bytes & 0xff, 23)) * 0.5f;
}

typedef uint8_t Sixteen __attribute__((vector_size(16)));

// The codes of 32 weights. It is a struct, since NEON has no such vector to pass.
struct Codes {
    typedef uint64_t Four __attribute__((vector_size(32)));
    // GCC would copy the bytes of one in halves, on which the next load of it stalls.
    typedef uint64_t Unaligned __attribute__((vector_size(32), aligned(1), may_alias));
    static constexpr uint64_t kEach = 0x0101010101010101;
    Four bytes;

    static INLINE Codes read(const void* from) { return {*static_cast<const Unaligned*>(from)}; }

    // The low nibbles of 16 bytes, and then their high ones.
    static INLINE Codes nibbles(const uint8_t* from) {
        const uint64_t first = load<uint64_t>(from), second = load<uint64_t>(from + 8);
        return {Four{first, second, first, second} >> Four{0, 0, 4, 4} & 15 * kEach};
    }

    // So many bits of each of 32 bytes, moved from one place to another.
    static INLINE Codes field(const uint8_t* from, int bits, int place, int to = 0) {
        const Four all = read(from).bytes;
        const Four moved = place > to ? all >> (place - to) : all << (to - place);
        return {moved & (((1 << bits) - 1) << to) * kEach};
    }

    // Each of 32 bits, as the fifth bit of a byte.
    static INLINE Codes fifth_bits(const uint8_t* from) {
        const uint64_t all = load<uint32_t>(from);
        Four spread = Four{all, all, all, all} >> Four{0, 8, 16, 24} & 255;
        spread = (spread | spread << 28) & 0x0000000f0000000f;
        spread = (spread | spread << 14) & 0x0003000300030003;
        return {(spread << 4 | spread << 11) & 16 * kEach};
    }

    INLINE Codes operator|(const Codes& other) const { return {bytes | other.bytes}; }
    INLINE void write(DecodedBlock& out, int strip = 0) const {
        *reinterpret_cast<Unaligned*>(out.codes + 32 * strip) = bytes;
    }
};

INLINE void decode(const BlockQ4_0& block, DecodedBlock& out) {
    Codes::nibbles(block.low).write(out);
}

INLINE void decode(const BlockMXFP4& block, DecodedBlock& out) {
    Codes::nibbles(block.low).write(out);
}

INLINE void decode(const BlockQ4_1& block, DecodedBlock& out) {
    Codes::nibbles(block.low).write(out);
}

template <class Block>
INLINE void decode_five_bits(const Block& block, DecodedBlock& out) {
    (Codes::nibbles(block.low) | Codes::fifth_bits(block.high)).write(out);
}

INLINE void decode(const BlockQ5_0& block, DecodedBlock& out) { decode_five_bits(block, out); }
INLINE void decode(const BlockQ5_1& block, DecodedBlock& out) { decode_five_bits(block, out); }

INLINE void decode(const BlockQ8_0& block, DecodedBlock& out) {
    Codes{Codes::read(block.values).bytes ^ kByteBias * Codes::kEach}.write(out);
}

INLINE void decode(const BlockQ2_K& block, DecodedBlock& out) {
    out.scale = block.scale;
    out.min_scale = block.min_scale;
    store(out.group_scales, load<Sixteen>(block.groups) & 15);
    store(out.group_mins, load<Sixteen>(block.groups) >> 4);
    UNROLL
    for (int s = 0; s < 8; s++) Codes::field(block.low + s / 4 * 32, 2, s % 4 * 2).write(out, s);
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
    for (int s = 0; s < 8; s++) {
        const Codes low = Codes::field(block.low + s / 4 * 32, 2, s % 4 * 2);
        (low | Codes::field(block.high, 1, s, 2)).write(out, s);
    }
}

// Q4_K and Q5_K keep eight 6-bit scales and minimums in 12 bytes. The first four of each have a
// byte apiece, whose two spare bits top up the last four's nibbles.
template <class Block>
INLINE void decode_six_bit_groups(const Block& block, DecodedBlock& out) {
    out.scale = block.scale;
    out.min_scale = block.min_scale;
    const uint32_t scales = load<uint32_t>(block.groups), mins = load<uint32_t>(block.groups + 4);
    const uint32_t nibbles = load<uint32_t>(block.groups + 8);
    store(out.group_scales, scales & 0x3f3f3f3f);
    store(out.group_mins, mins & 0x3f3f3f3f);
    store(out.group_scales + 4, (nibbles & 0x0f0f0f0f) | (scales >> 2 & 0x30303030));
    store(out.group_mins + 4, (nibbles >> 4 & 0x0f0f0f0f) | (mins >> 2 & 0x30303030));
}

INLINE void decode(const BlockQ4_K& block, DecodedBlock& out) {
    decode_six_bit_groups(block, out);
    UNROLL
    for (int s = 0; s < 8; s++) Codes::field(block.low + s / 2 * 32, 4, s % 2 * 4).write(out, s);
}

INLINE void decode(const BlockQ5_K& block, DecodedBlock& out) {
    decode_six_bit_groups(block, out);
    UNROLL
    for (int s = 0; s < 8; s++) {
        const Codes low = Codes::field(block.low + s / 2 * 32, 4, s % 2 * 4);
        (low | Codes::field(block.high, 1, s, 4)).write(out, s);
    }
}

INLINE void decode(const BlockQ6_K& block, DecodedBlock& out) {
    out.scale = block.scale;
    std::memcpy(out.group_scales, block.groups, sizeof block.groups);
    UNROLL
    for (int s = 0; s < 8; s++) {
        const Codes low = Codes::field(block.low + s / 4 * 64 + s % 2 * 32, 4, s % 4 / 2 * 4);
        (low | Codes::field(block.high + s / 4 * 32, 2, s % 4 * 2, 4)).write(out, s);
    }
}

INLINE void decode(const BlockIQ4_XS& block, DecodedBlock& out) {
    out.scale = block.scale;
    UNROLL
    for (int g = 0; g < 8; g++) {
        const int low = block.groups_low[g / 2] >> g % 2 * 4 & 15;
        const int high = block.groups_high >> 2 * g & 3;
        out.group_scales[g] = static_cast<int8_t>((low | high << 4) - 32);
        Codes::nibbles(block.low + 16 * g).write(out, g);
    }
}

}  // namespace llamakv::ISA

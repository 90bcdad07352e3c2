// The types of weights that we multiply, and their blocks as GGUF files hold them.
//
// To add one, list it here with its block, and give it an Encoding in compute/encodings.h.
#pragma once

#include <cstdint>

#include "codebooks.h"

namespace llamakv {

// Our name, ggml's number, ggml's name, and the weights in a block.
#define LLAMAKV_WEIGHT_TYPES(X)    \
    X(F32, 0, "f32", 32)           \
    X(F16, 1, "f16", 32)           \
    X(Q4_0, 2, "q4_0", 32)         \
    X(Q4_1, 3, "q4_1", 32)         \
    X(Q5_0, 6, "q5_0", 32)         \
    X(Q5_1, 7, "q5_1", 32)         \
    X(Q8_0, 8, "q8_0", 32)         \
    X(Q2_K, 10, "q2_K", 256)       \
    X(Q3_K, 11, "q3_K", 256)       \
    X(Q4_K, 12, "q4_K", 256)       \
    X(Q5_K, 13, "q5_K", 256)       \
    X(Q6_K, 14, "q6_K", 256)       \
    X(IQ2_XXS, 16, "iq2_xxs", 256) \
    X(IQ2_XS, 17, "iq2_xs", 256)   \
    X(IQ3_XXS, 18, "iq3_xxs", 256) \
    X(IQ1_S, 19, "iq1_s", 256)     \
    X(IQ4_NL, 20, "iq4_nl", 32)    \
    X(IQ3_S, 21, "iq3_s", 256)     \
    X(IQ2_S, 22, "iq2_s", 256)     \
    X(IQ4_XS, 23, "iq4_xs", 256)   \
    X(IQ1_M, 29, "iq1_m", 256)     \
    X(BF16, 30, "bf16", 32)        \
    X(MXFP4, 39, "mxfp4", 32)

enum class Type : int32_t {
    I32 = 26,
    I64 = 27,
#define X(type, number, name, weights) type = number,
    LLAMAKV_WEIGHT_TYPES(X)
#undef X
};

using Half = uint16_t;

struct BlockF32 {
    float values[32];
};
struct BlockF16 {
    Half values[32];
};
struct BlockBF16 {
    uint16_t values[32];
};
struct BlockQ4_0 {
    Half scale;
    uint8_t low[16];
};
struct BlockIQ4_NL : BlockQ4_0 {};
struct BlockMXFP4 {
    uint8_t scale, low[16];
};
struct BlockQ5_0 {
    Half scale;
    uint8_t high[4], low[16];
};
struct BlockQ4_1 {
    Half scale, least;
    uint8_t low[16];
};
struct BlockQ5_1 {
    Half scale, least;
    uint8_t high[4], low[16];
};
struct BlockQ8_0 {
    Half scale;
    int8_t values[32];
};
struct BlockQ2_K {
    uint8_t groups[16], low[64];
    Half scale, min_scale;
};
struct BlockQ3_K {
    uint8_t high[32], low[64], groups[12];
    Half scale;
};
struct BlockQ4_K {
    Half scale, min_scale;
    uint8_t groups[12], low[128];
};
struct BlockQ5_K {
    Half scale, min_scale;
    uint8_t groups[12], high[32], low[128];
};
struct BlockQ6_K {
    uint8_t low[128], high[64];
    int8_t groups[16];
    Half scale;
};
struct BlockIQ4_XS {
    Half scale;
    uint16_t groups_high;
    uint8_t groups_low[4], low[128];
};
// A word of `high` is 3 bits for each of four indices, 3 for their group's scale, and their shift.
struct BlockIQ1_S {
    using Book = OneBitCodebook;
    Half scale;
    uint8_t low[32];
    uint16_t high[8];
};
// A nibble of `high` is 3 bits of an index, and its shift. A word of `groups` is 3 bits for each of
// four groups' scales, and a nibble of the block's.
struct BlockIQ1_M {
    using Book = OneBitCodebook;
    uint8_t low[32], high[16];
    uint16_t groups[4];
};
// `signs_and_group` is 7 bits for each eight weights, and then 4 for their group's scale.
struct BlockIQ2_XXS {
    using Book = TwoBitCodebook<256>;
    Half scale;
    struct {
        uint8_t indices[4], signs_and_group[4];
    } strips[8];
};
struct BlockIQ2_XS {
    using Book = TwoBitCodebook<512>;
    Half scale;
    uint16_t indices_and_signs[32];
    uint8_t groups[8];
};
struct BlockIQ2_S {
    using Book = TwoBitCodebook<1024>;
    Half scale;
    uint8_t low[32], signs[32], high[8], groups[8];
};
struct BlockIQ3_XXS {
    using Book = Codebook<256, 4, 2, 2, 6, 10, 14, 18, 22, 26, 31>;
    Half scale;
    uint8_t indices[64], signs_and_group[8][4];
};
struct BlockIQ3_S {
    using Book = Codebook<512, 4, 1, 1, 3, 5, 7, 9, 11, 13, 15>;
    Half scale;
    uint8_t low[64], high[8], signs[32], groups[4];
};

// Few matrices are in F32, and a narrow step gains nothing on them. So they are packed only as a
// wide one goes. So are the IQ1 types, whose copy would be twice their size.
constexpr bool is_copied(Type type) {
    return type != Type::F32 && type != Type::IQ1_S && type != Type::IQ1_M;
}

// The bytes that a block takes in a packed copy, to within 4%. There each weight has its own code.
template <class Block>
constexpr int kPackedBytes = sizeof(Block);
// clang-format off
template <> constexpr inline int kPackedBytes<BlockIQ1_S> = 106;
template <> constexpr inline int kPackedBytes<BlockIQ1_M> = 114;
template <> constexpr inline int kPackedBytes<BlockIQ2_XXS> = 106;
template <> constexpr inline int kPackedBytes<BlockIQ2_XS> = 114;
template <> constexpr inline int kPackedBytes<BlockIQ2_S> = 114;
template <> constexpr inline int kPackedBytes<BlockIQ3_XXS> = 138;
template <> constexpr inline int kPackedBytes<BlockIQ3_S> = 138;
// clang-format on

}  // namespace llamakv

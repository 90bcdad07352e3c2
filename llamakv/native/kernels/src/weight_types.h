// The types of weights that we multiply, and their blocks as GGUF files hold them.
//
// To add one, list it here with its block, and give it an Encoding in compute/encodings.h.
#pragma once

#include <cstdint>

namespace llamakv {

// Our name, ggml's number, ggml's name, and the weights in a block.
#define LLAMAKV_WEIGHT_TYPES(X)  \
    X(F16, 1, "f16", 32)         \
    X(Q4_0, 2, "q4_0", 32)       \
    X(Q5_0, 6, "q5_0", 32)       \
    X(Q8_0, 8, "q8_0", 32)       \
    X(Q3_K, 11, "q3_K", 256)     \
    X(Q4_K, 12, "q4_K", 256)     \
    X(Q5_K, 13, "q5_K", 256)     \
    X(Q6_K, 14, "q6_K", 256)     \
    X(IQ4_NL, 20, "iq4_nl", 32)  \
    X(IQ4_XS, 23, "iq4_xs", 256) \
    X(BF16, 30, "bf16", 32)      \
    X(MXFP4, 39, "mxfp4", 32)

enum class Type : int32_t {
    F32 = 0,
    I32 = 26,
#define X(type, number, name, weights) type = number,
    LLAMAKV_WEIGHT_TYPES(X)
#undef X
};

using Half = uint16_t;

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
struct BlockQ8_0 {
    Half scale;
    int8_t values[32];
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

}  // namespace llamakv

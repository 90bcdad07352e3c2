// The forms of a matmul's input. Most are bytes, in blocks as long as the weights' blocks.
#pragma once

#include "../jobs.h"
#include "../simd/vector.h"

namespace llamakv::ISA {

// Writes kValues bytes and the sum of each kGroup of them. Returns the scale that restores them.
template <int kValues, int kGroup>
INLINE float quantize(const float* from, int8_t* to, float* sums) {
    Floats top{};
    UNROLL
    for (int i = 0; i < kValues; i += kLanes) top = max(top, abs(load<Floats>(from + i)));
    const float largest = max_of(top);
    const float inverse = largest > 1e-30f ? 127 / largest : 0;
    Floats groups[kValues / kGroup];
    UNROLL
    for (int g = 0; g < kValues / kGroup; g++) {
        groups[g] = Floats{};
        UNROLL
        for (int i = g * kGroup; i < (g + 1) * kGroup; i += kLanes) {
            const Ints rounded = round_to_int(load<Floats>(from + i) * inverse);
            store_bytes(to + i, rounded);
            groups[g] += to_floats(rounded);
        }
    }
    if constexpr (kValues == kGroup) {
        sums[0] = sum_of(groups[0]);
    } else {
        UNROLL
        for (int g = 0; g < kValues / kGroup; g += 4) {
            store_sums(sums + g, groups[g], groups[g + 1], groups[g + 2], groups[g + 3]);
        }
    }
    return largest * (1.0f / 127);
}

// For weights in blocks of 32, which are stored with kZero added.
template <int kZero>
struct Activations32 {
    static constexpr int kValues = 32;
    int8_t values[kValues];
    float scale;
    int32_t unbias;  // Cancels what kZero adds to a dot product with these values.

    INLINE void fill(const float* from) {
        float sum;
        scale = quantize<kValues, kValues>(from, values, &sum);
        unbias = static_cast<int32_t>(-kZero * sum);
    }
};

// For K-quant weights, whose groups of 16 or 32 each have an offset that multiplies a sum.
struct Activations256 {
    static constexpr int kValues = 256;
    int8_t values[kValues];
    int16_t sums_of_16[16], sums_of_32[8];
    float scale;

    INLINE void fill(const float* from) {
        float sums[16];
        scale = quantize<kValues, 16>(from, values, sums);
        for (int g = 0; g < 16; g++)
            sums_of_16[g] = static_cast<int16_t>(static_cast<int>(sums[g]));
        for (int g = 0; g < 8; g++) sums_of_32[g] = sums_of_16[2 * g] + sums_of_16[2 * g + 1];
    }
};

// For F16 and BF16 weights.
struct ActivationsFloat {
    static constexpr int kValues = 32;
    float values[kValues];

    INLINE void fill(const float* from) { std::memcpy(values, from, sizeof values); }
};

template <class Input>
void convert_blocks(const float* row, int64_t blocks, char* to, size_t stride) {
    for (int64_t b = 0; b < blocks; b++) {
        reinterpret_cast<Input*>(to + b * stride)->fill(row + b * Input::kValues);
    }
}

template <class Input>
void copy_blocks(const char* from, int64_t blocks, char* to, size_t stride) {
    for (int64_t b = 0; b < blocks; b++) {
        std::memcpy(to + b * stride, from + b * sizeof(Input), sizeof(Input));
    }
}

template <class Input, int kBatchTokens, bool kPadded>
constexpr InputForm kFormOf{Input::kValues, sizeof(Input),         kBatchTokens,
                            kPadded,        convert_blocks<Input>, copy_blocks<Input>};

// Four bytes, or two 16-bit sums, in every lane.
INLINE Ints splat_word(const void* from) { return splat(load<int32_t>(from)); }

}  // namespace llamakv::ISA

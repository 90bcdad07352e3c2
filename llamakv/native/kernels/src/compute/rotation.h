// Puts eight blocks of 32 weights under one scale, and their 256 inputs under another.
//
// Under a wider scale, an outlier among the inputs would cost eight times as many neighbours their
// precision. So both sides first go through a Hadamard transform, which leaves their product as it
// is, and spreads the outlier over 16 values of a quarter of its size.
#pragma once

#include "panel_32.h"

namespace llamakv::ISA::rotation {

constexpr int kColumns = 256;
constexpr int kOrder = 16;                  // So many columns are mixed,
constexpr int kStride = kColumns / kOrder;  // and they lie so far apart.

// Q8_0 would lose a bit or two. Q5_1 raises SmolLM2-135M's perplexity by 0.2 to 0.5%.
template <class Block>
constexpr bool kSuits = std::is_same_v<Block, BlockQ4_0> || std::is_same_v<Block, BlockQ5_0> ||
                        std::is_same_v<Block, BlockMXFP4> || std::is_same_v<Block, BlockIQ4_NL>;

// Not normalized: it makes a product kOrder times as large.
template <class Vector>
INLINE void hadamard(Vector (&x)[kOrder]) {
    UNROLL
    for (int span = 1; span < kOrder; span *= 2) {
        UNROLL
        for (int i = 0; i < kOrder; i++) {
            if (i & span) continue;
            const Vector difference = x[i] - x[i + span];
            x[i] += x[i + span];
            x[i + span] = difference;
        }
    }
}

// An input form that takes rotated values.
template <class Input>
struct Rotated : Input {
    INLINE void fill(const float* from) {
        float rotated[kColumns];
        UNROLL
        for (int at = 0; at < kStride; at += kLanes) {
            Floats x[kOrder];
            UNROLL
            for (int i = 0; i < kOrder; i++) x[i] = load<Floats>(from + at + i * kStride);
            hadamard(x);
            UNROLL
            for (int i = 0; i < kOrder; i++) store(rotated + at + i * kStride, x[i]);
        }
        Input::fill(rotated);
    }
};

// Rotates half of eight blocks' rows, and calls take(strip, step, four) with them as signed bytes.
// Returns the scale under which their product with rotated inputs is the original one.
template <class Panel, class Take>
INLINE Floats to_bytes(const Panel* blocks, int half, Take take) {
    // The arithmetic is on 16-bit halves, which hold a step's even columns or its odd ones.
    typedef int16_t Words __attribute__((vector_size(sizeof(Ints))));
    typedef uint16_t Bits __attribute__((vector_size(sizeof(Ints))));
    typedef uint8_t Bytes __attribute__((vector_size(sizeof(Ints))));
    using Code = typename Panel::Code;
    constexpr int kBlocks = kColumns / 32, kSteps = kStride / 4, kParts = kOrder / kBlocks;
    auto times = [](Words x, Ints pairs) { return Words(multiply_fractions(Ints(x), pairs)); };
    auto larger = [](Words a, Words b) { return a > b ? a : b; };

    Floats largest = splat(1e-30f);
    UNROLL
    for (int b = 0; b < kBlocks; b++) largest = max(largest, abs(blocks[b].scale(half)));
    // A level takes the high byte of its word. Under this fraction, no sum of them overflows.
    constexpr float kFraction = 127.0f / (kOrder * std::max(-Code::kLeast, Code::kMost));
    static_assert(kFraction < 1);
    const Floats unit = kFraction * 32768 / largest;
    Ints fractions[kBlocks];
    UNROLL
    for (int b = 0; b < kBlocks; b++)
        fractions[b] = twice(round_to_int(blocks[b].scale(half) * unit));

    Words rotated[kSteps][2][kOrder], top{};
    ROLLED
    for (int step = 0; step < kSteps; step++) {
        UNROLL
        for (int odd = 0; odd < 2; odd++) {
            Words x[kOrder];
            UNROLL
            for (int i = 0; i < kOrder; i++) {
                const Ints levels = blocks[i / kParts].levels(i % kParts * kSteps + step, half);
                const Bits two = Bits(Bytes(levels) - uint8_t(Code::kZero));
                x[i] = times(Words(odd ? two & 0xff00 : two << 8), fractions[i / kParts]);
            }
            hadamard(x);
            UNROLL
            for (int i = 0; i < kOrder; i++) {
                rotated[step][odd][i] = x[i];
                top = larger(top, x[i] < 0 ? -x[i] : x[i]);
            }
        }
    }

    const Floats most = max(to_floats(Ints(top) & 0xffff), to_floats(Ints(top) >> 16));
    const Ints shrink = round_to_int(127 * 32768.0f / max(most, splat(128.0f)) - 0.5f);
    const Ints fraction = twice(shrink);
    ROLLED
    for (int i = 0; i < kOrder; i++) {
        UNROLL
        for (int step = 0; step < kSteps; step++) {
            const Bits even = Bits(times(rotated[step][0][i], fraction));
            const Bits odd = Bits(times(rotated[step][1][i], fraction));
            take(i / kParts, i % kParts * kSteps + step, Ints((even & 255) | odd << 8));
        }
    }
    return largest * (32768 / (256 * kFraction * kOrder)) / to_floats(shrink);
}

}  // namespace llamakv::ISA::rotation

namespace llamakv::ISA {

// Rounds half of the rows of 256 columns to bytes, as `to_bytes` does. Shorter blocks are rotated.
template <class Panel, class Take>
INLINE Floats round_to_bytes(const Panel* blocks, int half, Take take) {
    if constexpr (Panel::Input::kValues < rotation::kColumns) {
        return rotation::to_bytes(blocks, half, take);
    } else {
        return blocks->to_bytes(half, take);
    }
}

}  // namespace llamakv::ISA

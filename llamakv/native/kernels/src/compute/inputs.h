// The forms of a matmul's input. Most are bytes, in blocks as long as the weights' blocks.
#pragma once

#include "../jobs.h"
#include "../simd/vector.h"

namespace llamakv::ISA {

typedef float Quad __attribute__((vector_size(16)));

// The sums of every fourth lane.
INLINE Quad fold(Floats x) {
    Quad quads[kLanes / 4];
    store(quads, x);
    UNROLL
    for (int i = 1; i < kLanes / 4; i++) quads[0] += quads[i];
    return quads[0];
}

// Adds each odd lane to the even one before it.
template <class Vector>
INLINE Vector add_neighbours(Vector x) {
    typedef uint64_t Pairs __attribute__((vector_size(sizeof(Vector))));
    return x + Vector(Pairs(x) >> 32);
}

template <int kValues, bool kPairs>
INLINE Floats largest_of(const float* from) {
    if constexpr (kValues > kLanes) {
        constexpr int kHalf = kValues / 2;
        return max(largest_of<kHalf, kPairs>(from), largest_of<kHalf, kPairs>(from + kHalf));
    }
    const Floats x = load<Floats>(from);
    return kPairs ? max(abs(x), abs(add_neighbours(x))) : abs(x);
}

// The largest value gets the largest byte. With kPairs, two neighbours also sum to at most 128, so
// that their products with whole bytes fit 16 bits.
template <int kValues, bool kPairs = false>
INLINE float full_range(const float* from) {
    return max_of(largest_of<kValues, kPairs>(from));
}

// A range so wide that paired runs of 16 columns cannot overflow, for weights up to kMost in size.
// For whole bytes, the sizes of a 16-bit sum's eight values then add up to at most 255.
template <int kValues, int kMost>
INLINE float range_for_paired_runs(const float* from) {
    Quad most{};
    UNROLL
    for (int run = 0; run < kValues; run += 16) {
        Floats sizes{};
        UNROLL
        for (int i = run; i < run + 16; i += kLanes) sizes += abs(load<Floats>(from + i));
        const Quad sums = add_neighbours(fold(sizes));
        most = most > sums ? most : sums;
    }
    // Rounding may add a half to each of the eight.
    const float eight =
        (most[0] > most[2] ? most[0] : most[2]) * (127.0f / (INT16_MAX / kMost - 4));
    const float two = full_range<kValues, (kMost > 64)>(from);
    return two > eight ? two : eight;
}

// Writes kValues bytes, with 127 for `range`, and calls take(group, their fold) for each kGroup of
// them. Returns the scale that restores them.
template <int kValues, int kGroup, class Take>
INLINE float quantize(const float* from, float range, int8_t* to, Take take) {
    const float inverse = range > 1e-30f ? 127 / range : 0;
    UNROLL
    for (int g = 0; g < kValues / kGroup; g++) {
        Unsigned sums{};  // A NaN may wrap them around.
        UNROLL
        for (int i = 0; i < kGroup; i += kLanes) {
            const Ints rounded = round_to_int(load<Floats>(from + g * kGroup + i) * inverse);
            store_bytes(to + g * kGroup + i, rounded);
            sums += Unsigned(rounded);
        }
        take(g, fold(to_floats(Ints(sums))));
    }
    return range * (1.0f / 127);
}

// For weights that are stored with kZero added, and are multiplied in runs of kRun columns. Each
// kSpan values share a scale.
template <int kBlock, int kZero, int kRun, int kSpan>
struct Activations {
    static constexpr int kValues = kBlock;
    int8_t values[kValues];
    float scales[kValues / kSpan];
    int32_t starts[kValues / kRun];  // A run that starts from this cancels what kZero adds to it.

    INLINE void fill(const float* from) {
        constexpr bool kMayOverflow = kPairedRuns && kZero > 32;
        float ranges[kValues / kSpan];
        UNROLL
        for (int at = 0; at < kValues; at += kSpan) {
            if constexpr (kMayOverflow) {
                ranges[at / kSpan] = range_for_paired_runs<kSpan, kZero>(from + at);
            } else {
                ranges[at / kSpan] = full_range<kSpan>(from + at);
            }
        }
        UNROLL
        for (int at = 0; at < kValues; at += kSpan) {
            auto take = [&](int run, Quad sums) { starts[at / kRun + run] = cancelling(sums); };
            scales[at / kSpan] =
                quantize<kSpan, kRun>(from + at, ranges[at / kSpan], values + at, take);
        }
    }

    INLINE Ints start(int run) const { return kZero ? splat(starts[run]) : Ints{}; }

  private:
    static INLINE int32_t cancelling(Quad sums) {
        typedef int32_t Four __attribute__((vector_size(16)));
        const Four both = __builtin_convertvector(add_neighbours(sums) * float(-kZero), Four);
        return kPairedRuns ? (both[0] & 0xffff) | uint32_t(both[2]) << 16
                           : uint32_t(both[0]) + both[2];
    }
};

// For blocks of 32 weights with a minimum, which multiplies the sum of the rounded values.
template <class Input>
struct WithTotal : Input {
    float total;

    INLINE void fill(const float* from) {
        Input::fill(from);
        Ints sums{};
        UNROLL
        for (int i = 0; i < Input::kValues; i += kLanes) sums += load_bytes(this->values + i);
        total = sum_of(to_floats(sums)) * this->scales[0];
    }
};

// For blocks of 256 whose groups each have a minimum, which multiplies the group's sum.
template <int kGroup>
struct ActivationsWithSums {
    static constexpr int kValues = 256;
    int8_t values[kValues];
    float scales[1];
    int16_t sums[kValues / kGroup];

    INLINE void fill(const float* from) {
        const float range = full_range<kValues>(from);
        scales[0] = quantize<kValues, kGroup>(from, range, values, [&](int group, Quad four) {
            const Quad both = add_neighbours(four);
            sums[group] = static_cast<int16_t>(static_cast<int>(both[0] + both[2]));
        });
    }

    INLINE Ints start(int) const { return Ints{}; }
};

// For weights that are floats too.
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

template <class Input, int kBatchTokens, bool kPadded, int kLoneTokens = kBatchTokens>
constexpr InputForm kFormOf{Input::kValues, sizeof(Input),         kBatchTokens,      kLoneTokens,
                            kPadded,        convert_blocks<Input>, copy_blocks<Input>};

// Four bytes, or two 16-bit sums, in every lane.
INLINE Ints splat_word(const void* from) { return splat(load<int32_t>(from)); }

}  // namespace llamakv::ISA

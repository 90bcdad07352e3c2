// A block of one KV head's keys and values, converted to 16-bit integers for the wide kernel.
//
// x86 multiplies 16-bit pairs at twice the rate of floats. The scales below leave about 13 bits,
// more than the cache's halves have, and are chosen so that no sum can overflow 32 bits.
#pragma once

#include "attention_view.h"

namespace llamakv::ISA {

// A key or query is scaled to kLength.
// A value or softmax weight is below 2^13, so a block's 32 products sum to less than 2^31.
constexpr float kLargest = 8191;
static_assert(kCellBlock * kLargest * kLargest < 2147483648.0f);

constexpr float kTiny = 1e-30f;  // Keeps a scale finite when everything under it is zero.

// Dimension d pairs with d + kLanes. Any order would do that keys and queries have in common. A
// last vector that has no partner pairs its own halves, and leaves half a vector of spare words.
template <class Format>
INLINE void store_words(int32_t* to, const char* head, int size, float factor) {
    constexpr int kWords = divide_up(Format::kSpan, 2 * kLanes), kStep = kWords * 2 * kLanes;
    for (int from = 0; from < size; from += kStep, head += Format::bytes(kStep)) {
        const bool paired = Format::kSpan == kStep || from + kLanes < size;
        Ints words[kWords];  // Stored last, or the compiler would read the scale again after each.
        UNROLL
        for (int w = 0; w < kWords; w++) {
            const Floats first = Format::read(head, 2 * w * kLanes);
            const Floats second =
                paired ? Format::read(head, (2 * w + 1) * kLanes)
                       : shuffle(first, first, [](int lane) { return lane + kLanes / 2; });
            words[w] = round_to_pairs(first * factor, second * factor);
        }
        UNROLL
        for (int w = 0; w < kWords; w++) store(to + from / 2 + w * kLanes, words[w]);
    }
}

template <class Format>
INLINE Floats squares(const char* head, int size) {
    Floats sum{};
    for_each_vector<Format>(size, [&](int, auto read) __attribute__((always_inline)) {
        sum += read(head) * read(head);
    });
    return sum;
}

struct CellBlock {
    // The padding keeps the cells from falling into the same few cache sets.
    alignas(64) int32_t keys[kCellBlock][kMaxHeadSize / 2 + 16];
    alignas(64) int32_t values[kCellBlock / 2][kMaxHeadSize + 16];  // Two cells to a word.
    alignas(64) float key_scales[kCellBlock];
    float value_scale;

    // `cells` has kCellBlock entries.
    void fill(HeadOf key_head, HeadOf value_head, const int32_t* cells) {
        with_format(key_head, [&](auto format, auto size) {
            fill_keys<decltype(format)>(key_head, cells, size);
        });
        with_format(value_head, [&](auto format, auto size) {
            fill_values<decltype(format)>(value_head, cells, size);
        });
    }

  private:
    // More sizes are constants here than in the narrow kernel, which they would slow down. A loop
    // over a head waits for memory on Zen 5, though it is prefetched, and an unrolled one does not.
    template <class Function>
    static INLINE void with_format(HeadOf head, Function function) {
        head.with_format([&](auto format, auto size) {
            if (size == 128) return function(format, Count<128>{});
            if (size == 256) return function(format, Count<256>{});
            if (size == 512) return function(format, Count<512>{});
            function(format, size);
        });
    }

    template <class Format, class Size>
    void fill_keys(HeadOf head, const int32_t* cells, Size size) {
        for (int c = 0; c < kCellBlock; c += 4) {
            Floats sums[4];
            UNROLL
            for (int i = 0; i < 4; i++) sums[i] = squares<Format>(head[cells[c + i]], size);
            store_sums(key_scales + c, sums[0], sums[1], sums[2], sums[3]);
        }
        alignas(64) float factors[kCellBlock];
        for (int c = 0; c < kCellBlock; c += kLanes) {
            const Floats scale = sqrt(load<Floats>(key_scales + c) + kTiny) * (1 / kLength);
            store(key_scales + c, scale);
            store(factors + c, 1.0f / scale);
        }
        for (int c = 0; c < kCellBlock; c++) {
            store_words<Format>(keys[c], head[cells[c]], size, factors[c]);
        }
    }

    template <class Format, class Size>
    void fill_values(HeadOf head, const int32_t* cells, Size size) {
        Floats largest = splat(kTiny);
        for (int c = 0; c < kCellBlock; c++) {
            Floats own{};
            for_each_vector<Format>(size, [&](int, auto read) __attribute__((always_inline)) {
                own = max(own, abs(read(head[cells[c]])));
            });
            largest = max(largest, own);
        }
        value_scale = max_of(largest) / kLargest;
        const float factor = 1 / value_scale;
        for (int c = 0; c < kCellBlock; c += 2) {
            const char *even = head[cells[c]], *odd = head[cells[c + 1]];
            for_each_vector<Format>(size, [&](int d, auto read) __attribute__((always_inline)) {
                store(&values[c / 2][d], round_to_pairs(read(even) * factor, read(odd) * factor));
            });
        }
    }
};

}  // namespace llamakv::ISA

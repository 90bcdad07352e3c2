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
    for (int d = 0; d < size; d += 2 * kLanes) {
        const Floats first = Format::read(head, d);
        const Floats second =
            d + kLanes < size ? Format::read(head, d + kLanes)
                              : shuffle(first, first, [](int lane) { return lane + kLanes / 2; });
        store(to + d / 2, round_to_pairs(first * factor, second * factor));
    }
}

template <class Format>
INLINE Floats squares(const char* head, int size) {
    Floats sum{};
    for (int d = 0; d < size; d += kLanes) sum += Format::read(head, d) * Format::read(head, d);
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
            Floats own = abs(Format::read(head[cells[c]], 0));
            for (int d = kLanes; d < size; d += kLanes)
                own = max(own, abs(Format::read(head[cells[c]], d)));
            largest = max(largest, own);
        }
        value_scale = max_of(largest) / kLargest;
        const float factor = 1 / value_scale;
        for (int c = 0; c < kCellBlock; c += 2) {
            const char *even = head[cells[c]], *odd = head[cells[c + 1]];
            for (int d = 0; d < size; d += kLanes) {
                store(&values[c / 2][d], round_to_pairs(Format::read(even, d) * factor,
                                                        Format::read(odd, d) * factor));
            }
        }
    }
};

}  // namespace llamakv::ISA

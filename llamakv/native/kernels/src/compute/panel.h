// The layout that all packed weights share.
//
// A panel is two vectors' worth of a matrix's rows, one row to a lane. Each lane holds four
// consecutive weights, so one instruction multiplies them by four activations that are broadcast
// from memory. No sum ever crosses lanes, and no lane is idle however few the tokens are.
//
// Each weight type has a struct for one block of columns of a panel, with:
//
//   Source, Input               the block in the file, and the activations that it multiplies
//   set_row(row, source)        packs one row, losing nothing; the struct starts zeroed
//   multiply<kTokens>(...)      adds its product with one Input for each token to `sums`
#pragma once

#include "activations.h"

namespace llamakv::ISA {

constexpr int kPanelRows = 2 * kLanes;

// Prefetches weights at an even pace during the arithmetic, so that memory and ALUs work at once.
struct Lookahead {
    const char* next;
    int64_t step;  // Bytes to advance for each cache line of weights that is multiplied.

    template <int kBytes>
    INLINE void pass() {
        UNROLL
        for (int line = 0; line < (kBytes + 63) / 64; line++) prefetch(next + 64 * line);
        next += step * kBytes / 64;
    }
};

}  // namespace llamakv::ISA

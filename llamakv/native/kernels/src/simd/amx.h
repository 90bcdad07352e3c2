// Intel's tile instructions. A tile is kLanes vectors, and is loaded from and stored to adjacent
// ones.
//
//   TileScope                 sets the tiles up, and afterwards puts back what the thread had
//   tile_zero<t>()
//   tile_load<t>(p)           and tile_stream<t>(p, stride), for data that need not stay in the L1
//   cache tile_store<t>(p) tile_dot<c, a, b>()       c[m][n] += the sum over k of a[m][k] .
//   b[k][n], where those are
//                             pairs of bfloat16, or with <c, a, b, true> four signed bytes
//
// The tests put a plain C++ model of these in this file's place. They are assembly because GCC 12's
// intrinsics do not tell the optimizer what memory they read.
#pragma once

#include "vector.h"

#define TILES amx

namespace llamakv::ISA {

static_assert(kLanes == 16);

// llama.cpp sets its own shapes only once for each thread, so it must get them back.
class TileScope {
  public:
    TileScope() {
        Config ours{};
        ours.palette = 1;
        for (int tile = 0; tile < 8; tile++) ours.row_bytes[tile] = 64, ours.rows[tile] = 16;
        asm volatile("sttilecfg %0" : "=m"(theirs_));
        asm volatile("ldtilecfg %0" ::"m"(ours));
    }
    ~TileScope() { asm volatile("ldtilecfg %0" ::"m"(theirs_)); }

  private:
    struct alignas(64) Config {
        uint8_t palette, start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    };
    Config theirs_;
};

using TileMemory = char[1024];

template <int kTile>
INLINE void tile_zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

template <int kTile>
INLINE void tile_load(const void* from) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(64L), "i"(kTile),
                 "m"(*static_cast<const TileMemory*>(from)));
}

template <int kTile>
INLINE void tile_stream(const void* from, int64_t stride) {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
INLINE void tile_store(void* to) {
    asm volatile("tilestored %%tmm%c3, (%1,%2)"
                 : "=m"(*static_cast<TileMemory*>(to))
                 : "r"(to), "r"(64L), "i"(kTile));
}

template <int kSums, int kLeft, int kRight, bool kBytes = false>
INLINE void tile_dot() {
    if (kBytes) {
        asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
    } else {
        asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft),
                     "i"(kRight));
    }
}

}  // namespace llamakv::ISA

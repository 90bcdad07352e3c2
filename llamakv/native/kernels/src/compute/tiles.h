// What both tile kernels need: bfloat16, and a square of four tiles that holds the sums.
#pragma once

#if defined(LLAMAKV_TILE_MODEL)
#include LLAMAKV_TILE_MODEL
#else
#include "../simd/amx.h"
#endif

namespace llamakv::ISA {

using Tile = Ints[kLanes];

// Adding it makes the high half of a float the nearest bfloat16.
INLINE Ints rounded(Floats x) { return Ints(x) + 0x8000; }
INLINE Ints to_bfloat_pairs(Floats low, Floats high) {
    return high_halves(rounded(low), rounded(high));
}

// Streamed left operands pass through the L1 cache without pushing the right ones out.
enum class Operands { kBfloats, kStreamedBfloats, kStreamedBytes };

// Tiles 0 to 3 hold the products of two left tiles with two right ones. With kTall false, only the
// first left tile counts.
template <bool kTall = true>
struct Square {
    static INLINE void zero() {
        tile_zero<0>(), tile_zero<1>();
        if (kTall) tile_zero<2>(), tile_zero<3>();
    }

    static INLINE void load(const Tile* sums) {
        tile_load<0>(sums[0]), tile_load<1>(sums[1]);
        if (kTall) tile_load<2>(sums[2]), tile_load<3>(sums[3]);
    }

    static INLINE void store(Tile* sums) {
        tile_store<0>(sums[0]), tile_store<1>(sums[1]);
        if (kTall) tile_store<2>(sums[2]), tile_store<3>(sums[3]);
    }

    // Alternating the loads with the products is up to a tenth slower on Sapphire Rapids.
    template <Operands kKind = Operands::kBfloats>
    static INLINE void add(const void* left0, const void* left1, const void* right0,
                           const void* right1, int64_t left_stride = sizeof(Ints)) {
        constexpr bool kStream = kKind != Operands::kBfloats;
        constexpr bool kBytes = kKind == Operands::kStreamedBytes;
        kStream ? tile_stream<4>(left0, left_stride) : tile_load<4>(left0);
        tile_load<6>(right0);
        tile_load<7>(right1);
        if (kTall) kStream ? tile_stream<5>(left1, left_stride) : tile_load<5>(left1);
        tile_dot<0, 4, 6, kBytes>();
        tile_dot<1, 4, 7, kBytes>();
        if (!kTall) return;
        tile_dot<2, 5, 6, kBytes>();
        tile_dot<3, 5, 7, kBytes>();
    }
};

}  // namespace llamakv::ISA
